/* Does file I/O through io_uring. The first argument chooses a scenario, and the second gives the
   ring's setup flags. Most scenarios replace "old" in the file f by "new", and then say so. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <linux/aio_abi.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ok.h"

static struct io_uring ring;
static struct io_uring_sqe *sqe;
static int fd, queued;

/* Queues a request with these flags. Its user data counts the requests of its batch. */
#define QUEUE(sqe_flags, op, ...) \
    (sqe = io_uring_get_sqe(&ring), io_uring_prep_##op(sqe, ##__VA_ARGS__), sqe->flags |= (sqe_flags), sqe->user_data = queued++)
#define LINK IOSQE_IO_LINK
#define FIXED IOSQE_FIXED_FILE

static void saved(void) { OK(write(1, "saved\n", 6)); }
static void submit(void) { if (io_uring_submit(&ring) < 0) exit(2); }
static void queue_save(int write_flags, int sync_flags) {
    QUEUE(write_flags, write, fd, "new\n", 4, 0);
    QUEUE(sync_flags, fsync, fd, 0);
}

/* Waits for a completion, and leaves it in the queue. */
static struct io_uring_cqe *peek(void) {
    struct io_uring_cqe *cqe;
    if (io_uring_wait_cqe(&ring, &cqe) < 0) exit(2);
    return cqe;
}

/* Consumes `count` completions, and exits at an error. */
static void reap(int count) {
    while (count--) {
        struct io_uring_cqe *cqe = peek();
        if (cqe->res < 0) exit(1);
        io_uring_cqe_seen(&ring, cqe);
    }
}

static void finish(int count) { submit(), reap(count), saved(); }

static void unlinked(void) { queue_save(0, 0), finish(2); }
static void linked(void) { queue_save(LINK, 0), finish(2); }
static void drained(void) { queue_save(0, IOSQE_IO_DRAIN), finish(2); }
static void skipped(void) { queue_save(LINK | IOSQE_CQE_SKIP_SUCCESS, 0), finish(1); }
static void sync_not_awaited(void) { queue_save(LINK, 0), finish(1), reap(1); }
static void acknowledged_in_ring(int flags) {
    queue_save(LINK, flags);
    QUEUE(0, write, 1, "saved\n", 6, 0);
    submit(), reap(3);
}
static void linked_ack(void) { acknowledged_in_ring(LINK); }
static void unlinked_ack(void) { acknowledged_in_ring(0); }

/* The sync is linked to other requests, but not to the write. */
static void sync_after_other_io(void) {
    int null = OK(open("/dev/null", O_WRONLY));
    char byte;
    QUEUE(0, write, fd, "new\n", 4, 0);
    QUEUE(LINK, read, fd, &byte, 1, 0), QUEUE(LINK, write, null, "x", 1, 0), QUEUE(0, fsync, fd, 0);
    finish(4);
}

static void two_batches(int waits) {
    QUEUE(0, write, fd, "new\n", 4, 0);
    submit();
    if (waits) peek();
    QUEUE(0, fsync, fd, 0);
    finish(2);
}
static void write_seen(void) { two_batches(1); }
static void write_not_awaited(void) { two_batches(0); }

static void synchronous(int waits) {
    QUEUE(0, write, fd, "new\n", 4, 0), sqe->rw_flags = RWF_DSYNC;
    finish(waits), reap(!waits);
}
static void dsync(void) { synchronous(1); }
static void dsync_not_awaited(void) { synchronous(0); }

static void spins(void) {
    queue_save(LINK, 0), submit();
    while (io_uring_cq_ready(&ring) < 2) {}
    saved();
}

static void polls(void) {
    queue_save(LINK, 0), submit();
    for (int n = 0; n < 2; n++) OK(poll(&(struct pollfd){ring.ring_fd, POLLIN}, 1, -1)), reap(1);
    saved();
}

static void reads_eventfd(void) {
    eventfd_t count;
    int events = OK(eventfd(0, 0));
    io_uring_register_eventfd_async(&ring, events);
    queue_save(LINK, 0), submit();
    while (io_uring_cq_ready(&ring) < 2) OK(eventfd_read(events, &count));
    saved();
}

static void *reap_two(void *unused) { return reap(2), unused; }
static void reaper_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, reap_two, NULL);
    queue_save(LINK, 0), submit();
    pthread_join(thread, NULL), saved();
}

