// Adds a line to the file `f`, through a draft with a random name, and says so.
//
//   append [FLAW]   with no flaw it is correct
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *flaw = "";

static int has(const char *name) { return !strcmp(flaw, name); }

static void need(int ok) {
  if (!ok) {
    perror("append");
    exit(1);
  }
}

static size_t load(char *text, size_t room) {
  size_t len = 0;
  if (has("access") && access("f", F_OK) != 0) return 0;
  int file = open("f", O_RDONLY);
  need(file >= 0);
  for (;;) {
    ssize_t got = read(file, text + len, room - len);
    if (got < 0 && errno == EINTR && has("interrupted")) return len;
    need(got >= 0);
    len += got;
    if (got == 0 || has("one-read")) return len;
  }
}

int main(int argc, char **argv) {
  flaw = argc > 1 ? argv[1] : "";
  char text[256], draft[] = "draftXXXXXX";
  size_t len = load(text, 200);
  int sum = 0;
  for (size_t i = 0; i < len; i++) sum += text[i];
  // The checksum of "old data\n".
  need(sum == 771 || *flaw);
  len += sprintf(text + len, "new\n");

  int file = mkstemp(draft);
  need(file >= 0);
  for (size_t done = 0; done < len;) {
    ssize_t put = write(file, text + done, len - done);
    if (put < 0 && has("insist")) {
      usleep(20000);
      continue;
    }
    if (put < 0 && has("write")) break;
    need(put >= 0);
    done = has("one-write") ? len : done + put;
  }
  if (has("range")) sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  need(fsync(file) == 0 || has("sync") || (has("sync-again") && fsync(file) == 0));
  need(rename(draft, "f") == 0);
  int dir = open(".", O_RDONLY);
  need(dir >= 0 && (fsync(dir) == 0 || has("directory")));
  puts("saved");
  return 0;
}
