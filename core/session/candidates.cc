#include "core/session/candidates.h"

#include <algorithm>
#include <utility>

namespace neap::core {
namespace {

// With its paths and its lookup.
constexpr size_t kCostOfEntry = kKiB;
constexpr Duration kLookupInterval = 250 * kMillisecond;
// A round waits this long for lookups, and then goes on with what was known before.
constexpr Duration kHeadStart = 250 * kMillisecond;

}  // namespace

std::unique_ptr<Candidates> Candidates::Create(Env& env, Resolver& resolver, const Target& target) {
  std::unique_ptr<Candidates> made(new Candidates(env, resolver, target));
  const size_t cost = target.entries.size() * kCostOfEntry;
  if (!env.memory.budget().TryCharge(env.memory.link_account(), cost)) return nullptr;
  made->charge_ = cost;
  return made;
}

Candidates::~Candidates() { env_.memory.budget().Refund(env_.memory.link_account(), charge_); }

void Candidates::Refresh(const std::string& host, Name& name) {
  if (!name.pending && env_.now >= name.asked + kLookupInterval) {
    name.pending = resolver_.Start(host);
    name.asked = env_.now;
  }
  if (!name.pending || !name.pending->done.load(std::memory_order_acquire)) return;
  // A resolver that is down must not take away the addresses that it gave before.
  if (!name.latest || name.latest->addresses.empty() || !name.pending->addresses.empty())
    name.latest = name.pending;
  name.pending.reset();
}

void Candidates::Add(const Address& address) {
  if (round_.size() < Target::kMaxAddresses && std::ranges::count(round_, address) == 0 &&
      std::ranges::count(excluded_, address) == 0) {
    round_.push_back(address);
  }
}

const std::vector<Address>& Candidates::NextRound() {
  constexpr int kMostDoublings = 8;
  round_.clear();
  round_due_ = std::min(round_due_, env_.now);
  std::vector<Address> all;
  bool early = false;
  for (size_t index = 0; index < names_.size(); ++index) {
    const auto& [host, address] = target_.entries[index];
    Name& name = names_[index];
    if (host.empty()) {
      all.push_back(address);
      continue;
    }
    Refresh(host, name);
    early |= name.pending && env_.now < std::min(name.asked, round_due_) + kHeadStart;
    if (!name.latest) continue;
    for (const Address& found : name.latest->addresses)
      all.push_back(found.WithPort(address.port()));
  }
  if (early) return round_;

  round_due_ = kNever;
  if (std::exchange(silent_, false)) silent_rounds_ = std::min(silent_rounds_ + 1, kMostDoublings);
  const auto last = target_.after ? std::ranges::find(all, *target_.after) : all.end();
  if (last != all.end()) std::rotate(all.begin(), last + 1, all.end());
  for (const Address& address : all) Add(address);
  // The next round goes on with those that this one has no place for.
  if (round_.size() == Target::kMaxAddresses) target_.after = round_.back();
  return round_;
}

// Nothing announces the end of a lookup. Most take less than a millisecond, and some many seconds.
Time Candidates::NextLook() const {
  Time next = kNever;
  for (const Name& name : names_) {
    if (!name.pending) continue;
    const Duration pause = (env_.now - name.asked) / 4;
    next = std::min(next, env_.now + std::clamp(pause, kMillisecond / 4, 50 * kMillisecond));
  }
  return next;
}

std::string Candidates::Trouble() const {
  for (const Name& name : names_) {
    if (name.latest && name.latest->addresses.empty()) return name.latest->trouble;
  }
  return "the name has not been resolved yet";
}

bool Candidates::Exclude(const Address& address) {
  if (std::erase(round_, address) != 0) excluded_.push_back(address);
  const auto may_come = [](const Name& name) {
    return name.pending || (name.latest && name.latest->addresses.empty());
  };
  return !round_.empty() || std::ranges::any_of(names_, may_come);
}

}  // namespace neap::core
