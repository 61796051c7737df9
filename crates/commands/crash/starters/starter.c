/* clang-format off */
/* A crash test for `brownout run`. Keep all data in the working directory.
 * To call your own code, add its files or its library to the `cc` command in brownout.toml. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A build that compiles every .c file in the project gets no second main() from this one. */
#ifdef BROWNOUT_STARTER

static void must(int succeeded, const char *what)
{
    if (!succeeded) {
        perror(what);
        exit(1);
    }
}

static void save(int count)
{
    /* YOUR CODE: save a version of the data that depends on count. */
    FILE *file = fopen("draft", "w");
    must(file && fprintf(file, "count %d\n", count) > 0 && fflush(file) == 0, "write");
    must(fsync(fileno(file)) == 0 && fclose(file) == 0, "fsync");
    must(rename("draft", "state") == 0, "rename");
    int directory = open(".", O_RDONLY);
    must(fsync(directory) == 0, "fsync"); /* Remove this line to see a finding. */
    close(directory);
}

static void print_data(void)
{
    /* YOUR CODE: open the data as your program does after a restart, and print all of it. */
    FILE *file = fopen("state", "r");
    must(file != NULL, "open");
    for (int byte; (byte = getc(file)) != EOF;)
        putchar(byte);
    must(!ferror(file) && fclose(file) == 0, "read");
}

int main(int argc, char **argv)
{
    const char *step = argc > 1 ? argv[1] : "read";
    if (strcmp(step, "setup") == 0) {
        save(0);
    } else if (strcmp(step, "write") == 0) {
        for (int count = 1; count <= 2; count++) {
            save(count);
            printf("saved %d\n", count);
            fflush(stdout);
        }
    } else {
        print_data();
    }
    return 0;
}

#endif
