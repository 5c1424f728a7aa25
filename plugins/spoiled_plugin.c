/* For tests: the plugin at $SPOILED_PLUGIN, with the one fault that $SPOILED_BY names. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "neap_plugin.h"

static neap_plugin real;
static struct {
  neap_plugin table;
  void* future[4];
} spoiled;

static size_t repeat_page(void* self, void** pages, size_t count) {
  const size_t taken = real.allocate_pages(self, pages, count);
  if (taken > 1) pages[1] = pages[0];
  return taken;
}

static size_t abort_if_short(void* self, void** pages, size_t count) {
  if (real.allocate_pages(self, pages, count) < count) abort();
  return count;
}

static bool accept_any_free(void* self, void* const* pages, size_t count) {
  real.free_pages(self, pages, count);
  return true;
}

/* The instance frees its own bookkeeping, but its unmapping never reaches the host. */
static neap_plugin_host leaky_host;

static void* create_leaky(const neap_plugin_host* host, const neap_plugin_config* config,
                          neap_plugin_info* info) {
  leaky_host = *host;
  return real.create(&leaky_host, config, info);
}

static bool pretend_to_unmap(void* context, const neap_plugin_region* region) {
  (void)context;
  (void)region;
  return true;
}

static void destroy_leaky(void* self) {
  leaky_host.unmap = pretend_to_unmap;
  real.destroy(self);
}

static int64_t ignore_urgency(void* self, int64_t now, bool urgent) {
  (void)urgent;
  return real.shrink(self, now, false);
}

static int64_t never_ask_again(void* self, int64_t now, bool urgent) {
  real.shrink(self, now, urgent);
  return NEAP_PLUGIN_NEVER;
}

static bool unlock_on_attach(void* self, neap_plugin_attachment* attachment) {
  neap_attach_unlock(attachment->status, true);
  return real.attach(self, attachment);
}

static void* dirty_record(void* self, uint64_t resource) {
  char* record = real.allocate_record(self, resource);
  if (record != NULL) record[NEAP_PLUGIN_RECORD_SIZE - 1] = 1;
  return record;
}

static bool ignore_fence(void* self, uint64_t address, size_t length, uint64_t fence) {
  (void)fence;
  return real.free_chunk(self, address, length, 0);
}

static void trim_too_much(void* self, neap_plugin_receive* receive, size_t length) {
  real.trim(self, receive, length / 2);
}

static void keep_cache(void* self) { (void)self; }

static void* hide_unit(const neap_plugin_host* host, const neap_plugin_config* config,
                       neap_plugin_info* info) {
  void* self = real.create(host, config, info);
  info->unit_size = 0;
  return self;
}

/* The instance takes its discarded pages for populated. */
static bool pretend_to_populate(void* context, const neap_plugin_region* region, size_t offset,
                                size_t length) {
  (void)context;
  return offset + length <= region->length;
}

static void* never_populate(const neap_plugin_host* host, const neap_plugin_config* config,
                            neap_plugin_info* info) {
  leaky_host = *host;
  leaky_host.populate = pretend_to_populate;
  return real.create(&leaky_host, config, info);
}

static void* assume_later_host(const neap_plugin_host* host, const neap_plugin_config* config,
                               neap_plugin_info* info) {
  leaky_host = *host;
  leaky_host.size = sizeof(leaky_host);
  return real.create(&leaky_host, config, info);
}

static void swap_segment_only(void* self, neap_plugin_receive* receive, uint32_t segment,
                              void* page) {
  (void)self;
  receive->segments[segment].data = page;
}

static bool by(const char* fault) {
  const char* wanted = getenv("SPOILED_BY");
  return wanted != NULL && strcmp(wanted, fault) == 0;
}

const neap_plugin* neap_plugin_entry(void) {
  static const neap_plugin_option bad_default = {"depth", NEAP_OPTION_COUNT, 0, 1, 2, ""};
  const char* path = getenv("SPOILED_PLUGIN");
  void* handle = path == NULL ? NULL : dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (handle == NULL || by("no_table")) return NULL;
  real = *((const neap_plugin* (*)(void))dlsym(handle, "neap_plugin_entry"))();

  neap_plugin* table = &spoiled.table;
  *table = real;
  if (by("wrong_abi")) table->abi_version = 99;
  if (by("short_table")) table->size = 24;
  if (by("long_table")) table->size = sizeof(spoiled);
  if (by("unknown_role")) table->role = 17;
  if (by("no_free")) table->free_pages = NULL;
  if (by("no_detach")) table->detach = NULL;
  if (by("no_option_size")) table->option_size = 0;
  if (by("bad_default")) {
    table->options = &bad_default;
    table->option_count = 1;
  }
  if (by("hide_unit")) table->create = hide_unit;
  if (by("leak")) {
    table->create = create_leaky;
    table->destroy = destroy_leaky;
  }
  if (by("repeat_page")) table->allocate_pages = repeat_page;
  if (by("abort_if_short")) table->allocate_pages = abort_if_short;
  if (by("accept_any_free")) table->free_pages = accept_any_free;
  if (by("ignore_urgency")) table->shrink = ignore_urgency;
  if (by("never_ask_again")) table->shrink = never_ask_again;
  if (by("unlock_on_attach")) table->attach = unlock_on_attach;
  if (by("dirty_record")) table->allocate_record = dirty_record;
  if (by("ignore_fence")) table->free_chunk = ignore_fence;
  if (by("trim_too_much")) table->trim = trim_too_much;
  if (by("keep_cache")) table->drop_cache = keep_cache;
  if (by("never_populate")) table->create = never_populate;
  if (by("assume_later_host")) table->create = assume_later_host;
  if (by("swap_segment_only")) table->swap_page = swap_segment_only;
  return table;
}
