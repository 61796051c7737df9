// TRY
#define TRY(call) show(#call, (long)(call))
static long show(const char *call, long result) { return printf("%s = %ld %s\n", call, result, result < 0 ? strerror(errno) : ""), result; }

// buffer
static unsigned char buffer[2 << 20] __attribute__((aligned(4096)));

// st
static struct stat st;

// show_stat
static void show_stat(void) {
  printf("mode 0%o, owner %d:%d, %ld links, %ld bytes, inode %ld, atime %ld.%09ld, mtime %ld.%09ld, ctime %ld.%09ld\n", st.st_mode, st.st_uid,
         st.st_gid, st.st_nlink, st.st_size, st.st_ino, st.st_atime, st.st_atim.tv_nsec, st.st_mtime, st.st_mtim.tv_nsec, st.st_ctime, st.st_ctim.tv_nsec);
}

// show_bytes
static void show_bytes(long at) { printf("bytes %02x %02x %02x %02x\n", buffer[at], buffer[at + 1], buffer[at + 2], buffer[at + 3]); }

// show_text
static void show_text(void) { for (char *text = (char *)buffer; *text; text += strlen(text) + 1) puts(text); }

// pattern
static void *pattern(int start) {
  static unsigned char bytes[1 << 20] __attribute__((aligned(4096)));
  for (unsigned n = 0, state = 1; n < start + sizeof bytes; n++, state = state * 1103515245 + 12345)
    if (n >= start) bytes[n - start] = 1 + (state >> 16) % 255;
  return bytes;
}

// repeat
static char *repeat(const char *head, const char *unit, int count, const char *tail) {
  char *text = strcpy(malloc(16384), head);
  while (count--) strcat(text, unit);
  return strcat(text, tail);
}

// become
#include <grp.h>
static int become(uid_t uid, gid_t gid, gid_t group) {
  return setresuid(0, 0, 0) || setgroups(1, &group) || setresgid(gid, gid, gid) || setresuid(uid, uid, 0) ? -1 : 0;
}

// remount
static int remount(void) {
  char *home = getcwd(0, 0);
  for (int fd = 3; fd < 100; fd++) close(fd);
  if (chdir("/")) return -1;
  puts("Unmount the filesystem, mount it again, and press Enter."), getchar();
  return chdir(home);
}

// times
#define times(a, a_ns, m, m_ns) ((struct timespec[]){{a, a_ns}, {m, m_ns}})

// acl
static void *acl(unsigned user, unsigned group, const char *permissions) {
  static unsigned words[13] = {2};
  for (int n = 0; n < 6; n++) words[1 + 2 * n] = 1 << n | (permissions[n] - '0') << 16, words[2 + 2 * n] = n == 1 ? user : n == 3 ? group : -1;
  return words;
}

// bind_socket
#include <sys/socket.h>
#include <sys/un.h>
static int bind_socket(const char *path) {
  struct sockaddr_un address = {AF_UNIX};
  strcpy(address.sun_path, path);
  return bind(socket(AF_UNIX, SOCK_DGRAM, 0), (void *)&address, sizeof address);
}

// link_open_file
static int link_open_file(int fd, const char *to) {
  char from[40];
  sprintf(from, "/proc/self/fd/%d", fd);
  return linkat(AT_FDCWD, from, AT_FDCWD, to, AT_SYMLINK_FOLLOW);
}

// touch
static int touch(const char *path) {
  int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0644);
  return fd < 0 ? -1 : close(fd);
}

// for_many
static int for_many(int (*call)(const char *), const char *prefix, int count, int width, int stride) {
  for (int n = 0; n < count; n += stride) {
    char path[400];
    if (sprintf(path, "%s%0*d", prefix, width, n), call(path)) return -1;
  }
  return 0;
}

// show_statx
static int show_statx(const char *path) {
  struct statx x;
  if (statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &x)) return -1;
  return printf("mode 0%o, owner %d:%d, %d links, %lld bytes, inode %lld\n", x.stx_mode, x.stx_uid, x.stx_gid, x.stx_nlink, x.stx_size, x.stx_ino), 0;
}

