/* Programs whose verdicts depend on the exact semantics of a system call. The argument chooses one.
 *
 * Each starts with a file "f" of 16 KiB of "o", changes it or renames "a" to "b", and acknowledges.
 * $OUTSIDE is a directory on the same filesystem, outside the data directory. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ok.h"

enum { BLOCK = 4096, SIZE = 4 * BLOCK, UNTORN = 0x40 /* RWF_ATOMIC */ };

static int f;
static char draft[4096];
static _Alignas(BLOCK) char aligned[SIZE];

static void acknowledge(void) {
    OK(write(1, "done\n", 5));
    exit(0);
}

static void sync_directory(void) { OK(fsync(OK(open(".", O_RDONLY)))); }
/* Replaces "ooo" with one store. A memcpy of three bytes makes two, and a crash can part them. */
static char *store_new(char *bytes) { *(volatile int *)bytes = *(int *)"newo"; return bytes; }
static char *map(int fd, int protection) { return (char *)OK(mmap(NULL, BLOCK, protection, MAP_SHARED, fd, 0)); }
static char *map_writable(int fd) { return map(fd, PROT_READ | PROT_WRITE); }

static void msync_through(int flags) {
    char *view = map(OK(open("f", flags)), PROT_READ);
    store_new(map_writable(f));
    OK(msync(view, BLOCK, MS_SYNC));
}
static void msync_read_only_descriptor(void) { msync_through(O_RDONLY); }
static void msync_read_only_protection(void) { msync_through(O_RDWR); }

static void rename_append_and_sync(long offset) {
    OK(rename("a", "b"));
    OK(pwrite(f, "tail", 4, SIZE));
    OK(pwrite(OK(open("f", O_RDWR | O_DSYNC)), "new", 3, offset));
}
static void range_sync_elsewhere(void) { rename_append_and_sync(0); }
static void range_sync_of_the_append(void) { rename_append_and_sync(SIZE); }

/* A mapped file outside the data directory that durably holds "ooo". */
static int draft_fd;
static char *mapped_draft(void) {
    draft_fd = OK(open(draft, O_RDWR | O_CREAT, 0644));
    OK(write(draft_fd, "ooo", 3));
    char *bytes = map_writable(draft_fd);
    OK(fsync(draft_fd));
    return bytes;
}

static void move_in(void) {
    OK(rename(draft, "f"));
    sync_directory();
}

static void stored_outside(void) {
    store_new(mapped_draft());
    move_in();
}

/* The recorder stops tracking an unmapped file after many other mmap calls. */
static void stored_outside_and_unmapped(int syncs) {
    char *bytes = store_new(mapped_draft());
    if (syncs) OK(msync(bytes, BLOCK, MS_SYNC));
    OK(munmap(bytes, BLOCK));
    for (int n = 0; n < 300; n++) OK(munmap(map(f, PROT_READ), BLOCK));
    move_in();
}
static void stored_outside_long_ago(void) { stored_outside_and_unmapped(0); }
static void msynced_outside_long_ago(void) { stored_outside_and_unmapped(1); }

static void msynced_outside(void) {
    OK(msync(store_new(mapped_draft()), BLOCK, MS_SYNC));
    move_in();
}

static void stored_outside_and_synced_inside(void) {
    stored_outside();
    OK(fsync(draft_fd));
}

static void stored_after_moving_in(void) {
    char *bytes = mapped_draft();
    move_in();
    store_new(bytes);
}

static void msynced_after_moving_in(void) {
    char *bytes = mapped_draft();
    move_in();
    OK(msync(store_new(bytes), BLOCK, MS_SYNC));
}

static void stored_while_moved_out(void) {
    int fd = OK(open("t", O_RDWR | O_CREAT, 0644));
    OK(write(fd, "ooo", 3));
    char *bytes = map_writable(fd);
    OK(rename("t", draft));
    OK(fsync(fd));
    store_new(bytes);
    move_in();
}

static aio_context_t context;
static struct iocb request;

static void submit(int fd, const char *bytes, long length, long offset) {
    if (!context) OK(syscall(SYS_io_setup, 8, &context));
    request.aio_lio_opcode = IOCB_CMD_PWRITE;
    request.aio_fildes = fd;
    request.aio_buf = (size_t)bytes;
    request.aio_nbytes = length;
    request.aio_offset = offset;
    OK(syscall(SYS_io_submit, context, 1, (struct iocb *[]){&request}));
}

static long collect(void) {
    struct io_event event;
    OK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
    return event.res;
}

static void reuse_request(int collected) {
    submit(f, "new", 3, 0);
    submit(f, "other", 5, BLOCK);
    while (collected--) collect();
    OK(fsync(f));
}
static void aio_reused(void) { reuse_request(2); }
static void aio_reused_and_one_collected(void) { reuse_request(1); }

static void signal_eventfd(int reads) {
    eventfd_t count;
    request.aio_flags = IOCB_FLAG_RESFD;
    request.aio_resfd = OK(eventfd(0, 0));
    submit(f, "new", 3, 0);
    if (reads) OK(eventfd_read(request.aio_resfd, &count));
    OK(fsync(f));
}
static void aio_eventfd_read(void) { signal_eventfd(1); }
static void aio_eventfd_unread(void) { signal_eventfd(0); }

