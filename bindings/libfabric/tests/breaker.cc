// Preloaded into a judge, it breaks a link after every NEAP_BREAK_EVERY messages that a node gets.
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>

#include "neap.h"

neap_status neap_poll(neap_node* node, int64_t timeout_ns, neap_batch* batch) {
  // The provider brings the library in, and so it is not in the scope that RTLD_NEXT searches.
  static void* const library = dlopen("libneap.so.1", RTLD_NOW | RTLD_NOLOAD);
  static const auto poll = reinterpret_cast<decltype(&neap_poll)>(dlsym(library, "neap_poll"));
  static const auto reset =
      reinterpret_cast<decltype(&neap_peer_reset_link)>(dlsym(library, "neap_peer_reset_link"));
  static const uint64_t every = std::strtoull(std::getenv("NEAP_BREAK_EVERY"), nullptr, 10);
  static std::atomic<uint64_t> messages = 0;

  const neap_status status = poll(node, timeout_ns, batch);
  for (size_t i = 0; status == NEAP_OK && i < batch->count; ++i) {
    const neap_event* event = neap_batch_event(batch, i);
    if (event->type == NEAP_EVENT_MESSAGE && ++messages % every == 0) reset(node, event->peer);
  }
  return status;
}
