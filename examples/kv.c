/* The steps of a crash test of LevelDB or, with -DROCKSDB, of RocksDB. Their C APIs differ only in
 * the prefix of each name. The program runs in brownout's data directory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef ROCKSDB
#include <rocksdb/c.h>
#define DB(name) rocksdb_##name
#else
#include <leveldb/c.h>
#define DB(name) leveldb_##name
#endif

enum { ENTRIES = 6, KEY_SIZE = 16, VALUE_SIZE = 700 };

static char *error;

static void require_success(const char *action) {
  if (!error) return;
  fprintf(stderr, "%s: %s\n", action, error);
  exit(1);
}

static DB(t) *open_store(int create) {
  DB(options_t) *options = DB(options_create)();
  DB(options_set_create_if_missing)(options, create);
#ifndef ROCKSDB
  /* Paranoid checks are off, as in LevelDB's defaults, unless $PARANOID is set. */
  DB(options_set_paranoid_checks)(options, getenv("PARANOID") != NULL);
#endif
  DB(t) *db = DB(open)(options, "db", &error);
  require_success("open");
  return db;
}

/* A value is longer than a sector, so that its write can be torn. */
static void make_entry(int id, char *key, char *value) {
  snprintf(key, KEY_SIZE, "entry-%d", id);
  for (int i = 0; i < VALUE_SIZE; i++) value[i] = 'a' + (id + i) % 26;
}

/* A line is printed once a synchronous write has returned. */
static void write_entries(DB(t) *db) {
  DB(writeoptions_t) *options = DB(writeoptions_create)();
  DB(writeoptions_set_sync)(options, 1);
  for (int id = 1; id <= ENTRIES; id++) {
    char key[KEY_SIZE], value[VALUE_SIZE];
    make_entry(id, key, value);
    DB(put)(db, options, key, strlen(key), value, VALUE_SIZE, &error);
    require_success("put");
    printf("wrote %d\n", id);
    if (id % 2 == 0 && id < ENTRIES) DB(compact_range)(db, NULL, 0, NULL, 0);
  }
}

static int count_acknowledged(void) {
  const char *path = getenv("BROWNOUT_ACKS");
  FILE *acks = path ? fopen(path, "r") : NULL;
  if (!acks) {
    fputs("cannot read $BROWNOUT_ACKS\n", stderr);
    exit(2);
  }
  int lines = 0;
  for (int c; (c = getc(acks)) != EOF;) lines += c == '\n';
  fclose(acks);
  return lines;
}

/* Every acknowledged entry must be present, and every present entry must be intact. */
static int check_entries(DB(t) *db) {
  int acknowledged = count_acknowledged();
  DB(readoptions_t) *options = DB(readoptions_create)();
  for (int id = 1; id <= ENTRIES; id++) {
    char key[KEY_SIZE], value[VALUE_SIZE];
    size_t size;
    make_entry(id, key, value);
    char *found = DB(get)(db, options, key, strlen(key), &size, &error);
    require_success("get");
    if (found ? size != VALUE_SIZE || memcmp(found, value, size) : id <= acknowledged) {
      printf("%d writes acknowledged, %s is %s\n", acknowledged, key, found ? "damaged" : "missing");
      return 1;
    }
    DB(free)(found);
  }
  return 0;
}

int main(int argc, char **argv) {
  const char *step = argc == 2 ? argv[1] : "";
  int writing = !strcmp(step, "write"), checking = !strcmp(step, "check");
  if (!writing && !checking && strcmp(step, "open")) {
    fputs("usage: kv open|write|check\n", stderr);
    return 2;
  }
  DB(t) *db = open_store(!checking);
  if (writing) write_entries(db);
  int status = checking ? check_entries(db) : 0;
  DB(close)(db);
  return status;
}