// show_statvfs
#include <sys/statvfs.h>
static int show_statvfs(void) {
  struct statvfs v;
  if (statvfs(".", &v)) return -1;
  return printf("%lu blocks of %lu bytes, %lu free, %lu available; %lu files, %lu free\n", v.f_blocks, v.f_frsize, v.f_bfree, v.f_bavail, v.f_files, v.f_ffree), 0;
}

// pieces
static struct iovec *pieces(void *bytes, long len, int count) {
  static struct iovec list[1024];
  for (long n = 0, each = (len + count - 1) / count, left = len; n < count; left -= list[n++].iov_len)
    list[n] = (struct iovec){(char *)bytes + len - left, left < each ? left : each};
  return list;
}

// read_file
static long read_file(const char *path, void *into, long len, off_t at) {
  int fd = open(path, O_RDONLY);
  long got = fd < 0 ? -1 : pread(fd, into, len, at);
  return got < 0 ? -1 : (close(fd), got);
}

// sync_and_evict
static int sync_and_evict(int fd) { return fsync(fd) ? -1 : posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED); }

// map_file
static char *map;
static long map_at, map_len;
static int map_file(int fd, long at, long len, int access, int kind) {
  return (map = mmap(0, map_len = len, access, kind, fd, map_at = at)) == MAP_FAILED ? -1 : 0;
}

// map_store
static int map_store(long at, void *bytes, long len) { return memcpy(map + at - map_at, bytes, len), 0; }

// map_load
static int map_load(long at, void *into, long len) { return memcpy(into, map + at - map_at, len), 0; }

// map_probe
static int map_probe(long at) {
  int ends[2];
  return pipe(ends) || write(ends[1], map + at - map_at, 1) < 0 ? -1 : 0;
}

// lock
static int lock(int fd, int command, int type, off_t at, off_t len) {
  struct flock range = {.l_type = type, .l_start = at, .l_len = len};
  int result = fcntl(fd, command, &range);
  if (command == F_OFD_GETLK) printf(range.l_type == F_UNLCK ? "no lock\n" : "a lock at %ld\n", range.l_start);
  return result;
}

// lock_in_child
static int lock_in_child(int fd, int type, off_t at, off_t len) {
  int status;
  if (!fork()) _exit(lock(fd, F_SETLK, type, at, len) ? errno : 0);
  wait(&status);
  return (errno = WEXITSTATUS(status)) ? -1 : 0;
}

// list
#include <dirent.h>
enum { ONE_BATCH, TO_END, REMOVING, SEEKING };
// Returns the number of entries other than "." and "..", and prints the first few.
static int list(int fd, int room, int how) {
  int seen = 0;
  for (long len; seen < 20000 && (len = getdents64(fd, buffer, room));) {
    if (len < 0) return -1;
    for (struct dirent64 *entry = (void *)buffer; (unsigned char *)entry < buffer + len; entry = (void *)entry + entry->d_reclen) {
      if (seen < 10) printf("%s: inode %lu, type %d\n", entry->d_name, entry->d_ino, entry->d_type);
      if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..")) {
        seen++;
        if (how == REMOVING) unlinkat(fd, entry->d_name, 0);
      }
      if (how == SEEKING && lseek(fd, entry->d_off, SEEK_SET) != -1) break;
    }
    if (how == ONE_BATCH) break;
  }
  return seen;
}

// list_dir
static int list_dir(const char *path) {
  int fd = open(path, O_RDONLY | O_DIRECTORY);
  return fd < 0 ? -1 : list(fd, 32768, TO_END);
}

// name_round_trip
static int name_round_trip(const char *name) {
  if (mkdir("round-trip", 0777) || chdir("round-trip") || touch(name) || list_dir(".") < 0 || unlink(name)) return -1;
  return chdir("..") ? -1 : rmdir("round-trip");
}

