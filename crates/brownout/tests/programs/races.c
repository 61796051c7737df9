/* A store with two threads, and a race between them for each way of scheduling it.
 * Usage: races RACE flawed|fixed
 *
 * fsync, msync, o_dsync: the main thread acknowledges a record while a worker syncs it.
 * late: like fsync, but the worker first syncs the files whose names match site-*.
 * aio_getevents, aio_epoll: a third thread waits in that call for the completion of the worker's
 *   sync, and the main thread acknowledges as soon as io_submit has returned.
 * aio_busy: that thread polls, and the main thread acknowledges during io_submit.
 * rename: the main thread renames a file into place while a worker syncs it.
 * order: a worker deletes the old copy, and does not wait for the main thread to write the new. */
#include <fcntl.h>
#include <glob.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ok.h"

static const char *race;
static int is_fixed;
static sem_t proceed;

static int is(const char *name) { return !strcmp(race, name); }

static aio_context_t context;
static int completions;

static void *collect(void *unused) {
  struct io_event event;
  if (is("aio_epoll")) {
    struct epoll_event watched = {.events = EPOLLIN};
    int poller = OK(epoll_create1(0));
    OK(epoll_ctl(poller, EPOLL_CTL_ADD, completions, &watched));
    OK(epoll_wait(poller, &watched, 1, -1));
  }
  while (!OK(syscall(SYS_io_getevents, context, !is("aio_busy"), 1, &event, NULL))) usleep(2000);
  if (is_fixed) sem_post(&proceed);
  return unused;
}

static void *save_with_aio(void *unused) {
  pthread_t collector;
  struct iocb sync = {.aio_lio_opcode = IOCB_CMD_FSYNC, .aio_fildes = OK(open("f", O_WRONLY))};
  OK(syscall(SYS_io_setup, 1, &context));
  if (is("aio_epoll")) {
    sync.aio_flags = IOCB_FLAG_RESFD;
    sync.aio_resfd = completions = OK(eventfd(0, 0));
  }
  pthread_create(&collector, 0, collect, 0);
  OK(write(sync.aio_fildes, "new\n", 4));
  if (!is_fixed && is("aio_busy")) sem_post(&proceed);
  OK(syscall(SYS_io_submit, context, 1, (struct iocb *[]){&sync}));
  if (!is_fixed && !is("aio_busy")) sem_post(&proceed);
  pthread_join(collector, 0);
  return unused;
}

static void sync_other_sites(void) {
  glob_t sites;
  if (glob("site-*", 0, 0, &sites)) return;
  for (size_t i = 0; i < sites.gl_pathc; i++) OK(fsync(OK(open(sites.gl_pathv[i], O_RDONLY))));
}

static void *save(void *unused) {
  if (!strncmp(race, "aio_", 4)) return save_with_aio(unused);
  if (is("late")) sync_other_sites();
  int flags = O_RDWR | O_CREAT | (is("o_dsync") ? O_DSYNC : 0);
  int fd = OK(open(is("rename") ? "draft" : "f", flags, 0644));
  char *map = is("msync") ? mmap(0, 4, PROT_WRITE, MAP_SHARED, fd, 0) : 0;
  if (map) memcpy(map, "new\n", 4);
  else if (!is("o_dsync")) OK(write(fd, "new\n", 4));
  if (!is_fixed) sem_post(&proceed);
  if (map) OK(msync(map, 4, MS_SYNC));
  else if (is("o_dsync")) OK(write(fd, "new\n", 4));
  else OK(fsync(fd));
  if (is_fixed) sem_post(&proceed);
  return unused;
}

static void *delete_old(void *unused) {
  /* The main thread has always finished by the end of this sleep, unless it is delayed. */
  if (is_fixed) sem_wait(&proceed);
  else usleep(20000);
  OK(unlink("f"));
  return unused;
}

int main(int argc, char **argv) {
  pthread_t worker;
  if (argc != 3) return 2;
  race = argv[1], is_fixed = !strcmp(argv[2], "fixed");
  sem_init(&proceed, 0, 0);
  pthread_create(&worker, 0, is("order") ? delete_old : save, 0);
  if (is("order")) {
    OK(link("spare", "copy"));
    if (is_fixed) OK(fsync(OK(open(".", O_RDONLY))));
    sem_post(&proceed);
  } else {
    /* With a timer running, no hold ends early. */
    if (is("late")) OK(sem_timedwait(&proceed, &(struct timespec){.tv_sec = time(0) + 3600}));
    else sem_wait(&proceed);
    usleep(20000); /* A fast disk has finished the sync by now. */
    if (is("rename")) OK(rename("draft", "f"));
    else OK(write(1, "saved\n", 6));
  }
  return pthread_join(worker, 0);
}
