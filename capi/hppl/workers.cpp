// Started devices, workers and their streams.

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "shim.h"

using namespace hppl;

__thread bool g_sync_flag = true;
__thread cudaStream_t default_stream = nullptr;

namespace {

constexpr int kShared = HPPL_THREAD_STREAM_1;

// The nine streams of one device, each made at first use.
using Streams = std::array<hotloop_stream *, HPPL_STREAM_END>;

struct Process {
  std::mutex mutex;
  std::vector<int> started;
  bool sleep_while_waiting = false;
  std::map<int, Streams> shared;
  std::map<int, hotloop_stream *> idle;
};

// Never destroyed, since static destructors and other threads may call in during exit.
Process &process() {
  static Process *const state = new Process;
  return *state;
}

struct Worker {
  int device = 0;
  std::map<int, Streams> streams;
};

__thread Worker *worker = nullptr;
std::atomic<bool> exiting(false);

void end_worker(void *) {
  for (auto &device : worker->streams)
    for (int which = kShared; which < HPPL_STREAM_END; which++)
      if (device.second[which]) hotloop_stream_destroy(device.second[which]);
  delete worker;
  worker = nullptr;
  default_stream = nullptr;
  hotloop_worker_unbind();
}

// A key's destructor, unlike a thread_local's, leaves the main thread a worker for static destructors.
pthread_key_t exit_key() {
  static const pthread_key_t key = [] {
    pthread_key_t made;
    if (pthread_key_create(&made, end_worker) != 0) throw Failure{kOutOfMemory, "no thread key is left"};
    return made;
  }();
  return key;
}

hotloop_stream *stream_on(int device, int which) {
  hotloop_stream *&own = worker->streams[device][which];
  if (own) return own;
  const uint32_t flags = HOTLOOP_STREAM_RAW | HOTLOOP_STREAM_BLOCKING;
  if (which >= kShared) {
    check(hotloop_stream_create(device, flags, &own));
    return own;
  }
  std::lock_guard<std::mutex> lock(process().mutex);
  hotloop_stream *&shared = process().shared[device][which];
  if (!shared) check(hotloop_stream_create(device, flags, &shared));
  return own = shared;
}

void select(int device) {
  if (worker) {
    check(hotloop_worker_set_device(device));
  } else {
    check(hotloop_worker_bind(device));
    const pthread_key_t key = exit_key();
    pthread_setspecific(key, worker = new Worker);
  }
  worker->device = device;
  void *native = nullptr;
  check(hotloop_stream_native(stream_on(device, HPPL_STREAM_DEFAULT), &native));
  default_stream = static_cast<cudaStream_t>(native);
}

std::vector<int> started_devices() {
  std::lock_guard<std::mutex> lock(process().mutex);
  return process().started;
}

bool holds(const std::vector<int> &ids, int id) { return std::find(ids.begin(), ids.end(), id) != ids.end(); }

void select_started(int device) {
  const std::vector<int> started = started_devices();
  if (started.empty()) throw Failure{kInvalidDevice, "no device has been started: call hl_start first"};
  if (!holds(started, device))
    throw Failure{kInvalidDevice, "device " + std::to_string(device) + " has not been started"};
  select(device);
}

std::vector<int> devices_to_start(const int *ids, int count) {
  int available = 0;
  check(hotloop_device_count(&available));
  if (!ids) count = available;
  if (count < 1) throw Failure{kInvalidValue, "cannot start " + std::to_string(count) + " devices"};
  std::vector<int> chosen;
  for (int index = 0; index < count; index++) {
    const int id = ids ? ids[index] : index;
    if (id < 0 || id >= available)
      throw Failure{kInvalidDevice, "there is no device " + std::to_string(id) + " among " + std::to_string(available)};
    if (holds(chosen, id)) std::fprintf(stderr, "hotloop: warning: device %d is listed twice; skipping the repeat\n", id);
    else chosen.push_back(id);
  }
  return chosen;
}

void start(const int *ids, int count) {
  std::unique_lock<std::mutex> lock(process().mutex);
  if (!process().started.empty()) return;
  const std::vector<int> chosen = devices_to_start(ids, count);
  for (int device : chosen) {
    if (process().sleep_while_waiting) check(hotloop_device_sleep_while_waiting(device));
    // Opens the device, so that a broken one fails here and not in some worker.
    check(hotloop_device_synchronize(device));
  }
  process().started = chosen;
  lock.unlock();
  select(chosen.front());
}

}  // namespace

int hppl::current_device() {
  if (!worker) select(hl_get_device());
  return worker->device;
}

hotloop_stream *hppl::stream_at(hl_stream_t which) {
  const int index = static_cast<int>(which);
  if (index < 0 || index >= HPPL_STREAM_END)
    throw Failure{kInvalidValue, "there is no stream " + std::to_string(index)};
  return stream_on(current_device(), index);
}

hotloop_stream *hppl::idle_stream(int device) {
  std::lock_guard<std::mutex> lock(process().mutex);
  hotloop_stream *&stream = process().idle[device];
  if (!stream) {
    check(hotloop_stream_create(device, HOTLOOP_STREAM_RAW, &stream));
    // The driver has started by now, so this runs before it takes itself apart.
    std::atexit([] { exiting = true; });
  }
  return stream;
}

bool hppl::is_exiting() { return exiting; }

void hl_start() {
  guarded(__func__, [] {
    start(nullptr, 0);
    select_started(0);
  });
}

void hl_specify_devices_start(int *ids, int count) {
  guarded(__func__, [=] { start(ids, count); });
}

int hl_get_device_count() { return static_cast<int>(started_devices().size()); }

void hl_set_device_flags_block() {
  std::lock_guard<std::mutex> lock(process().mutex);
  process().sleep_while_waiting = true;
}

void hl_init(int device) {
  guarded(__func__, [=] { select_started(device); });
}

void hl_fini() {
  if (!worker) return;
  pthread_setspecific(exit_key(), nullptr);
  end_worker(nullptr);
}

void hl_set_device(int device) {
  guarded(__func__, [=] { select_started(device); });
}

int hl_get_device() {
  if (worker) return worker->device;
  const std::vector<int> started = started_devices();
  return started.empty() ? 0 : started.front();
}

void hl_set_sync_flag(bool on) { g_sync_flag = on; }

bool hl_get_sync_flag() { return g_sync_flag; }
