/* Runs a command as a sandbox would: `forbid unix|netlink|inet|inet6|memfd|getrandom COMMAND...`.
 */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier, readability-identifier-naming) */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static int family_of(const char* name) {
  if (strcmp(name, "unix") == 0) return AF_UNIX;
  if (strcmp(name, "netlink") == 0) return AF_NETLINK;
  if (strcmp(name, "inet") == 0) return AF_INET;
  return strcmp(name, "inet6") == 0 ? AF_INET6 : AF_UNSPEC;
}

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  const int family = family_of(argv[1]);
  const int call = strcmp(argv[1], "getrandom") == 0 ? SYS_getrandom : SYS_memfd_create;
  struct sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K,
               family == AF_UNSPEC ? SECCOMP_RET_ERRNO | EPERM : SECCOMP_RET_ALLOW),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, family, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const struct sock_fprog program = {sizeof steps / sizeof steps[0], steps};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0) {
    execvp(argv[2], argv + 2);
  }
  perror("forbid");
  return 2;
}
