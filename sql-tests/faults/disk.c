/* A disk and a clock that fail on demand, for a server that is started with LD_PRELOAD.
 *
 * FAULTS_CONTROL names a file of two 64-bit numbers, which the test changes: the fault, and the seconds by which the
 * clock is ahead. Faults touch only what is under FAULTS_ROOT.
 *
 * Each sync leaves a copy in FAULTS_SYNCED, under the identity of what was synced: a file's contents, or a line
 * "f|d identity name" for each entry of a directory. From those alone the test makes what a loss of power would leave.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { NONE, FULL, FAILING, SLOW };

static volatile int64_t *control;
static const char *root, *synced;
static pthread_mutex_t copying = PTHREAD_MUTEX_INITIALIZER;

static int plain_open(const char *path, int flags) { return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0644); }

__attribute__((constructor)) static void begin(void) {
    root = getenv("FAULTS_ROOT");
    synced = getenv("FAULTS_SYNCED");
    control = mmap(NULL, 16, PROT_READ, MAP_SHARED, plain_open(getenv("FAULTS_CONTROL"), O_RDONLY), 0);
}

static int is_ours(const char *path) { return strncmp(path, root, strlen(root)) == 0; }

static int is_our_file(int file) {
    char link[32], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && is_ours(path);
}

/* Whether a call on this path or file is to fail. It has then set errno. */
static int fails(const char *path, int file, int takes_room) {
    int64_t fault = control ? control[0] : NONE;
    if (fault == NONE || !(path ? is_ours(path) : is_our_file(file))) return 0;
    if (fault == SLOW) usleep(random() % 50000);
    errno = fault == FULL ? ENOSPC : EIO;
    return (fault == FULL && takes_room) || (fault == FAILING && random() % 8 == 0);
}

/* An inode's number is used again, so its time of birth goes with it. Gives whether it is a directory, or -1. */
static int identify(int file, const char *name, char *identity) {
    struct statx found;
    if (statx(file, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS | STATX_BTIME, &found)) return -1;
    sprintf(identity, "%llu-%lld-%u", found.stx_ino, found.stx_btime.tv_sec, found.stx_btime.tv_nsec);
    return S_ISDIR(found.stx_mode);
}

static void copy_entries(int from, int to) {
    DIR *directory = fdopendir(from);
    char identity[64], line[PATH_MAX];
    for (struct dirent *entry; (entry = readdir(directory));) {
        int is_directory = strspn(entry->d_name, ".") == strlen(entry->d_name) ? -1 : identify(from, entry->d_name, identity);
        if (is_directory >= 0) syscall(SYS_write, to, line, sprintf(line, "%c %s %s\n", "fd"[is_directory], identity, entry->d_name));
    }
    closedir(directory);
}

/* A journal is mostly a hole. */
static void copy_contents(int from, int to) {
    off_t start = 0, end;
    while ((start = lseek(from, start, SEEK_DATA)) >= 0 && (end = lseek(from, start, SEEK_HOLE)) > start) {
        off_t place = start;
        while (start < end && copy_file_range(from, &start, to, &place, end - start, 0) > 0) {}
        start = end;
    }
    syscall(SYS_ftruncate, to, lseek(from, 0, SEEK_END));
    close(from);
}

int fsync(int file) {
    if (!is_our_file(file)) return 0;
    if (fails(NULL, file, 0)) return -1;
    char identity[64], link[32], unnamed[PATH_MAX], named[PATH_MAX];
    int is_directory = identify(file, "", identity);
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    snprintf(unnamed, sizeof unnamed, "%s/next", synced);
    snprintf(named, sizeof named, "%s/%s", synced, identity);
    pthread_mutex_lock(&copying);
    int from = plain_open(link, O_RDONLY), to = plain_open(unnamed, O_WRONLY | O_CREAT | O_TRUNC);
    (is_directory ? copy_entries : copy_contents)(from, to);
    close(to);
    int outcome = rename(unnamed, named);
    pthread_mutex_unlock(&copying);
    return outcome;
}

int fdatasync(int file) { return fsync(file); }

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return fails(path, -1, flags & O_CREAT) ? -1 : syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t write(int file, const void *bytes, size_t count) { return fails(NULL, file, 1) ? -1 : syscall(SYS_write, file, bytes, count); }

ssize_t writev(int file, const struct iovec *parts, int count) { return fails(NULL, file, 1) ? -1 : syscall(SYS_writev, file, parts, count); }

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t place) {
    return fails(NULL, file, 1) ? -1 : syscall(SYS_pwrite64, file, bytes, count, place);
}

ssize_t read(int file, void *bytes, size_t count) { return fails(NULL, file, 0) ? -1 : syscall(SYS_read, file, bytes, count); }

int linkat(int old_directory, const char *old, int new_directory, const char *new, int flags) {
    return fails(new, -1, 1) ? -1 : syscall(SYS_linkat, old_directory, old, new_directory, new, flags);
}

int unlink(const char *path) { return fails(path, -1, 0) ? -1 : syscall(SYS_unlinkat, AT_FDCWD, path, 0); }

int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int outcome = real(clock, time);
    if (clock == CLOCK_REALTIME && control) time->tv_sec += control[1];
    return outcome;
}
