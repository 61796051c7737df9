// Replaces the file `f` with a copy of the file `new`, and prints "saved".
//
//   fill CALL [BUG]   CALL is the system call that writes. With BUG, an error is ignored once some
//                     bytes have been written, so that neither a short write nor an error alone
//                     does harm.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <unistd.h>

int main(int argc, char **argv) {
  static char data[16384];
  int from = open("new", O_RDONLY), to = open("t", O_WRONLY | O_CREAT | O_TRUNC, 0644);
  ssize_t len = pread(from, data, sizeof data, 0);
  if (to < 0 || len <= 0) return 1;
  for (ssize_t done = 0, put; done < len; done += put) {
    size_t left = len - done;
    struct iovec parts[] = {{data + done, left / 3}, {data + done + left / 3, left - left / 3}};
    if (!strcmp(argv[1], "pwrite")) {
      put = pwrite(to, data + done, left, done);
    } else if (!strcmp(argv[1], "writev")) {
      put = writev(to, parts, 2);
    } else if (!strcmp(argv[1], "sendfile")) {
      put = sendfile(to, from, NULL, left);
    } else {
      put = copy_file_range(from, NULL, to, NULL, left, 0);
    }
    if (put < 0 && done > 0 && argc > 2) break;
    if (put <= 0) return 1;
  }
  if (fsync(to) != 0 || rename("t", "f") != 0 || fsync(open(".", O_RDONLY)) != 0) return 1;
  puts("saved");
  return 0;
}
