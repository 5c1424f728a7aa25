/* The ABI of Neap's memory plugins. It needs no other Neap header, and a plugin links to nothing.
 *
 * A plugin is a shared object that exports neap_plugin_entry(). The host makes any number of
 * instances of it. An instance gets the memory that it hands out from the host, which maps,
 * registers and charges it; only its bookkeeping comes from the heap.
 *
 * Threads: one thread at a time calls an instance, and never from inside a host callback. Different
 *   instances run at once, so they share nothing that changes. Call the host only while called.
 * Growth: a struct with a `size` may gain fields at its end; touch only those that `size` covers.
 *   Any other change raises NEAP_PLUGIN_ABI_VERSION.
 * Errors: running out of memory is ordinary, and is a short count or NULL. Nothing may unwind. */
#ifndef NEAP_PLUGIN_H_
#define NEAP_PLUGIN_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this is C. */

#define NEAP_PLUGIN_ABI_VERSION 1
#define NEAP_PLUGIN_PAGE_SIZE 4096
#define NEAP_PLUGIN_RECORD_SIZE 64
#define NEAP_PLUGIN_NEVER INT64_MAX /* Times are nanoseconds on the host's monotonic clock. */

/* ---- The host -------------------------------------------------------------------------------- */

/* The host owns this description, which is valid until the region is unmapped. */
typedef struct neap_plugin_region {
  void* data;       /* NULL for device memory, which only a chunks plugin is given */
  uint64_t address; /* what alignment is judged by; for host memory it equals `data` */
  size_t length;    /* at least what was asked for */
} neap_plugin_region;

typedef struct neap_plugin_host {
  uint32_t size;
  void* context; /* the first argument of each callback */

  /* For pages, records and chunks. `alignment` is a wish, but host memory is always aligned to a
   * page. NULL if the budget, the system or the device refuses. */
  const neap_plugin_region* (*map)(void* context, size_t length, size_t alignment);
  /* After a failure the region is still mapped, usable and charged. */
  bool (*unmap)(void* context, const neap_plugin_region* region);
  /* Whether this fence, and so every lower one, has passed. Fence 0 always has. */
  bool (*fence_passed)(void* context, uint64_t fence);
  int64_t (*now)(void* context);

  /* For rings, which draw on the node's pools, and have only these. take_pages fills a prefix and
   * returns its length. A block's `length` is a power of two from a page to the config's
   * `max_block_size`. */
  size_t (*take_pages)(void* context, void** pages, size_t count);
  void (*give_pages)(void* context, void* const* pages, size_t count);
  void* (*take_block)(void* context, size_t length);
  void (*give_block)(void* context, void* block, size_t length);

  /* The first release's host ends here. The rest is for pages, records and chunks.
   *
   * discard() gives the system the free pages of a region that stays mapped. They lose their
   * contents, and their charge as soon as the host can free them. Name the whole free run each
   * time. False only for the region of an attach_region() that is still needed. */
  bool (*discard)(void* context, const neap_plugin_region* region, size_t offset, size_t length);
  /* Must succeed before a discarded page is touched or handed out. Pages that are there stay as
   * they are. False, with nothing changed, if the budget or the system refuses. */
  bool (*populate)(void* context, const neap_plugin_region* region, size_t offset, size_t length);

  /* For a plugin that aligns by itself. reserve() finds address space, which costs no memory, in
   * place of any that it found before. It returns the address, or 0 if only map() will do. */
  uint64_t (*reserve)(void* context, size_t length);
  /* As map(), for a part of that space; the rest is given up, also after a failure. `huge` asks
   * for huge pages, and needs multiples of the config's `huge_page_size`. */
  const neap_plugin_region* (*map_at)(void* context, uint64_t address, size_t length, bool huge);
} neap_plugin_host;

/* ---- Attachments ----------------------------------------------------------------------------- */

/* A poster keeps a few pages while it is active, and a reclaimer takes them once it is idle. The
 * two meet in a status word, which starts as 0 and may be shared between threads or processes.
 * Only the holder of the lock changes the word, or touches the pages. */
enum { NEAP_ATTACH_LOCKED = 1, NEAP_ATTACH_ATTACHED = 2 };

/* Runs between two tries of a lock. Define it first to wait in another way. */
#ifndef NEAP_ATTACH_PAUSE
#if defined(__x86_64__)
#define NEAP_ATTACH_PAUSE() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define NEAP_ATTACH_PAUSE() __asm__ volatile("yield")
#else
#define NEAP_ATTACH_PAUSE() ((void)0)
#endif
#endif

/* NOLINTBEGIN(readability-non-const-parameter): the builtins write through the pointer. */

/* Tries at most `tries` times, since the holder may be a process that has stopped. Returns
 * NEAP_ATTACH_LOCKED if another holds the lock. Otherwise the caller does, and sees all that the
 * last holder wrote; the result is then NEAP_ATTACH_ATTACHED, or 0 if the pages are gone. */
