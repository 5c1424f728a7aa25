// Host names, by way of getaddrinfo().
#ifndef NEAP_API_RESOLVE_H_
#define NEAP_API_RESOLVE_H_

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/session/candidates.h"

namespace neap::api {

// "name:port" or a numeric address. Blocks. Any thread.
absl::StatusOr<core::Address> Resolve(const std::string& text);

// Resolves on threads that last only while there are names to look up. A lookup cannot be stopped,
// so they may outlive it. Owner thread only.
class SystemResolver final : public core::Resolver {
 public:
  SystemResolver() = default;
  SystemResolver(const SystemResolver&) = delete;
  SystemResolver& operator=(const SystemResolver&) = delete;
  ~SystemResolver();

  std::shared_ptr<const Lookup> Start(const std::string& host) override;

 private:
  struct Shared {
    std::mutex mutex;
    // Those that are not done. All the connections to one name share its lookup.
    std::map<std::string, std::shared_ptr<Lookup>> lookups;
    std::deque<decltype(lookups)::iterator> waiting;
    size_t threads = 0;
  };

  static void Work(Shared& shared);

  std::shared_ptr<Shared> shared_;  // Made on first use.
};

}  // namespace neap::api

#endif  // NEAP_API_RESOLVE_H_
