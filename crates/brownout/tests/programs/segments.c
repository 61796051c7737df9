// A store that merges three segments into one, as a transaction that a marker announces.
//
//   segments compact [in-place]   with `in-place` a crash can leave the marker empty
//   segments recover [FLAW]       with no flaw it is correct
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *SEGMENTS[] = {"seg-1", "seg-2", "seg-3"};
static const char *flaw = "";

static int has(const char *name) { return !strcmp(flaw, name); }

static void need(int ok) {
  if (!ok) {
    perror("segments");
    exit(1);
  }
}

static void sync_directory(void) {
  int dir = open(".", O_RDONLY);
  need(dir >= 0 && fsync(dir) == 0);
  close(dir);
}

static int put(const char *path, const char *text) {
  int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
  ssize_t len = strlen(text);
  return file >= 0 && write(file, text, len) == len && fsync(file) == 0 && close(file) == 0;
}

static int publish(const char *path, const char *text) {
  char draft[64];
  snprintf(draft, sizeof draft, "%s.tmp", path);
  if (!put(draft, text) || rename(draft, path) != 0) return 0;
  sync_directory();
  return 1;
}

static int exists(const char *path) {
  struct stat status;
  if (stat(path, &status) == 0) return 1;
  need(errno == ENOENT);
  return 0;
}

static void drop(const char *path) { need(unlink(path) == 0 || errno == ENOENT); }

static void refuse(const char *why) {
  FILE *outcome = fopen(getenv("BROWNOUT_OUTCOME"), "w");
  need(outcome && fprintf(outcome, "refused %s\n", why) > 0 && fclose(outcome) == 0);
  exit(3);
}

static int holds(const char *path, const char *text) {
  char found[64] = "";
  int file = open(path, O_RDONLY);
  need(file >= 0);
  ssize_t len = 0, got;
  do {
    need((got = read(file, found + len, sizeof found - 1 - len)) >= 0);
    len += got;
  } while (got > 0 && !has("pair"));
  close(file);
  return !strcmp(found, text);
}

static int is_committed(void) {
  if (has("open") && open("meta", O_RDONLY) < 0) return 0;
  void *volatile table = malloc(1 << 20);
  if (!table && has("allocation")) return 0;
  need(table != NULL);
  if (holds("meta", "new\n")) {
    if (has("pair") || holds("meta", "new\n")) return 1;
  } else if (holds("meta", "old\n")) {
    return 0;
  }
  if (has("pair") && exists("meta.tmp") && holds("meta.tmp", "new\n")) return 1;
  refuse("BadMeta");
  return 0;
}

static void retire_segments(void) {
  for (int i = 0; i < 3; i++) {
    struct stat status;
    if (has("stat") && stat(SEGMENTS[i], &status) != 0) continue;
    if (has("retry") && (unlink(SEGMENTS[i]) == 0 || unlink(SEGMENTS[i]) != 0)) continue;
    drop(SEGMENTS[i]);
  }
  sync_directory();
  need(publish("report", "merged\n") || has("report"));
}

static void recover(void) {
  if (!exists("marker")) return;
  if (!holds("marker", "merging\n")) {
    if (put("quarantine", "marker\n") || !has("refusal")) refuse("BadMarker");
  } else if (is_committed()) {
    // What was seen must be durable before anything relies on it.
    sync_directory();
    retire_segments();
  } else {
    drop("merged");
    if (!has("rollback")) sync_directory();
  }
  drop("marker");
  sync_directory();
}

static void compact(int in_place) {
  need(in_place ? put("marker", "merging\n") : publish("marker", "merging\n"));
  sync_directory();
  need(publish("merged", "1\n2\n3\n") && publish("meta", "new\n"));
  puts("compacted");
  fflush(stdout);
  retire_segments();
  drop("marker");
  sync_directory();
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "compact")) {
    compact(argc > 2);
  } else {
    flaw = argc > 2 ? argv[2] : "";
    recover();
  }
  return 0;
}