static void aio_destroyed(void) {
    submit(f, "new", 3, 0);
    OK(syscall(SYS_io_destroy, context));
    OK(fsync(f));
}

static void aio_in_a_child_that_exits(void) {
    if (OK(fork()) == 0) {
        submit(f, "new", 3, 0);
        _exit(0);
    }
    OK(wait(NULL));
    OK(fsync(f));
}

static pthread_t main_thread;
static void *write_once_main_has_exited(void *unused) {
    pthread_join(main_thread, NULL);
    usleep(50000);
    submit(f, "new", 3, 0);
    collect();
    OK(fsync(f));
    acknowledge();
    return unused;
}

static void aio_after_main_has_exited(void) {
    pthread_t other;
    main_thread = pthread_self();
    pthread_create(&other, NULL, write_once_main_has_exited, NULL);
    pthread_exit(NULL);
}

/* Beyond RLIMIT_FSIZE, a write that crosses the limit is short, and one that starts there fails. */
static void fail_and_fall_short(void) {
    signal(SIGXFSZ, SIG_IGN);
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){SIZE + 2, SIZE + 2}));
    submit(f, "lost", 4, 2 * SIZE);
    submit(f, "short", 5, SIZE);
    if (collect() != -EFBIG || collect() != 2) exit(1);
    OK(pwrite(f, "new", 3, 0));
}
static void aio_failed(void) { fail_and_fall_short(); }

static void aio_failed_then_synced(void) {
    fail_and_fall_short();
    OK(fsync(f));
}

static void aio_synced_then_overwritten(void) {
    submit(OK(open("f", O_RDWR | O_DSYNC)), "ooo", 3, 0);
    OK(pwrite(f, "new", 3, 0));
    collect();
}

static void shift_and_overwrite(int mode, int syncs, long offset) {
    OK(fallocate(f, mode, 0, BLOCK));
    if (syncs) OK(fsync(f));
    OK(pwrite(f, "new", 3, offset));
    OK(fsync(f));
}
static void collapse(void) { shift_and_overwrite(FALLOC_FL_COLLAPSE_RANGE, 0, 0); }
static void collapse_synced(void) { shift_and_overwrite(FALLOC_FL_COLLAPSE_RANGE, 1, 0); }
static void insert(void) { shift_and_overwrite(FALLOC_FL_INSERT_RANGE, 0, SIZE); }
static void insert_synced(void) { shift_and_overwrite(FALLOC_FL_INSERT_RANGE, 1, SIZE); }

static void grow_by_fallocate(void) {
    OK(fallocate(f, 0, 0, 64 * SIZE));
    OK(fsync(f));
}

static void grow_by_truncate(void) {
    OK(ftruncate(f, 64 * SIZE));
    OK(fsync(f));
}

/* Fills the filesystem, so run it only on a small volume that the test created. */
static void fallocate_fails(void) {
    struct stat found;
    if (fallocate(f, 0, 0, 64 << 20) == 0 || errno != ENOSPC) exit(1);
    OK(fstat(f, &found));
    if (found.st_size == SIZE) exit(1);
    OK(pwrite(f, "new", 3, 0));
    OK(fsync(f));
}

static void overwrite_directly(int flags) {
    struct iovec all = {memset(aligned, 'n', SIZE), SIZE};
    OK(pwritev2(OK(open("f", O_RDWR | O_DIRECT)), &all, 1, 0, flags));
    OK(fsync(f));
}
static void direct_write(void) { overwrite_directly(0); }
static void untorn_write(void) { overwrite_directly(UNTORN); }

#define SCENARIO(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} scenarios[] = {
    SCENARIO(msync_read_only_descriptor), SCENARIO(msync_read_only_protection),
    SCENARIO(range_sync_elsewhere), SCENARIO(range_sync_of_the_append),
    SCENARIO(stored_outside), SCENARIO(stored_outside_long_ago), SCENARIO(msynced_outside),
    SCENARIO(msynced_outside_long_ago), SCENARIO(stored_outside_and_synced_inside),
    SCENARIO(stored_after_moving_in), SCENARIO(msynced_after_moving_in), SCENARIO(stored_while_moved_out),
    SCENARIO(aio_reused), SCENARIO(aio_reused_and_one_collected), SCENARIO(aio_eventfd_read),
    SCENARIO(aio_eventfd_unread), SCENARIO(aio_destroyed), SCENARIO(aio_in_a_child_that_exits),
    SCENARIO(aio_after_main_has_exited), SCENARIO(aio_failed), SCENARIO(aio_failed_then_synced),
    SCENARIO(aio_synced_then_overwritten),
    SCENARIO(collapse), SCENARIO(collapse_synced), SCENARIO(insert), SCENARIO(insert_synced),
    SCENARIO(grow_by_fallocate), SCENARIO(grow_by_truncate), SCENARIO(fallocate_fails),
    SCENARIO(direct_write), SCENARIO(untorn_write),
};

int main(int count, char **arguments) {
    snprintf(draft, sizeof draft, "%s/draft", getenv("OUTSIDE") ? getenv("OUTSIDE") : "..");
    f = OK(open("f", O_RDWR));
    for (size_t n = 0; count == 2 && n < sizeof scenarios / sizeof *scenarios; n++) {
        if (strcmp(arguments[1], scenarios[n].name) == 0) {
            scenarios[n].run();
            acknowledge();
        }
    }
    return 2;
}
