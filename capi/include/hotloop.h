/* Hotloop's C ABI. cbindgen makes this file from capi/src: to renew it, run
 * `UPDATE_HEADER=1 cargo test -p hotloop-capi --test header`.
 *
 * Any thread may call any function. Results come back through the last parameters, which are left
 * alone on failure. A device is an index into the device table: see hotloop_device_count. */

#ifndef HOTLOOP_H
#define HOTLOOP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Defined by DLPack's dlpack.h, from version 1.0 on.
struct DLManagedTensorVersioned;

// A GPU's compute capability as 10 x major + minor; 0 on a CPU.
#define HOTLOOP_PROPERTY_COMPUTE_CAPABILITY 1

// A GPU's streaming multiprocessors, or the threads that a CPU kernel can use.
#define HOTLOOP_PROPERTY_PROCESSORS 2

// The most bytes of shared memory that a block can opt in to.
#define HOTLOOP_PROPERTY_MAX_SHARED_MEMORY 3

// 1 if the blocks of a grid can wait for each other.
#define HOTLOOP_PROPERTY_COOPERATIVE_LAUNCH 4

// 1 if blocks can be launched in clusters.
#define HOTLOOP_PROPERTY_CLUSTERS 5

// 1 if freed memory is kept in a stream-ordered pool.
#define HOTLOOP_PROPERTY_MEMORY_POOLS 6

// The device's memory in bytes.
#define HOTLOOP_PROPERTY_TOTAL_MEMORY 7

// The bytes that the system could still give.
#define HOTLOOP_PROPERTY_FREE_MEMORY 8

// The bytes that are allocated through Hotloop and not freed.
#define HOTLOOP_PROPERTY_LIVE_MEMORY 9

// The most that the live bytes have been.
#define HOTLOOP_PROPERTY_PEAK_MEMORY 10

// The live bytes, and freed ones that are still in use or kept for reuse.
#define HOTLOOP_PROPERTY_RESERVED_MEMORY 11

// The cap on the live bytes; SIZE_MAX if there is none.
#define HOTLOOP_PROPERTY_MEMORY_LIMIT 12

// The next batch is not ready.
#define HOTLOOP_CAUSE_DATA 0

// The sync flag is on.
#define HOTLOOP_CAUSE_SYNC_FLAG 1

// A result is read on the host.
#define HOTLOOP_CAUSE_HOST_READ 2

// A copy uses host memory that is not pinned.
#define HOTLOOP_CAUSE_PAGEABLE_COPY 3

// Other workers have not arrived.
#define HOTLOOP_CAUSE_COLLECTIVE 4

// A checkpoint is being saved.
#define HOTLOOP_CAUSE_SAVING 5

// A stream flag: synchronize with CUDA's legacy default stream.
#define HOTLOOP_STREAM_BLOCKING 1

// A stream flag: behave as a plain CUDA stream. Copies and fills take memory from any allocator, and no
// waits are inserted for them: the program orders them with other streams and with hotloop_free.
#define HOTLOOP_STREAM_RAW 2

// The type float.
#define HOTLOOP_F32 1

// IEEE half precision.
#define HOTLOOP_F16 2

// The upper half of a float.
#define HOTLOOP_BF16 3

// The type int64_t, that of labels and indices.
#define HOTLOOP_I64 4

// The type int32_t.
#define HOTLOOP_I32 5

// The type int8_t.
#define HOTLOOP_I8 6

// The type uint16_t.
#define HOTLOOP_U16 7

// The type uint8_t.
#define HOTLOOP_U8 8

// One byte that is 0 or 1.
#define HOTLOOP_BOOL 9

// How a call ended. After a failure, hotloop_last_error gives the details.
typedef enum {
  // Success.
  HOTLOOP_STATUS_OK = 0,
  // An argument, or an order of calls, that cannot work.
  HOTLOOP_STATUS_INVALID = 1,
  // Bad values in a tensor or a file.
  HOTLOOP_STATUS_DATA = 2,
  // Too little memory. The worker stays usable.
  HOTLOOP_STATUS_OUT_OF_MEMORY = 3,
  // A device, library or feature that this machine lacks.
  HOTLOOP_STATUS_UNAVAILABLE = 4,
  // The driver, a library or a kernel failed.
  HOTLOOP_STATUS_DEVICE = 5,
  // A file could not be read or written.
  HOTLOOP_STATUS_IO = 6,
  // A bug in Hotloop.
  HOTLOOP_STATUS_INTERNAL = 7,
  // Another rank of the group failed, left or fell silent.
  HOTLOOP_STATUS_PEER = 8,
} hotloop_status;

