/* A seeded random program of file system calls, for comparing the models with real filesystems.
 *
 *     random_calls setup            creates the starting files
 *     random_calls FILESYSTEM SEED  makes the calls, and prints a line after each step
 *
 * It avoids the kernel defects that docs/models.md lists, since no model allows them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/fs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "ok.h"

enum { BLOCK = 4096, STEPS = 12, MAX_BYTES = 3 * BLOCK, UNTORN = 0x40 /* RWF_ATOMIC */ };

static const char *const DIRS[] = {".", "d", "e"};
static char names[3 + STEPS][16] = {"a", "b", "d/c"};
static int name_count = 3, names_made, step;
static const char *filesystem;
static uint64_t state;
static _Alignas(BLOCK) char bytes[2 * MAX_BYTES];

/* The file that the current step acts on, with a descriptor for it and its size. */
static char *name;
static int fd;
static long size;

/* SplitMix64. */
static long below(long limit) {
    uint64_t mixed = state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return (mixed ^ mixed >> 31) % limit;
}

static int is_filesystem(const char *kind) { return strcmp(filesystem, kind) == 0; }
static long blocks(long max) { return (1 + below(max)) * BLOCK; }
static long block_inside(void) { return below(size / BLOCK + 1) * BLOCK; }
static long some_length(void) { return below(2) ? 1 + below(700) : 1 + below(MAX_BYTES); }

/* An offset inside the file, at its end, or past its end. */
static long some_offset(void) {
    long place = below(8);
    return place < 2 ? block_inside() : place < 5 ? below(size + 1) : place < 7 ? size : size + below(MAX_BYTES);
}

static char *new_name(char *buffer) {
    sprintf(buffer, "%s/n%d", DIRS[below(3)], names_made++);
    return buffer;
}

static void remove_from_names(char *gone) { memmove(gone, names[--name_count], sizeof *names); }

/* The size that a file had before each unsynced write that extended it. */
static long old_ends[STEPS];
static int old_end_count;

/* Avoids an ext4 defect: it loses a synced range that follows one of old_ends in the same block. */
static void before_range_sync(long offset, long length) {
    for (int n = 0; is_filesystem("ext4") && n < old_end_count; n++) {
        long end = old_ends[n], block_end = (end + BLOCK - 1) / BLOCK * BLOCK;
        if (end < block_end && end < offset + length && offset < block_end) OK(fdatasync(fd));
    }
}

static void write_buffered(long offset, long length) {
    OK(pwrite(fd, bytes, length, offset));
    if (offset + length > size) old_ends[old_end_count++] = size;
}

static void plain_write(void) {
    long offset = some_offset();
    write_buffered(offset, some_length());
}

static void append(void) { write_buffered(size, some_length()); }

static void write_with(int flags, long offset, long length) {
    int other = OK(open(name, O_WRONLY | flags));
    OK(pwrite(other, bytes, length, offset));
    OK(close(other));
}

static void synced_write(void) {
    long offset = some_offset(), length = some_length();
    before_range_sync(offset, length);
    write_with(below(4) ? O_DSYNC : O_SYNC, offset, length);
}

/* A synchronous write that needs no new block, sometimes while an append that does is pending. */
static void synced_overwrite(void) {
    long length = 1 + below(100);
    if (below(2)) append();
    before_range_sync(0, length);
    write_with(O_DSYNC, 0, length);
}

static void direct_write(void) {
    long offset = block_inside();
    long length = blocks(3);
    write_with(O_DIRECT | (below(2) ? O_DSYNC : 0), offset, length);
}

static void untorn_write(void) {
    int direct = OK(open(name, O_WRONLY | O_DIRECT));
    struct { void *base; size_t length; } piece = {bytes, 2 * BLOCK};
    long offset = block_inside() / (2 * BLOCK) * 2 * BLOCK;
    if (syscall(SYS_pwritev2, direct, &piece, 1, offset, 0, UNTORN) < 0) plain_write();
    OK(close(direct));
}

static void asynchronous_write(void) {
    static aio_context_t context;
    struct io_event event;
    if (!context) OK(syscall(SYS_io_setup, 1, &context));
    int direct = OK(open(name, O_WRONLY | O_DIRECT | (below(2) ? O_DSYNC : 0)));
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = direct, .aio_buf = (size_t)bytes};
    request.aio_offset = block_inside();
    request.aio_nbytes = blocks(2);
    OK(syscall(SYS_io_submit, context, 1, (struct iocb *[]){&request}));
    OK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
    OK(close(direct));
}

