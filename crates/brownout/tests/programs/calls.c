/* Makes the system calls that the recorder must understand. The argument chooses a scenario. */
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "ok.h"

static int create(const char *name, int flags) { return OK(open(name, O_RDWR | O_CREAT | flags, 0644)); }
static void print(const char *line) { OK(write(1, line, strlen(line))); }

static void writes(void) {
    struct iovec two[] = {{"ab", 2}, {"cd", 2}};
    int fd = create("f", 0);
    OK(write(fd, "12345", 5));
    OK(pwrite(fd, "x", 1, 9));
    OK(writev(fd, two, 2));
    OK(pwritev(fd, two, 2, 20));
    OK(pwritev2(fd, two, 1, -1, 0));
    OK(pwritev2(fd, two, 1, 0, RWF_APPEND | RWF_DSYNC));
    OK(pwrite(create("f", O_APPEND), "e", 1, 0));
    OK(write(create("f", O_SYNC), "s", 1));
    if (write(OK(open("f", O_RDONLY)), "no", 2) >= 0) exit(1);
}

static void shared_offsets(void) {
    int fd = create("f", 0);
    OK(write(OK(dup(fd)), "aa", 2));
    if (OK(fork()) == 0) {
        OK(dup2(fd, 1));
        execlp("printf", "printf", "bbb", NULL);
    }
    OK(wait(NULL));
    OK(write(fd, "c", 1));
}

static void copies(void) {
    int source = OK(open("old", O_RDONLY)), fd = create("f", 0), ends[2];
    loff_t from = 0, to = 100;
    OK(sendfile(fd, source, &from, 3));
    from = 0;
    OK(copy_file_range(source, &from, fd, &to, 4, 0));
    OK(pipe(ends));
    if (OK(fork()) == 0) {
        /* The parent is already blocked in splice, and the recorder must still let this call run. */
        usleep(100000);
        create("g", 0);
        _exit(write(ends[1], "piped", 5) != 5);
    }
    OK(splice(ends[0], NULL, fd, NULL, 5, 0));
    OK(wait(NULL));
}

static void sizes(void) {
    int fd = create("old", 0);
    OK(ftruncate(fd, 5000));
    OK(truncate("old", 3));
    OK(fallocate(fd, 0, 0, 8192));
    OK(fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 65536));
    OK(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 1, 1));
    OK(open("old", O_WRONLY | O_TRUNC));
}

/* Not every filesystem supports these. Where they work, trace verification shows that they were recorded. */
static void fallocate_modes(void) {
    int fd = create("f", 0);
    for (char page = 1; page < 5; page++) OK(pwrite(fd, &page, 1, page * 4096));
    fallocate(fd, FALLOC_FL_COLLAPSE_RANGE, 4096, 4096);
    fallocate(fd, FALLOC_FL_INSERT_RANGE, 0, 8192);
    fallocate(fd, FALLOC_FL_ZERO_RANGE, 12000, 20000);
}

static void names(void) {
    struct open_how how = {.flags = O_WRONLY | O_CREAT, .mode = 0600, .resolve = RESOLVE_IN_ROOT};
    struct sockaddr_un address = {AF_UNIX, "socket"};
    OK(mkdir("d", 0755));
    int dir = OK(open("d", O_RDONLY));
    OK(rename("d/", "e/"));
    OK(syscall(SYS_openat2, dir, "/a", &how, sizeof how));
    OK(link("e/a", "b"));
    OK(rename("b", "e/a"));
    OK(symlink("e/c", "dangling"));
    create("dangling", 0);
    OK(renameat2(dir, "c", AT_FDCWD, "old", RENAME_EXCHANGE));
    if (renameat2(dir, "c", AT_FDCWD, "old", RENAME_NOREPLACE) == 0) exit(1);
    OK(mkfifo("fifo", 0600));
    OK(bind(OK(socket(AF_UNIX, SOCK_STREAM, 0)), (void *)&address, sizeof address));
    OK(chdir("e"));
    OK(unlink("../b"));
}

static void unnamed(void) {
    char path[64];
    int fd = OK(open(".", O_TMPFILE | O_WRONLY, 0644));
    OK(write(fd, "abc", 3));
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    OK(linkat(AT_FDCWD, path, AT_FDCWD, "f", AT_SYMLINK_FOLLOW));
    fd = create("old", 0);
    OK(unlink("old"));
    OK(write(fd, "z", 1));
    OK(close(fd));
    /* This is likely to get the inode number that has just been freed. */
    OK(write(create("g", 0), "gg", 2));
}