// A point in a stream's work. One that was never recorded counts as ready.
typedef struct hotloop_event hotloop_event;

// The gradients of one loss.
typedef struct hotloop_gradients hotloop_gradients;

// A function of one tensor, with its parameters.
typedef struct hotloop_layer hotloop_layer;

// A matrix whose rows are spread over devices, or one that is 2:4 sparse.
typedef struct hotloop_matrix hotloop_matrix;

// Updates a set of parameters from their gradients.
typedef struct hotloop_optimizer hotloop_optimizer;

// The parameters of a model, by name.
typedef struct hotloop_params hotloop_params;

// A tensor's elements on their way to the host.
typedef struct hotloop_read hotloop_read;

// Counts a loop's steps, saves checkpoints in the background, and resumes from them bit for bit.
typedef struct hotloop_run hotloop_run;

// A copy of a model's weights at one moment.
typedef struct hotloop_snapshot hotloop_snapshot;

// A function of tensors that is recorded once and then replayed: as one CUDA graph on a GPU.
typedef struct hotloop_step hotloop_step;

// A queue of work on one device. Using memory on a second stream inserts the wait that it needs.
typedef struct hotloop_stream hotloop_stream;

// An array of numbers on one device. Operations make new tensors, and never change one.
typedef struct hotloop_tensor hotloop_tensor;

// A named number. A function that takes a list of them says which names it knows; any other is an error.
// A switch is 0 or 1.
typedef struct {
  // The setting's name.
  const char *name;
  // Its value.
  double value;
} hotloop_setting;

// Receives one message, on any thread. It must not call Hotloop or throw.
typedef void (*hotloop_logger)(int32_t level, const char *message, void *context);

// Some of an optimizer's parameters, with settings of their own.
typedef struct {
  // Chooses them by name, as for `hotloop_params_set_frozen`. Those that an earlier group has stay there.
  const char *pattern;
  // Of "lr" and "weight_decay". What is not set is the optimizer's.
  const hotloop_setting *settings;
  // How many settings there are.
  size_t count;
} hotloop_param_group;

// What each rank of a group does. It returns 0 or a status.
typedef int (*hotloop_rank_function)(void *context, size_t rank, size_t ranks);

// Gives memory back to its owner. It is called once, on any thread, inside some call to Hotloop.
typedef void (*hotloop_deleter)(void *context);

// What a step does. It sets each output, and returns 0 or a status. Its inputs, and the tensors and gradients
// that it makes, are released when it returns.
typedef int (*hotloop_step_function)(void *context, hotloop_tensor *const *inputs, hotloop_tensor **outputs);

// What hotloop_tensor_describe tells. The arrays last as long as the handle.
typedef struct {
  // The first index of its device in the table; -1 if the table does not list it.
  int32_t device;
  // The type of its elements, such as HOTLOOP_F32.
  int32_t dtype;
  // The number of axes.
  size_t rank;
  // The size of each axis, outermost first.
  const size_t *shape;
  // The elements between neighbours on each axis.
  const size_t *strides;
} hotloop_tensor_info;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Applies the operation called `name` to tensors and numbers: "relu" to one tensor, "add" to two or to one and
// a number, "reshape" to one and the sizes. docs/embedding.md lists them all. `result` may point into `inputs`.
//
// # Safety
// The pointers hold as much as they are said to.
hotloop_status hotloop_apply(const char *name,
                             hotloop_tensor *const *inputs,
                             size_t input_count,
                             const double *numbers,
                             size_t number_count,
                             hotloop_tensor **result);

// The gradients of the scalar `loss`, for each parameter and each result of "tracked" that it depends on.
hotloop_status hotloop_backward(hotloop_tensor *loss, hotloop_gradients **gradients);

// The gradient of `tensor`, which came from the operation "tracked" or from hotloop_params_get.
hotloop_status hotloop_gradients_of(hotloop_gradients *gradients,
                                    hotloop_tensor *tensor,
                                    hotloop_tensor **gradient);

// Queues a copy from the host to the stream's device. Memory from hotloop_host_allocate is read when
// the stream gets there; any other is free again on return. Size 0 does nothing, in every copy and fill.
//
// # Safety
// Memory that Hotloop did not allocate holds `size` bytes.
hotloop_status hotloop_upload(hotloop_stream *stream, void *to, const void *from, size_t size);

// Queues a copy from the stream's device to the host. Memory from hotloop_host_allocate is written when
// the stream gets there; for any other, the call waits.
//
// # Safety
// Memory that Hotloop did not allocate holds `size` bytes.
hotloop_status hotloop_download(hotloop_stream *stream, void *to, const void *from, size_t size);

