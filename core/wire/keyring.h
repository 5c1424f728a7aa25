// A node's keys and its certificate, by which it tells who may connect and in which role. Keys that
// a reload has retired stay in place, since connections and ports point at them. Owner thread only.
#ifndef NEAP_CORE_WIRE_KEYRING_H_
#define NEAP_CORE_WIRE_KEYRING_H_

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/base/config.h"

namespace neap::core {

class TlsContext;

class Keyring {
 public:
  // What is in force.
  struct Set {
    std::vector<const Key*> keys;           // Best first.
    std::shared_ptr<const TlsContext> tls;  // Null unless the node offers encryption.
    bool certified = false;                 // That has a certificate.
    // Peers have to prove something. That stays so when the last key is revoked.
    bool guarded = false;
  };

  Keyring() = default;
  explicit Keyring(const std::vector<Key>& keys) { Replace(keys); }

  const Set& set() const { return set_; }
  const std::vector<const Key*>& current() const { return set_.keys; }
  bool guarded() const { return set_.guarded; }
  bool certified() const { return set_.certified; }

  // What stands for `key` now: itself, or the same secret under a new name. Null if it is retired.
  const Key* Successor(const Key* key) const {
    if (key == nullptr || key->of_certificate()) return certified() ? key : nullptr;
    const auto found = std::ranges::find(current(), key->secret, &Key::secret);
    return found != current().end() ? *found : nullptr;
  }
  // Null stands for no key, which is good only where none is asked for.
  bool Accepts(const Key* key) const {
    return key == nullptr ? !guarded() : Successor(key) != nullptr;
  }
  // What stands for every certificate that gives this role.
  const Key* RoleOfCertificate(const std::string& name) const {
    return &roles_.try_emplace(name, Key{name}).first->second;
  }

  // Returns whether they differ from those before.
  bool Replace(const std::vector<Key>& keys) {
    return Adopt({.keys = Enter(keys), .guarded = !keys.empty()});
  }

  // The two halves of that, of which only the first can fail. It gives each a place that lasts,
  // without accepting it yet.
  std::vector<const Key*> Enter(const std::vector<Key>& keys) {
    std::vector<const Key*> current;
    for (const Key& key : keys) {
      const auto known = std::ranges::find(all_, key);
      current.push_back(known != all_.end() ? &*known : &all_.emplace_back(key));
    }
    return current;
  }
  bool Adopt(Set set) {
    std::swap(set_, set);
    return set_.keys != set.keys || set_.tls != set.tls || set_.guarded != set.guarded;
  }

 private:
  std::list<Key> all_;
  // An entry only gives a name an address, and grants nothing.
  mutable std::map<std::string, Key> roles_;
  Set set_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_KEYRING_H_
