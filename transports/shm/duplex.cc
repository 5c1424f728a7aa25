#include "transports/shm/duplex.h"

#include <algorithm>
#include <utility>

#include "neap_plugin.h"

// The fence orders atomics only, so it does not matter that ThreadSanitizer ignores it.
#if defined(__SANITIZE_THREAD__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wtsan"
#endif

namespace neap::transports::shm {
namespace {

using core::Duration;
using core::Time;

// Five periods of a load that swings every 100 ms.
constexpr Duration kIdleTime = 500 * core::kMillisecond;
constexpr Duration kCrowdedIdleTime = 5 * core::kMillisecond;
constexpr uint32_t kLockTries = 10;

// A sleeper stores and then looks for work; a waker stores work and then looks for a sleeper. With
// this between the two steps of each, at least one of them sees the other.
void Fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

bool LooksAttached(const uint64_t* status) {
  return (__atomic_load_n(status, __ATOMIC_RELAXED) & NEAP_ATTACH_ATTACHED) != 0;
}

// The kernel would round a hole up, into records that the application is reading.
void PunchWithin(std::span<std::byte> bytes) {
  const auto start = reinterpret_cast<uintptr_t>(bytes.data());
  const size_t page = core::SystemPageSize();
  const size_t head = core::RoundUp(start, page) - start;
  const size_t size = core::Less(bytes.size(), head) / page * page;
  if (size != 0) Punch(bytes.subspan(head, size));
}

// Frees the pages that hold nothing unreleased.
void PunchFreePart(const RingWriter& ring) {
  const size_t start = ring.position() % ring.capacity();
  const size_t size = core::Less(ring.capacity(), ring.held());
  const size_t until_wrap = std::min(size, ring.capacity() - start);
  PunchWithin(ring.bytes().subspan(start, until_wrap));
  PunchWithin(ring.bytes().first(size - until_wrap));
}

}  // namespace

std::unique_ptr<Duplex> Duplex::Create(core::LinkMemory memory, RingPool& pool, SharedFile file,
                                       Side side) {
  const size_t size = file.base_size();
  if (!pool.ChargeBase(size)) return nullptr;
  std::unique_ptr<Duplex> duplex;
  if (Populate(file.record_pages()) && Populate(file.small_ring_pages())) {
    duplex = memory.New<Duplex>(pool, std::move(file), side);
  }
  if (!duplex) pool.RefundBase(size);
  return duplex;
}

Duplex::Duplex(RingPool& pool, SharedFile file, Side side)
    : pool_(pool),
      file_(std::move(file)),
      bell_(file_.record<BellRecord>(side, kBellRecord)),
      peer_bell_(file_.record<BellRecord>(Other(side), kBellRecord)),
      write_status_(file_.record<StatusRecord>(side, kStatusRecord)),
      side_(side) {}

// A peer that is stopped keeps the file alive, so all that it will not read is freed.
Duplex::~Duplex() {
  for (const Tier tier : {kMedium, kLarge}) {
    if (read_leases_[tier].watched) Detach(read_leases_[tier], readers_[tier]);
    if (write_leases_[tier].watched) ReclaimWritten(tier);
    EndPromise(write_leases_[tier], writers_[tier]);
    if (write_leases_[tier].charged) pool_.RefundElastic(writers_[tier].capacity());
  }
  pool_.RefundBase(file_.base_size());
}

void Duplex::Start(size_t ring_size) {
  const Side peer = Other(side_);
  for (const Tier tier : {kSmall, kMedium, kLarge}) {
    writers_[tier] = {file_.tier(side_, tier, ring_size),
                      file_.record<ReleaseRecord>(peer, kReleaseRecord).released[tier]};
    readers_[tier] = {file_.tier(peer, tier, ring_size),
                      file_.record<ReleaseRecord>(side_, kReleaseRecord).released[tier]};
  }
}

uint64_t* Duplex::read_status(Tier tier) const {
  return &file_.record<StatusRecord>(Other(side_), kStatusRecord).status[tier];
}

Tier Duplex::Acquire(Tier best) {
  if (TryAcquire(best)) return best;
  const Tier second = best == kLarge ? kMedium : kLarge;
  return TryAcquire(second) ? second : kSmall;
}

bool Duplex::TryAcquire(Tier tier) {
  Lease& lease = write_leases_[tier];
  uint64_t* status = write_status(tier);
  if (!lease.charged && !(lease.watched && LooksAttached(status) && pool_.may_attach()))
    return false;
  const int seen = neap_attach_lock(status, kLockTries);
  if (seen == NEAP_ATTACH_LOCKED) {
    pool_.stats().forced_attaches.Add();
    return false;
  }
  const bool attached = seen == NEAP_ATTACH_ATTACHED;
  if (attached && lease.charged) [[likely]] {
    pool_.stats().fast_attaches.Add();
    return true;
  }
  if (attached && Attach(lease, writers_[tier])) return true;
  if (!attached) Detach(lease, writers_[tier]);
  neap_attach_unlock(status, attached);
  return false;
}

void Duplex::Release(Tier tier) {
  if (tier != kSmall) neap_attach_unlock(write_status(tier), true);
}

void Duplex::Ask(Tier best) {
  if (best == kLarge && (pool_.crowded() || !pool_.Affords(writers_[kLarge].capacity())))
    best = kMedium;
  if (best == kMedium && !MayHaveMedium(write_leases_[kMedium], writers_[kMedium])) return;
  // The reader may grant less, and may stop running right after.
  if (!write_leases_[kMedium].watched) Watch(write_leases_[kMedium]);
  if (!write_leases_[best].watched) Watch(write_leases_[best]);
  peer_bell_.wanted.store(best, std::memory_order_relaxed);
}

// Without the promise, the two ends of a crowd would each spend their room on different links.
bool Duplex::MayHaveMedium(Lease& lease, const RingEnd& ring) {
  if (lease.charged || lease.promised) return true;
  lease.promised = pool_.Promise(*this, ring.capacity());
  if (lease.promised) Watch(lease);
  return lease.promised;
}

void Duplex::EndPromise(Lease& lease, const RingEnd& ring) {
  if (std::exchange(lease.promised, false)) pool_.EndPromise(ring.capacity());
}

bool Duplex::HasRecord() const {
  for (const Tier tier : {kSmall, kMedium, kLarge}) {
    if (readable(tier) && readers_[tier].Has(read_)) return true;
  }
  return false;
}

void Duplex::ReleaseAllRead() {
  for (RingReader& reader : readers_) {
    if (reader.held() != 0) reader.Release();
  }
}

void Duplex::GrantWish() {
  if (!pool_.may_attach()) return;  // The wish stands, and the next record brings it up again.
  const uint64_t wanted = bell_.wanted.exchange(0, std::memory_order_relaxed);
  if (wanted == kLarge && !pool_.crowded() && Grant(kLarge)) return;
  if (MayHaveMedium(read_leases_[kMedium], readers_[kMedium])) Grant(kMedium);
}

bool Duplex::Grant(Tier tier) {
  Lease& lease = read_leases_[tier];
  uint64_t* status = read_status(tier);
  if (lease.charged && LooksAttached(status)) return true;
  if (neap_attach_lock(status, kLockTries) == NEAP_ATTACH_LOCKED) return false;
  // If it is still charged, the writer has taken the pages away since.
  const bool attached = Attach(lease, readers_[tier]);
  neap_attach_unlock(status, attached);
  return attached;
}

void Duplex::Watch(Lease& lease) {
  lease.watched = true;
  lease.since = core::kNever;
  pool_.Watch(*this);
}

bool Duplex::Attach(Lease& lease, const RingEnd& ring) {
  EndPromise(lease, ring);
  if (!lease.charged && !pool_.ChargeElastic(ring.capacity())) return false;
  lease.charged = true;
  if (!Populate(ring.bytes())) {
    Detach(lease, ring);
    return false;
  }
  pool_.OnAttached(ring.capacity());
  lease.start = ring.position();
  Watch(lease);
  pool_.stats().slow_attaches.Add();
  return true;
}

// Positions go on from where they are: a ring of zeroes is an empty ring at any position. The hole
// is punched even if the peer says that it has done so, since the refund depends on it.
void Duplex::Detach(Lease& lease, const RingEnd& ring) {
  Punch(ring.bytes());
  EndPromise(lease, ring);
  if (lease.charged) pool_.RefundElastic(ring.capacity());
  lease = {};
}

// In a crowd, rings go round. But attaching one costs about as much as filling it, so one that has
// carried less stays, or short turns would be all overhead.
Duration Duplex::IdleTime(const Lease& lease, const RingEnd& ring) const {
  const bool has_paid = lease.charged && ring.position() - lease.start >= ring.capacity();
  return has_paid && ring.held() == 0 && pool_.crowded() ? kCrowdedIdleTime : kIdleTime;
}

Time Duplex::Reclaim(Time now, core::Urgency urgency) {
  Time next = core::kNever;
  const auto age = [&](Lease& lease, const RingEnd& ring, auto reclaim) {
    if (!lease.watched) return;
    if (lease.since == core::kNever || lease.position != ring.position()) {
      lease.position = ring.position();
      lease.since = now;
    }
    const Duration idle_time = IdleTime(lease, ring);
    if (now >= lease.since + idle_time || (urgency == core::Urgency::kNow && ring.held() == 0)) {
      lease.since = now;
      reclaim();
    }
    if (lease.watched) next = std::min(next, lease.since + idle_time);
  };
  for (const Tier tier : {kMedium, kLarge}) {
    if (write_leases_[tier].charged) writers_[tier].Refresh();
    age(write_leases_[tier], writers_[tier], [&] { ReclaimWritten(tier); });
    age(read_leases_[tier], readers_[tier], [&] { ReclaimRead(tier); });
  }
  return next;
}

void Duplex::ReclaimWritten(Tier tier) {
  const int seen = neap_attach_lock(write_status(tier), 1);
  if (seen == NEAP_ATTACH_LOCKED) return;
  const bool needed = seen == NEAP_ATTACH_ATTACHED && writers_[tier].Refresh() != 0;
  if (needed) {
    PunchFreePart(writers_[tier]);  // The reader has stopped, with records unread or in use.
  } else {
    peer_bell_.wanted.store(0, std::memory_order_relaxed);
    Detach(write_leases_[tier], writers_[tier]);
  }
  neap_attach_unlock(write_status(tier), needed);
}

void Duplex::ReclaimRead(Tier tier) {
  const RingReader& reader = readers_[tier];
  if (reader.held() != 0) return;
  const int seen = neap_attach_lock(read_status(tier), 1);
  if (seen == NEAP_ATTACH_LOCKED) return;
  const bool needed = seen == NEAP_ATTACH_ATTACHED && !reader.empty();
  if (!needed) Detach(read_leases_[tier], reader);
  neap_attach_unlock(read_status(tier), needed);
}

void Duplex::Await(uint64_t awaited) {
  bell_.awaited.store(awaited, std::memory_order_relaxed);
  Fence();
}

bool Duplex::TakeBell(uint64_t done) {
  Fence();
  return (peer_bell_.awaited.load(std::memory_order_relaxed) & done) != 0 &&
         peer_bell_.awaited.exchange(0, std::memory_order_relaxed) != 0;
}

}  // namespace neap::transports::shm
