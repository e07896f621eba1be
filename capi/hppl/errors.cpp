// Failures: the handler, the thread's last error, and CHECK_SYNC.

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "shim.h"

// A bad launch is known only to the CUDA runtime that the program itself links, by default statically.
// Weak references find that copy, and are null in a program that has none.
extern "C" {
__attribute__((weak)) int cudaGetLastError();
__attribute__((weak)) const char *cudaGetErrorString(int code);
}

namespace {

std::atomic<void (*)(const char *)> handler(nullptr);

// Plain data, so that it outlives the thread's destructors.
__thread int last_code = 0;
__thread char last_text[1024];

}  // namespace

void hppl::check(hotloop_status status) {
  if (status == HOTLOOP_STATUS_OK) return;
  // The text begins with the C function's name, and the program has called another.
  std::string cause = hotloop_last_error();
  cause.erase(0, cause.find(' ') + 1);
  switch (status) {
    case HOTLOOP_STATUS_INVALID: throw Failure{kInvalidValue, cause};
    case HOTLOOP_STATUS_OUT_OF_MEMORY: throw Failure{kOutOfMemory, cause};
    case HOTLOOP_STATUS_UNAVAILABLE: throw Failure{kNoDevice, cause};
    default: throw Failure{kUnknown, cause};
  }
}

void hppl::report(const char *function, const Failure &failure) {
  const std::string message = function + (": " + failure.cause);
  last_code = failure.code;
  std::snprintf(last_text, sizeof last_text, "%s", message.c_str());
  if (auto installed = handler.load()) return installed(message.c_str());
  std::fprintf(stderr, "hotloop: %s\n", message.c_str());
  std::abort();
}

void hl_set_error_handler(void (*installed)(const char *)) { handler = installed; }

int hl_get_device_last_error() {
  const int own = last_code, launch = cudaGetLastError ? cudaGetLastError() : 0;
  last_code = 0;
  return own ? own : launch;
}

const char *hl_get_device_error_string() {
  const bool own = last_code != 0;
  const int code = hl_get_device_last_error();
  return own ? last_text : hl_get_device_error_string(code);
}

const char *hl_get_device_error_string(size_t code) {
  switch (code) {
    case 0: return "no error";
    case hppl::kInvalidValue: return "invalid argument";
    case hppl::kOutOfMemory: return "out of memory";
    case hppl::kNoDevice: return "a device or a library is unavailable";
    case hppl::kInvalidDevice: return "invalid device";
    case hppl::kUnknown: return "the device failed";
    default: return cudaGetErrorString ? cudaGetErrorString(static_cast<int>(code)) : "unknown error code";
  }
}

void hl_check_sync(const char *message) {
  if (!g_sync_flag) return;
  hppl::guarded(message ? message : "CHECK_SYNC", [] {
    const hppl::Waiting waiting(HOTLOOP_CAUSE_SYNC_FLAG);
    hppl::check(hotloop_stream_synchronize(hppl::stream_at(HPPL_STREAM_DEFAULT)));
    // The shim's own failures were reported when they happened.
    const int code = cudaGetLastError ? cudaGetLastError() : 0;
    if (code) throw hppl::Failure{code, std::string("CUDA error: ") + hl_get_device_error_string(code)};
  });
}
