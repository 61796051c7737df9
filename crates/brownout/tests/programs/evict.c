// Reads each of the first eight pages of `log` in another way, and prints the ways that find zeros.
// With the argument `probe`, it only tests whether io_uring is available.
#define _GNU_SOURCE
#include <fcntl.h>
#include <liburing.h>
#include <linux/aio_abi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())
#define PAGE 4096

static _Alignas(PAGE) char page[PAGE];
static struct io_uring ring;

static char first_byte(const char *how, off_t offset) {
  int fd = open("log", O_RDONLY | (strstr(how, "direct") ? O_DIRECT : 0));
  REQUIRE(fd >= 0);
  if (strstr(how, "mapped")) {
    off_t skip = offset % sysconf(_SC_PAGESIZE);
    char *map = mmap(NULL, skip + PAGE, PROT_READ, MAP_SHARED, fd, offset - skip);
    REQUIRE(map != MAP_FAILED);
    volatile char *byte = map + skip;
    page[0] = *byte;
    if (strstr(how, "pageout")) madvise(map, skip + PAGE, MADV_PAGEOUT);
    if (strstr(how, "dontneed")) madvise(map, skip + PAGE, MADV_DONTNEED);
    if (strstr(how, "fadvise")) posix_fadvise(fd, offset, PAGE, POSIX_FADV_DONTNEED);
    page[0] = *byte;
    munmap(map, skip + PAGE);
    return page[0];
  }
  if (!strcmp(how, "uring")) {
    struct io_uring_cqe *cqe;
    io_uring_prep_fadvise(io_uring_get_sqe(&ring), fd, offset, PAGE, POSIX_FADV_DONTNEED);
    REQUIRE(io_uring_submit(&ring) == 1 && io_uring_wait_cqe(&ring, &cqe) == 0 && cqe->res == 0);
  }
  if (!strcmp(how, "fadvise")) posix_fadvise(fd, offset, PAGE, POSIX_FADV_DONTNEED);
  if (!strcmp(how, "part-of-page")) posix_fadvise(fd, offset, PAGE - 1, POSIX_FADV_DONTNEED);
  if (strstr(how, "aio")) {
    aio_context_t context = 0;
    struct iocb request = {
        .aio_fildes = fd, .aio_buf = (size_t)page, .aio_nbytes = PAGE, .aio_offset = offset};
    struct iocb *list = &request;
    struct io_event event;
    REQUIRE(syscall(SYS_io_setup, 1, &context) == 0);
    REQUIRE(syscall(SYS_io_submit, context, 1, &list) == 1);
    REQUIRE(syscall(SYS_io_getevents, context, 1, 1, &event, NULL) == 1);
  } else {
    REQUIRE(pread(fd, page, PAGE, offset) == PAGE);
  }
  return page[0];
}

int main(int argc, char **argv) {
  if (io_uring_queue_init(2, &ring, 0) != 0) return 1;
  if (!strcmp(argv[argc - 1], "probe")) return 0;
  if (lseek(open("log", O_RDONLY), 0, SEEK_END) < 8 * PAGE) return 0;
  const char *ways[] = {"direct", "direct-aio",      "fadvise",        "part-of-page",
                        "uring",  "mapped-dontneed", "mapped-fadvise", "mapped-pageout"};
  for (int index = 0; index < 8; index++)
    if (first_byte(ways[index], index * PAGE) == 0) printf("%s ", ways[index]);
  puts("");
}