/* Stores through a mapping. Then it msyncs nothing, that mapping, or a read-only descriptor's mapping. */
static void store(void) {
    if (size == 0) return;
    long offset = below(size), length = 1 + below(size - offset < BLOCK ? size - offset : BLOCK);
    long page = offset / getpagesize() * getpagesize(), kind = below(4);
    int read_only = OK(open(name, O_RDONLY));
    char *map = (char *)OK(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    char *view = (char *)OK(mmap(NULL, size, PROT_READ, MAP_SHARED, read_only, 0));
    if (kind > 1) before_range_sync(page, offset + length - page + getpagesize());
    memcpy(map + offset, bytes, length);
    if (kind > 0) OK(msync((kind == 1 ? view : map) + page, offset + length - page, MS_SYNC));
    OK(munmap(map, size));
    OK(munmap(view, size));
    OK(close(read_only));
}

static void resize(void) { OK(ftruncate(fd, below(4) ? some_offset() : 0)); }

/* Not every filesystem has every mode, and not every range fits the file. */
static void try_fallocate(int mode, long offset, long length) {
    if (fallocate(fd, mode, offset, length) < 0 && errno != EOPNOTSUPP && errno != EINVAL) OK(-1);
}

static void allocate(void) {
    static const int MODES[] = {0, 0, FALLOC_FL_KEEP_SIZE, FALLOC_FL_ZERO_RANGE, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE};
    int mode = MODES[below(5)];
    long offset = some_offset();
    try_fallocate(mode, offset, some_length());
}

static void shift(void) {
    int mode = below(2) ? FALLOC_FL_COLLAPSE_RANGE : FALLOC_FL_INSERT_RANGE;
    long offset = below(2) * BLOCK;
    try_fallocate(mode, offset, blocks(2));
    size = OK(lseek(fd, 0, SEEK_END));
    long then = below(4);
    if (then == 0) write_buffered(block_inside(), BLOCK);
    if (then == 1) write_with(O_DIRECT, block_inside(), BLOCK);
}

static void create(void) { OK(close(OK(creat(new_name(names[name_count++]), 0644)))); }
static void add_link(void) { OK(link(name, new_name(names[name_count++]))); }

static void move(void) {
    char to[sizeof *names];
    OK(rename(name, new_name(to)));
    strcpy(name, to);
}

static void replace(void) {
    char *to = names[below(name_count)];
    /* Btrfs can lose a synced file whose name is replaced. */
    if (is_filesystem("btrfs") || to == name) return move();
    OK(rename(name, to));
    if (access(name, F_OK) < 0) remove_from_names(name);
}

static void remove_name(void) {
    if (name_count == 1) return;
    OK(unlink(name));
    remove_from_names(name);
}

static void change_mode(void) { OK(fchmod(fd, 0600 | below(64))); }
static void set_xattr(void) { OK(fsetxattr(fd, "user.step", bytes, 8, 0)); }

/* Does `chattr +S` on the file, or `chattr +D` on a directory, which XFS refuses. */
static void set_flag(void) {
    int on_directory = below(2), flags;
    int target = OK(open(on_directory ? DIRS[below(3)] : name, O_RDONLY));
    if (!on_directory) OK(fsync(target));
    OK(ioctl(target, FS_IOC_GETFLAGS, &flags));
    flags |= on_directory ? FS_DIRSYNC_FL : FS_SYNC_FL;
    if (ioctl(target, FS_IOC_SETFLAGS, &flags) < 0 && errno != EOPNOTSUPP) OK(-1);
    OK(close(target));
}

static void sync_file(void) { OK(fsync(fd)); }
static void sync_data(void) { OK(fdatasync(fd)); }
static void write_back(void) { OK(sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER)); }

static void sync_directory(void) {
    int dir = OK(open(DIRS[below(3)], O_RDONLY));
    OK(fsync(dir));
    OK(close(dir));
}

/* A step that is listed twice is twice as likely. */
#define STEP(function) {#function, function}
static const struct {
    const char *name;
    void (*run)(void);
} KINDS[] = {
    STEP(plain_write), STEP(plain_write), STEP(plain_write), STEP(append), STEP(append),
    STEP(synced_write), STEP(synced_write), STEP(synced_overwrite), STEP(synced_overwrite),
    STEP(direct_write), STEP(untorn_write), STEP(asynchronous_write), STEP(store), STEP(store),
    STEP(resize), STEP(resize), STEP(allocate), STEP(allocate), STEP(shift), STEP(shift),
    STEP(create), STEP(add_link), STEP(move), STEP(move), STEP(replace), STEP(remove_name),
    STEP(change_mode), STEP(set_xattr), STEP(set_flag),
    STEP(sync_file), STEP(sync_data), STEP(sync_data), STEP(write_back), STEP(sync_directory),
};

static void set_up(void) {
    static const long SIZES[] = {4 * BLOCK, 10000, 6 * BLOCK};
    OK(mkdir("d", 0755));
    OK(mkdir("e", 0755));
    OK(write(OK(creat("untouched", 0644)), "kept\n", 5));
    /* Every block differs, so that a block at the wrong offset is detected. */
    for (size_t at = 0; at < sizeof bytes; at++) bytes[at] = '0' + at / BLOCK;
    for (int file = 0; file < 3; file++) OK(write(OK(creat(names[file], 0644)), bytes, SIZES[file]));
}

int main(int count, char **arguments) {
    if (count == 2 && strcmp(arguments[1], "setup") == 0) return set_up(), 0;
    if (count != 3) return 2;
    filesystem = arguments[1];
    state = strtoull(arguments[2], NULL, 10);
    for (step = 0; step < STEPS; step++) {
        /* Most steps act on the same file, because their interactions are what is being tested. */
        name = names[below(3) ? strtoull(arguments[2], NULL, 10) % 3 % name_count : (size_t)below(name_count)];
        fd = OK(open(name, O_RDWR));
        size = OK(lseek(fd, 0, SEEK_END));
        memset(bytes, 'a' + step, sizeof bytes);
        long kind = below(sizeof KINDS / sizeof *KINDS);
        KINDS[kind].run();
        OK(close(fd));
        OK(dprintf(1, "%d %s\n", step, KINDS[kind].name));
    }
    /* Changes something even if every step happened to do nothing. */
    OK(mkdir("last", 0755));
    return 0;
}
