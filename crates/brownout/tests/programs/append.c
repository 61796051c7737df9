// Appends a line to the file `f` through a temporary file with a random name, and prints "saved".
//
//   append [BUG]   BUG selects a deliberate mistake in error handling. With none it is correct.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *bug = "";

static int has_bug(const char *name) { return !strcmp(bug, name); }

static void require(int ok) {
  if (!ok) {
    perror("append");
    exit(1);
  }
}

static size_t load(char *text, size_t capacity) {
  size_t len = 0;
  if (has_bug("access") && access("f", F_OK) != 0) return 0;
  int file = open("f", O_RDONLY);
  require(file >= 0);
  for (;;) {
    ssize_t got = read(file, text + len, capacity - len);
    if (got < 0 && errno == EINTR && has_bug("interrupted")) return len;
    require(got >= 0);
    len += got;
    if (got == 0 || has_bug("one-read")) return len;
  }
}

int main(int argc, char **argv) {
  bug = argc > 1 ? argv[1] : "";
  char text[256], draft[] = "draftXXXXXX";
  size_t len = load(text, 200);
  int sum = 0;
  for (size_t i = 0; i < len; i++) sum += text[i];
  // The checksum of "old data\n".
  require(sum == 771 || *bug);
  len += sprintf(text + len, "new\n");

  int file = mkstemp(draft);
  require(file >= 0);
  for (size_t done = 0; done < len;) {
    ssize_t put = write(file, text + done, len - done);
    if (put < 0 && has_bug("insist")) {
      usleep(20000);
      continue;
    }
    if (put < 0 && has_bug("write")) break;
    require(put >= 0);
    done = has_bug("one-write") ? len : done + put;
  }
  if (has_bug("range")) {
    sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  }
  require(fsync(file) == 0 || has_bug("sync") || (has_bug("sync-again") && fsync(file) == 0));
  require(rename(draft, "f") == 0);
  int dir = open(".", O_RDONLY);
  require(dir >= 0 && (fsync(dir) == 0 || has_bug("directory")));
  puts("saved");
  return 0;
}