// Queues a copy from any device to the stream's. On a raw stream it copies in any direction.
//
// # Safety
// Memory that Hotloop did not allocate holds `size` bytes.
hotloop_status hotloop_copy(hotloop_stream *stream, void *to, const void *from, size_t size);

// Queues filling device memory with `count` copies of a value of 1 to 16 bytes.
//
// # Safety
// `value` holds `value_size` bytes. On a raw stream, memory that Hotloop did not allocate holds all the copies.
hotloop_status hotloop_fill(hotloop_stream *stream,
                            void *to,
                            size_t count,
                            const void *value,
                            size_t value_size);

// Fills device memory with the thread's next `count` random numbers, uniform in (0, 1]. They are those of
// cuRAND's Philox generator, on every device. With the sync flag on, the call waits for the kernel.
//
// # Safety
// On a raw stream, memory that Hotloop did not allocate holds `count` floats.
hotloop_status hotloop_fill_uniform(hotloop_stream *stream, float *to, size_t count);

// The size of the device table: the GPUs, or one CPU device where there is none. The environment
// can set the table, as in HOTLOOP_DEVICES=cpu,cpu or HOTLOOP_DEVICES=cuda:0,cuda:0.
hotloop_status hotloop_device_count(int32_t *count);

// The number of GPUs, whatever the table holds. With none to use it fails, and the error says why.
hotloop_status hotloop_gpu_count(int32_t *count);

// The maker's name for the device. The text lives as long as the process.
hotloop_status hotloop_device_name(int32_t device, const char **name);

// "CPU" or "CUDA". The text lives as long as the process.
hotloop_status hotloop_device_backend(int32_t device, const char **name);

// One of the HOTLOOP_PROPERTY_ values. Asking does not change the thread's device.
hotloop_status hotloop_device_property(int32_t device, int32_t property, size_t *value);

// Waits for the work on every stream of the device, whichever thread queued it.
hotloop_status hotloop_device_synchronize(int32_t device);

// Makes threads that wait for the device sleep, where they would spin. Call it before making events.
hotloop_status hotloop_device_sleep_while_waiting(int32_t device);

// Whether kernels on `device` can be given the memory of `peer`. Copies work either way.
hotloop_status hotloop_device_can_access_peer(int32_t device, int32_t peer, bool *can);

// Lets kernels on `device` use the memory of `peer`, but not the reverse. Repeating it is harmless.
hotloop_status hotloop_device_enable_peer_access(int32_t device, int32_t peer);

// Begins the range that Nsight captures when it is told to wait for one, and starts Hotloop's own profiler
// unless the program has done so. Calls nest, also across threads.
hotloop_status hotloop_device_start_profiling(int32_t device);

// Ends the range that hotloop_device_start_profiling began. The table goes to standard error, and the files to
// the folder that HOTLOOP_PROFILE names.
hotloop_status hotloop_device_stop_profiling(int32_t device);

// Lends a tensor with no copy, marked as read-only. The consumer calls the result's deleter.
//
// On a GPU, `cuda_stream` is the consumer's cudaStream_t (null: the legacy default stream), and lives until the
// deleter's call. It waits for the elements, and their memory is reused only after the work that it holds at
// that call. On a CPU it is ignored, and this call waits. A parameter's value changes with the next update.
//
// # Safety
// `cuda_stream` is a stream of the tensor's GPU.
hotloop_status hotloop_tensor_to_dlpack(hotloop_tensor *tensor,
                                        void *cuda_stream,
                                        struct DLManagedTensorVersioned **managed);

// Takes over a tensor with no copy, and calls its deleter as hotloop_tensor_wrap does. After a failure it is
// still the caller's.
//
// On a GPU, the thread's stream waits for the work so far on `cuda_stream`, the producer's cudaStream_t (null:
// the legacy default stream). On a CPU that is ignored.
//
// # Safety
// `managed` keeps DLPack's rules, and `cuda_stream` is a stream of its GPU.
hotloop_status hotloop_tensor_from_dlpack(struct DLManagedTensorVersioned *managed,
                                          void *cuda_stream,
                                          hotloop_tensor **tensor);

// A new event for the streams of `device`. A GPU records one that is not `timed` faster.
hotloop_status hotloop_event_create(int32_t device, bool timed, hotloop_event **event);

// Ends an event. Streams that wait for it are not disturbed.
hotloop_status hotloop_event_destroy(hotloop_event *event);

