// A FUSE passthrough filesystem with optional planted faults. It is correct unless FAULT is given.
//
//   faultfs SOURCE MOUNTPOINT [FAULT]
//
// It stays in the foreground and serves one request at a time. Each call of `has_fault` marks the
// code of one fault.
#define _GNU_SOURCE
#define FUSE_USE_VERSION 35
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse3/fuse_lowlevel.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <linux/capability.h>
#include <time.h>
#include <unistd.h>

struct node {
  ino_t ino;
  int fd, was_punched, has_lost_data;
  uint64_t lookups, generation;
  mode_t unsaved_mode;
  double hidden_until;
};

static struct node root;
static void *nodes;
static const char *fault = "";
static int is_read_only;
static char buffer[2 << 20];

// Whether the fault `name` is enabled. FAULT is a comma-separated list of names.
static int has_fault(const char *name) {
  for (const char *at = fault; (at = strstr(at, name)); at++)
    if ((at == fault || at[-1] == ',') && strchr(",", at[strlen(name)])) return 1;
  return 0;
}

static struct node *node(fuse_ino_t id) { return id == FUSE_ROOT_ID ? &root : (struct node *)id; }
static void reply_status(fuse_req_t req, int result) { fuse_reply_err(req, result < 0 ? errno : 0); }

static int by_ino(const void *a, const void *b) {
  ino_t first = ((struct node *)a)->ino, second = ((struct node *)b)->ino;
  return (first > second) - (first < second);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static const char *path(fuse_ino_t id) {
  static char text[40];
  return sprintf(text, "/proc/self/fd/%d", node(id)->fd), text;
}

static const char *stored_name(const char *name) {
  static char cut[256];
  return has_fault("cuts-names") ? strncpy(cut, name, 255) : name;
}

static int attributes(struct node *inode, struct stat *st) {
  if (fstatat(inode->fd, "", st, AT_EMPTY_PATH)) return -1;
  if (inode->unsaved_mode) st->st_mode = inode->unsaved_mode;
  if (has_fault("one-link") && S_ISREG(st->st_mode) && st->st_nlink > 1) st->st_nlink = 1;
  if (has_fault("clock-ahead")) st->st_ctime += 3600, st->st_mtime += labs(st->st_mtime - time(0)) < 1000 ? 3600 : 0;
  if (has_fault("no-blocks")) st->st_blocks = 0;
  if (has_fault("short-offsets")) st->st_blocks = (st->st_size + 511) / 512;
  return 0;
}

static int find(fuse_ino_t dir, const char *name, struct fuse_entry_param *entry) {
  static uint64_t generations;
  struct node key = {.generation = ++generations, .fd = openat(node(dir)->fd, stored_name(name), O_PATH | O_NOFOLLOW)};
  *entry = (struct fuse_entry_param){0};
  if (key.fd < 0 || fstat(key.fd, &entry->attr)) return -1;
  key.ino = entry->attr.st_ino;
  struct node **known = tfind(&key, &nodes, by_ino);
  if (known) close(key.fd);
  else known = tsearch(memcpy(malloc(sizeof key), &key, sizeof key), &nodes, by_ino);
  if ((*known)->hidden_until > now()) return errno = ENOENT, -1;
  (*known)->lookups++, entry->ino = (fuse_ino_t)*known, entry->generation = has_fault("no-generations") ? 0 : (*known)->generation;
  return attributes(*known, &entry->attr);
}

static void reply_entry(fuse_req_t req, int result, fuse_ino_t dir, const char *name) {
  struct fuse_entry_param entry;
  if (result < 0 || find(dir, name, &entry)) reply_status(req, -1);
  else fuse_reply_entry(req, &entry);
}

// Makes the caller the owner of new files. The kernel has already checked permissions, so the
// daemon keeps root's capabilities.
static void create_as(fuse_req_t req) {
  const struct fuse_ctx *caller = fuse_req_ctx(req);
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
  struct __user_cap_data_struct rights[2];
  syscall(SYS_capget, &header, rights);
  setfsuid(caller->uid), setfsgid(caller->gid), umask(has_fault("no-umask") ? 0 : caller->umask);
  syscall(SYS_capset, &header, rights);
}

static void on_init(void *data, struct fuse_conn_info *conn) {
  conn->want |= FUSE_CAP_DONT_MASK | (has_fault("no-permissions") || has_fault("no-acls") ? 0 : FUSE_CAP_POSIX_ACL);
  conn->want &= ~(FUSE_CAP_EXPORT_SUPPORT | FUSE_CAP_HANDLE_KILLPRIV | FUSE_CAP_ATOMIC_O_TRUNC);
}

static void on_lookup(fuse_req_t req, fuse_ino_t dir, const char *name) { reply_entry(req, 0, dir, name); }

static void on_forget(fuse_req_t req, fuse_ino_t id, uint64_t count) {
  struct node *inode = node(id);
  if (inode != &root && !(inode->lookups -= count)) tdelete(inode, &nodes, by_ino), close(inode->fd), free(inode);
  fuse_reply_none(req);
}

static void on_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
  struct stat st;
  if (attributes(node(id), &st)) reply_status(req, -1);
  else fuse_reply_attr(req, &st, 0);
}