static void attributes(void) {
    struct timespec times[] = {{5, 0}, {7, 0}};
    OK(chmod("old", 0600));
    OK(fchmod(create("old", 0), 0640));
    OK(utimensat(AT_FDCWD, "old", times, 0));
    if (setxattr("old", "user.kept", "1", 1, 0) == 0) {
        OK(setxattr("old", "user.gone", "2", 1, 0));
        OK(removexattr("old", "user.gone"));
    }
}

static void syncs(void) {
    int fd = create("f", 0);
    OK(fsync(fd));
    OK(fdatasync(OK(open(".", O_RDONLY))));
    OK(sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE));
    OK(syncfs(fd));
    OK(syncfs(OK(open("/proc", O_RDONLY))));
    if (fsync(OK(open("f", O_PATH))) == 0) exit(1);
}

static void mappings(void) {
    long page = getpagesize();
    int fd = create("f", 0);
    OK(ftruncate(fd, 4 * page));
    char *map = mmap(NULL, 2 * page, PROT_READ, MAP_SHARED, fd, 2 * page);
    char *private = mmap(NULL, page, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    OK(close(fd));
    OK(mprotect(map, 2 * page, PROT_READ | PROT_WRITE));
    private[0] = map[page + 4] = 'a';
    OK(msync(map + page, 10, MS_SYNC));
    map[0] = 'b';
    OK(msync(map, page, MS_ASYNC));
    print("stored\n");
    map[600] = 'c';
    OK(munmap(map, 2 * page));
}

/* Overwrites "old" asynchronously and syncs it. It collects the completion before the sync only if wait_first. */
static void aio(int wait_first) {
    aio_context_t context = 0;
    struct io_event event;
    int fd = create("old", 0);
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = fd, .aio_buf = (size_t)"new\n", .aio_nbytes = 4};
    struct iocb *list[] = {&request};
    OK(syscall(SYS_io_setup, 8, &context));
    OK(syscall(SYS_io_submit, context, 1, list));
    if (wait_first) OK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
    OK(fsync(fd));
    if (!wait_first) OK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
    print("done\n");
}
static void aio_waits(void) { aio(1); }
static void aio_races(void) { aio(0); }

/* Submits a write and a sync together, and waits for both. */
static void aio_batch(void) {
    aio_context_t context = 0;
    struct io_event events[2];
    struct iocb write = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = create("old", 0), .aio_buf = (size_t)"new\n", .aio_nbytes = 4};
    struct iocb sync = {.aio_lio_opcode = IOCB_CMD_FSYNC, .aio_fildes = write.aio_fildes};
    OK(syscall(SYS_io_setup, 8, &context));
    OK(syscall(SYS_io_submit, context, 2, (struct iocb *[]){&write, &sync}));
    OK(syscall(SYS_io_getevents, context, 2, 2, events, NULL));
    print("done\n");
}

static int shared_fd;
static void *append(void *rounds) {
    for (long n = 0; n != (long)rounds; n++) {
        char name[32];
        int len = snprintf(name, sizeof name, "t%d", gettid());
        OK(write(shared_fd, name, len));
        OK(close(create(name, 0)));
        OK(rename(name, "last"));
    }
    return NULL;
}

static void start_threads(pthread_t *all, long rounds) {
    shared_fd = create("f", 0);
    for (int n = 0; n < 6; n++) pthread_create(&all[n], NULL, append, (void *)rounds);
}

static void threads(void) {
    pthread_t all[6];
    start_threads(all, 50);
    for (int n = 0; n < 6; n++) pthread_join(all[n], NULL);
}

/* Exits while its threads are in the middle of calls. */
static void exit_during_calls(void) {
    pthread_t all[6];
    start_threads(all, -1);
    usleep(20000);
}

static void *splice_for_ever(void *ends) {
    OK(splice(*(int *)ends, NULL, create("f", 0), NULL, 100, 0));
    return NULL;
}

