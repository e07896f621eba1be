// Each behaviour of the HPPL shim. It needs a table of two devices. A process starts its devices once, so
// the argument chooses one of several programs.

#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "expect.h"
#include "hotloop.h"
#include "hppl_declared.h"

namespace {

std::string reported;
void note(const char *message) { reported = message; }

#define FAILS(call, text)                                \
  do {                                                   \
    reported.clear();                                    \
    hl_set_error_handler(note);                          \
    call;                                                \
    hl_set_error_handler(nullptr);                       \
    EXPECT(reported.find(text) != std::string::npos);    \
  } while (0)

size_t property(int device, int which) {
  size_t value = 0;
  EXPECT(hotloop_device_property(device, which, &value) == HOTLOOP_STATUS_OK);
  return value;
}

bool on_gpu() { return property(0, HOTLOOP_PROPERTY_COMPUTE_CAPABILITY) > 0; }
size_t live() { return property(0, HOTLOOP_PROPERTY_LIVE_MEMORY) + property(1, HOTLOOP_PROPERTY_LIVE_MEMORY); }

template <typename Body>
void in_worker(int device, Body body) {
  std::thread([=] { hl_init(device), body(); }).join();
}

// Keeps streams busy for some tens of milliseconds at least, and tells when that is over.
struct Load {
  static constexpr size_t kSize = 64 << 20;
  char *host = static_cast<char *>(hl_malloc_host(kSize)), *device = static_cast<char *>(hl_malloc_device(kSize));
  hl_event_t done;

  Load() { hl_create_event(&done); }
  ~Load() { hl_destroy_event(done), hl_free_mem_device(device), hl_free_mem_host(host); }