/* Ways to write and sync f, and to wait for that. */
static void flush_waiting(void) { queue_save(LINK, 0), io_uring_submit_and_wait(&ring, 2), reap(2); }
static void flush_polling(void) {
    queue_save(LINK, 0), submit();
    for (int n = 0; n < 2; n++) OK(poll(&(struct pollfd){ring.ring_fd, POLLIN}, 1, -1)), reap(1);
}
static void flush_chain(void) {
    queue_save(LINK, LINK), QUEUE(0, write, OK(open("/dev/null", O_WRONLY)), "x", 1, 0);
    submit(), reap(3);
}
static void flush_aio(void) {
    aio_context_t context = 0;
    struct iocb sync = {.aio_lio_opcode = IOCB_CMD_FSYNC, .aio_fildes = fd}, *list = &sync;
    struct io_event event;
    OK(syscall(SYS_io_setup, 1, &context)), OK(pwrite(fd, "new\n", 4, 0));
    OK(syscall(SYS_io_submit, context, 1, &list));
    OK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
}

/* Acknowledges 40 ms after another thread has written f. It waits for that thread's sync only if
   the variable JOINS is set. */
static void *run_flush(void *flush) { return ((void (*)(void))flush)(), NULL; }
static void race(void (*flush)(void)) {
    pthread_t thread;
    char first = 0;
    pthread_create(&thread, NULL, run_flush, (void *)flush);
    while (first != 'n') usleep(1000), OK(pread(fd, &first, 1, 0));
    usleep(40000);
    if (getenv("JOINS")) pthread_join(thread, NULL), saved();
    else saved(), pthread_join(thread, NULL);
}
static void races_wait(void) { race(flush_waiting); }
static void races_poll(void) { race(flush_polling); }
static void races_chain(void) { race(flush_chain); }
static void races_aio(void) { race(flush_aio); }

/* Takes any count of bytes for success. */
static void ignores_short_write(void) {
    queue_save(IOSQE_IO_HARDLINK, 0), finish(2);
}

static void ignores_errors(void) {
    queue_save(LINK, 0);
    io_uring_submit_and_wait(&ring, 2), saved();
}

/* Replaces f through a fixed file that never has a descriptor. */
static void replace(int awaits_sync, int rename_flags) {
    if (io_uring_register_files(&ring, (int[]){OK(open(".", O_RDONLY)), -1}, 2) < 0) exit(2);
    QUEUE(LINK, openat_direct, AT_FDCWD, "t", O_WRONLY | O_CREAT | O_TRUNC, 0644, 1);
    QUEUE(LINK | FIXED, write, 1, "new\n", 4, 0);
    QUEUE(LINK | FIXED, fsync, 1, IORING_FSYNC_DATASYNC);
    if (awaits_sync) submit(), reap(3);
    QUEUE(LINK, close_direct, 1);
    QUEUE(rename_flags, renameat, AT_FDCWD, "t", AT_FDCWD, "f", 0);
    QUEUE(FIXED, fsync, 0, 0);
    finish(awaits_sync ? 3 : 6);
}
static void replaces(void) { replace(0, LINK); }
static void replaces_after_sync(void) { replace(1, LINK); }
static void rename_unlinked(void) { replace(0, 0); }

/* Succeeds if a sync that fails cancels the request linked after it. A pipe cannot be synced. */
static void failed_sync_cancels(void) {
    int pipes[2];
    OK(pipe(pipes));
    QUEUE(LINK, fsync, pipes[0], 0), QUEUE(0, nop), submit();
    io_uring_cqe_seen(&ring, peek());
    exit(peek()->res != -ECANCELED);
}

/* Submits the batch, and prints its `count` completions in the order of their requests. */
static void show(int count) {
    int results[16];
    for (int n = 0; n < queued; n++) results[n] = -999;
    submit();
    while (count--) {
        struct io_uring_cqe *cqe = peek();
        results[cqe->user_data] = cqe->res;
        io_uring_cqe_seen(&ring, cqe);
    }
    for (int n = 0; n < queued; n++) fprintf(stderr, "%d ", results[n]);
    fputs("\n", stderr), queued = 0;
}

