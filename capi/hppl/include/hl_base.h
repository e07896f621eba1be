// The types of the HPPL interface, and what a program needs to launch kernels of its own.

#ifndef HL_BASE_H_
#define HL_BASE_H_

#include <cstddef>
#include <string>

#ifdef PADDLE_TYPE_DOUBLE
#error "Hotloop's HPPL shim is built with real = float"
#endif

typedef float real;

// Streams 0 to 4 are shared by all threads on a device. The others belong to one thread and device.
typedef enum {
  HPPL_STREAM_DEFAULT = 0,
  HPPL_STREAM_1,
  HPPL_STREAM_2,
  HPPL_STREAM_3,
  HPPL_STREAM_4,
  HPPL_THREAD_STREAM_1,
  HPPL_THREAD_STREAM_2,
  HPPL_THREAD_STREAM_3,
  HPPL_THREAD_STREAM_4,
  HPPL_STREAM_END
} hl_stream_t;

// As in CUDA's headers, which are therefore not needed.
typedef struct CUstream_st *cudaStream_t;

// The thread's sync flag.
extern __thread bool g_sync_flag;

// Stream 0 of the thread's device; null on a CPU device.
extern __thread cudaStream_t default_stream;
#define STREAM_DEFAULT default_stream

// With the sync flag on, waits for stream 0 and fails if a launch or a kernel has gone wrong.
void hl_check_sync(const char *message);
#define CHECK_SYNC(message) \
  if (g_sync_flag) { hl_check_sync(std::string(message).c_str()); }

#ifdef __NVCC__
#include "hl_cuda.h"
#endif

#endif