  // Only the last copy changes the device's first byte, to `mark`.
  void queue(hl_stream_t stream, char mark = 1) {
    host[0] = mark;
    for (int copy = on_gpu() ? 40 : 12; copy > 0; copy--) hl_memcpy_async(device + 8, host + 8, kSize - 8, stream);
    hl_memcpy_async(device, host, 1, stream);
    hl_stream_record_event(stream, done);
  }
  bool is_over() { return hl_cuda_event_is_ready(done); }
};

void starting() {
  int wrong[] = {0, 2}, ids[] = {1, 1}, other[] = {0};
  EXPECT(hl_get_device_count() == 0);
  hl_fini();
  FAILS(hl_init(0), "hl_init: no device has been started");
  FAILS(hl_specify_devices_start(wrong, 2), "no device 2 among 2");
  EXPECT(hl_get_device_count() == 0);
  hl_specify_devices_start(ids, 2);
  EXPECT(hl_get_device_count() == 1 && hl_get_device() == 1);
  FAILS(hl_start(), "hl_start: device 0 has not been started");
  hl_specify_devices_start(other, 1);
  EXPECT(hl_get_device_count() == 1 && hl_get_device() == 1);
  FAILS(hl_set_device(0), "device 0 has not been started");
  EXPECT(hl_get_device() == 1);
  std::puts("finished");
}

void restarting() {
  int ids[] = {1, 0};
  hl_specify_devices_start(ids, 2);
  EXPECT(hl_get_device() == 1);
  hl_start();
  EXPECT(hl_get_device() == 0);
  hl_set_device(1);
  hl_start();
  EXPECT(hl_get_device() == 0);
  std::thread([] {
    hl_start();
    EXPECT(hl_get_device() == 0);
  }).join();
}

double seconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

void sleeping() {
  hl_set_device_flags_block();
  hl_specify_devices_start(nullptr, 0);
  EXPECT(hl_get_device_count() == 2 && hl_get_device() == 0);
  Load load;
  for (bool by_event : {false, true}) {
    load.queue(HPPL_STREAM_1);
    const double wall = seconds(CLOCK_MONOTONIC), busy = seconds(CLOCK_THREAD_CPUTIME_ID);
    by_event ? hl_event_synchronize(load.done) : hl_stream_synchronize(HPPL_STREAM_1);
    EXPECT(seconds(CLOCK_THREAD_CPUTIME_ID) - busy < (seconds(CLOCK_MONOTONIC) - wall) / 2);
  }
}

void workers() {
  hl_start();
  EXPECT(hl_get_device_count() == 2 && hl_get_device() == 0 && hl_get_sync_flag());
  EXPECT((default_stream != nullptr) == on_gpu());
  hl_set_sync_flag(false);
  EXPECT(!g_sync_flag);
  CUstream_st *const stream = default_stream;
  in_worker(1, [=] {
    EXPECT(hl_get_device() == 1 && hl_get_sync_flag() && (default_stream != stream) == on_gpu());
    hl_init(0);
    EXPECT(hl_get_device() == 0 && default_stream == stream);
    hl_fini(), hl_fini(), hl_init(1);
    void *memory = hl_malloc_device(8);
    int owner = 0;
    EXPECT(hotloop_memory_device(memory, &owner) == HOTLOOP_STATUS_OK && owner == 1);
    hl_free_mem_device(memory);
  });
  EXPECT(hl_get_device() == 0 && !hl_get_sync_flag());

  EXPECT(hl_device_can_access_peer(0, 1) && !hl_device_can_access_peer(0, 0));
  hl_device_enable_peer_access(1), hl_device_enable_peer_access(1);
  FAILS(hl_device_enable_peer_access(5), "no device 5");
  hl_profiler_start(), hl_profiler_end();

  int major = 0, minor = 0, patch = 0;
  const bool cuda = hotloop_library_version("CUDA runtime", &major, &minor, &patch) == HOTLOOP_STATUS_OK ||
                    hotloop_library_version("driver", &major, &minor, &patch) == HOTLOOP_STATUS_OK;
  EXPECT(hl_get_cuda_lib_version() == 1000 * major + 10 * minor && cuda == (major >= 12));
}

void copies() {
  hl_start();
  EXPECT(!hl_malloc_device(0) && !hl_malloc_host(0));
  hl_free_mem_device(nullptr), hl_free_mem_host(nullptr), hl_memset_device(nullptr, 0, 0);
  for (auto copy : {hl_memcpy, hl_memcpy_host2device, hl_memcpy_device2host, hl_memcpy_device2device}) copy(nullptr, nullptr, 0);
  hl_memcpy_async(nullptr, nullptr, 0, HPPL_STREAM_END);

  char text[] = "abcdefg", back[8] = "", *pinned = static_cast<char *>(hl_malloc_host(8));
  char *first = static_cast<char *>(hl_malloc_device(8)), *second = static_cast<char *>(hl_malloc_device(8));
  hl_set_device(1);
  char *remote = static_cast<char *>(hl_malloc_device(8));
  hl_set_device(0);
  hl_memcpy_host2device(first, text, 8);
  hl_memset_device(first + 1, 0x100 + '-', 2);
  hl_memcpy_device2device(second, first, 8);
  hl_memcpy_device2host(back, second, 8);
  EXPECT(std::strcmp(back, "a--defg") == 0);
  hl_memcpy(first, text, 8), hl_memcpy(remote, first, 8), hl_memcpy(pinned, remote, 8), hl_memcpy(back, pinned, 8);
  EXPECT(std::strcmp(back, text) == 0);

  // Ordinary host memory may change as soon as the call returns.
  { Load load;
    load.queue(HPPL_STREAM_1);
    hl_memcpy_async(second, text, 8, HPPL_STREAM_1);
    text[0] = '!';
    hl_memcpy(back, second, 8);
    EXPECT(std::strcmp(back, "abcdefg") == 0); }

  FAILS(hl_memcpy(first + 4, text, 5), "hl_memcpy: 5 bytes from offset 4 pass the end");
  FAILS(hl_memcpy_host2device(nullptr, text, 1), "null");
  FAILS(hl_memcpy_async(first, text, 1, HPPL_STREAM_END), "no stream 9");
  for (char *memory : {first, second, remote}) hl_free_mem_device(memory);
  hl_free_mem_host(pinned);
  FAILS(hl_free_mem_device(first), "freed already");
  EXPECT(live() == 0);
}

void ordering() {
  hl_start();
  Load load;
  char seen = 0;
  for (int index = 0; index < HPPL_STREAM_END; index++) {
    const hl_stream_t stream = static_cast<hl_stream_t>(index);
    load.queue(stream, 10 + index);
    EXPECT(hl_get_sync_flag() && !load.is_over());
    hl_memcpy_device2host(&seen, load.device, 1);
    EXPECT(seen == 10 + index);
    // Another thread's wait covers a shared stream, and not one of this thread's.
    load.queue(stream);
    in_worker(0, [=] { hl_stream_synchronize(stream); });
    EXPECT(load.is_over() == (stream <= HPPL_STREAM_4));
    hl_stream_synchronize(stream);
    EXPECT(load.is_over());
  }
  load.queue(HPPL_THREAD_STREAM_2, 5);
  hl_memset_device(load.device, 6, 1);
  hl_memcpy(&seen, load.device, 1);
  EXPECT(seen == 6);

  void *memory = hl_malloc_device(8);
  load.queue(HPPL_STREAM_2);
  hl_free_mem_device(memory);
  EXPECT(load.is_over());
  // The work of a thread that exits without hl_fini still runs.
  in_worker(0, [&] { load.queue(HPPL_THREAD_STREAM_1, 7); });
  hl_device_synchronize();
  EXPECT(load.is_over());
}

void events() {
  hl_start();
  Load load;
  hl_event_t start, end;
  hl_create_event(&start), hl_create_event(&end);
  EXPECT(hl_cuda_event_is_ready(start));
  const double before = seconds(CLOCK_MONOTONIC);
  hl_stream_record_event(HPPL_STREAM_1, start);
  load.queue(HPPL_STREAM_1, 3);
  hl_stream_wait_event(HPPL_THREAD_STREAM_1, load.done);
  hl_memcpy_async(load.host + 1, load.device, 1, HPPL_THREAD_STREAM_1);
  hl_stream_record_event(HPPL_THREAD_STREAM_1, end);
  EXPECT(!hl_cuda_event_is_ready(end));
  hl_event_synchronize(end);
  EXPECT(hl_cuda_event_is_ready(end) && load.host[1] == 3);
  const float milliseconds = hl_event_elapsed_time(start, end);
  EXPECT(milliseconds > 1 && milliseconds < 1050 * (seconds(CLOCK_MONOTONIC) - before));
  hl_destroy_event(start), hl_destroy_event(end);
  FAILS(hl_event_synchronize(end), "is no event");
}

std::vector<real> draw(size_t count) {
  std::vector<real> numbers(count);
  real *memory = static_cast<real *>(hl_malloc_device(count * sizeof(real)));
  hl_rand(memory, count);
  hl_memcpy_async(numbers.data(), memory, count * sizeof(real), HPPL_STREAM_DEFAULT);
  hl_stream_synchronize(HPPL_STREAM_DEFAULT);
  hl_free_mem_device(memory);
  return numbers;
}

void random_numbers() {
  hl_start();
  std::vector<real> unseeded;
  in_worker(0, [&] { unseeded = draw(8); });
  EXPECT(draw(8) != unseeded);
  hl_srand(42);
  const std::vector<real> first = draw(10001), next = draw(10001);
  double sum = 0;
  for (real number : first) {
    EXPECT(number > 0 && number <= 1);
    sum += number;
  }
  EXPECT(sum > 4850 && sum < 5150 && next != first);
  hl_srand(42);
  EXPECT(draw(10001) == first);
  in_worker(0, [&] { hl_srand(1), draw(5); });
  hl_init(1);
  EXPECT(draw(10001) == next);

  Load load;
  for (bool sync : {true, false}) {
    hl_set_sync_flag(sync);
    load.queue(HPPL_STREAM_DEFAULT);
    hl_rand(reinterpret_cast<real *>(load.device), 2);
    EXPECT(load.is_over() == sync);
  }
}

std::vector<real> churn(int seed) {
  hl_init(seed % 2), hl_srand(seed), hl_set_sync_flag(seed < 4);
  hl_event_t event;
  hl_create_event(&event);
  std::vector<real> results;
  real *host = static_cast<real *>(hl_malloc_host(sizeof(real)));
  for (size_t round = 0; round < 1000; round++) {
    real *memory = static_cast<real *>(hl_malloc_device((round + 1) * sizeof(real)));
    hl_rand(memory, round + 1);
    hl_stream_record_event(HPPL_STREAM_DEFAULT, event);
    hl_stream_wait_event(HPPL_THREAD_STREAM_1, event);
    hl_memcpy_async(host, memory + round, sizeof(real), HPPL_THREAD_STREAM_1);
    hl_free_mem_device(memory);
    results.push_back(*host);
  }
  hl_free_mem_host(host), hl_destroy_event(event);
  return results;
}

void threads() {
  hl_start();
  std::vector<real> together[8];
  std::vector<std::thread> running;
  for (int seed = 0; seed < 8; seed++) running.emplace_back([&, seed] { together[seed] = churn(seed); });
  for (std::thread &thread : running) thread.join();
  for (int seed = 0; seed < 8; seed++) EXPECT(churn(seed) == together[seed]);
  EXPECT(together[0] != together[1] && live() == 0);
}

void errors() {
  hl_start();
  EXPECT(hl_get_device_last_error() == 0 && std::strcmp(hl_get_device_error_string(), "no error") == 0);
  FAILS(EXPECT(!hl_malloc_device(size_t(1) << 50)), "asked for 1.0 PiB");
  in_worker(0, [] { EXPECT(hl_get_device_last_error() == 0); });
  EXPECT(std::strcmp(hl_get_device_error_string(2), "out of memory") == 0);
  EXPECT(hl_get_device_last_error() == 2 && hl_get_device_last_error() == 0);
  FAILS(hl_set_device(7), "device 7");
  EXPECT(std::strstr(hl_get_device_error_string(), "device 7") && hl_get_device_last_error() == 0);

  bool thrown = false;
  hl_set_error_handler([](const char *message) { throw std::runtime_error(message); });
  try { hl_init(7); } catch (const std::runtime_error &) { thrown = true; }
  EXPECT(thrown && draw(1)[0] > 0);
}

void aborting() {
  std::signal(SIGABRT, [](int) { _exit(write(2, "aborted\n", 8) != 8); });
  hl_start();
  hl_set_device(7);
}

// Frees after main has returned.
struct Holder {
  void *device = nullptr, *host = nullptr;
  void fill() { device = hl_malloc_device(8), host = hl_malloc_host(8); }
  ~Holder() { hl_free_mem_device(device), hl_free_mem_host(host); }
} made_before_the_start;

void exiting() {
  hl_start();
  made_before_the_start.fill();
  static Holder made_after_the_start;
  made_after_the_start.fill();
  for (int index = 0; index < 8; index++)
    std::thread([] {
      thread_local Holder held;
      hl_init(0), held.fill(), hl_fini();
    }).join();
  EXPECT(property(0, HOTLOOP_PROPERTY_LIVE_MEMORY) == 16);
  hl_fini();
}

// With the flag left on, the device stands still while the host prepares its next launch.
void profiling() {
  char folder[] = "/tmp/hotloop-XXXXXX";
  EXPECT(mkdtemp(folder) && setenv("HOTLOOP_PROFILE", folder, 1) == 0);
  hl_start();
  {
    Load load;
    hl_profiler_start();
    for (int launch = 0; launch < 4; launch++) {
      load.queue(HPPL_STREAM_DEFAULT);
      if (g_sync_flag) hl_stream_synchronize(HPPL_STREAM_DEFAULT);
      usleep(10000);
    }
    hl_profiler_end();
  }
  for (const char *name : {"/trace.json", "/report.html"}) EXPECT(unlink((std::string(folder) + name).c_str()) == 0);
  EXPECT(rmdir(folder) == 0);
  std::fputs("finished\n", stderr);
}

}  // namespace

int main(int count, char **arguments) {
  const std::map<std::string, void (*)()> programs = {
      {"starting", starting}, {"sleeping", sleeping}, {"workers", workers},       {"copies", copies},
      {"ordering", ordering}, {"events", events},     {"random", random_numbers}, {"threads", threads},
      {"errors", errors},     {"aborting", aborting}, {"exiting", exiting},       {"profiling", profiling},
      {"restarting", restarting}};
  EXPECT(count == 2);
  programs.at(arguments[1])();
}
