// The HPPL device interface, on Hotloop. Link with Hotloop::hppl.
//
// A failure prints its cause and aborts, unless hl_set_error_handler has installed a handler.

#ifndef HL_CUDA_H_
#define HL_CUDA_H_

#include "hl_base.h"

typedef struct _hl_event_st *hl_event_t;

// Starts every device, unless some have been started. Each call makes the caller a worker on device 0, and fails
// if that is not among them.
void hl_start();
// Starts the listed devices (null: all), and makes the caller a worker on the first. Later starts do nothing.
void hl_specify_devices_start(int *ids, int count);
// How many devices have been started.
int hl_get_device_count();
// Before a start: makes host waits sleep, where they would spin.
void hl_set_device_flags_block();

// Makes the thread a worker on a started device. On a worker, it only selects the device.
void hl_init(int device);
// Ends the worker. A thread's exit does that too.
void hl_fini();
// Selects a started device for the thread.
void hl_set_device(int device);
// The thread's device.
int hl_get_device();
// With the thread's flag on, as it is at first, each kernel is waited for and checked.
void hl_set_sync_flag(bool on);
// The thread's sync flag.
bool hl_get_sync_flag();

// Whether kernels on `device` can be given the memory of another, `peer`.
bool hl_device_can_access_peer(int device, int peer);
// Lets kernels on the thread's device use the memory of `peer`.
void hl_device_enable_peer_access(int peer);

// Memory on the thread's device, not zeroed. Size 0 gives null.
void *hl_malloc_device(size_t size);
// Waits for the device, and frees. Null is harmless.
void hl_free_mem_device(void *memory);
// Pinned host memory. Size 0 gives null.
void *hl_malloc_host(size_t size);
// Waits for the devices, and frees. Null is harmless.
void hl_free_mem_host(void *memory);

// These five come after all earlier work on the device, and have finished on return.
void hl_memcpy(void *to, void *from, size_t size);
void hl_memcpy_host2device(void *to, void *from, size_t size);
void hl_memcpy_device2host(void *to, void *from, size_t size);
void hl_memcpy_device2device(void *to, void *from, size_t size);
void hl_memset_device(void *to, int byte, size_t size);

// Queues a copy in any direction, whatever the sync flag is.
void hl_memcpy_async(void *to, void *from, size_t size, hl_stream_t stream);
// Waits for one stream of the thread's device.
void hl_stream_synchronize(hl_stream_t stream);
// Waits for all streams of the thread's device.
void hl_device_synchronize();

// Fills device memory, on stream 0, with the thread's next numbers, uniform in (0, 1].
void hl_rand(real *to, size_t count);
// Restarts the thread's sequence.
void hl_srand(unsigned int seed);

// An event, with timing, for the thread's device.
void hl_create_event(hl_event_t *event);
// Ends an event.
void hl_destroy_event(hl_event_t event);
// Records the event after the stream's work so far.
void hl_stream_record_event(hl_stream_t stream, hl_event_t event);
// Makes the stream's later work wait for the event.
void hl_stream_wait_event(hl_stream_t stream, hl_event_t event);
// Waits for the work before the event.
void hl_event_synchronize(hl_event_t event);
// Whether the work before the event has finished.
bool hl_cuda_event_is_ready(hl_event_t event);
// The milliseconds between two events.
float hl_event_elapsed_time(hl_event_t start, hl_event_t end);

// Reads and clears the thread's last error, as a cudaError_t.
int hl_get_device_last_error();
// Reads and clears the thread's last error, as text.
const char *hl_get_device_error_string();
// The text of a code.
const char *hl_get_device_error_string(size_t code);

// 1000 x major + 10 x minor of the CUDA runtime, or else of the driver; 0 with neither.
int hl_get_cuda_lib_version();

// These two mark the range that Nsight captures.
void hl_profiler_start();
void hl_profiler_end();

// Not in HPPL. Has failures call `handler` and not abort; null restores that. If the handler returns, the
// failed call returns null, 0 or false. It may also throw.
void hl_set_error_handler(void (*handler)(const char *message));

#endif