// Waits for the work before the event.
hotloop_status hotloop_event_synchronize(hotloop_event *event);

// Whether the work before the event has finished.
hotloop_status hotloop_event_is_ready(hotloop_event *event, bool *ready);

// Waits for both events, which must be timed, and gives the time from `start` to `end`.
hotloop_status hotloop_event_elapsed_ms(hotloop_event *start, hotloop_event *end, double *milliseconds);

// A layer on the thread's device, whose parameters join `params` below `name`. docs/embedding.md lists the
// kinds and their settings: "linear" takes "inputs" and "outputs".
//
// # Safety
// The texts are C strings, and there are `count` settings.
hotloop_status hotloop_layer_create(hotloop_params *params,
                                    const char *name,
                                    const char *kind,
                                    const hotloop_setting *settings,
                                    size_t count,
                                    hotloop_layer **layer);

// Applies the layer to `input`.
hotloop_status hotloop_layer_forward(hotloop_layer *layer, hotloop_tensor *input, hotloop_tensor **output);

// The version of the Hotloop that is loaded, such as "0.1.0". The text lives as long as the process.
const char *hotloop_version(void);

// The version of a library, named as `hotloop doctor` names it, in any case: "driver", "CUDA runtime",
// "cuDNN" and so on. If it is missing or too old, the error says how to install it.
//
// # Safety
// `name` is a C string.
hotloop_status hotloop_library_version(const char *name, int32_t *major, int32_t *minor, int32_t *patch);

// The file that Hotloop uses for a library. The text lives as long as the process.
//
// # Safety
// `name` is a C string.
hotloop_status hotloop_library_path(const char *name, const char **path);

// Makes the checks of `hotloop doctor`. On failure the error has one line for each problem.
hotloop_status hotloop_doctor(void);

// Sends messages up to `level` to `logger`, or to standard error if that is null. The levels are 0 for
// none, 1 errors, 2 warnings (the default), 3 choices such as an unseeded worker's seed, and 4 debugging.
//
// # Safety
// `logger` can be called with `context` until it is replaced.
hotloop_status hotloop_set_logger(int32_t level, hotloop_logger logger, void *context);

// Spreads the rows of `dense` over `count` devices, in proportion to `weights`; if that is null, to their
// memory. Its matmuls cannot be part of a step.
//
// # Safety
// The arrays have `count` elements.
hotloop_status hotloop_matrix_split(hotloop_tensor *dense,
                                    const int32_t *devices,
                                    const double *weights,
                                    size_t count,
                                    hotloop_matrix **matrix);

// Compresses `pruned`, a result of "prune_strips" or "prune_tiles". A matrix with too many nonzeros is refused.
hotloop_status hotloop_matrix_sparse(hotloop_tensor *pruned,
                                     hotloop_matrix **matrix);

// `input`, of shape [..., columns], times the transposed matrix, as in a linear layer.
hotloop_status hotloop_matrix_linear(hotloop_matrix *matrix, hotloop_tensor *input, hotloop_tensor **output);

// The whole matrix as a tensor on the thread's device.
hotloop_status hotloop_matrix_dense(hotloop_matrix *matrix, hotloop_tensor **dense);

// Device memory that exists from this point of the stream. It is not zeroed, and its address is a
// multiple of 256. Size 0 gives null.
hotloop_status hotloop_allocate(hotloop_stream *stream, size_t size, void **memory);

// Frees device memory after the work on `stream`, and after the copies and fills that use it on other
// streams that are not raw. A null pointer is harmless.
hotloop_status hotloop_free(hotloop_stream *stream, void *memory);

// Zeroed host memory for asynchronous copies, pinned if `device` is a GPU. Where pinning fails, or
// HOTLOOP_NO_PINNED=1 is set, the memory is ordinary. Size 0 gives null.
hotloop_status hotloop_host_allocate(int32_t device, size_t size, void **memory);

// Waits for every device that has had a stream, and frees host memory. A null pointer is harmless.
hotloop_status hotloop_host_free(void *memory);

// The device whose allocation holds `pointer`, or -1 if it is not in memory from hotloop_allocate.
hotloop_status hotloop_memory_device(const void *pointer, int32_t *device);

// Whether `size` more bytes are within the device's cap and within its free and cached memory.
hotloop_status hotloop_memory_can_allocate(int32_t device, size_t size, bool *can);

// Caps the device's live bytes. SIZE_MAX lifts the cap.
hotloop_status hotloop_memory_set_limit(int32_t device, size_t size);

// Restarts the device's peak from the bytes that are live now.
hotloop_status hotloop_memory_reset_peak(int32_t device);

