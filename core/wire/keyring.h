// A node's keys. Those that a reload has retired stay in place, since connections and ports point
// at them. Owner thread only.
#ifndef NEAP_CORE_WIRE_KEYRING_H_
#define NEAP_CORE_WIRE_KEYRING_H_

#include <algorithm>
#include <list>
#include <vector>

#include "core/base/config.h"

namespace neap::core {

class Keyring {
 public:
  explicit Keyring(const std::vector<Key>& keys) { Replace(keys); }

  const std::vector<const Key*>& current() const { return current_; }  // Best first.
  bool empty() const { return current_.empty(); }
  // Null stands for no key, which is good only where there are none.
  bool Accepts(const Key* key) const {
    return key == nullptr ? current_.empty() : std::ranges::count(current_, key) != 0;
  }

  // Returns whether they differ from those before.
  bool Replace(const std::vector<Key>& keys) { return Adopt(Enter(keys)); }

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
  bool Adopt(std::vector<const Key*> keys) {
    current_.swap(keys);
    return current_ != keys;
  }

 private:
  std::list<Key> all_;
  std::vector<const Key*> current_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_KEYRING_H_