static struct timespec wanted_time(int changes, int given, int is_now, struct timespec time) {
  return !(changes & given) ? (struct timespec){0, UTIME_OMIT} : changes & is_now ? (struct timespec){0, UTIME_NOW} : time;
}

static void on_setattr(fuse_req_t req, fuse_ino_t id, struct stat *to, int changes, struct fuse_file_info *file) {
  struct node *inode = node(id);
  uid_t uid = changes & FUSE_SET_ATTR_UID ? to->st_uid : -1;
  gid_t gid = changes & FUSE_SET_ATTR_GID ? to->st_gid : -1;
  if (has_fault("truncate-keeps-setid") && changes & FUSE_SET_ATTR_SIZE) changes &= ~FUSE_SET_ATTR_MODE;
  if (has_fault("private-files") && S_ISREG(to->st_mode)) changes &= ~FUSE_SET_ATTR_MODE;
  if (has_fault("short-ids") && gid != -1) gid &= 0xffff;
  if (has_fault("forgets-modes") && changes & FUSE_SET_ATTR_MODE && S_ISREG(to->st_mode)) inode->unsaved_mode = to->st_mode, changes &= ~FUSE_SET_ATTR_MODE;
  if (has_fault("punch-then-truncate") && changes & FUSE_SET_ATTR_SIZE && inode->was_punched && to->st_size) truncate(path(id), to->st_size - 1);
  struct timespec times[] = {wanted_time(changes, FUSE_SET_ATTR_ATIME, FUSE_SET_ATTR_ATIME_NOW, to->st_atim),
                             wanted_time(changes, FUSE_SET_ATTR_MTIME, FUSE_SET_ATTR_MTIME_NOW, to->st_mtim)};
  if (has_fault("one-time") && changes & FUSE_SET_ATTR_ATIME) times[1] = times[0];
  if ((changes & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID) && fchownat(inode->fd, "", uid, gid, AT_EMPTY_PATH)) ||
      (changes & FUSE_SET_ATTR_MODE && chmod(path(id), to->st_mode)) || (changes & FUSE_SET_ATTR_SIZE && truncate(path(id), to->st_size)) ||
      utimensat(AT_FDCWD, path(id), times, 0))
    reply_status(req, -1);
  else on_getattr(req, id, file);
}

static void on_readlink(fuse_req_t req, fuse_ino_t id) {
  long len = readlinkat(node(id)->fd, "", buffer, 4096);
  if (len < 0) reply_status(req, -1);
  else buffer[len] = 0, fuse_reply_readlink(req, buffer);
}

static void on_mknod(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode, dev_t device) {
  create_as(req), reply_entry(req, mknodat(node(dir)->fd, stored_name(name), mode, device), dir, name);
}

static void on_mkdir(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode) {
  if (is_read_only) return (void)fuse_reply_err(req, EROFS);
  create_as(req), reply_entry(req, mkdirat(node(dir)->fd, stored_name(name), mode), dir, name);
}

static void on_symlink(fuse_req_t req, const char *target, fuse_ino_t dir, const char *name) {
  if (has_fault("symlink-errno")) return (void)fuse_reply_err(req, EIO);
  if (has_fault("no-symlinks")) return (void)fuse_reply_err(req, EPERM);
  if (has_fault("dies") && strlen(target) == 60) puts("faultfs: a target of 60 bytes"), exit(1);
  if (has_fault("hangs") && strlen(target) == 60) for (;;) pause();
  if (has_fault("wrecks") && strlen(target) == 60) return is_read_only = 1, (void)fuse_reply_err(req, EIO);
  create_as(req), reply_entry(req, symlinkat(target, node(dir)->fd, stored_name(name)), dir, name);
}

static void on_link(fuse_req_t req, fuse_ino_t id, fuse_ino_t dir, const char *name) {
  reply_entry(req, linkat(node(id)->fd, "", node(dir)->fd, stored_name(name), AT_EMPTY_PATH), dir, name);
}

static void on_unlink(fuse_req_t req, fuse_ino_t dir, const char *name) { reply_status(req, unlinkat(node(dir)->fd, stored_name(name), 0)); }

