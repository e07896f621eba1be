// Preloaded, it makes the loopback network look like several machines with Debian's /etc/hosts. The name node0 is
// 127.0.1.1 to rank 0, and 127.0.0.1 to the others. That one address stands for all of a machine's interfaces.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    if (strcmp(name, "node0")) return EAI_NONAME;
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    return real(strcmp(getenv("RANK"), "0") ? "127.0.0.1" : "127.0.1.1", service, hints, found);
}

int bind(int socket, const struct sockaddr *address, socklen_t len) {
    if (address->sa_family != AF_INET) return errno = EAFNOSUPPORT, -1;
    struct sockaddr_in own = *(const struct sockaddr_in *)address;
    if (own.sin_addr.s_addr == htonl(INADDR_ANY)) own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int (*real)(int, const void *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    return real(socket, &own, sizeof own);
}
