// The stub driver, with cards of the compute capabilities in CARDS, kernels that do nothing, and events that tell
// the time. Launching a graph on the second card is slow.

#include <time.h>
#include <unistd.h>

#define cuDeviceGetCount plain_count
#define cuDeviceGetAttribute plain_attribute
#define cuStreamBeginCapture_v2 plain_begin
#define cuStreamEndCapture plain_end
#define cuEventCreate plain_event
#define cuEventRecord plain_record
#include "driver.c"
#undef cuDeviceGetCount
#undef cuDeviceGetAttribute
#undef cuStreamBeginCapture_v2
#undef cuStreamEndCapture
#undef cuEventCreate
#undef cuEventRecord

static const int cards[] = {CARDS};
int cuDeviceGetCount(int *count) { *count = sizeof cards / sizeof *cards; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    enum { MAJOR = 75, MINOR = 76 };
    if (which != MAJOR && which != MINOR) return plain_attribute(value, which, device);
    *value = which == MAJOR ? cards[device] / 10 : cards[device] % 10;
    return 0;
}

static __thread int is_capturing;
int stub_is_capturing(void) { return is_capturing; }
int cuStreamBeginCapture_v2() { is_capturing = 1; return 0; }
int cuStreamEndCapture(void *stream, intptr_t *graph) { is_capturing = 0; return plain_end(stream, graph); }
int cuStreamGetCaptureInfo_v2(void *stream, int *status, void *id, void *graph, void ***latest, size_t *count) {
    static void *node;
    *latest = &node;
    *count = 1;
    return 0;
}

// The graphs and the collectives that each card has been given.
_Atomic int stub_launches[2];
void stub_count_launch(void) { stub_launches[current - 1]++; }
int cuGraphLaunch() {
    if (current == 2) usleep(50000);
    stub_count_launch();
    return 0;
}

int cuEventCreate(struct timespec **event) { *event = calloc(1, sizeof **event); return 0; }
int cuEventRecord(struct timespec *event) { return clock_gettime(CLOCK_MONOTONIC, event); }
int cuEventElapsedTime(float *ms, struct timespec *start, struct timespec *end) {
    *ms = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) / 1e6;
    return 0;
}

CREATES(cuModuleLoadData) CREATES(cuModuleGetFunction)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuLaunchKernel) SUCCEEDS(cuLaunchKernelEx) SUCCEEDS(cuGraphExecKernelNodeSetParams_v2)