// Waits for the frees that are still queued, and returns the device's freed memory to the system.
hotloop_status hotloop_memory_release_cached(int32_t device);

// Releases a tensor, gradients, a read, parameters, a snapshot, a layer, a matrix, an optimizer, a step or a
// run. They may go in any order: what another object or queued work still needs lives on. Null is harmless.
hotloop_status hotloop_release(void *handle);

// Whether the device has the libraries and the memory to multiply float matrices of m x k and k x n.
hotloop_status hotloop_offload_can_run(int32_t device, size_t m, size_t k, size_t n, bool *can);

// Whether m, k and n are all 32 or more, and the device can run the matmul.
hotloop_status hotloop_offload_is_worthwhile(int32_t device, size_t m, size_t k, size_t n, bool *worthwhile);

// Sets `product` (m x n) to `left` (m x k) times `right` (k x n): on the device if that is worthwhile, and
// otherwise on the CPU. The call waits for the result.
//
// # Safety
// All three are dense, row-major matrices of those sizes in host memory.
hotloop_status hotloop_offload_matmul(int32_t device,
                                      size_t m,
                                      size_t k,
                                      size_t n,
                                      const float *left,
                                      const float *right,
                                      float *product);

// An optimizer of `params`, with PyTorch's defaults. Both kinds take "lr", "weight_decay", "clip_norm",
// "warmup_steps" and "cosine_steps". "adamw" also takes "beta1", "beta2" and "epsilon", and "sgd" takes
// "momentum" and "nesterov".
//
// # Safety
// `kind` is a C string, and there are `count` settings.
hotloop_status hotloop_optimizer_create(hotloop_params *params,
                                        const char *kind,
                                        const hotloop_setting *settings,
                                        size_t count,
                                        hotloop_optimizer **optimizer);

// As `hotloop_optimizer_create`, with groups of parameters that have their own settings.
//
// # Safety
// `kind` and the patterns are C strings, and each array holds as much as it is said to.
hotloop_status hotloop_optimizer_create_with_groups(hotloop_params *params,
                                                    const char *kind,
                                                    const hotloop_setting *settings,
                                                    size_t count,
                                                    const hotloop_param_group *groups,
                                                    size_t group_count,
                                                    hotloop_optimizer **optimizer);

// Updates the parameters from `gradients`, averaged with any that were accumulated and with other ranks'.
hotloop_status hotloop_optimizer_update(hotloop_optimizer *optimizer, hotloop_gradients *gradients);

// Keeps `gradients` for the next update, weighted by how many things their loss averaged over.
hotloop_status hotloop_optimizer_accumulate(hotloop_optimizer *optimizer, hotloop_gradients *gradients);

// Changes the learning rate, which the schedule multiplies, but not that of a group with its own. Recorded steps see it.
hotloop_status hotloop_optimizer_set_lr(hotloop_optimizer *optimizer,
                                        double lr);

// Calls `function` on each of `devices`, as a worker with a thread of its own, and waits for all. With no
// devices it is called once, as this process's part of what torchrun, mpirun or srun has started.
//
// In it, parameters start as rank 0's, an optimizer averages the gradients of all ranks, and rank 0 writes a
// run's files. When one rank fails, all do. The settings are "seed" and "time_limit" (seconds; 300).
//
// # Safety
// The arrays have their lengths, and `function` can be called with `context` on several threads at once.
hotloop_status hotloop_parallel_run(hotloop_rank_function function,
                                    void *context,
                                    const int32_t *devices,
                                    size_t device_count,
                                    const hotloop_setting *settings,
                                    size_t count);

// An empty set whose layers compute in HOTLOOP_F32 or HOTLOOP_BF16. The master weights are always floats.
hotloop_status hotloop_params_create(int32_t dtype, hotloop_params **params);

// As hotloop_params_create, by name: `precision` is "f32", "bf16" or "fp8", and `state` is "f32" or "bf16".
//
// # Safety
// Both are C strings.
hotloop_status hotloop_params_create_named(const char *precision, const char *state, hotloop_params **params);

// Another handle of the same set. In a group, each rank holds only a shard of the large matrices that are added through
// it: `sharding` is "none", "state" for the optimizer's state and the gradients, or "all" for the weights too.
//
// # Safety
// `sharding` is a C string.
hotloop_status hotloop_params_with_sharding(hotloop_params *params,
                                            const char *sharding,
                                            hotloop_params **sharded);

