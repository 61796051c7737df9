/* A store with two threads, and a race between them for each way of scheduling it.
 * Usage: races RACE flawed|fixed
 *
 * fsync, msync, o_dsync: the main thread acknowledges a record while a worker syncs it.
 * rename: the main thread renames a file into place while a worker syncs it.
 * order: a worker deletes the old copy, and does not wait for the main thread to write the new. */
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ok.h"

static const char *race;
static int is_fixed;
static sem_t proceed;

static int is(const char *name) { return !strcmp(race, name); }

static void *save(void *unused) {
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
    sem_wait(&proceed);
    usleep(20000); /* A fast disk has finished the sync by now. */
    if (is("rename")) OK(rename("draft", "f"));
    else OK(write(1, "saved\n", 6));
  }
  return pthread_join(worker, 0);
}
