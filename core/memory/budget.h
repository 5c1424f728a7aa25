// The node's one hard limit, and the accounts that share it. Owner thread only.
//
// Two sums are kept. `mapped` is what the kernel counts as resident, and never passes the limit.
// The accounts count what is handed out or promised; admission goes by them, so that a reserve is a
// guarantee without being resident.
#ifndef NEAP_CORE_MEMORY_BUDGET_H_
#define NEAP_CORE_MEMORY_BUDGET_H_

#include <algorithm>
#include <cstddef>
#include <limits>

#include "core/base/base.h"
#include "core/base/stats.h"

namespace neap::core {

class AccountWatcher {
 public:
  // A body of that cost has been freed and refunded.
  virtual void OnFreed(size_t cost) = 0;

 protected:
  ~AccountWatcher() = default;
};

struct Account {
  size_t reserve = 0;
  size_t limit = std::numeric_limits<size_t>::max();
  size_t used = 0;
  bool essential = false;  // May use the headroom: acks and handshakes depend on it.
  bool of_port = false;    // It is a PortAccount.
  bool orphaned = false;   // Its port is gone, and it goes with its last message.
  // If set, this account only counts some of the bodies that are charged to that one.
  Account* whole = nullptr;
  AccountWatcher* watcher = nullptr;
};

class Budget {
 public:
  // It keeps the gauges of mapped memory up to date. Nothing fits until SetLimit().
  explicit Budget(Stats& stats) : stats_(stats) {}

  // `headroom` is for essential accounts only. `margin` is never mapped: it stands for what the
  // node holds on the heap.
  //
  // A lower limit holds for admission at once. Mappings and essential accounts are held to it only
  // as the claims come down, because the acks that bring them down need memory too.
  void SetLimit(size_t limit, size_t headroom, size_t margin) {
    limit_ = limit;
    least_headroom_ = headroom;
    mappable_ = limit - margin;
    CountConnections(0);
    Descend();
  }
  // The headroom grows with them, since all that are idle may begin flows once the budget is full.
  void CountConnections(int change) {
    constexpr size_t kFirstFlows = 1536;
    connections_ += change;
    headroom_ = std::clamp(connections_ * kFirstFlows, least_headroom_, mappable_);
  }
  // Moves the ceiling on mappings as far towards the limit as the claims allow.
  void Descend() {
    ceiling_ =
        std::max(mappable_, std::min(ceiling_, claimed_ + waste_ + slack_ + least_headroom_));
  }
  bool over_limit() const { return mapped_ > mappable_; }

  // Keeps this much out of the accounts, because pools grow by whole units.
  void set_slack(size_t slack) { slack_ = slack; }

  // What `account` could be charged now.
  [[gnu::always_inline]] size_t Room(const Account& account) const {
    const size_t own = account.reserve - std::min(account.reserve, account.used);
    const size_t shared = account.essential ? UnclaimedOf(ceiling_) : reservable();
    return std::min(own + shared, account.limit - std::min(account.limit, account.used));
  }

  // The most that it could be charged, were every account empty and every connection gone.
  size_t Most(const Account& account) const {
    const size_t whole = mappable_ - least_headroom_;
    return account.reserve + whole - std::min(whole, reserved_ + slack_);
  }

  [[nodiscard]] bool TryCharge(Account& account, size_t bytes) {
    if (bytes > Room(account)) return false;
    Charge(account, bytes);
    return true;
  }
  // For bytes that Room() has just allowed.
  void Charge(Account& account, size_t bytes) {
    Update(account, account.reserve, account.used + bytes);
  }
  void Refund(Account& account, size_t bytes) {
    NEAP_ASSERT(bytes <= account.used);
    Update(account, account.reserve, account.used - bytes);
  }

  [[nodiscard]] bool TryReserve(Account& account, size_t reserve) {
    if (reserve > Claim(account) + reservable()) return false;
    SetReserve(account, reserve);
    return true;
  }
  // For a reserve that is known to fit beside the others. It need not fit beside what is in use.
  void SetReserve(Account& account, size_t reserve) {
    reserved_ += reserve - account.reserve;
    Update(account, reserve, account.used);
  }

  // For memory that is held but charged to no account, such as the free slots of a slab.
  void ChangeWaste(size_t before, size_t after) { waste_ += after - before; }

  // Arenas call these around every mapping.
  [[nodiscard]] bool TryMap(size_t bytes) {
    if (bytes > unmapped()) return false;
    SetMapped(mapped_ + bytes);
    return true;
  }
  // Call it once such a mapping exists. One that fails must not count towards the peak.
  void NotePeak() { stats_.peak_bytes.Set(std::max(stats_.peak_bytes.get(), mapped_)); }
  void Unmap(size_t bytes) {
    NEAP_ASSERT(bytes <= mapped_);
    SetMapped(mapped_ - bytes);
  }

  size_t limit() const { return limit_; }
  size_t mapped() const { return mapped_; }
  size_t unmapped() const { return Less(ceiling_, mapped_); }
  [[gnu::always_inline]] size_t reservable() const { return UnclaimedOf(mappable_ - headroom_); }

  // Whether anything has been charged, refunded, mapped or unmapped.
  bool changed() const { return changed_; }
  void ForgetChanges() { changed_ = false; }

 private:
  static size_t Claim(const Account& account) { return std::max(account.reserve, account.used); }

  size_t UnclaimedOf(size_t whole) const {
    return whole - std::min(whole, claimed_ + waste_ + slack_);
  }

  void Update(Account& account, size_t reserve, size_t used) {
    claimed_ -= Claim(account);
    account.reserve = reserve;
    account.used = used;
    claimed_ += Claim(account);
    changed_ = true;
  }

  void SetMapped(size_t bytes) {
    mapped_ = bytes;
    stats_.memory_bytes.Set(bytes);
    changed_ = true;
  }

  Stats& stats_;
  size_t limit_ = 0;
  size_t mappable_ = 0;
  size_t ceiling_ = 0;  // Above `mappable_` only on the way down to it.
  size_t headroom_ = 0;
  size_t least_headroom_ = 0;
  size_t connections_ = 0;
  size_t slack_ = 0;
  size_t reserved_ = 0;
  size_t claimed_ = 0;
  size_t waste_ = 0;
  size_t mapped_ = 0;
  bool changed_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_BUDGET_H_
