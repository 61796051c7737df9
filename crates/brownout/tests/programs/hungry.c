/*
 * A benchmark command with a known memory profile. It touches 64 MiB before its measured phase
 * and keeps 16 MiB of that. Inside the phase it briefly touches $BROWNOUT_SIZE more bytes.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char *touch(size_t bytes) {
    return memset(mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, bytes);
}

/* Marks a boundary of the phase by reading the FIFO that the environment variable `name` gives. */
static void mark(const char *name) {
    FILE *file = fopen(getenv(name), "r");
    fgetc(file);
    fclose(file);
}

int main(void) {
    size_t size = strtoul(getenv("BROWNOUT_SIZE"), NULL, 10);
    munmap(touch(64 << 20), 48 << 20);
    mark("BROWNOUT_BEGIN");
    munmap(touch(size), size);
    usleep(300000);
    mark("BROWNOUT_END");
    return 0;
}
