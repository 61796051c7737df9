/* Stores to a mapping of the file "log". The first argument names the scenario. A record is the
 * mark 'M' at the start of the file, and the body "bb" after it. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ok.h"

#define REQUIRE(condition) OK((condition) ? 0 : -1)

static volatile char *map;
static long page, size;
static int is_mark_first;

static void commit(void) {
    OK(msync((char *)map, size, MS_SYNC));
    OK(write(1, "committed\n", 10));
}

static void append(void) {
    if (is_mark_first) map[0] = 'M';
    map[1] = 'b';
    map[2] = 'b';
    map[0] = 'M';
    commit();
}

static void wait_for(int child, int expected_status) {
    int status;
    OK(waitpid(child, &status, 0));
    REQUIRE(status == expected_status);
}

static void in_child(void) {
    int child = OK(fork());
    if (child == 0) {
        append();
        _exit(0);
    }
    wait_for(child, 0);
}

/* Far more stores than are watched come first, in the page of the record. */
static void after_loop(void) {
    for (int round = 0; round < 100000; round++) map[100] = round > 99990;
    append();
}

static void without_sync(void) {
    map[1] = map[2] = 'b';
    map[0] = 'M';
    OK(msync((char *)map, size, MS_ASYNC));
    OK(write(1, "committed\n", 10));
}

static void kernel_writes(void) {
    char *at = (char *)map + 100;
    int pair[2];
    struct iovec vector = {at + 1, 1};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    OK(write(pair[0], "wxyz", 4));
    OK(read(pair[1], at, 1));
    OK(readv(pair[1], &vector, 1));
    vector.iov_base = at + 2;
    OK(recvmsg(pair[1], &message, 0));
    OK(recv(pair[1], at + 3, 1, 0));
    REQUIRE(memcmp(at, "wxyz", 4) == 0 && getcwd(at, 1000));
}

static sigjmp_buf recovery;
static void on_segv(int signal) { siglongjmp(recovery, signal); }

static void own_faults(void) {
    sigset_t all, old, now;
    signal(SIGSEGV, on_segv);
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &old);
    map[100] = 1;
    sigprocmask(SIG_SETMASK, &old, &now);
    REQUIRE(sigismember(&now, SIGSEGV));
    OK(mprotect((char *)map, size, PROT_READ));
    if (sigsetjmp(recovery, 1) == 0) map[100] = 2;
    OK(mprotect((char *)map, size, PROT_READ | PROT_WRITE));
    REQUIRE(map[100] == 1);
    signal(SIGSEGV, SIG_DFL);
}

static void wide_stores(void) {
    char *edge = (char *)map + page - 4;
    *(volatile long *)edge = 0x0807060504030201;
#ifdef __x86_64__
    /* Each byte is copied from the one that was stored 8 bytes earlier. */
    char *from = edge, *to = edge + 8;
    long count = 24;
    __asm__ volatile("rep movsb" : "+S"(from), "+D"(to), "+c"(count) : : "memory");
    REQUIRE(memcmp(edge, edge + 24, 8) == 0 && to == edge + 32);
    count = 100;
    __asm__ volatile("rep stosq" : "+D"(to), "+c"(count) : "a"(0x11L) : "memory");
    REQUIRE(to[-8] == 0x11 && to[-7] == 0 && to[0] == 0 && to == edge + 832);
#endif
    REQUIRE(edge[0] == 1 && edge[7] == 8);
}

static void *count_up(void *counter) {
    for (int round = 0; round < 10; round++) __atomic_add_fetch((int *)counter, 1, __ATOMIC_SEQ_CST);
    return NULL;
}

static void threads(void) {
    int *counter = (int *)(map + 2000);
    pthread_t other;
    pthread_create(&other, NULL, count_up, counter);
    count_up(counter);
    pthread_join(other, NULL);
    REQUIRE(*counter == 20);
}

static void killed_lock_owner(void) {
    pthread_mutex_t *mutex = (pthread_mutex_t *)(map + page + 2048);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(mutex, &attributes);
    int child = OK(fork());
    if (child == 0) {
        pthread_mutex_lock(mutex);
        raise(SIGKILL);
    }
    wait_for(child, SIGKILL);
    REQUIRE(pthread_mutex_trylock(mutex) == EOWNERDEAD);
    pthread_mutex_consistent(mutex);
    pthread_mutex_unlock(mutex);
}

/* Everything that write protection could disturb, and then a record at the mapping's new address. */
static void after_hazards(void) {
    kernel_writes();
    own_faults();
    wide_stores();
    threads();
    killed_lock_owner();
    REQUIRE(system("exit 0") == 0);
    void *space = (void *)OK(mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    map = (char *)OK(mremap((char *)map, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, space));
    OK(msync((char *)map, size, MS_SYNC));
    append();
}

/* Whether a hardware breakpoint stops a traced child. */
static int has_breakpoints(void) {
    int status, child = OK(fork());
    if (child == 0) {
        OK(ptrace(PTRACE_TRACEME, 0, 0, 0));
        raise(SIGSTOP);
        threads();
    }
    OK(waitpid(child, &status, 0));
#ifdef __x86_64__
    ptrace(PTRACE_POKEUSER, child, offsetof(struct user, u_debugreg[0]), threads);
    ptrace(PTRACE_POKEUSER, child, offsetof(struct user, u_debugreg[7]), 1);
#else
    size_t state[9] = {0, (size_t)threads, 0x1e5};
    ptrace(PTRACE_SETREGSET, child, 0x402 /* NT_ARM_HW_BREAK */, &(struct iovec){state, sizeof state});
#endif
    /* Without the breakpoint, the child stops for SIGSEGV instead: it has no mapping. */
    OK(ptrace(PTRACE_CONT, child, 0, 0));
    OK(waitpid(child, &status, 0));
    kill(child, SIGKILL);
    return WSTOPSIG(status) == SIGTRAP;
}

#define SCENARIO(name) {#name, name}

int main(int count, char **arguments) {
    struct { char *name; void (*run)(void); } scenarios[] = {
        SCENARIO(append), SCENARIO(in_child), SCENARIO(after_loop), SCENARIO(without_sync),
        SCENARIO(after_hazards),
    };
    if (strcmp(arguments[1], "--breakpoint") == 0) return !has_breakpoints();
    page = getpagesize();
    size = 2 * page;
    is_mark_first = count > 2;
    map = (char *)OK(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, OK(open("log", O_RDWR)), 0));
    for (size_t index = 0; index < sizeof scenarios / sizeof *scenarios; index++) {
        if (strcmp(arguments[1], scenarios[index].name) == 0) {
            scenarios[index].run();
            return 0;
        }
    }
    return 2;
}
