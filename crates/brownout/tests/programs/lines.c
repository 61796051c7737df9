// Saves the file f, and does not sync its directory.
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static inline __attribute__((always_inline)) void publish(void) { rename("t", "f"); }

int main(void) {
  int fd = open("t", O_WRONLY | O_CREAT, 0644);
  if (write(fd, "new\n", 4) != 4 || fsync(fd)) return 1;
  publish();
  puts("saved");
}
