// Saves that `brownout audit` can judge only by what happens to the file later.
//
// The argument selects a group. A comment names the pattern on each line that must be a finding.
// The functions named `serve_*` have no test on their stack, as in a server.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call) ({ long result_ = (long)(call); if (result_ < 0) { perror(#call); exit(3); } result_; })
#define CREATE(name, flags) OK(open(name, O_RDWR | O_CREAT | (flags), 0644))
#define FILL(fd) ({ int fd_ = (fd); OK(write(fd_, "data", 4)); fd_; })
#define WRITE(name) OK(close(FILL(CREATE(name, 0))))
#define SYNC(name) ({ int synced_ = OK(open(name, O_RDONLY)); OK(fsync(synced_)); close(synced_); })
#define READ(name) OK(close(OK(open(name, O_RDONLY))))
#define ENTER() ({ char dir_[] = "caseXXXXXX"; OK(chdir(mkdtemp(dir_))); })

static int kept;

static void rename_buffered(void) {
    FILE *out = fopen("f.tmp", "w");
    fputs("data", out);
    OK(rename("f.tmp", "f")); // unsynced-rename
    fclose(out);
}
static void sync_without_flush(void) {
    FILE *out = fopen("f.tmp", "w");
    for (int i = 0; i < 20001; i++) fputs("data\n", out);
    OK(fsync(fileno(out)));
    OK(rename("f.tmp", "f")); // unsynced-rename
    SYNC("."), fclose(out);
}
static void compress_buffered(void) {
    FILE *out = fopen("f.gz", "w");
    fputs("data", out);
    OK(unlink("f")); // early-removal
    fclose(out);
}
static void open_segments(void) { CREATE("1.log", O_APPEND), CREATE("2.log", O_APPEND); }
static void compact(void) {
    FILL(CREATE("3.log", O_APPEND));
    OK(unlink("1.log")), OK(unlink("2.log")); // early-removal
}
static void save_versions(void) {
    WRITE("tool.lock.tmp");
    OK(rename("tool.lock.tmp", "tool.lock")); // unsynced-rename
}
static void serve_put(void) {
    WRITE("k.tmp");
    OK(rename("k.tmp", "k")); // unsynced-rename
}
static void serve_delete(const char *key) { OK(unlink(key)); }
static void serve_merge(void) { READ("f"), WRITE("merged"); }
static void serve_drop_merged(void) {
    OK(unlink("f")); // early-removal
}
static void save_without_directory(const char *name) {
    WRITE("f.tmp"), SYNC("f.tmp");
    OK(rename("f.tmp", name)); // unsynced-name
}

static void start_empty(void) { kept = CREATE("f.tmp", 0), OK(rename("f.tmp", "f")), SYNC("."); }
static void append(void) { OK(fsync(FILL(kept))); }
static void roll_and_expire(void) { FILL(CREATE("3.log", O_APPEND)), OK(unlink("1.log")); }
static void renew_lock(void) { WRITE("db.lock.tmp"), OK(rename("db.lock.tmp", "db.lock")); }
static void release_lock(void) { OK(unlink("db.lock")); }
static void merge_with_statistics(void) {
    READ("a.dat"), WRITE("merged.dat"), SYNC("merged.dat"), SYNC(".");
    FILL(FILL(CREATE("stats.json", 0))), OK(unlink("a.dat"));
}
static void serve_get(void) { READ("f"), WRITE("cached"); }
static void serve_delete_f(void) { OK(unlink("f")); }
static void serve_scratch(void) { WRITE("run.tmp"), OK(rename("run.tmp", "run")), OK(unlink("run")); }
static void save_until_killed(int saves) {
    for (;;) {
        WRITE("f.tmp"), SYNC("f.tmp"), OK(rename("f.tmp", "f"));
        if (!saves--) raise(SIGKILL);
        SYNC(".");
    }
}

static void test_fixture(void) { ENTER(), WRITE("f"), WRITE("a.dat"), WRITE("1.log"), WRITE("2.log"); }
static void test_killed(int saves) {
    if (!OK(fork())) save_until_killed(saves);
    wait(0);
}
static void test_unsafe(void) {
    test_fixture(), rename_buffered();
    test_fixture(), sync_without_flush();
    test_fixture(), compress_buffered();
    test_fixture(), open_segments();
    compact();
    test_fixture(), save_versions();
    save_versions();
    test_fixture();
    if (!OK(fork())) save_without_directory("a"), save_without_directory("b"), raise(SIGKILL);
    wait(0);
}
static void test_safe(void) {
    test_fixture(), start_empty();
    append();
    test_fixture(), open_segments();
    roll_and_expire();
    test_fixture(), renew_lock(), renew_lock(), renew_lock();
    release_lock();
    test_fixture(), merge_with_statistics();
    test_fixture(), test_killed(2);
}

int main(int argc, char **argv) {
    void (*requests[])(void) = {serve_get, serve_delete_f, serve_scratch, 0};
    if (!strcmp(argv[1], "unsafe")) {
        test_unsafe();
        test_fixture(), serve_put(), serve_delete("k");
        test_fixture(), serve_merge();
        serve_drop_merged();
    } else if (!strcmp(argv[1], "safe")) {
        test_safe(), test_fixture();
        for (void (**each)(void) = requests; *each; each++) (*each)();
    } else {
        test_fixture(), test_killed(0);
    }
}
