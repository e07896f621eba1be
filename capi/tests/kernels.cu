// A program's own kernels, built by nvcc, beside the shim. It needs a GPU.

#include <unistd.h>

#include <cstring>
#include <regex>
#include <vector>

#include "expect.h"
#include "hl_base.h"
#include "hotloop.h"

namespace {

std::string reported;

// Slow, so that work which did not wait for it would see the old values.
__global__ void add_late(real *values, real amount) {
  for (long long start = clock64(); clock64() - start < 50000000;) {}
  values[threadIdx.x] += amount;
}

}  // namespace

int main() {
  const int count = 256, size = count * sizeof(real);
  hl_start();
  real *device = static_cast<real *>(hl_malloc_device(size)), *host = static_cast<real *>(hl_malloc_host(size));
  std::vector<real> drawn(count), seen(count);
  hl_srand(1), hl_rand(device, count), hl_memcpy(drawn.data(), device, size);

  // In stream order: the shim's kernel, the program's, and the shim's copy.
  hl_set_sync_flag(false);
  hl_memset_device(device, 0, size), hl_srand(1), hl_rand(device, count);
  add_late<<<1, count, 0, STREAM_DEFAULT>>>(device, 1);
  CHECK_SYNC("does not wait");
  EXPECT(cudaStreamQuery(STREAM_DEFAULT) == cudaErrorNotReady);
  hl_memcpy_async(host, device, size, HPPL_STREAM_DEFAULT);
  hl_stream_synchronize(HPPL_STREAM_DEFAULT);
  for (int index = 0; index < count; index++) EXPECT(host[index] == drawn[index] + 1);

  // The streams synchronize with the legacy one, in both directions.
  hl_memset_device(device, 0, size);
  add_late<<<1, count>>>(device, 2);
  hl_memcpy_async(host, device, size, HPPL_THREAD_STREAM_1);
  add_late<<<1, count, 0, STREAM_DEFAULT>>>(device, 0);
  EXPECT(cudaMemcpy(seen.data(), device, size, cudaMemcpyDeviceToHost) == cudaSuccess);
  EXPECT(cudaStreamQuery(STREAM_DEFAULT) == cudaSuccess && host[9] == 2 && seen[9] == 2);

  // Host memory is pinned, and memory from CUDA's own allocator is accepted.
  cudaPointerAttributes attributes;
  EXPECT(cudaPointerGetAttributes(&attributes, host) == cudaSuccess && attributes.type == cudaMemoryTypeHost);
  real *foreign = nullptr;
  EXPECT(cudaMalloc(&foreign, size) == cudaSuccess);
  hl_srand(1), hl_rand(foreign, count), hl_memcpy(device, foreign, size), hl_memcpy(seen.data(), device, size);
  EXPECT(seen == drawn);

  hl_set_sync_flag(true);
  hl_set_error_handler([](const char *message) { reported = message; });
  const char *table = nullptr;
  EXPECT(hotloop_profile_start(nullptr, 0, 0) == HOTLOOP_STATUS_OK);
  for (int launch = 0; launch < 3; launch++) {
    add_late<<<1, count, 0, STREAM_DEFAULT>>>(device, 1);
    CHECK_SYNC("good");
    usleep(5000);
  }
  EXPECT(hotloop_profile_stop(&table) == HOTLOOP_STATUS_OK);
  std::puts(table);
  EXPECT(std::regex_search(table, std::regex(" 3 .*add_late\n[^]*cause\n.*the sync flag")));
  EXPECT(cudaStreamQuery(STREAM_DEFAULT) == cudaSuccess && reported.empty());

  add_late<<<1, 4096, 0, STREAM_DEFAULT>>>(device, 1);
  CHECK_SYNC("too many threads");
  std::puts(reported.c_str());
  EXPECT(reported.find("too many threads: CUDA error: invalid") == 0 && hl_get_device_last_error() != 0);
  add_late<<<1, 4096, 0, STREAM_DEFAULT>>>(device, 1);
  EXPECT(hl_get_device_last_error() != 0 && hl_get_device_last_error() == 0);

  // Last, since it ruins the context.
  add_late<<<1, count, 0, STREAM_DEFAULT>>>(nullptr, 1);
  CHECK_SYNC("null pointer");
  std::puts(reported.c_str());
  EXPECT(reported.find("null pointer") == 0 && reported.find("ILLEGAL_ADDRESS") != std::string::npos);
}