/* Makes each kind of request. What it prints must not depend on whether it is recorded. */
static void requests(void) {
    static char buffer[16] = "fixed";
    struct iovec two[] = {{"ab", 2}, {"cd", 2}};
    struct __kernel_timespec brief = {.tv_nsec = 1000000}, long_time = {.tv_sec = 60};
    int pipes[2], sockets[2], appends = OK(open("f", O_WRONLY | O_APPEND));
    OK(pipe(pipes)), OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    io_uring_register_buffers(&ring, &(struct iovec){buffer, 8}, 1);
    io_uring_register_files(&ring, (int[]){fd, -1, -1}, 3);
    io_uring_register_ring_fd(&ring);

    QUEUE(LINK, writev, fd, two, 2, -1), QUEUE(LINK | FIXED, write_fixed, 0, buffer, 5, -1, 0);
    QUEUE(LINK, write, appends, "e", 1, 0), QUEUE(LINK, fallocate, fd, 0, 0, 20);
    QUEUE(LINK, sync_file_range, fd, 0, 0, SYNC_FILE_RANGE_WRITE);
    QUEUE(LINK, fsync, fd, 0), sqe->off = 4, sqe->len = 5;
    QUEUE(0, read, fd, buffer, 3, 2), show(7);
    fprintf(stderr, "%s\n", buffer);

    QUEUE(LINK, mkdirat, AT_FDCWD, "d", 0755), QUEUE(LINK, linkat, AT_FDCWD, "f", AT_FDCWD, "d/g", 0);
    QUEUE(LINK, symlinkat, "g", AT_FDCWD, "d/s"), QUEUE(0, unlinkat, AT_FDCWD, "d/g", 0), show(4);

    /* A short read and a buffer that is not registered break their links. A hard link holds. */
    QUEUE(LINK, read, fd, buffer, 16, 10), QUEUE(LINK, write, fd, "no", 2, 0), QUEUE(0, nop), show(3);
    QUEUE(IOSQE_IO_HARDLINK, write_fixed, fd, buffer, 9, 0, 0), QUEUE(0, write, fd, "h", 1, 0), show(2);
    QUEUE(0, fsync, fd, 0), sqe->buf_index = 1, show(1);
    QUEUE(LINK, unlinkat, AT_FDCWD, "none", 0), QUEUE(0, nop), show(2);

    /* Links and drains between file I/O and the requests that the kernel runs. */
    QUEUE(LINK, send, sockets[0], "net", 3, 0), QUEUE(LINK, recv, sockets[1], buffer, 3, 0);
    QUEUE(LINK, write, fd, buffer, 3, 1), QUEUE(0, send, sockets[0], "x", 1, 0), show(4);
    QUEUE(LINK, timeout, &brief, 0, 0), QUEUE(0, write, fd, "no", 2, 0), show(2);
    QUEUE(LINK, write, fd, "t", 1, 2), QUEUE(0, link_timeout, &long_time, 0), show(2);
    QUEUE(0, timeout, &brief, 0, 0), QUEUE(IOSQE_IO_DRAIN, write, fd, "d", 1, 3), QUEUE(IOSQE_IO_DRAIN, nop), show(3);
    QUEUE(LINK, write, pipes[1], "pipe", 4, 0), QUEUE(0, splice, pipes[0], -1, fd, 12, 4, 0), show(2);

    QUEUE(LINK, files_update, &appends, 1, 1), QUEUE(FIXED, write, 1, "u", 1, 0), show(2);
    QUEUE(0, openat_direct, AT_FDCWD, "d/n", O_WRONLY | O_CREAT, 0444, 0), sqe->file_index = IORING_FILE_INDEX_ALLOC, show(1);
    QUEUE(LINK | FIXED, write, 2, "n", 1, 0), QUEUE(LINK, close_direct, 2), QUEUE(FIXED, write, 2, "no", 2, 0), show(3);
    QUEUE(LINK, openat, AT_FDCWD, "d/n", O_RDONLY, 0), QUEUE(0, close, appends), show(2);

    /* The completion queue overflows, and holds nothing but our completions. */
    for (int n = 0; n < 48; n++) QUEUE(0, read, fd, buffer, 1, 0), submit();
    reap(48), queued = 0;
    QUEUE(LINK | IOSQE_CQE_SKIP_SUCCESS, read, fd, buffer, 16, 10), QUEUE(0, write, fd, "no", 2, 0), show(1);
    fprintf(stderr, "%d left\n", io_uring_cq_ready(&ring));
}

static void *fill_pipe(void *pipe) { return usleep(20000), OK(write(*(int *)pipe, "late", 4)), NULL; }

