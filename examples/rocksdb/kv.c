/* The steps of a crash test of RocksDB. It runs in brownout's data directory. */
#include <rocksdb/c.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ENTRIES = 6, KEY_SIZE = 16, VALUE_SIZE = 700 };

static char *error;

static void require_success(const char *action) {
  if (!error) return;
  fprintf(stderr, "%s: %s\n", action, error);
  exit(1);
}

static rocksdb_t *open_store(int create) {
  rocksdb_options_t *options = rocksdb_options_create();
  rocksdb_options_set_create_if_missing(options, create);
  rocksdb_t *db = rocksdb_open(options, "db", &error);
  require_success("open");
  return db;
}

/* A value is longer than a sector, so that its write can be torn. */
static void make_entry(int id, char *key, char *value) {
  snprintf(key, KEY_SIZE, "entry-%d", id);
  for (int i = 0; i < VALUE_SIZE; i++) value[i] = 'a' + (id + i) % 26;
}

/* A line is printed once a synchronous write has returned. */
static void write_entries(rocksdb_t *db) {
  rocksdb_writeoptions_t *options = rocksdb_writeoptions_create();
  rocksdb_writeoptions_set_sync(options, 1);
  for (int id = 1; id <= ENTRIES; id++) {
    char key[KEY_SIZE], value[VALUE_SIZE];
    make_entry(id, key, value);
    rocksdb_put(db, options, key, strlen(key), value, VALUE_SIZE, &error);
    require_success("put");
    printf("wrote %d\n", id);
    if (id % 2 == 0 && id < ENTRIES) rocksdb_compact_range(db, NULL, 0, NULL, 0);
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
static int check_entries(rocksdb_t *db) {
  int acknowledged = count_acknowledged();
  rocksdb_readoptions_t *options = rocksdb_readoptions_create();
  for (int id = 1; id <= ENTRIES; id++) {
    char key[KEY_SIZE], value[VALUE_SIZE];
    size_t size;
    make_entry(id, key, value);
    char *found = rocksdb_get(db, options, key, strlen(key), &size, &error);
    require_success("get");
    if (found ? size != VALUE_SIZE || memcmp(found, value, size) : id <= acknowledged) {
      printf("%d writes acknowledged, %s is %s\n", acknowledged, key, found ? "damaged" : "missing");
      return 1;
    }
    rocksdb_free(found);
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
  rocksdb_t *db = open_store(!checking);
  if (writing) write_entries(db);
  int status = checking ? check_entries(db) : 0;
  rocksdb_close(db);
  return status;
}
