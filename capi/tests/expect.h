// The one assertion of the C and C++ tests. Unlike assert, it stays on in a release build.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                      \
  do {                                                                         \
    if (!(condition)) {                                                        \
      fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition); \
      _Exit(1);                                                                \
    }                                                                          \
  } while (0)

// Whether `error` begins with the name of the function in `call`, holds `text`, and cites no line of Rust.
static inline int is_error_of(const char *call, const char *error, const char *text) {
  const size_t name = strcspn(call, "(");
  if (!strncmp(error, call, name) && error[name] == ':' && strstr(error, text) && !strstr(error, ".rs:")) return 1;
  return !fprintf(stderr, "%s\n", error);
}