// Another handle of the same set. What is added through it is a base: frozen for good, and left out of checkpoints,
// hotloop_params_save and hotloop_params_load. So give it its values with hotloop_params_starting_from. Its
// matrices are stored once, and `storage` is "precision" for the layers' type, "bf16", "fp8" or "nf4".
//
// # Safety
// `storage` is a C string.
hotloop_status hotloop_params_as_base(hotloop_params *params,
                                      const char *storage,
                                      hotloop_params **base);

// Another handle of the same set. A parameter or a buffer that is added through it starts as the tensor of its name in `file`: a
// safetensors file, an index of shards, or a folder with one. Only one tensor is read at a time, and others may remain.
//
// # Safety
// `file` is a C string.
hotloop_status hotloop_params_starting_from(hotloop_params *params,
                                            const char *file,
                                            hotloop_params **loading);

// Adds a parameter that starts as a copy of `value`, on its device.
//
// # Safety
// `name` is a C string.
hotloop_status hotloop_params_add(hotloop_params *params, const char *name, hotloop_tensor *value);

// The value to compute with of a parameter, such as "hidden.weight". Called in a step's function, it is read
// again in each run.
//
// # Safety
// `name` is a C string.
hotloop_status hotloop_params_get(hotloop_params *params, const char *name, hotloop_tensor **value);

// Replaces a parameter's value by one of its shape and device.
//
// # Safety
// `name` is a C string.
hotloop_status hotloop_params_set(hotloop_params *params, const char *name, hotloop_tensor *value);

// Freezes or thaws the parameters whose names fit `pattern`, such as "encoder.*". It may have *, ?, [a] and [!a], and must fit
// at least one. A frozen parameter gets no gradient and no update. Steps that use it are recorded again.
//
// # Safety
// `pattern` is a C string.
hotloop_status hotloop_params_set_frozen(hotloop_params *params,
                                         const char *pattern,
                                         bool frozen);

// Writes the weights to a safetensors file, with PyTorch's names and layouts.
//
// # Safety
// `file` is a C string.
hotloop_status hotloop_params_save(hotloop_params *params, const char *file);

// Loads the weights from a safetensors file. If any is missing, extra or of another shape, nothing changes.
//
// # Safety
// `file` is a C string.
hotloop_status hotloop_params_load(hotloop_params *params, const char *file);

// Queues a copy of the weights. It holds one version, also while another thread runs a step that updates them.
hotloop_status hotloop_params_snapshot(hotloop_params *params,
                                       hotloop_snapshot **snapshot);

// Loads a snapshot of a model of the same shape, from any thread or device. Steps are not recorded again.
hotloop_status hotloop_params_adopt(hotloop_params *params, hotloop_snapshot *snapshot);

// Starts profiling the process. It leaves out `skip` steps and then takes `take`, or with 0 all until the stop.
// Unless `folder` is null, trace.json and report.html are written there once the profile is complete.
//
// # Safety
// `folder` is null or a C string.
hotloop_status hotloop_profile_start(const char *folder,
                                     uint64_t skip,
                                     uint64_t take);

// Waits for the devices and ends the profile. Unless `table` is null, it gets the text of the table, which
// lives as long as the process.
hotloop_status hotloop_profile_stop(const char **table);

// Marks the end of a step. Only the first thread that does so is counted. It waits for its device where the
// schedule begins and ends.
hotloop_status hotloop_profile_step(void);

// Begins a named range on the calling thread, which hotloop_profile_pop ends. Ranges nest, and also go to NVTX.
//
// # Safety
// `name` is a C string.
hotloop_status hotloop_profile_push(const char *name);

// Says that the thread waits for one of the HOTLOOP_CAUSE_ values until hotloop_profile_pop, so that a
// device's idle time is put down to it. Of nested waits, the outermost counts.
hotloop_status hotloop_profile_push_wait(int32_t cause);

// Ends the calling thread's innermost range or wait.
hotloop_status hotloop_profile_pop(void);

// Waits for the elements, and fills the `size` bytes at `data` with them, as `dtype` in row-major order.
// If an earlier kernel met bad data, such as a label out of range, this returns that error.
//
// # Safety
// `data` has room for `size` bytes.
hotloop_status hotloop_tensor_read(hotloop_tensor *tensor, int32_t dtype, void *data, size_t size);

// Queues a copy of the elements, as `dtype`, to the host.
hotloop_status hotloop_read_start(hotloop_tensor *tensor, int32_t dtype, hotloop_read **read);

// Whether hotloop_read_wait would return at once.
hotloop_status hotloop_read_is_ready(hotloop_read *read, bool *ready);