static inline int neap_attach_lock(uint64_t* status, uint32_t tries) {
  for (uint32_t i = 0; i < tries; ++i) {
    if (i != 0) NEAP_ATTACH_PAUSE();
    uint64_t seen = __atomic_load_n(status, __ATOMIC_RELAXED);
    if ((seen & NEAP_ATTACH_LOCKED) == 0 &&
        __atomic_compare_exchange_n(status, &seen, seen | NEAP_ATTACH_LOCKED, false,
                                    __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      return (int)(seen & NEAP_ATTACH_ATTACHED);
    }
  }
  return NEAP_ATTACH_LOCKED;
}

/* For the holder only. One store sets both bits, so "attached" is the last thing to be seen. */
static inline void neap_attach_unlock(uint64_t* status, bool attached) {
  __atomic_store_n(status, attached ? (uint64_t)NEAP_ATTACH_ATTACHED : 0, __ATOMIC_RELEASE);
}

/* NOLINTEND(readability-non-const-parameter) */

/* The host owns this, and does not move it. While `pages` is set and the word says "attached", the
 * host posts without calling the plugin. */
typedef struct neap_plugin_attachment {
  uint64_t* status;
  size_t page_count;
  /* When the poster last let go, or NEAP_PLUGIN_NEVER while it has the pages. Another process can
   * forge the status word but not this, so test both before reclaiming. */
  int64_t idle_since;

  /* The plugin's to set; both are NULL while detached. attach_region() sets only the second. */
  void** pages;
  void* handle;
} neap_plugin_attachment;

/* ---- Rings ----------------------------------------------------------------------------------- */

typedef struct neap_plugin_segment {
  void* data;
  size_t length;
} neap_plugin_segment;

/* One receive buffer: a header segment if the ring has headers, and then a fragment, in segments
 * that each start on a page boundary. The plugin owns the array. */
typedef struct neap_plugin_receive {
  neap_plugin_segment* segments;
  uint32_t segment_count;
  void* handle; /* the plugin's own */
} neap_plugin_receive;

/* ---- The plugin ------------------------------------------------------------------------------ */

enum {
  NEAP_PLUGIN_PAGES = 1,
  NEAP_PLUGIN_RECORDS = 2,
  NEAP_PLUGIN_CHUNKS = 3,
  NEAP_PLUGIN_RING = 4
};

enum {
  NEAP_OPTION_COUNT = 1,
  NEAP_OPTION_BYTES = 2,
  NEAP_OPTION_NANOSECONDS = 3,
  NEAP_OPTION_FLAG = 4
};

/* A key in the plugin's part of a profile. */
typedef struct neap_plugin_option {
  const char* name; /* lower-case letters, digits and '_'; not "plugin" */
  uint32_t type;
  uint64_t default_value;
  uint64_t min;
  uint64_t max;
  const char* help; /* optional: a sentence for people */
  bool live;        /* retune() takes it up, so changing it needs no restart; not for rings */
} neap_plugin_option;

/* What the host wants of an instance. Valid during the call. */
typedef struct neap_plugin_config {
  uint32_t size;
  const uint64_t* options; /* one checked value for each declared option, in order */

  /* Pages and chunks: if not 0, grow by this, and ignore options that bound the pool's size. */
  size_t unit_size;
  size_t min_chunk_size; /* chunks: if not 0, serve sizes down to this */

  size_t header_size; /* rings: from 0 to a page */
  size_t max_block_size;
  uint32_t max_segments; /* for one receive, the header's included */

  /* The first release's config ends here. */
  size_t huge_page_size; /* chunks: if not 0, the system has these and the budget allows them */
} neap_plugin_config;

/* What an instance says of itself. The host zeroes it and sets `size`. */
typedef struct neap_plugin_info {
  uint32_t size;
  const char* error; /* a static text, if create() fails for another cause than memory */

  size_t unit_size;      /* pools: the step of growth, which is also the largest chunk */
  size_t min_chunk_size; /* chunks: a power of two, at most a page */
  uint32_t lock_tries;   /* pages: how often a poster tries the lock before it takes other pages */

  uint32_t segment_count; /* rings: of a whole receive */
  size_t fragment_size;   /* rings: whole pages */
} neap_plugin_info;

/* In bytes. The host zeroes it and sets `size`. Whatever else is mapped counts as cached. */
typedef struct neap_plugin_usage {
  uint32_t size;
  size_t in_use;   /* handed out, but not to attachments; and padding */
  size_t padding;  /* lost to alignment */
  size_t hot;      /* freed, and waiting for a fence */
  size_t stranded; /* free, in regions that something else keeps alive; discarded or not */
} neap_plugin_usage;

/* Leave the functions of other roles NULL. */
typedef struct neap_plugin {
  uint32_t abi_version; /* NEAP_PLUGIN_ABI_VERSION; first in every version */
  uint32_t size;
  uint32_t role;

  uint32_t option_count;
  uint32_t option_size; /* sizeof(neap_plugin_option) */
  const neap_plugin_option* options;
  /* Optional; any thread. Given values that are each in range, returns NULL if they go together,
   * or else a static text with the fix, and the index of the option to blame. */
  const char* (*check)(const uint64_t* options, uint32_t* blamed);

  /* Maps and takes nothing yet. `host` outlives the instance. NULL on failure. */
  void* (*create)(const neap_plugin_host* host, const neap_plugin_config* config,
                  neap_plugin_info* info);
  /* Gives back all that the instance has. A ring's receives and a pool's attachments went first. */
  void (*destroy)(void* self);

  /* Pages, records and chunks. Unmaps what has been idle for long enough, in one short step; or, if
   * `urgent`, all that it can. Returns when to call again, or NEAP_PLUGIN_NEVER if only a free can
   * make more to do. It is also called some tens of milliseconds after any activity. */
  int64_t (*shrink)(void* self, int64_t now, bool urgent);
  void (*usage)(void* self, neap_plugin_usage* usage);

  /* Pages. Fills a prefix, at best with ascending neighbours, and returns its length. */
  size_t (*allocate_pages)(void* self, void** pages, size_t count);
  /* Like every free here: false for what is foreign or free already, which it leaves alone. */
  bool (*free_pages)(void* self, void* const* pages, size_t count);
  /* Both or neither; without them, the host allocates and frees around each post. attach() gives
   * all the pages or none. From then on any call may detach an idle attachment, under its lock.
   * Neither function touches the status word, which the host has in hand. */
  bool (*attach)(void* self, neap_plugin_attachment* attachment);
  void (*detach)(void* self, neap_plugin_attachment* attachment);

  /* Records: NEAP_PLUGIN_RECORD_SIZE zeroed bytes, aligned to that. `resource` says what they are
   * for, as in neap.h's NEAP_RECORD_ values, and may be ignored. */
  void* (*allocate_record)(void* self, uint64_t resource);
  bool (*free_record)(void* self, void* record, uint64_t resource);

  /* Chunks. `length` is a power of two within the instance's limits. Returns the chunk's region, or
   * NULL; the region's address plus `*offset` is the chunk's, and a multiple of `length`. */
  const neap_plugin_region* (*allocate_chunk)(void* self, size_t length, uint64_t* offset);
  /* The chunk is neither reused nor unmapped until `fence` has passed. */
  bool (*free_chunk)(void* self, uint64_t address, size_t length, uint64_t fence);

  /* Rings. Fills a prefix with whole receives, and returns its length. */
  size_t (*acquire)(void* self, neap_plugin_receive* receives, size_t count);
  /* Cuts the segments down to the first `length` bytes, and gives back what that frees. */
  void (*trim)(void* self, neap_plugin_receive* receive, size_t length);
  void (*release)(void* self, const neap_plugin_receive* receives, size_t count);
  /* How many to post now: at most `depth - posted`, and some if none is posted. */
  size_t (*refill_count)(void* self, size_t posted, size_t depth);
  /* Gives back all memory but that of the receives which are out. */
  void (*drop_cache)(void* self);

  /* Pages, records and chunks; optional. The config is that of create(), with other values for live
   * options. It cannot fail. */
  void (*retune)(void* self, const neap_plugin_config* config);

  const char* version; /* optional: the plugin's own, for `neap doctor` to show */

  /* The first release's table ends here. Each of the rest is optional. */

  /* As allocate_pages() and allocate_chunk(), for messages that the application may keep. Placed
   * apart, they do not hold on to the regions of what only passes through. */
  size_t (*allocate_kept_pages)(void* self, void** pages, size_t count);
  const neap_plugin_region* (*allocate_kept_chunk)(void* self, size_t length, uint64_t* offset);

  /* Pages, with attach(). As that, but the pages have a fixed place: `region`, a ring that another
   * process shares, as it does the status word. The host owns the region, and need not hold the
   * lock. Get the pages with populate(), and reclaim them with discard() under the lock, both for
   * the whole region. If that refuses, leave the word as it was, and try later. detach() only
   * forgets the region. */
  bool (*attach_region)(void* self, neap_plugin_attachment* attachment,
                        const neap_plugin_region* region);

  /* Rings whose fragments are pages from take_pages(). The host keeps the page of that segment, in
   * a receive that is not trimmed, and gives the ring `page` for it. */
  void (*swap_page)(void* self, neap_plugin_receive* receive, uint32_t segment, void* page);
} neap_plugin;

/* The one symbol that a plugin exports. The table lives as long as the plugin is loaded. */
__attribute__((visibility("default"))) const neap_plugin* neap_plugin_entry(void);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif /* NEAP_PLUGIN_H_ */