/* Makes unusual and invalid requests. What it prints must not depend on whether it is recorded. */
static void odd_requests(void) {
    static char buffer[16];
    int pipes[2], sockets[2], status;
    struct iovec all = {buffer, 16};
    pthread_t thread;
    OK(pipe(pipes)), OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    io_uring_register_files(&ring, (int[]){-1, -1, -1}, 3);

    /* An invalid entry cancels its whole chain, and can end the submission. */
    QUEUE(LINK, write, fd, "no", 2, 0), QUEUE(0, fsync, fd, 2), show(2);
    QUEUE(LINK, renameat, AT_FDCWD, "f", AT_FDCWD, "g", 0), sqe->buf_index = 1, QUEUE(0, write, fd, "no", 2, 0), show(2);
    QUEUE(0, mkdirat, AT_FDCWD, "d", 0755), sqe->off = 1, show(1);
    QUEUE(0, unlinkat, AT_FDCWD, "f", 0), sqe->len = 1, show(1);
    QUEUE(0, symlinkat, "f", AT_FDCWD, "s"), sqe->len = 1, show(1);
    QUEUE(0, close, fd), sqe->len = 1, show(1);
    QUEUE(0, write, fd, "a", 1, 0), QUEUE(0, fsync, fd, 2), QUEUE(0, write, fd, "b", 1, 1);
    fprintf(stderr, "%d submitted\n", io_uring_submit(&ring)), show(3);
    QUEUE(0, write, fd, "no", 2, 0), sqe->rw_flags = RWF_HIPRI, show(1);

    /* Which results of the kernel's own requests cancel the file I/O after them. */
    OK(write(pipes[1], "x", 1)), QUEUE(LINK, readv, pipes[0], &all, 1, 0), QUEUE(0, write, fd, "no", 2, 0), show(2);
    OK(write(sockets[1], "x", 1)), OK(shutdown(sockets[1], SHUT_WR));
    QUEUE(LINK, recv, sockets[0], buffer, 2, MSG_WAITALL), QUEUE(0, write, fd, "no", 2, 0), show(2);
    QUEUE(LINK, fsync, pipes[0], 0), QUEUE(0, write, fd, "c", 1, 0), show(2);
    QUEUE(LINK, fsync, 999, 0), QUEUE(0, write, fd, "no", 2, 0), show(2);
    QUEUE(LINK, getxattr, "user.none", buffer, "f", 16), QUEUE(0, write, fd, "d", 1, 0), show(2);
    QUEUE(LINK, madvise, buffer + 1, 1, 0), QUEUE(0, write, fd, "e", 1, 0), show(2);

    /* A splice waits for its pipe, unless it asks not to. */
    QUEUE(0, splice, pipes[0], -1, fd, 0, 4, SPLICE_F_NONBLOCK), show(1);
    pthread_create(&thread, NULL, fill_pipe, &pipes[1]);
    QUEUE(0, splice, pipes[0], -1, fd, 0, 4, 0), show(1), pthread_join(thread, NULL);

    /* Fixed files. */
    QUEUE(0, files_update, ((int[]){fd, 999, fd}), 3, 0), show(1);
    QUEUE(FIXED, write, 2, "no", 2, 0), show(1);
    QUEUE(0, openat_direct, AT_FDCWD, "f", O_PATH, 0, 1), show(1);
    QUEUE(0, openat2_direct, AT_FDCWD, "n", (&(struct open_how){O_WRONLY | O_CREAT | O_CLOEXEC, 0644}), 1), show(1);

    /* A direct open keeps the process's lock. */
    struct flock lock = {.l_type = F_WRLCK};
    OK(fcntl(fd, F_SETLK, &lock));
    QUEUE(LINK, openat_direct, AT_FDCWD, "f", O_RDWR, 0, 1), QUEUE(0, close_direct, 1), show(2);
    if (!fork()) _exit(fcntl(fd, F_SETLK, &lock) < 0);
    wait(&status), fprintf(stderr, "locked: %d\n", WEXITSTATUS(status));
}

