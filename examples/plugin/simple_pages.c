/* A small but complete pages plugin: it maps a unit when it has no free page, and unmaps one that
 * has stayed empty for a while. It searches linearly, which suits a pool of a few MiB.
 *
 *   cc -std=c11 -O2 -shared -fPIC $(pkg-config --cflags neap) simple_pages.c -o simple-pages.so
 *   neap-plugin-check simple-pages.so
 *   neap serve --set "plugin_path=[$PWD]" --set allocators.pages.plugin=simple-pages */
#include <stdlib.h>

#include "neap_plugin.h"

enum { PAGE = NEAP_PLUGIN_PAGE_SIZE };

/* The profile's keys. Their values come to create() in this order, and within these ranges. */
enum { UNIT_SIZE, LINGER };
static const neap_plugin_option options[] = {
    {.name = "unit_size",
     .type = NEAP_OPTION_BYTES,
     .default_value = 64 * PAGE,
     .min = PAGE,
     .max = 1024 * PAGE,
     .help = "The step of growth."},
    {.name = "linger",
     .type = NEAP_OPTION_NANOSECONDS,
     .default_value = 1000000000,
     .max = 60000000000,
     .help = "How long an empty unit stays."},
};

struct unit {
  struct unit* next;
  const neap_plugin_region* region;
  int64_t release_at; /* NEAP_PLUGIN_NEVER until shrink() has seen it empty */
  size_t used_count;
  bool used[];
};

struct pool {
  const neap_plugin_host* host;
  size_t unit_pages;
  int64_t linger;
  struct unit* units;
};

static const char* check(const uint64_t* values, uint32_t* blamed) {
  *blamed = UNIT_SIZE;
  return values[UNIT_SIZE] % PAGE == 0 ? NULL : "must be a multiple of 4KiB";
}

static void* create(const neap_plugin_host* host, const neap_plugin_config* config,
                    neap_plugin_info* info) {
  struct pool* pool = malloc(sizeof(*pool));
  if (pool == NULL) return NULL;
  info->unit_size = config->unit_size != 0 ? config->unit_size : config->options[UNIT_SIZE];
  *pool = (struct pool){host, info->unit_size / PAGE, (int64_t)config->options[LINGER], NULL};
  return pool;
}

static void destroy(void* self) {
  struct pool* pool = self;
  while (pool->units != NULL) {
    struct unit* unit = pool->units;
    pool->units = unit->next;
    pool->host->unmap(pool->host->context, unit->region);
    free(unit);
  }
  free(pool);
}

static struct unit* grow(const struct pool* pool) {
  struct unit* unit = calloc(1, sizeof(*unit) + pool->unit_pages * sizeof(bool));
  if (unit == NULL) return NULL;
  unit->region = pool->host->map(pool->host->context, pool->unit_pages * PAGE, PAGE);
  if (unit->region != NULL) return unit;
  free(unit);
  return NULL;
}

/* The oldest units are filled first, so that the newest drain. */
static size_t allocate_pages(void* self, void** pages, size_t count) {
  struct pool* pool = self;
  size_t taken = 0;
  for (struct unit** link = &pool->units; taken < count; link = &(*link)->next) {
    if (*link == NULL) *link = grow(pool);
    struct unit* unit = *link;
    if (unit == NULL) break; /* The budget is full: a short count makes senders wait. */
    for (size_t i = 0; taken < count && unit->used_count < pool->unit_pages; ++i) {
      if (unit->used[i]) continue;
      unit->used[i] = true;
      unit->used_count += 1;
      unit->release_at = NEAP_PLUGIN_NEVER;
      pages[taken++] = (char*)unit->region->data + i * PAGE;
    }
  }
  return taken;
}

static bool free_page(const struct pool* pool, const void* page) {
  for (struct unit* unit = pool->units; unit != NULL; unit = unit->next) {
    const uint64_t offset = (uintptr_t)page - unit->region->address;
    if (offset >= pool->unit_pages * PAGE) continue;
    if (offset % PAGE != 0 || !unit->used[offset / PAGE]) return false;
    unit->used[offset / PAGE] = false;
    unit->used_count -= 1;
    return true;
  }
  return false;
}

static bool free_pages(void* self, void* const* pages, size_t count) {
  bool all = true;
  for (size_t i = 0; i < count; ++i) all &= free_page(self, pages[i]);
  return all;
}

static int64_t shrink(void* self, int64_t now, bool urgent) {
  struct pool* pool = self;
  int64_t next = NEAP_PLUGIN_NEVER;
  for (struct unit** link = &pool->units; *link != NULL;) {
    struct unit* unit = *link;
    if (unit->used_count == 0 && unit->release_at == NEAP_PLUGIN_NEVER) {
      unit->release_at = now + pool->linger;
    }
    if (unit->used_count == 0 && (urgent || unit->release_at <= now)) {
      if (pool->host->unmap(pool->host->context, unit->region)) {
        *link = unit->next;
        free(unit);
        continue;
      }
      unit->release_at = now + pool->linger; /* A device still has it. */
    }
    if (unit->release_at < next) next = unit->release_at;
    link = &unit->next;
  }
  return next;
}

static void usage(void* self, neap_plugin_usage* usage) {
  const struct pool* pool = self;
  for (const struct unit* unit = pool->units; unit != NULL; unit = unit->next) {
    usage->in_use += unit->used_count * PAGE;
    if (unit->used_count != 0) usage->stranded += (pool->unit_pages - unit->used_count) * PAGE;
  }
}

const neap_plugin* neap_plugin_entry(void) {
  static const neap_plugin table = {
      .abi_version = NEAP_PLUGIN_ABI_VERSION,
      .size = sizeof(neap_plugin),
      .role = NEAP_PLUGIN_PAGES,
      .option_count = sizeof(options) / sizeof(options[0]),
      .option_size = sizeof(options[0]),
      .options = options,
      .check = check,
      .create = create,
      .destroy = destroy,
      .shrink = shrink,
      .usage = usage,
      .allocate_pages = allocate_pages,
      .free_pages = free_pages,
      .version = "1.0",
  };
  return &table;
}
