#include "bindings/libfabric/room.h"

#include <algorithm>

namespace neap::fabric {
namespace {

// Most peers send little, so a window starts small and grows only with use.
constexpr size_t kFirstWindow = 16 << 10;
constexpr size_t kMaxWindow = 8 << 20;

size_t Less(size_t from, size_t amount) { return from - std::min(from, amount); }

}  // namespace

bool Room::Open() {
  if (++accounts_ < 2 * fewest_accounts_) return false;
  fewest_accounts_ = accounts_;
  return true;
}

// Until the accounts have doubled, their credit thus takes no more than half of the room.
size_t Room::share() const { return std::min(capacity_ / (4 * accounts_), kMaxWindow); }

void Room::Close(Account& account) {
  Spend(account, account.credit);
  fewest_accounts_ = std::min(fewest_accounts_, --accounts_);
}

bool Room::Spend(Account& account, size_t cost) {
  if (cost > account.credit) return false;
  account.credit -= cost;
  credit_ -= cost;
  return true;
}

void Room::Store(Account& account, size_t cost) {
  account.stored += cost;
  stored_ += cost;
}

void Room::Release(Account& account, size_t cost) {
  account.stored -= cost;
  stored_ -= cost;
}

bool Room::Grant(Account& account, size_t need, size_t held) {
  const size_t window = std::min(std::max({4 * account.window, 2 * need, kFirstWindow}), share());
  // A connection takes no more than it leaves free, so a flood from one leaves the others their
  // speed.
  const size_t free = Less(capacity_, credit_ + std::max(stored_, held));
  const size_t allowed = Less(free, account.credit + account.stored) / 2;
  const size_t more = std::min(Less(std::max(window, need), account.credit), allowed);
  if (account.credit + more < need) return false;
  account.granted += more;
  account.credit += more;
  account.window = window;
  credit_ += more;
  return true;
}

}  // namespace neap::fabric
