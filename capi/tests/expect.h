// The one assertion of the C and C++ tests. Unlike assert, it stays on in a release build.

#include <stdio.h>
#include <stdlib.h>

#define EXPECT(condition)                                                      \
  do {                                                                         \
    if (!(condition)) {                                                        \
      fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition); \
      _Exit(1);                                                                \
    }                                                                          \
  } while (0)
