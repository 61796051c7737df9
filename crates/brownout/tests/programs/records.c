// A log of checksummed records of 32 bytes, which is read through a mapping.
//
//   records put LETTER..   appends, syncs and acknowledges one record for each letter
//   records dump POLICY    prints each record's letter. POLICY says what to do with a bad record:
//     strict    fail, unless only zeros remain
//     tail      fail, unless it is the last record, which may be torn
//     stop      take it for the end of the log
//     trusting  like strict, but use its length before verifying it
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct record {
  uint32_t len, sum;
  char text[24];
};

static uint32_t checksum(const char *text, uint32_t len) {
  uint32_t sum = len;
  while (len) sum = sum * 31 + text[--len];
  return sum;
}

static int put(int log, char letter) {
  struct record record = {.len = sizeof record.text};
  memset(record.text, letter, record.len);
  record.sum = checksum(record.text, record.len);
  return write(log, &record, sizeof record) == sizeof record && fsync(log) == 0 &&
         printf("%c\n", letter) > 0 && fflush(stdout) == 0;
}

static int dump(int log, const char *policy) {
  static const struct record zeros;
  size_t size = lseek(log, 0, SEEK_END), count = size / sizeof zeros;
  const struct record *records = mmap(NULL, size, PROT_READ, MAP_PRIVATE, log, 0);
  for (size_t i = 0; i < count; i++) {
    const struct record *record = &records[i];
    int has_valid_len = record->len == sizeof record->text || !strcmp(policy, "trusting");
    if (has_valid_len && record->len && record->sum == checksum(record->text, record->len)) {
      printf("%c\n", record->text[0]);
      continue;
    }
    int is_torn = !strcmp(policy, "tail") || !memcmp(record, &zeros, sizeof zeros);
    return !strcmp(policy, "stop") || (is_torn && i + 1 == count);
  }
  return 1;
}

int main(int argc, char **argv) {
  int log = open("log", O_RDWR | O_APPEND | O_CREAT, 0644);
  if (!strcmp(argv[1], "dump")) return !dump(log, argv[2]);
  for (int i = 2; i < argc; i++) {
    if (!put(log, argv[i][0])) return 1;
  }
  return 0;
}