/* Exits while a thread is blocked in a call whose first argument could be mistaken for its result. */
static void exit_during_splice(void) {
    static int ends[2];
    pthread_t one;
    OK(write(create("f", 0), "0123456789", 10));
    OK(pipe(ends));
    pthread_create(&one, NULL, splice_for_ever, ends);
    usleep(200000);
}

static void *become_shell(void *unused) {
    execlp("sh", "sh", "-c", "echo after > g", NULL);
    return unused;
}

static void thread_executes(void) {
    pthread_t all[6], one;
    start_threads(all, -1);
    usleep(5000);
    pthread_create(&one, NULL, become_shell, NULL);
    append((void *)-1);
}

static void stop_and_continue(void) {
    int status, child = OK(fork());
    if (child == 0) {
        raise(SIGSTOP);
        create("second", 0);
        _exit(0);
    }
    OK(waitpid(child, &status, WUNTRACED));
    usleep(50000);
    create("first", 0);
    OK(kill(child, SIGCONT));
    OK(wait(NULL));
}

static void store_then_synced_write(void) {
    char *map = mmap(NULL, 4, PROT_READ | PROT_WRITE, MAP_SHARED, create("old", 0), 0);
    int log = create("log", O_DSYNC);
    map[0] = 'n';
    OK(write(log, "n", 1));
}

static void contended_lock(void) {
    OK(fork());
    OK(fork());
    for (int n = 0; n < 300; n++) {
        if (close(open("lock", O_WRONLY | O_CREAT | O_EXCL, 0644)) == 0) OK(unlink("lock"));
    }
    while (wait(NULL) > 0) {}
}

static void replace_each(void) {
    for (const char **name = (const char *[]){"one", "two", "three", NULL}; *name; name++) {
        OK(write(create("next", 0), "new\n", 4));
        OK(rename("next", *name));
    }
}

static void call_32_bit(void) {
    create("f", 0);
#ifdef __x86_64__
    long result = 20; /* getpid, in the i386 table */
    __asm__ volatile("int $0x80" : "+a"(result));
#else
    /* Only a 32-bit program can make such a call. This one is `mov r7, #1; svc 0`, which exits. */
    enum { BASE = 0x100000, CODE = sizeof(Elf32_Ehdr) + sizeof(Elf32_Phdr), SIZE = CODE + 8 };
    struct { Elf32_Ehdr file; Elf32_Phdr segment; uint32_t code[2]; } program = {
        {ELFMAG "\1\1\1", ET_EXEC, EM_ARM, EV_CURRENT, BASE + CODE, sizeof(Elf32_Ehdr), 0, EF_ARM_EABI_VER5, sizeof(Elf32_Ehdr), sizeof(Elf32_Phdr), 1},
        {PT_LOAD, 0, BASE, BASE, SIZE, SIZE, PF_R | PF_X, 0x10000},
        {0xe3a07001, 0xef000000},
    };
    int fd = OK(memfd_create("program", 0));
    OK(write(fd, &program, SIZE));
    fexecve(fd, (char *[]){"program", NULL}, environ);
    raise(SIGSEGV);
#endif
}

static void publish_without_sync(void) {
    int fd = create("next", 0);
    OK(write(fd, "new\n", 4)); /* the call site */
    OK(rename("next", "old"));
}

#define SCENARIO(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} scenarios[] = {
    SCENARIO(writes), SCENARIO(shared_offsets), SCENARIO(copies), SCENARIO(sizes), SCENARIO(fallocate_modes),
    SCENARIO(names), SCENARIO(unnamed), SCENARIO(attributes), SCENARIO(syncs), SCENARIO(mappings),
    SCENARIO(aio_waits), SCENARIO(aio_races), SCENARIO(aio_batch), SCENARIO(threads), SCENARIO(exit_during_calls),
    SCENARIO(thread_executes), SCENARIO(stop_and_continue), SCENARIO(call_32_bit), SCENARIO(publish_without_sync),
    SCENARIO(store_then_synced_write), SCENARIO(contended_lock), SCENARIO(replace_each), SCENARIO(exit_during_splice),
};

int main(int count, char **arguments) {
    for (size_t n = 0; count == 2 && n < sizeof scenarios / sizeof *scenarios; n++) {
        if (strcmp(arguments[1], scenarios[n].name) == 0) {
            scenarios[n].run();
            return 0;
        }
    }
    return 2;
}