// Does the rest of hotloop_tensor_read.
//
// # Safety
// `data` has room for `size` bytes.
hotloop_status hotloop_read_wait(hotloop_read *read, void *data, size_t size);

// Starts a run in `folder`, whose checkpoints hold the optimizer, its parameters and the thread's generator.
// The settings are "steps" (in all; else no end), "save_every" (steps; else five minutes), "keep" (3
// checkpoints) and "resume". Without that last switch, a folder that holds a run is an error.
//
// # Safety
// `folder` is a C string, and there are `count` settings.
hotloop_status hotloop_run_start(hotloop_optimizer *optimizer,
                                 const char *folder,
                                 const hotloop_setting *settings,
                                 size_t count,
                                 hotloop_run **run);

// Ends the step before, and saves if that is due. Gives the number of the step to do now, from 1, or 0 when
// all are done. Choose the batch by that number, and a resumed run gets the same ones.
hotloop_status hotloop_run_next(hotloop_run *run, uint64_t *step);

// Adds a tensor of one element to the current step's metrics, without waiting for it.
//
// # Safety
// `name` is a C string.
hotloop_status hotloop_run_log(hotloop_run *run, const char *name, hotloop_tensor *value);

// Counts the current step as done, saves a checkpoint and model.safetensors, and waits until they are on the
// disk. Releasing a run without this saves nothing more. If the checkpoint or the metrics could not be written,
// it fails after it has written the weights.
hotloop_status hotloop_run_finish(hotloop_run *run);

// A tensor on the program's own memory on the thread's device, with no copy. `data` is aligned for one element,
// and `strides` is null for row-major order. On a GPU, the elements are ready in the order of the thread's stream.
//
// `deleter`, unless it is null, is called when no tensor and no queued work uses the memory; not if this call
// fails. Hotloop never writes the memory. The program may, while no work that reads it is queued.
//
// # Safety
// The memory stays valid until the deleter is due, and the arrays have `rank` elements.
hotloop_status hotloop_tensor_wrap(int32_t dtype,
                                   const size_t *shape,
                                   const size_t *strides,
                                   size_t rank,
                                   const void *data,
                                   hotloop_deleter deleter,
                                   void *context,
                                   hotloop_tensor **tensor);

// The address of the first element, which holds while the handle lives. On a GPU, work that is queued next on
// the thread's stream may read and write the elements; on a CPU the call waits until the caller may.
//
// A write shows in every tensor that shares the memory. The address of a parameter's value is the
// parameter's own, and holds only until its next update.
hotloop_status hotloop_tensor_data(hotloop_tensor *tensor, void **data);

// The text of the calling thread's latest failure, or "". It begins with the function's name, and is valid
// until the thread's next failure.
const char *hotloop_last_error(void);

// A step of up to 65,536 inputs. `function` is called with `context`, inside hotloop_step_run, for each new set of
// input shapes and types, modes and stream. Nothing runs then, and what it reads on the host is frozen.
// It is called again now and then, to check that it still does the same: see hotloop_step_check_every. So
// `context`, and the handles that the function uses, must stay valid for as long as the step is run.
//
// # Safety
// `function` can be called with `context`, on any thread that runs the step.
hotloop_status hotloop_step_create(hotloop_step_function function,
                                   void *context,
                                   size_t input_count,
                                   size_t output_count,
                                   hotloop_step **step);

// Makes the step call its function again in every so many runs, or never with 0. Unless this is set, it does so
// in runs 2, 4, 8 and so on, and then in at least every 1,024. If the function no longer does what was recorded,
// as when it reads a host value that has changed, hotloop_step_run fails and says what differs.
hotloop_status hotloop_step_check_every(hotloop_step *step,
                                        uint64_t runs);

// Records the step for such inputs, and gives the most bytes of activations and workspace that a run takes. They are fewer
// than `unfitted_bytes` if the step recomputes activations to fit into memory.
//
// # Safety
// The array has the length that the step was made with.
hotloop_status hotloop_step_memory(hotloop_step *step,
                                   hotloop_tensor *const *inputs,
                                   size_t *bytes,
                                   size_t *unfitted_bytes);

// Queues one run, and gives new tensors that later runs do not overwrite. A step serves one call at a time.
//
// # Safety
// The arrays have the lengths that the step was made with.
hotloop_status hotloop_step_run(hotloop_step *step, hotloop_tensor *const *inputs, hotloop_tensor **outputs);

// A new stream on `device`, whatever the thread's own is. `flags` is 0, or HOTLOOP_STREAM_ flags joined by |.
hotloop_status hotloop_stream_create(int32_t device, uint32_t flags, hotloop_stream **stream);

