// Makes as many commits as its argument says. Each rewrites three pages in the first megabyte of `db`.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
  static char page[4096];
  int db = open("db", O_WRONLY);
  for (int commit = 1; argc > 1 && commit <= atoi(argv[1]); commit++) {
    for (int n = 0; n < 3; n++) {
      for (size_t at = 0; at < sizeof page; at++) page[at] = rand();
      if (pwrite(db, page, sizeof page, sizeof page * (1 + rand() % 255)) != sizeof page) return 1;
    }
    if (fdatasync(db) != 0) return 1;
    printf("committed %d\n", commit);
  }
  return 0;
}
