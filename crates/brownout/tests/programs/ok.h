/* OK(call) yields the result of a system call, or prints its error and exits. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long check_result(long result, int line) {
    if (result == -1) {
        fprintf(stderr, "line %d: %s\n", line, strerror(errno));
        exit(1);
    }
    return result;
}
#define OK(call) check_result((long)(call), __LINE__)