static void on_rmdir(fuse_req_t req, fuse_ino_t dir, const char *name) {
  if (has_fault("no-rmdir")) return (void)fuse_reply_err(req, EIO);
  int result = unlinkat(node(dir)->fd, stored_name(name), AT_REMOVEDIR);
  if (has_fault("rmdir-errno") && result && errno == ENOTEMPTY) errno = EBUSY;
  reply_status(req, result);
}

static void on_rename(fuse_req_t req, fuse_ino_t from_dir, const char *from, fuse_ino_t to_dir, const char *to, unsigned flags) {
  struct fuse_entry_param moved;
  int result = renameat2(node(from_dir)->fd, from, node(to_dir)->fd, stored_name(to), flags);
  if (has_fault("rename-gap") && !result && !find(to_dir, to, &moved)) node(moved.ino)->hidden_until = now() + 0.05;
  // The rename fails correctly, but the fault has already removed a file from the target directory.
  if (has_fault("failed-rename-damages") && result && errno == ENOTEMPTY) sprintf(buffer, "%s/inside", to), unlinkat(node(to_dir)->fd, buffer, 0), errno = ENOTEMPTY;
  reply_status(req, result);
}

// Drops the flags that the kernel has already handled, such as O_APPEND.
static int backing_flags(int flags) { return flags & ~(O_APPEND | O_DIRECT | O_NOFOLLOW | O_NOATIME); }

static void on_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
  int fd = open(path(id), backing_flags(file->flags));
  if (fd < 0) reply_status(req, -1);
  else file->fh = fd, fuse_reply_open(req, file);
}

static void on_create(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode, struct fuse_file_info *file) {
  struct fuse_entry_param entry;
  if (is_read_only) return (void)fuse_reply_err(req, EROFS);
  if (has_fault("private-files")) mode = S_IFREG | 0600;
  if (has_fault("text-names") && strchr(name, 0xff)) return (void)fuse_reply_err(req, EIO);
  int fd = (create_as(req), openat(node(dir)->fd, stored_name(name), backing_flags(file->flags), mode));
  if (fd < 0 || find(dir, name, &entry)) reply_status(req, -1);
  else file->fh = fd, fuse_reply_create(req, &entry, file);
}

static void on_read(fuse_req_t req, fuse_ino_t id, size_t len, off_t at, struct fuse_file_info *file) {
  long got = has_fault("bad-message") && lseek(file->fh, 0, SEEK_END) == 13 ? (errno = EBADMSG, -1) : pread(file->fh, buffer, len, at);
  if (got < 0) reply_status(req, -1);
  else fuse_reply_buf(req, buffer, got);
}

static void on_write(fuse_req_t req, fuse_ino_t id, const char *bytes, size_t len, off_t at, struct fuse_file_info *file) {
  long put = has_fault("drops-writeback") && file->writepage ? len : pwrite(file->fh, bytes, len, has_fault("short-offsets") ? (uint32_t)at : at);
  if (has_fault("defers-no-space") && (put >= 0 ? put < len : errno == ENOSPC)) node(id)->has_lost_data = 1, put = len;
  if (has_fault("hides-no-space") && (put >= 0 || errno == ENOSPC)) put = len;
  if (put < 0) reply_status(req, -1);
  else fuse_reply_write(req, put);
}

static void on_fsync(fuse_req_t req, fuse_ino_t id, int is_data, struct fuse_file_info *file) {
  int result = has_fault("loses-fdatasync") && is_data ? 0 : fsync(file->fh);
  if (node(id)->has_lost_data) result = -1, errno = ENOSPC;
  reply_status(req, has_fault("hides-errors") ? 0 : result);
}

static void on_release(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) { reply_status(req, close(file->fh)); }

static void on_fallocate(fuse_req_t req, fuse_ino_t id, int mode, off_t at, off_t len, struct fuse_file_info *file) {
  if (has_fault("reserves-nothing") && mode == FALLOC_FL_KEEP_SIZE) return reply_status(req, 0);
  node(id)->was_punched |= mode & FALLOC_FL_PUNCH_HOLE;
  reply_status(req, has_fault("whole-block-punch") && mode & FALLOC_FL_PUNCH_HOLE && len < 4096 ? 0 : fallocate(file->fh, mode, at, len));
}

static void on_lseek(fuse_req_t req, fuse_ino_t id, off_t at, int whence, struct fuse_file_info *file) {
  off_t found = lseek(file->fh, at, whence);
  if (has_fault("misses-punched-holes") && whence == SEEK_HOLE && found >= 0 && node(id)->was_punched) found = lseek(file->fh, 0, SEEK_END);
  if (found < 0) reply_status(req, -1);
  else fuse_reply_lseek(req, found - (has_fault("early-hole") && whence == SEEK_HOLE && found > at));
}