/* Several threads queue entries under a lock, and submit them outside it. */
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static void *submit_shared(void *unused) {
    for (int n = 0; n < 100; n++) {
        pthread_mutex_lock(&queue_lock);
        if (n % 2) QUEUE(IOSQE_CQE_SKIP_SUCCESS, write, fd, "x", 1, queued);
        else QUEUE(IOSQE_CQE_SKIP_SUCCESS, nop);
        unsigned tail = ring.sq.sqe_head = ring.sq.sqe_tail;
        io_uring_smp_store_release(ring.sq.ktail, tail);
        pthread_mutex_unlock(&queue_lock);
        while ((int)(io_uring_smp_load_acquire(ring.sq.khead) - tail) < 0)
            OK(syscall(SYS_io_uring_enter, ring.ring_fd, n % 4 < 2 ? 1 : 16, 0, 0, NULL, 0));
    }
    return unused;
}
static void shared_ring(void) {
    pthread_t threads[4];
    for (int n = 0; n < 4; n++) pthread_create(&threads[n], NULL, submit_shared, NULL);
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
}

/* A ring with polled completions takes no file I/O but direct reads and writes. */
static void updates_files(void) {
    static char sector[4096] __attribute__((aligned(4096))) = "new\n";
    int direct = open("f", O_WRONLY | O_DIRECT);
    if (direct < 0) return;
    io_uring_register_files(&ring, (int[]){-1}, 1);
    QUEUE(0, files_update, &direct, 1, 0), submit(), reap(1);
    QUEUE(FIXED, write, 0, sector, sizeof sector, 0), submit(), reap(1);
}

static void splices_hidden_pipe(void) {
    OK(mkfifo("fifo", 0600)), io_uring_register_files(&ring, (int[]){-1}, 1);
    QUEUE(0, openat_direct, AT_FDCWD, "fifo", O_RDWR, 0, 0), submit(), reap(1);
    QUEUE(LINK | FIXED, write, 0, "new\n", 4, 0), QUEUE(0, splice, 0, -1, fd, 0, 4, SPLICE_F_FD_IN_FIXED), finish(2);
}

static void ambiguous_link(void) {
    int null = OK(open("/dev/null", O_WRONLY));
    QUEUE(0, write, null, "x", 1, 0), queued = 0, QUEUE(LINK, write, null, "x", 1, 0);
    queue_save(LINK, 0), finish(4);
}

static void personality(void) {
    queue_save(LINK, 0), sqe->personality = io_uring_register_personality(&ring), finish(2);
}

/* Reads the file that the variable INPUT names, as a check command would. */
static void reads_input(void) {
    char byte;
    QUEUE(0, read, OK(open(getenv("INPUT"), O_RDONLY)), &byte, 1, 0), submit(), reap(1);
}

static void probe(void) {
    if (!io_uring_opcode_supported(io_uring_get_probe(), IORING_OP_SEND_ZC)) exit(1);
}

#define SCENARIO(name) {#name, name}
static const struct { const char *name; void (*run)(void); } scenarios[] = {
    SCENARIO(unlinked), SCENARIO(linked), SCENARIO(drained), SCENARIO(skipped), SCENARIO(sync_not_awaited),
    SCENARIO(linked_ack), SCENARIO(unlinked_ack), SCENARIO(write_seen), SCENARIO(write_not_awaited),
    SCENARIO(dsync), SCENARIO(dsync_not_awaited), SCENARIO(spins), SCENARIO(polls), SCENARIO(reaper_thread),
    SCENARIO(ignores_errors), SCENARIO(ignores_short_write), SCENARIO(replaces), SCENARIO(rename_unlinked), SCENARIO(requests),
    SCENARIO(personality), SCENARIO(reads_input), SCENARIO(reads_eventfd), SCENARIO(probe),
    SCENARIO(races_wait), SCENARIO(races_poll), SCENARIO(races_chain), SCENARIO(races_aio),
    SCENARIO(replaces_after_sync), SCENARIO(failed_sync_cancels), SCENARIO(sync_after_other_io),
    SCENARIO(odd_requests), SCENARIO(shared_ring), SCENARIO(updates_files), SCENARIO(splices_hidden_pipe),
    SCENARIO(ambiguous_link),
};

int main(int count, char **arguments) {
    if (io_uring_queue_init(16, &ring, count > 2 ? atoi(arguments[2]) : 0) < 0) return 2;
    fd = open("f", O_RDWR);
    for (size_t n = 0; n < sizeof scenarios / sizeof *scenarios; n++)
        if (!strcmp(arguments[1], scenarios[n].name)) return scenarios[n].run(), 0;
    return 2;
}
