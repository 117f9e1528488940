// Preloaded into a broker, to stall or fail its disk, to step its wall clock, and to kill it at a chosen write.
//
// The test and the broker share the file that FAULTS_CONTROL names. Each switch is one byte, so that
// none is ever seen half written. faults.rs has the same layout.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { WORKING, STALLED, FAILING_SYNCS, FULL };

struct control {
    unsigned char disk;
    unsigned char struck;
    signed char clock_days;
    unsigned char keeps_synced;
};

// Other libraries' constructors may run, and read the clock, before ours.
static struct control no_faults;
static volatile struct control *control = &no_faults;
// FAULTS_DIE_AT=N kills it just before its Nth sync, or write to a file or a socket.
static atomic_long steps_left;

__attribute__((constructor)) static void attach(void) {
    int fd = open(getenv("FAULTS_CONTROL"), O_RDWR);
    void *shared = mmap(NULL, sizeof no_faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED) abort();
    control = shared;
    close(fd);
    if (getenv("FAULTS_DIE_AT")) steps_left = atol(getenv("FAULTS_DIE_AT"));
}

static void step(int fd) {
    struct stat file;
    if (steps_left <= 0 || fd <= STDERR_FILENO || fstat(fd, &file)) return;
    int counts = S_ISREG(file.st_mode) || S_ISDIR(file.st_mode) || S_ISSOCK(file.st_mode);
    if (counts && --steps_left == 0) kill(getpid(), SIGKILL);
}

static int strike(int error) {
    control->struck = 1;
    errno = error;
    return -1;
}

// Copies a file to FILE.synced, which is then what a power cut would surely leave of it. It reads through
// the caller's descriptor, since closing another would drop SQLite's locks.
static void keep_synced(int fd) {
    char link[64], path[PATH_MAX] = {0}, draft[PATH_MAX + 16], kept[PATH_MAX + 16];
    struct stat file;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (fstat(fd, &file) || !S_ISREG(file.st_mode) || readlink(link, path, sizeof path - 1) < 0) return;
    snprintf(draft, sizeof draft, "%s.draft", path);
    snprintf(kept, sizeof kept, "%s.synced", path);
    int copy = open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    off_t done = 0;
    while (sendfile(copy, fd, &done, 1 << 30) > 0) {}
    close(copy);
    rename(draft, kept);
}

static int sync_with(long call, int fd) {
    step(fd);
    while (control->disk == STALLED) {
        control->struck = 1;
        usleep(1000);
    }
    if (control->disk == FAILING_SYNCS) return strike(EIO);
    if (control->keeps_synced) keep_synced(fd);
    return syscall(call, fd);
}

int fsync(int fd) { return sync_with(SYS_fsync, fd); }
int fdatasync(int fd) { return sync_with(SYS_fdatasync, fd); }

// Sockets and the log stay writable.
static int is_full(int fd) {
    struct stat file;
    return control->disk == FULL && fd > STDERR_FILENO && fstat(fd, &file) == 0 && S_ISREG(file.st_mode);
}

ssize_t write(int fd, const void *bytes, size_t count) {
    step(fd);
    return is_full(fd) ? strike(ENOSPC) : syscall(SYS_write, fd, bytes, count);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
    step(fd);
    return syscall(SYS_writev, fd, parts, count);
}

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t offset) {
    step(fd);
    return is_full(fd) ? strike(ENOSPC) : syscall(SYS_pwrite64, fd, bytes, count, offset);
}

ssize_t pwrite(int fd, const void *bytes, size_t count, off_t offset) {
    return pwrite64(fd, bytes, count, offset);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && clock == CLOCK_REALTIME) now->tv_sec += control->clock_days * 86400L;
    return result;
}
