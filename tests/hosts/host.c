/* A program that is not ours: `host LIBRARY HABIT [SETTING...]`. Three times over it loads the
 * library, has two nodes exchange messages, and unloads it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "neap.h"

#define CALL(function) ((__typeof__(function)*)dlsym(library, #function))

enum { kPort = 4000, kLargest = 1 << 20, kDescriptors = 5000, kLocked = 256 << 20 };
/* Both ends map a link, whose rings take 1,280 KiB each way. Only one way is used. */
enum { kFileKib = 2 * 2 * 1280 };

static void* library;
static char* why;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "host: %s\n", what);
  exit(1);
}

static void check(neap_status status) {
  require(status == NEAP_OK, why != NULL ? why : CALL(neap_status_text)(status));
}

/* Whether a message has come. It must have exactly these bytes. */
static int receive(neap_node* node, const neap_segment* expected) {
  neap_batch batch;
  check(CALL(neap_poll)(node, 1000000, &batch));
  for (size_t index = 0; index < batch.count; ++index) {
    const neap_event* event = neap_batch_event(&batch, index);
    if (event->type == NEAP_EVENT_PEER_DOWN) require(0, event->header);
    if (event->type != NEAP_EVENT_MESSAGE) continue;
    require(event->payload_size == expected->size, "a message has the wrong size");
    const char* next = expected->data;
    for (const neap_segment* part = event->payload; part != event->payload + event->segment_count;
         next += part++->size) {
      require(memcmp(part->data, next, part->size) == 0, "a message is spoiled");
    }
    return 1;
  }
  return 0;
}

static long shared_kib(void) {
  char line[256];
  long kib = -1;
  FILE* status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status) != NULL) sscanf(line, "RssShmem: %ld", &kib);
  fclose(status);
  require(kib >= 0, "the kernel does not count shared memory");
  return kib;
}

static void exchange(const char* const* settings, size_t count) {
  static char bytes[kLargest];
  for (size_t index = 0; index < sizeof bytes; ++index) bytes[index] = (char)(index % 251);
  neap_profile* profile;
  neap_node* nodes[2];
  neap_peer peer;
  check(CALL(neap_profile_load)(NULL, settings, count, &profile, &why));
  for (int side = 0; side < 2; ++side) {
    uint16_t port = kPort;
    check(CALL(neap_node_open)(profile, NULL, &nodes[side], &why));
    check(CALL(neap_port_bind)(nodes[side], &port, NULL, &why));
  }
  check(CALL(neap_node_listen)(nodes[1], &why));
  require(CALL(neap_node_fd)(nodes[1]) >= 0, "the node has no descriptor");
  check(CALL(neap_connect)(nodes[0], CALL(neap_node_address)(nodes[1], 0), &peer, &why));
  for (neap_segment message = {bytes, 1}; message.size <= kLargest; message.size *= 4) {
    check(CALL(neap_send)(nodes[0], kPort, peer, kPort, &message, 1, NULL));
    do {
      receive(nodes[0], &message);
    } while (!receive(nodes[1], &message));
  }
  require(shared_kib() < kFileKib, "the process holds rings that are not in use");
  for (int side = 0; side < 2; ++side) CALL(neap_node_destroy)(nodes[side]);
  CALL(neap_profile_free)(profile);
}

static void take_up(const char* habit) {
  if (strcmp(habit, "mlockall") == 0) {
    if (mlockall(MCL_CURRENT | MCL_FUTURE) != 0) exit(77);
    void* room = mmap(NULL, kLocked, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED || munmap(room, kLocked) != 0) exit(77);
  } else if (strcmp(habit, "descriptors") == 0) {
    const struct rlimit limit = {kDescriptors + 1000, kDescriptors + 1000};
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0) exit(77);
    while (dup(STDERR_FILENO) < kDescriptors) continue;
  } else if (strcmp(habit, "protobuf") == 0) {
    require(dlopen("libprotobuf.so", RTLD_NOW | RTLD_GLOBAL) != NULL, "there is no protobuf");
  }
}

int main(int argc, char** argv) {
  take_up(argv[2]);
  for (int round = 0; round < 3; ++round) {
    library = dlopen(argv[1], RTLD_NOW);
    require(library != NULL, dlerror());
    exchange((const char* const*)argv + 3, argc - 3);
    dlclose(library);
  }
  /* So that the test can tell what was really in the process. */
  FILE* maps = fopen("/proc/self/maps", "r");
  for (int letter; (letter = getc(maps)) != EOF;) putchar(letter);
  return 0;
}
