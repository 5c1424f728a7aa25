/* With LD_PRELOAD, makes the kernel seem to have pages of NEAP_TEST_PAGE_KIB. It reports that size,
 * aligns each mapping to it, and rounds each length up to it. Where that kernel would refuse an
 * address, this ends the process, since most callers would not notice. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier, readability-identifier-naming) */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#pragma GCC visibility push(default)

static size_t page(void) {
  const char* kib = getenv("NEAP_TEST_PAGE_KIB");
  return kib != NULL ? strtoul(kib, NULL, 10) * 1024 : 4096;
}

static size_t whole(size_t size) { return (size + page() - 1) / page() * page(); }

static void check(const char* call, const void* start) {
  if ((uintptr_t)start % page() == 0) return;
  fprintf(stderr, "%s(%p): not the start of a page\n", call, start);
  abort();
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */

long sysconf(int name) {
  long (*real)(int) = (long (*)(int))dlsym(RTLD_NEXT, "sysconf");
  return name == _SC_PAGESIZE ? (long)page() : real(name);
}

void* mmap(void* at, size_t size, int rights, int flags, int fd, off_t offset) {
  size = whole(size);
  if (at == NULL) {
    const long room =
        syscall(SYS_mmap, NULL, size + page(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == -1) return MAP_FAILED;
    const size_t head = whole(room) - room;
    at = (void*)(room + head);
    syscall(SYS_munmap, room, head);
    syscall(SYS_munmap, (char*)at + size, page() - head);
    flags |= MAP_FIXED;
  }
  return (void*)syscall(SYS_mmap, at, size, rights, flags, fd, offset);
}

int munmap(void* start, size_t size) {
  check("munmap", start);
  return (int)syscall(SYS_munmap, start, whole(size));
}

int madvise(void* start, size_t size, int advice) {
  check("madvise", start);
  return (int)syscall(SYS_madvise, start, whole(size), advice);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */
