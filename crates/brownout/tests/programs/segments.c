// A store that merges three segments into one. A marker file shows that a merge is in progress.
//
//   segments compact [in-place]   with `in-place` a crash can leave the marker empty
//   segments recover [BUG]        BUG selects a deliberate mistake. With none it is correct.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *SEGMENTS[] = {"seg-1", "seg-2", "seg-3"};
static const char *bug = "";

static int has_bug(const char *name) { return !strcmp(bug, name); }

static void require(int ok) {
  if (!ok) {
    perror("segments");
    exit(1);
  }
}

static void sync_directory(void) {
  int dir = open(".", O_RDONLY);
  require(dir >= 0 && fsync(dir) == 0);
  close(dir);
}

static int write_synced(const char *path, const char *text) {
  int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
  ssize_t len = strlen(text);
  return file >= 0 && write(file, text, len) == len && fsync(file) == 0 && close(file) == 0;
}

static int publish(const char *path, const char *text) {
  char draft[64];
  snprintf(draft, sizeof draft, "%s.tmp", path);
  if (!write_synced(draft, text) || rename(draft, path) != 0) return 0;
  sync_directory();
  return 1;
}

static int exists(const char *path) {
  struct stat status;
  if (stat(path, &status) == 0) return 1;
  require(errno == ENOENT);
  return 0;
}

static void remove_if_present(const char *path) { require(unlink(path) == 0 || errno == ENOENT); }

static void refuse(const char *why) {
  FILE *outcome = fopen(getenv("BROWNOUT_OUTCOME"), "w");
  require(outcome && fprintf(outcome, "refused %s\n", why) > 0 && fclose(outcome) == 0);
  exit(3);
}

static int has_contents(const char *path, const char *text) {
  char found[64] = "";
  int file = open(path, O_RDONLY);
  require(file >= 0);
  ssize_t len = 0, got;
  do {
    require((got = read(file, found + len, sizeof found - 1 - len)) >= 0);
    len += got;
  } while (got > 0 && !has_bug("pair"));
  close(file);
  return !strcmp(found, text);
}

static int is_committed(void) {
  if (has_bug("open") && open("meta", O_RDONLY) < 0) return 0;
  void *volatile table = malloc(1 << 20);
  if (!table && has_bug("allocation")) return 0;
  require(table != NULL);
  if (has_contents("meta", "new\n")) {
    if (has_bug("pair") || has_contents("meta", "new\n")) return 1;
  } else if (has_contents("meta", "old\n")) {
    return 0;
  }
  if (has_bug("pair") && exists("meta.tmp") && has_contents("meta.tmp", "new\n")) return 1;
  refuse("BadMeta");
  return 0;
}

static void remove_segments(void) {
  for (int i = 0; i < 3; i++) {
    struct stat status;
    if (has_bug("stat") && stat(SEGMENTS[i], &status) != 0) continue;
    if (has_bug("retry") && (unlink(SEGMENTS[i]) == 0 || unlink(SEGMENTS[i]) != 0)) continue;
    remove_if_present(SEGMENTS[i]);
  }
  sync_directory();
  require(publish("report", "merged\n") || has_bug("report"));
}

static void recover(void) {
  if (!exists("marker")) return;
  if (!has_contents("marker", "merging\n")) {
    if (write_synced("quarantine", "marker\n") || !has_bug("refusal")) refuse("BadMarker");
  } else if (is_committed()) {
    // The commit is visible but may not be durable, so sync before removing the segments.
    sync_directory();
    remove_segments();
  } else {
    remove_if_present("merged");
    if (!has_bug("rollback")) sync_directory();
  }
  remove_if_present("marker");
  sync_directory();
}

static void compact(int in_place) {
  require(in_place ? write_synced("marker", "merging\n") : publish("marker", "merging\n"));
  sync_directory();
  require(publish("merged", "1\n2\n3\n") && publish("meta", "new\n"));
  puts("compacted");
  fflush(stdout);
  remove_segments();
  remove_if_present("marker");
  sync_directory();
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "compact")) {
    compact(argc > 2);
  } else {
    bug = argc > 2 ? argv[2] : "";
    recover();
  }
  return 0;
}