// show_extents
#include <linux/fiemap.h>
static int show_extents(int fd) {
  struct fiemap *found = memcpy(buffer, &(struct fiemap){.fm_length = -1, .fm_flags = FIEMAP_FLAG_SYNC, .fm_extent_count = 256}, sizeof *found);
  if (ioctl(fd, FS_IOC_FIEMAP, found)) return -1;
  for (struct fiemap_extent *run = found->fm_extents; run < found->fm_extents + found->fm_mapped_extents; run++)
    printf("%llu bytes at %llu, on the disk at %llu, flags %#x\n", run->fe_length, run->fe_logical, run->fe_physical, run->fe_flags);
  return 0;
}

// handle
static struct { struct file_handle head; unsigned words[32]; } handle;

// take_handle
static int take_handle(const char *path) {
  int mount;
  return handle.head.handle_bytes = sizeof handle.words, name_to_handle_at(AT_FDCWD, path, &handle.head, &mount, 0);
}

// open_handle
// Opens the most recent handle. Each bit set in `forged` first corrupts one word of it.
static int open_handle(unsigned forged) {
  __typeof__(handle) copy = handle;
  for (int n = 0; n < 32; n++) copy.words[n] ^= forged >> n & 1 ? 0x5a5a5a5a : 0;
  int fd = open_by_handle_at(open(".", O_RDONLY), &copy.head, O_PATH);
  return fd < 0 || fstat(fd, &st) ? -1 : (show_stat(), 0);
}

// install_true
static int install_true(const char *path) {
  char command[200];
  return sprintf(command, "cp /bin/true %s && chmod 755 %s", path, path), system(command);
}

// run
#include <spawn.h>
static int run(const char *path) {
  int status, child;
  if ((errno = posix_spawn(&child, path, 0, 0, (char *[]){"true", 0}, 0))) return -1;
  return wait(&status), status;
}

// together
// Runs `work` in four processes at once, and sums their exit statuses.
static int together(int (*work)(int)) {
  int sum = 0, status;
  for (int caller = 0; caller < 4; caller++)
    if (!fork()) _exit(work(caller));
  while (wait(&status) > 0) sum += WEXITSTATUS(status);
  return sum;
}

// race_to_append
static int append(int caller) {
  int fd = open("log", O_WRONLY | O_APPEND), round = 0;
  while (round < 100 && write(fd, memset(buffer, 'a' + caller, 100), 100) == 100) round++;
  return 0;
}
// Returns how many of the 400 records are missing or incomplete.
static int race_to_append(void) {
  touch("log"), together(append);
  long len = read_file("log", buffer, sizeof buffer, 0), missing = 400;
  for (long at = 0; at + 100 <= len; at += 100) missing -= buffer[at] && !memcmp(buffer + at, buffer + at + 1, 99);
  return missing;
}

// race_to_replace
static int publish(void) {
  int fd = open("new", O_WRONLY | O_CREAT | O_TRUNC, 0644);
  return write(fd, buffer, 100) != 100 || close(fd) || rename("new", "file");
}
static int replace(int caller) {
  int missed = 0;
  for (int round = 0; round < 100; round++) missed += caller ? read_file("file", buffer, 200, 0) != 100 : publish();
  return missed;
}
// Returns how many reads found the file missing or incomplete.
static int race_to_replace(void) { return publish() ? -1 : together(replace); }

// race_to_win
static const char *contest;
static int contend(int caller) {
  int wins = 0;
  for (int round = 0; round < 100; round++) {
    char name[20], own[30];
    sprintf(name, "%d", round), sprintf(own, "%d-%d", round, caller);
    wins += !(!strcmp(contest, "create") ? touch(name) : !strcmp(contest, "mkdir") ? mkdir(name, 0755) : !strcmp(contest, "symlink") ? symlink("none", name)
              : !strcmp(contest, "link") ? touch(own) || link(own, name) : !strcmp(contest, "unlink") ? unlink(name)
              : !strcmp(contest, "rename") ? rename(name, own) : touch(own) || renameat2(AT_FDCWD, own, AT_FDCWD, name, RENAME_NOREPLACE));
  }
  return wins;
}
// Each of 100 names must have one winner. Returns how far the total is from 100.
static int race_to_win(const char *call) {
  contest = call;
  if ((!strcmp(call, "unlink") || !strcmp(call, "rename")) && for_many(touch, "", 100, 1, 1)) return -1;
  return abs(together(contend) - 100);
}
