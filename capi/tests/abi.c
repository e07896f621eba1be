// The C ABI, from C. It needs a table of two devices.

#include <pthread.h>
#include <string.h>

#include "expect.h"
#include "hotloop.h"

#define OK(call)                                                     \
  do {                                                               \
    hotloop_status status = (call);                                  \
    if (status) fprintf(stderr, "%s\n", hotloop_last_error());       \
    EXPECT(status == HOTLOOP_STATUS_OK && #call);                    \
  } while (0)
#define FAILS(call, status, text) EXPECT((call) == HOTLOOP_STATUS_##status && is_error_of(#call, hotloop_last_error(), text))
#define REFUSED(call, text) FAILS(call, INVALID, text)

enum { MIB = 1 << 20 };
static hotloop_stream *first, *beside, *second;

static size_t property(int32_t which) {
  size_t value;
  OK(hotloop_device_property(0, which, &value));
  return value;
}

static void devices_describe_themselves(void) {
  const char *name, *backend, *path;
  int32_t count, major, minor, patch;
  void *native;
  OK(hotloop_device_count(&count));
  EXPECT(count == 2);
  OK(hotloop_device_name(1, &name));
  OK(hotloop_device_backend(0, &backend));
  const bool gpu = strcmp(backend, "CUDA") == 0;
  EXPECT(*name && (gpu || strcmp(backend, "CPU") == 0));
  EXPECT((property(HOTLOOP_PROPERTY_COMPUTE_CAPABILITY) > 0) == gpu);
  EXPECT((property(HOTLOOP_PROPERTY_MAX_SHARED_MEMORY) >= 48 << 10) == gpu);
  EXPECT(property(HOTLOOP_PROPERTY_FREE_MEMORY) <= property(HOTLOOP_PROPERTY_TOTAL_MEMORY));
  OK(hotloop_stream_native(first, &native));
  EXPECT((native != NULL) == gpu);
  if (hotloop_gpu_count(&count) == HOTLOOP_STATUS_OK) {
    OK(hotloop_library_version("Driver", &major, &minor, &patch));
    OK(hotloop_library_path("driver", &path));
    EXPECT(count > 0 && major >= 12 && path[0] == '/');
  } else {
    EXPECT(!gpu && strstr(hotloop_last_error(), "NVIDIA driver"));
  }
  OK(hotloop_doctor());
  REFUSED(hotloop_library_version("blas", &major, &minor, &patch), "cuBLASLt");
  REFUSED(hotloop_library_path(NULL, &path), "null");
  REFUSED(hotloop_device_name(2, &name), "no device 2");
  REFUSED(hotloop_device_synchronize(-1), "no device -1");
  REFUSED(hotloop_device_property(0, 999, &(size_t){0}), "no device property 999");
}

static void bad_handles_give_a_status(void) {
  hotloop_stream *ended;
  hotloop_event *event, *stale;
  bool ready;
  OK(hotloop_stream_create(0, 0, &ended));
  OK(hotloop_event_create(0, false, &stale));
  OK(hotloop_stream_destroy(ended));
  OK(hotloop_event_destroy(stale));
  OK(hotloop_event_create(0, false, &event));
  REFUSED(hotloop_stream_synchronize(NULL), "stream is null");
  REFUSED(hotloop_stream_synchronize(ended), "is no stream");
  REFUSED(hotloop_stream_destroy(ended), "is no stream");
  REFUSED(hotloop_stream_destroy((hotloop_stream *)event), "is no stream");
  REFUSED(hotloop_stream_record(first, stale), "is no event");
  REFUSED(hotloop_event_is_ready((hotloop_event *)first, &ready), "is no event");
  REFUSED(hotloop_event_synchronize((hotloop_event *)&ready), "is no event");
  REFUSED(hotloop_event_is_ready(event, NULL), "result is null");
  REFUSED(hotloop_event_elapsed_ms(event, event, &(double){0}), "no timing");
  REFUSED(hotloop_stream_create(0, 8, &ended), "not a stream flag");
  OK(hotloop_event_destroy(event));
}

static void bad_pointers_are_refused(void) {
  char bytes[32] = {0};
  void *here, *there, *host;
  int32_t owner;
  OK(hotloop_allocate(first, 16, &here));
  OK(hotloop_allocate(second, 16, &there));
  OK(hotloop_host_allocate(0, 8, &host));
  OK(hotloop_memory_device((char *)there + 15, &owner));
  EXPECT(owner == 1);
  REFUSED(hotloop_upload(first, there, bytes, 16), "belongs to device 1");
  REFUSED(hotloop_free(first, there), "belongs to device 1");
  REFUSED(hotloop_upload(first, (char *)here + 8, bytes, 9), "pass the end of an allocation of 16");
  REFUSED(hotloop_download(first, host, here, 9), "allocation of 8");
  REFUSED(hotloop_download(first, there, here, 8), "not of the host");
  REFUSED(hotloop_download(first, NULL, here, 8), "null");
  REFUSED(hotloop_copy(first, here, bytes, 8), "not device memory");
  REFUSED(hotloop_copy(first, here, (char *)here + 4, 8), "overlap");
  REFUSED(hotloop_fill(first, here, SIZE_MAX / 2, bytes, 4), "cannot exist");
  REFUSED(hotloop_fill_uniform(first, here, 5), "pass the end");
  REFUSED(hotloop_free(first, (char *)here + 1), "not the start");
  REFUSED(hotloop_free(first, host), "hotloop_host_free");
  REFUSED(hotloop_host_free(here), "hotloop_free");
  OK(hotloop_upload(first, NULL, NULL, 0));
  OK(hotloop_free(first, NULL));
  OK(hotloop_free(first, here));
  OK(hotloop_free(second, there));
  OK(hotloop_host_free(host));
  REFUSED(hotloop_free(first, here), "freed already");
  REFUSED(hotloop_fill(first, here, 1, bytes, 1), "was freed");
}

static void data_crosses_streams_and_devices_in_order(void) {
  enum { COUNT = 4 * MIB };
  const uint64_t value = 0x0102030405060708, last = 9;
  void *source, *target, *host;
  hotloop_event *start, *end;
  double milliseconds;
  bool idle;
  OK(hotloop_event_create(1, true, &start));
  OK(hotloop_event_create(1, true, &end));
  OK(hotloop_allocate(first, 8 * COUNT, &source));
  OK(hotloop_allocate(second, 8 * COUNT, &target));
  OK(hotloop_host_allocate(1, 8 * COUNT, &host));
  OK(hotloop_stream_record(second, start));
  OK(hotloop_fill(first, source, COUNT, &value, 8));
  OK(hotloop_upload(beside, (uint64_t *)source + COUNT - 1, &last, 8));
  OK(hotloop_copy(second, target, source, 8 * COUNT));
  OK(hotloop_free(first, source));
  OK(hotloop_download(second, host, target, 8 * COUNT));
  OK(hotloop_stream_record(second, end));
  OK(hotloop_stream_wait(beside, end));
  OK(hotloop_stream_synchronize(beside));
  for (size_t index = 0; index < COUNT; index++) EXPECT(((uint64_t *)host)[index] == (index + 1 < COUNT ? value : last));
  OK(hotloop_stream_is_idle(beside, &idle));
  OK(hotloop_event_elapsed_ms(start, end, &milliseconds));
  EXPECT(idle && milliseconds > 0);
  OK(hotloop_free(second, target));
  OK(hotloop_host_free(host));
  OK(hotloop_event_destroy(start));
  OK(hotloop_event_destroy(end));
}

static void memory_is_counted_and_capped(void) {
  void *memory, *more = NULL;
  bool fits;
  EXPECT(property(HOTLOOP_PROPERTY_LIVE_MEMORY) == 0 && property(HOTLOOP_PROPERTY_MEMORY_LIMIT) == SIZE_MAX);
  OK(hotloop_memory_reset_peak(0));
  OK(hotloop_memory_set_limit(0, 3 * MIB));
  OK(hotloop_allocate(first, 2 * MIB, &memory));
  OK(hotloop_memory_can_allocate(0, 2 * MIB, &fits));
  FAILS(hotloop_allocate(first, 2 * MIB, &more), OUT_OF_MEMORY, "limit of 3.0 MiB");
  EXPECT(!fits && !more && property(HOTLOOP_PROPERTY_LIVE_MEMORY) == 2 * MIB);
  OK(hotloop_free(first, memory));
  OK(hotloop_memory_set_limit(0, SIZE_MAX));
  FAILS(hotloop_allocate(first, SIZE_MAX / 4, &more), OUT_OF_MEMORY, "asked for 4.0 EiB");
  OK(hotloop_memory_release_cached(0));
  EXPECT(property(HOTLOOP_PROPERTY_RESERVED_MEMORY) == 0 && property(HOTLOOP_PROPERTY_PEAK_MEMORY) == 2 * MIB);
}

static void large_matmuls_are_offloaded(void) {
  enum { M = 33, K = 32, N = 40 };
  static float left[M * K], right[K * N], product[M * N];
  bool can, worthwhile;
  for (int index = 0; index < M * K; index++) left[index] = index / K;
  for (int index = 0; index < K * N; index++) right[index] = index % N;
  OK(hotloop_offload_can_run(1, 31, K, N, &can));
  OK(hotloop_offload_is_worthwhile(1, 31, K, N, &worthwhile));
  EXPECT(can && !worthwhile);
  OK(hotloop_offload_is_worthwhile(1, M, K, N, &worthwhile));
  OK(hotloop_offload_matmul(1, M, K, N, left, right, product));
  for (int index = 0; index < M * N; index++) EXPECT(worthwhile && product[index] == K * (index / N) * (index % N));
  REFUSED(hotloop_offload_matmul(1, M, K, N, left, NULL, product), "32 x 40 is null");
  REFUSED(hotloop_offload_matmul(1, SIZE_MAX, K, N, left, right, product), "cannot exist");
}

static void keep(int32_t level, const char *message, void *context) { snprintf(context, 100, "%d %s", level, message); }

static void *a_new_thread_has_state_of_its_own(void *unused) {
  char logged[100] = "", expected[100];
  uint64_t seed, offset;
  int32_t device;
  bool sync;
  EXPECT(*hotloop_last_error() == 0);
  OK(hotloop_worker_device(&device));
  OK(hotloop_worker_sync_flag(&sync));
  EXPECT(device == 0 && sync);
  OK(hotloop_set_logger(3, keep, logged));
  OK(hotloop_worker_generator(&seed, &offset));
  OK(hotloop_set_logger(2, NULL, NULL));
  snprintf(expected, sizeof expected, "3 this worker has no seed; using %llu", (unsigned long long)seed);
  EXPECT(strcmp(logged, expected) == 0 && offset == 0);
  OK(hotloop_worker_bind(1));
  return unused;
}

static void workers_keep_their_own_state(void) {
  float drawn[6], again[2];
  uint64_t seed, offset;
  int32_t device;
  pthread_t thread;
  void *memory;
  OK(hotloop_worker_bind(0));
  OK(hotloop_worker_set_device(1));
  OK(hotloop_worker_set_sync_flag(false));
  OK(hotloop_worker_set_generator(7, 0));
  OK(hotloop_allocate(second, sizeof drawn, &memory));
  OK(hotloop_fill_uniform(second, memory, 6));
  OK(hotloop_download(second, drawn, memory, sizeof drawn));
  EXPECT(pthread_create(&thread, NULL, a_new_thread_has_state_of_its_own, NULL) == 0 && pthread_join(thread, NULL) == 0);
  OK(hotloop_worker_generator(&seed, &offset));
  OK(hotloop_worker_device(&device));
  EXPECT(seed == 7 && offset == 6 && device == 1);
  OK(hotloop_worker_set_generator(7, 3));
  OK(hotloop_fill_uniform(second, memory, 2));
  OK(hotloop_download(second, again, memory, sizeof again));
  EXPECT(again[0] == drawn[3] && again[1] == drawn[4] && drawn[3] != drawn[4]);
  OK(hotloop_free(second, memory));
  OK(hotloop_worker_unbind());
  OK(hotloop_worker_device(&device));
  EXPECT(device == 0);
}

static void a_profile_takes_its_steps(void) {
  void *memory = NULL;
  const char *table = NULL;
  const float value = 1.5f;
  OK(hotloop_allocate(first, 4096, &memory));
  EXPECT(hotloop_profile_stop(NULL) == HOTLOOP_STATUS_INVALID);
  EXPECT(hotloop_profile_start("/dev/null/profile", 0, 0) == HOTLOOP_STATUS_IO);
  OK(hotloop_profile_start(NULL, 2, 3));
  EXPECT(hotloop_profile_start(NULL, 0, 0) == HOTLOOP_STATUS_INVALID);
  for (int step = 0; step < 8; step++) {
    OK(hotloop_profile_push("step"));
    OK(hotloop_profile_push_wait(HOTLOOP_CAUSE_DATA));
    OK(hotloop_profile_pop());
    OK(hotloop_fill(first, memory, 1024, &value, sizeof value));
    OK(hotloop_profile_pop());
    OK(hotloop_profile_step());
  }
  EXPECT(hotloop_profile_pop() == HOTLOOP_STATUS_INVALID && hotloop_profile_push(NULL) == HOTLOOP_STATUS_INVALID);
  EXPECT(hotloop_profile_push_wait(99) == HOTLOOP_STATUS_INVALID);
  OK(hotloop_profile_stop(&table));
  EXPECT(strstr(table, "Profile of 3 steps") && strstr(table, "fill") && strstr(table, "4.0 KiB"));
  OK(hotloop_free(first, memory));
}

int main(void) {
  OK(hotloop_stream_create(0, 0, &first));
  OK(hotloop_stream_create(0, HOTLOOP_STREAM_BLOCKING, &beside));
  OK(hotloop_stream_create(1, 0, &second));
  devices_describe_themselves();
  bad_handles_give_a_status();
  bad_pointers_are_refused();
  data_crosses_streams_and_devices_in_order();
  memory_is_counted_and_capped();
  workers_keep_their_own_state();
  large_matmuls_are_offloaded();
  a_profile_takes_its_steps();
  return 0;
}
