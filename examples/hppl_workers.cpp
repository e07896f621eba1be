// Four worker threads estimate pi through HPPL's interface. Each draws points on its device, and counts
// one batch on the host while the device draws and downloads the next.
//
// Link with Hotloop::hppl. HOTLOOP_DEVICES=cpu,cpu gives it two devices on any machine.

#include <cmath>
#include <cstdio>
#include <future>
#include <vector>

#include "hl_cuda.h"

namespace {

constexpr int kWorkers = 4, kBatches = 16;
constexpr size_t kPoints = 1 << 16, kBytes = 2 * kPoints * sizeof(real);

struct Batch {
  real *device = static_cast<real *>(hl_malloc_device(kBytes));
  real *host = static_cast<real *>(hl_malloc_host(kBytes));
  hl_event_t drawn, arrived;

  Batch() {
    hl_create_event(&drawn);
    hl_create_event(&arrived);
  }

  ~Batch() {
    hl_destroy_event(drawn);
    hl_destroy_event(arrived);
    hl_free_mem_host(host);
    hl_free_mem_device(device);
  }

  void begin() {
    hl_rand(device, 2 * kPoints);
    hl_stream_record_event(HPPL_STREAM_DEFAULT, drawn);
    hl_stream_wait_event(HPPL_THREAD_STREAM_1, drawn);
    hl_memcpy_async(host, device, kBytes, HPPL_THREAD_STREAM_1);
    hl_stream_record_event(HPPL_THREAD_STREAM_1, arrived);
  }

  size_t count_inside_circle() const {
    hl_event_synchronize(arrived);
    size_t inside = 0;
    for (const real *point = host; point < host + 2 * kPoints; point += 2)
      inside += point[0] * point[0] + point[1] * point[1] <= 1;
    return inside;
  }
};

double estimate(int worker) {
  hl_init(worker % hl_get_device_count());
  hl_srand(worker);
  hl_set_sync_flag(false);

  Batch batches[2];
  size_t inside = 0;
  batches[0].begin();
  for (int index = 0; index < kBatches; index++) {
    if (index + 1 < kBatches) batches[(index + 1) % 2].begin();
    inside += batches[index % 2].count_inside_circle();
  }
  return 4.0 * inside / (kBatches * kPoints);
}

}  // namespace

int main() {
  hl_start();
  std::vector<std::future<double>> workers;
  for (int worker = 0; worker < kWorkers; worker++) workers.push_back(std::async(std::launch::async, estimate, worker));

  double pi = 0;
  for (auto &worker : workers) pi += worker.get() / kWorkers;
  std::printf("%d workers on %d device(s): pi is about %.4f\n", kWorkers, hl_get_device_count(), pi);
  return std::abs(pi - M_PI) < 0.01 ? 0 : 1;
}
