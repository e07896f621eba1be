// A stand-in for NVRTC of version MAJOR.MINOR, whose cards are ARCHITECTURES. All that it compiles is one byte.

#include <stddef.h>
#include <string.h>

static const int architectures[] = {ARCHITECTURES};

int nvrtcVersion(int *major, int *minor) { *major = MAJOR; *minor = MINOR; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = sizeof architectures / sizeof(int); return 0; }
int nvrtcGetSupportedArchs(int *all) { memcpy(all, architectures, sizeof architectures); return 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = 1; return 0; }
int nvrtcGetCUBIN() { return 0; }
