// A stand-in for NCCL of version VERSION. Ranks leave their bytes in files named for the id, so only those that have
// the same id meet. As with NVLink SHARP, a capture needs all ranks unless NCCL_GRAPH_REGISTER is 0.
// With STUB_SPOILS in a rank's environment, the last element of its large sums is wrong.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REMOTE_ERROR = 6, INT32 = 2, FLOAT32 = 7, SUM = 0 };
typedef struct { char text[128]; } Id;
typedef struct { Id id; int rank, ranks, round; } Comm;

static void *of_driver(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static void name(char *path, Comm *comm, int from, int to) {
    sprintf(path, "%s/%s-%d-%d-%d", getenv("HOTLOOP_TEST_CHILD"), comm->id.text, comm->round, from, to);
}

// Zeros are left out.
static void post(Comm *comm, int to, const char *bytes, size_t len) {
    char path[4096], draft[4200];
    name(path, comm, comm->rank, to);
    sprintf(draft, "%s.draft", path);
    FILE *file = fopen(draft, "w");
    if (bytes[0] || memcmp(bytes, bytes + 1, len - 1)) fwrite(bytes, 1, len, file);
    fclose(file);
    rename(draft, path);
}

// How many bytes it has read, or -1 if none came.
static long collect(Comm *comm, int from, int to, void *bytes, size_t len) {
    char path[4096];
    name(path, comm, from, to);
    for (int tries = 0; tries < 20000; tries++, usleep(1000)) {
        FILE *file = fopen(path, "r");
        if (!file) continue;
        memset(bytes, 0, len);
        long found = fread(bytes, 1, len, file);
        fclose(file);
        return found;
    }
    return -1;
}

// Whether the ranks meet now.
static int begin(Comm *comm) {
    const char *registers = getenv("NCCL_GRAPH_REGISTER");
    if (!((int (*)(void))of_driver("stub_is_capturing"))()) ((void (*)(void))of_driver("stub_count_launch"))();
    else if (registers && !strcmp(registers, "0")) return 0;
    comm->round++;
    return 1;
}

int ncclGetVersion(int *version) { *version = VERSION; return 0; }
int ncclGetUniqueId(Id *id) {
    static int made;
    sprintf(id->text, "%d.%d", getpid(), made++);
    return 0;
}
int ncclCommInitRankConfig(Comm **comm, int ranks, Id id, int rank) {
    *comm = malloc(sizeof **comm);
    **comm = (Comm){id, rank, ranks};
    return 0;
}
int ncclCommGetAsyncError(Comm *comm, int *status) { *status = 0; return 0; }
int ncclCommFinalize() { return 0; }
int ncclCommDestroy() { return 0; }
int ncclCommAbort() { return 0; }

#define COMBINE(T)                                                       \
    for (size_t at = 0; at < count; at++) {                              \
        T *own = (T *)to + at, other = ((T *)part)[at];                  \
        *own = how == SUM ? *own + other : other > *own ? other : *own;  \
    }

// Sums and maxima of f32 and i32.
int ncclAllReduce(const void *from, void *to, size_t count, int type, int how, Comm *comm) {
    if (!begin(comm)) return 0;
    post(comm, -1, from, 4 * count);
    void *part = malloc(4 * count);
    for (int rank = 0; rank < comm->ranks; rank++) {
        long found = collect(comm, rank, -1, rank ? part : to, 4 * count);
        if (found < 0) return REMOTE_ERROR;
        if (rank == 0 || (found == 0 && how == SUM)) continue;
        if (type == INT32) COMBINE(int) else COMBINE(float)
    }
    free(part);
    if (getenv("STUB_SPOILS") && type == FLOAT32 && count > 1000) ((float *)to)[count - 1] += 1;
    return 0;
}

int ncclAllGather(const void *from, char *to, size_t len, int type, Comm *comm) {
    if (!begin(comm)) return 0;
    post(comm, -1, from, len);
    for (int rank = 0; rank < comm->ranks; rank++)
        if (collect(comm, rank, -1, to + rank * len, len) < 0) return REMOTE_ERROR;
    return 0;
}

// A group's sends go at once, and its receives at its end.
static __thread struct { Comm *comm; void *to; size_t len; int peer; } receives[8];
static __thread int sends, waiting, meets;

int ncclGroupStart() { sends = waiting = 0; return 0; }
int ncclSend(const void *from, size_t len, int type, int peer, Comm *comm) {
    if (!sends++) meets = begin(comm);
    if (meets) post(comm, peer, from, len);
    return 0;
}
int ncclRecv(void *to, size_t len, int type, int peer, Comm *comm) {
    receives[waiting++] = (__typeof__(*receives)){comm, to, len, peer};
    return 0;
}
int ncclGroupEnd() {
    for (__typeof__(*receives) *own = receives; meets && own < receives + waiting; own++)
        if (collect(own->comm, own->peer, own->comm->rank, own->to, own->len) < 0) return REMOTE_ERROR;
    return 0;
}