// Ends a stream. Work that is queued on it still runs.
hotloop_status hotloop_stream_destroy(hotloop_stream *stream);

// Waits for the queued work, and reports a kernel's error.
hotloop_status hotloop_stream_synchronize(hotloop_stream *stream);

// Whether all queued work has finished.
hotloop_status hotloop_stream_is_idle(hotloop_stream *stream, bool *idle);

// Records `event`, which belongs to the same device, after the work queued so far.
hotloop_status hotloop_stream_record(hotloop_stream *stream, hotloop_event *event);

// Makes later work on the stream wait for `event`, of any device, as it was last recorded.
hotloop_status hotloop_stream_wait(hotloop_stream *stream, hotloop_event *event);

// The cudaStream_t, for the program's own kernels; null on a CPU. Hotloop does not see what those
// kernels use, so order them with other streams through events.
hotloop_status hotloop_stream_native(hotloop_stream *stream, void **native);

// A cublasHandle_t that is set to this CUDA stream, for the program's own calls. It lives as long as the stream.
hotloop_status hotloop_stream_cublas(hotloop_stream *stream,
                                     void **handle);

// Stands for the program's own cudaStream_t (null: the legacy default stream), which is never destroyed here.
//
// # Safety
// `native` is a stream of `device`, and outlives the handle and all memory, tensors and steps used on it.
hotloop_status hotloop_stream_wrap(int32_t device, void *native, hotloop_stream **stream);

// A tensor on the thread's device, with a copy of the `size` bytes of host memory at `data`, which are its
// elements in row-major order. Inside a step it is a constant.
//
// # Safety
// The pointers hold as much as they are said to.
hotloop_status hotloop_tensor_create(int32_t dtype,
                                     const size_t *shape,
                                     size_t rank,
                                     const void *data,
                                     size_t size,
                                     hotloop_tensor **tensor);

// A tensor's device, type and shape.
hotloop_status hotloop_tensor_describe(hotloop_tensor *tensor, hotloop_tensor_info *info);

// Makes the calling thread a new worker on `device`, with the sync flag on and a seed from the system.
// A thread that never calls this is a worker on device 0. A thread's exit cleans up after it.
hotloop_status hotloop_worker_bind(int32_t device);

// As hotloop_worker_bind, with settings, which the thread's new streams and its ranks follow too:
//
// - "seed"
// - "cpu_threads": the size of a private pool for CPU kernels, or 0 to run them on the caller and start no
//   thread. Otherwise they use one pool that has a thread for each core.
// - "high_priority": a switch that gives its streams the GPU's highest priority.
// - "sleeping_waits": a switch that makes it sleep while it waits for a GPU, where it would spin.
//
// # Safety
// There are `count` settings.
hotloop_status hotloop_worker_bind_with(int32_t device, const hotloop_setting *settings, size_t count);

// Puts the thread back as it was before hotloop_worker_bind. Does nothing if it is not bound.
hotloop_status hotloop_worker_unbind(void);

// Changes the thread's device, for other CUDA code on the thread too.
hotloop_status hotloop_worker_set_device(int32_t device);

// The thread's device.
hotloop_status hotloop_worker_device(int32_t *device);

// With the flag on, each kernel is waited for, so that its error comes from its own call.
// Copies and hotloop_fill ignore it.
hotloop_status hotloop_worker_set_sync_flag(bool on);

// The thread's sync flag.
hotloop_status hotloop_worker_sync_flag(bool *on);

// Puts the thread's generator `offset` numbers into the sequence of `seed`; 0 restarts it.
hotloop_status hotloop_worker_set_generator(uint64_t seed, uint64_t offset);

// The seed of the thread's generator, and how many numbers it has drawn.
hotloop_status hotloop_worker_generator(uint64_t *seed, uint64_t *offset);

// Sets a mode of the thread: "training" (whether layers such as dropout behave as in training), "gradients" or
// "deterministic", which are on at first, or "tf32" or "fp8" (for the large matmuls that a step applies itself), which are off.
//
// # Safety
// `mode` is a C string.
hotloop_status hotloop_worker_set_mode(const char *mode,
                                       bool on);

// A new handle, for hotloop_stream_destroy to end, of the stream on which the thread's tensor operations run.
hotloop_status hotloop_worker_stream(hotloop_stream **stream);

// Makes the thread's tensor operations on the stream's device run on it, until the next such call or the end of
// the binding.
hotloop_status hotloop_worker_set_stream(hotloop_stream *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HOTLOOP_H */
