// A domain: one lock for all that is opened from it, its registered memory, and its keeper.
#ifndef NEAP_BINDINGS_LIBFABRIC_DOMAIN_H_
#define NEAP_BINDINGS_LIBFABRIC_DOMAIN_H_

#include <rdma/fi_domain.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/fabric.h"
#include "bindings/libfabric/keeper.h"
#include "bindings/libfabric/waiter.h"

namespace neap::fabric {

class Messenger;
class Region;

class Domain : public fid_domain {
 public:
  using Handle = fid_domain;
  static int Open(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context);

  // Runs `body` with the lock, which all members below need, and lets no exception out. Any thread.
  template <typename Body>
  auto Enter(Body&& body) noexcept {
    return Guard([&] {
      Lock lock(mutex_);
      return body(lock);
    });
  }

  uint32_t api_version() const { return fabric_->api_version; }
  int family() const { return family_; }
  fi_av_type preferred_vector() const { return preferred_vector_; }
  // FI_MR_BASIC: peers give addresses instead of offsets, and the provider chooses the keys.
  bool basic_regions() const { return basic_regions_; }

  // A messenger stays until it is removed.
  void Add(Messenger& messenger);
  void Remove(Messenger& messenger);
  const std::vector<Messenger*>& messengers() const { return messengers_; }

  // Has a waiter drive all messengers, also later ones, until it is forgotten.
  void DriveAllFrom(Waiter& waiter);
  void Forget(Waiter& waiter) { std::erase(drivers_, &waiter); }

  std::unordered_map<uint64_t, Region*> regions;  // Those that peers may use, by key.
  uint64_t last_key = 0;
  std::atomic<int> users = 0;

 private:
  Domain(Fabric& fabric, const fi_info& info, void* context);

  Use<Fabric> fabric_;
  int family_;
  fi_av_type preferred_vector_;
  bool basic_regions_;
  std::vector<Messenger*> messengers_;
  std::vector<Waiter*> drivers_;
  std::mutex mutex_;
  Keeper keeper_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_DOMAIN_H_
