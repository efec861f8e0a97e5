// The calls of libc by which rdma-core finds and opens the devices. Each opening is an anonymous file, whose pages
// stand for the NIC's registers.
#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static const char nodes[] = "/dev/infiniband/uverbs";
enum { REGISTER_BYTES = 1 << 20 };
static struct context *_Atomic by_fd[MOST_FDS];
struct context *contexts;

static struct context *context_of(int fd) { return fd >= 0 && fd < MOST_FDS ? by_fd[fd] : NULL; }

// The number of the device that a path names, or -1.
static int device_at(const char *path) {
    if (strncmp(path, nodes, strlen(nodes))) return -1;
    int device = atoi(path + strlen(nodes));
    return device < DEVICES ? device : -1;
}

static int describe_node(int device, struct stat *status) {
    *status = (struct stat){.st_mode = S_IFCHR | 0666, .st_rdev = makedev(231, 192 + device)};
    return 0;
}

// Without netlink, libibverbs reads the tree that SYSFS_PATH names, and so sees no real device.
EXPORTED int socket(int family, int type, int protocol) {
    if (family != AF_NETLINK || protocol != NETLINK_RDMA) return syscall(SYS_socket, family, type, protocol);
    errno = EPROTONOSUPPORT;
    return -1;
}

EXPORTED int stat(const char *path, struct stat *status) {
    int device = device_at(path);
    return device < 0 ? syscall(SYS_newfstatat, AT_FDCWD, path, status, 0) : describe_node(device, status);
}

EXPORTED int fstat(int fd, struct stat *status) {
    return context_of(fd) ? describe_node(context_of(fd)->device, status) : syscall(SYS_fstat, fd, status);
}

EXPORTED int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int mode = va_arg(arguments, int);
    va_end(arguments);
    if (device_at(path) < 0) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);

    struct context *context = calloc(1, sizeof *context);
    int fd = memfd_create("uverbs", MFD_CLOEXEC);
    REQUIRE(context && fd >= 0 && fd < MOST_FDS && !ftruncate(fd, REGISTER_BYTES), "cannot make the device's file");
    lock_ahead_of_nic();
    *context = (struct context){.pid = getpid(), .fd = fd, .device = device_at(path), .next = contexts};
    by_fd[fd] = contexts = context;
    model_options.live_objects++;
    nic_start();
    pthread_mutex_unlock(&lock);
    return fd;
}

EXPORTED int close(int fd) {
    struct context *context = context_of(fd), **link = &contexts;
    // A child of vfork shares this memory, and closes only its own copy of the descriptor.
    if (context && context->pid == getpid()) {
        lock_ahead_of_nic();
        objects_require_none(context);
        while (*link != context) link = &(*link)->next;
        *link = context->next;
        by_fd[fd] = NULL;
        model_options.live_objects--;
        pthread_mutex_unlock(&lock);
        free(context);
    }
    return syscall(SYS_close, fd);
}

EXPORTED int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (!context_of(fd)) return syscall(SYS_ioctl, fd, request, argument);

    // The firmware takes one command at a time, while the NIC goes on.
    static pthread_mutex_t firmware = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&firmware);
    if (model_options.command_ns) usleep(model_options.command_ns / 1000);
    pthread_mutex_unlock(&firmware);
    lock_ahead_of_nic();
    int error = uverbs_ioctl(context_of(fd), argument);
    pthread_mutex_unlock(&lock);
    if (error) errno = error;
    return error ? -1 : 0;
}
