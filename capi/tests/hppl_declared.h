// HPPL's interface as a program built against the original headers sees it. The tests use this and not
// the shim's headers, so that they link only if the symbols are the same.

#include <cstddef>

typedef float real;
typedef struct _hl_event_st *hl_event_t;
typedef enum {
  HPPL_STREAM_DEFAULT = 0, HPPL_STREAM_1, HPPL_STREAM_2, HPPL_STREAM_3, HPPL_STREAM_4,
  HPPL_THREAD_STREAM_1, HPPL_THREAD_STREAM_2, HPPL_THREAD_STREAM_3, HPPL_THREAD_STREAM_4, HPPL_STREAM_END
} hl_stream_t;

extern __thread bool g_sync_flag;
extern __thread struct CUstream_st *default_stream;

void hl_start(), hl_specify_devices_start(int *, int), hl_set_device_flags_block();
void hl_init(int), hl_fini(), hl_set_device(int), hl_set_sync_flag(bool), hl_device_enable_peer_access(int);
int hl_get_device_count(), hl_get_device(), hl_get_device_last_error(), hl_get_cuda_lib_version();
bool hl_get_sync_flag(), hl_device_can_access_peer(int, int), hl_cuda_event_is_ready(hl_event_t);
void *hl_malloc_device(size_t), *hl_malloc_host(size_t), hl_free_mem_device(void *), hl_free_mem_host(void *);
void hl_memcpy(void *, void *, size_t), hl_memcpy_device2device(void *, void *, size_t);
void hl_memcpy_host2device(void *, void *, size_t), hl_memcpy_device2host(void *, void *, size_t);
void hl_memset_device(void *, int, size_t), hl_memcpy_async(void *, void *, size_t, hl_stream_t);
void hl_stream_synchronize(hl_stream_t), hl_device_synchronize(), hl_rand(real *, size_t), hl_srand(unsigned);
void hl_create_event(hl_event_t *), hl_destroy_event(hl_event_t), hl_event_synchronize(hl_event_t);
void hl_stream_record_event(hl_stream_t, hl_event_t), hl_stream_wait_event(hl_stream_t, hl_event_t);
float hl_event_elapsed_time(hl_event_t, hl_event_t);
const char *hl_get_device_error_string(), *hl_get_device_error_string(size_t);
void hl_profiler_start(), hl_profiler_end();

// The shim's own addition.
void hl_set_error_handler(void (*)(const char *));
