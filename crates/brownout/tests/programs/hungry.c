/* Touches 64 MiB before its phase, keeps 16, and touches $BROWNOUT_SIZE bytes for a moment inside it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char *touch(size_t bytes) {
    return memset(mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, bytes);
}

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