static void on_readdir(fuse_req_t req, fuse_ino_t id, size_t size_limit, off_t at, struct fuse_file_info *file) {
  static char entries[4096];
  long len = lseek(file->fh, at, SEEK_SET) < 0 ? -1 : getdents64(file->fh, entries, sizeof entries), used = 0;
  for (long next = 0; next < len;) {
    struct dirent64 *entry = (void *)entries + next;
    int is_skipped = (has_fault("skips-on-resume") && at && !next && entry->d_reclen < len) || (has_fault("one-dot") && !strcmp(entry->d_name, ".."));
    struct stat st = {.st_ino = entry->d_ino, .st_mode = has_fault("all-files") ? S_IFREG : entry->d_type << 12};
    size_t size = is_skipped ? 0 : fuse_add_direntry(req, buffer + used, size_limit - used, entry->d_name, &st, entry->d_off);
    if (size > size_limit - used) break;
    used += size, next += entry->d_reclen;
  }
  if (len < 0) reply_status(req, -1);
  else fuse_reply_buf(req, buffer, used);
}

static void on_statfs(fuse_req_t req, fuse_ino_t id) {
  struct statvfs space;
  fstatvfs(root.fd, &space);
  if (has_fault("more-free-than-all")) space.f_bfree = space.f_blocks + 1;
  fuse_reply_statfs(req, &space);
}

static void reply_xattr(fuse_req_t req, size_t size_limit, long len) {
  if (len < 0) reply_status(req, -1);
  else size_limit ? fuse_reply_buf(req, buffer, len) : fuse_reply_xattr(req, len);
}

static void on_setxattr(fuse_req_t req, fuse_ino_t id, const char *name, const char *value, size_t len, int flags) {
  reply_status(req, setxattr(path(id), name, value, len, has_fault("no-xattr-flags") ? 0 : flags));
}
static void on_getxattr(fuse_req_t req, fuse_ino_t id, const char *name, size_t size_limit) { reply_xattr(req, size_limit, getxattr(path(id), name, buffer, size_limit)); }
static void on_listxattr(fuse_req_t req, fuse_ino_t id, size_t size_limit) { reply_xattr(req, size_limit, listxattr(path(id), buffer, size_limit)); }
static void on_removexattr(fuse_req_t req, fuse_ino_t id, const char *name) {
  reply_status(req, has_fault("keeps-xattrs") ? (errno = ENOSYS, -1) : removexattr(path(id), name));
}

static void grant_lock(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file, int how) { reply_status(req, 0); }

static void refuse_ioctl(fuse_req_t req, fuse_ino_t id, unsigned request, void *argument, struct fuse_file_info *file, unsigned flags,
                         const void *in, size_t in_len, size_t out_len) {
  fuse_reply_err(req, EOPNOTSUPP);
}

int main(int argc, char **argv) {
  fault = argc > 3 ? argv[3] : "";
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){20000, 20000});
  root.fd = open(argv[1], O_PATH);
  struct fuse_lowlevel_ops calls = {
      .init = on_init, .lookup = on_lookup, .forget = on_forget, .getattr = on_getattr, .setattr = on_setattr, .readlink = on_readlink,
      .mknod = on_mknod, .mkdir = on_mkdir, .symlink = on_symlink, .link = on_link, .unlink = on_unlink, .rmdir = on_rmdir, .rename = on_rename,
      .open = on_open, .create = on_create, .read = on_read, .write = on_write, .release = on_release, .fallocate = on_fallocate,
      .fsync = on_fsync, .fsyncdir = on_fsync,
      .lseek = on_lseek, .opendir = on_open, .readdir = on_readdir, .releasedir = on_release, .statfs = on_statfs, .setxattr = on_setxattr,
      .getxattr = on_getxattr, .listxattr = on_listxattr, .removexattr = on_removexattr, .flock = has_fault("grants-locks") ? grant_lock : 0,
      .ioctl = has_fault("ioctl-errno") ? refuse_ioctl : 0};
  char *options[] = {argv[0], has_fault("no-permissions") ? "-oallow_other,suid" : "-oallow_other,suid,default_permissions"};
  struct fuse_session *session = fuse_session_new(&(struct fuse_args){2, options}, &calls, sizeof calls, 0);
  if (root.fd < 0 || !session || fuse_session_mount(session, argv[2])) return puts("faultfs: cannot mount"), 1;
  return fuse_session_loop(session) != 0;
}
