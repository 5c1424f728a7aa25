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

// While links wait for rings, an idle one goes after this long at most, whatever the plugin's own
// time. Attaching one costs about as much as filling it, so the short turn is only for one that has
// carried its own size.
constexpr Duration kShortTurn = 5 * core::kMillisecond;
constexpr Duration kLongTurn = 500 * core::kMillisecond;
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
      side_(side) {
  for (const Tier tier : {kMedium, kLarge}) {
    write_leases_[tier].written = true;
    write_leases_[tier].tier = read_leases_[tier].tier = tier;
    write_leases_[tier].duplex = read_leases_[tier].duplex = this;
  }
}

// A peer that is stopped keeps the file alive, so all that it will not read is freed.
Duplex::~Duplex() {
  for (Lease* lease : elastic_leases()) lease->attachment.reset();
  for (Lease* lease : elastic_leases()) {
    if (lease->watched && !lease->written) Detach(*lease);
    if (lease->watched && neap_attach_lock(StatusOf(*lease), 1) != NEAP_ATTACH_LOCKED)
      neap_attach_unlock(StatusOf(*lease), !Discard(*lease, core::Urgency::kRoutine));
    EndPromise(*lease);
    if (lease->charged) pool_.RefundElastic(RingOf(*lease).capacity());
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

uint64_t* Duplex::StatusOf(const Lease& lease) const {
  const Side writer = lease.written ? side_ : Other(side_);
  return &file_.record<StatusRecord>(writer, kStatusRecord).status[lease.tier];
}

const RingEnd& Duplex::RingOf(const Lease& lease) const {
  if (lease.written) return writers_[lease.tier];
  return readers_[lease.tier];
}

std::array<Duplex::Lease*, 4> Duplex::elastic_leases() {
  return {&write_leases_[kMedium], &read_leases_[kMedium], &write_leases_[kLarge],
          &read_leases_[kLarge]};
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
  if (attached && Attach(lease)) return true;
  if (!attached) Detach(lease);
  neap_attach_unlock(status, attached);
  return false;
}

void Duplex::Release(Tier tier) {
  if (tier != kSmall) neap_attach_unlock(write_status(tier), true);
}

void Duplex::Ask(Tier best) {
  if (best == kLarge && (pool_.crowded() || !pool_.Want(writers_[kLarge].capacity())))
    best = kMedium;
  if (best == kMedium && !MayHaveMedium(write_leases_[kMedium])) return;
  // The reader may grant less, and may stop running right after.
  for (Lease* lease : {&write_leases_[kMedium], &write_leases_[best]}) {
    if (!lease->watched && !Watch(*lease)) return;
  }
  peer_bell_.wanted.store(best, std::memory_order_relaxed);
}

// Without the promise, the two ends of a crowd would each spend their room on different links.
bool Duplex::MayHaveMedium(Lease& lease) {
  if (lease.charged || lease.promised) return true;
  lease.promised = pool_.Promise(*this, RingOf(lease).capacity());
  if (lease.promised && !Watch(lease)) EndPromise(lease);
  return lease.promised;
}

void Duplex::EndPromise(Lease& lease) {
  if (std::exchange(lease.promised, false)) pool_.EndPromise(RingOf(lease).capacity());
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
  if (MayHaveMedium(read_leases_[kMedium])) Grant(kMedium);
}

bool Duplex::Grant(Tier tier) {
  Lease& lease = read_leases_[tier];
  uint64_t* status = StatusOf(lease);
  if (lease.charged && LooksAttached(status)) return true;
  if (neap_attach_lock(status, kLockTries) == NEAP_ATTACH_LOCKED) return false;
  // If it is still charged, the writer has taken the pages away since.
  const bool attached = Attach(lease);
  neap_attach_unlock(status, attached);
  return attached;
}

// Starts its idle time anew, and gives it pages if it is charged. A failure changes nothing.
bool Duplex::Watch(Lease& lease) {
  auto attachment = pool_.Attach(*this, lease, RingOf(lease).bytes(), StatusOf(lease));
  if (!attachment) return false;
  lease.attachment = std::move(attachment);
  lease.watched = true;
  lease.since = core::kNever;
  return true;
}

bool Duplex::Attach(Lease& lease) {
  const RingEnd& ring = RingOf(lease);
  EndPromise(lease);
  if (!lease.charged && !pool_.ChargeElastic(ring.capacity())) return false;
  lease.charged = true;
  if (!Watch(lease)) {
    Detach(lease);
    return false;
  }
  pool_.OnAttached(ring.capacity());
  lease.start = ring.position();
  pool_.stats().slow_attaches.Add();
  return true;
}

void Duplex::Detach(Lease& lease) {
  lease.attachment.reset();
  Free(lease);
}

// Positions go on from where they are: a ring of zeroes is an empty ring at any position. The hole
// is punched even if the peer says that it has done so, since the refund depends on it.
void Duplex::Free(Lease& lease) {
  Punch(RingOf(lease).bytes());
  EndPromise(lease);
  if (std::exchange(lease.charged, false)) pool_.RefundElastic(RingOf(lease).capacity());
  lease.watched = false;
}

bool Duplex::has_rings() const {
  const auto attached = [](const Lease& lease) { return lease.attachment != nullptr; };
  return std::ranges::any_of(write_leases_, attached) ||
         std::ranges::any_of(read_leases_, attached);
}

Time Duplex::Review(Time now, core::Urgency urgency) {
  Time next = core::kNever;
  for (Lease* lease : elastic_leases()) {
    if (lease->watched) next = std::min(next, Review(*lease, now, urgency));
    if (!lease->watched) lease->attachment.reset();
  }
  return next;
}

Time Duplex::Review(Lease& lease, Time now, core::Urgency urgency) {
  const RingEnd& ring = RingOf(lease);
  if (lease.written && lease.charged) writers_[lease.tier].Refresh();
  if (lease.since == core::kNever || lease.position != ring.position()) {
    lease.position = ring.position();
    lease.since = now;
  }
  const bool in_use = !lease.written && ring.held() != 0;
  const Time next = lease.attachment->Review(now, in_use ? core::kNever : lease.since, urgency);
  // The other process may have a shorter idle time, and so have freed the pages already.
  if (lease.charged && !LooksAttached(StatusOf(lease))) lease.attachment->Reclaim();
  if (!lease.watched || !pool_.wanted()) return next;

  const bool has_paid = lease.charged && ring.position() - lease.start >= ring.capacity();
  const Duration turn = has_paid && ring.held() == 0 && pool_.crowded() ? kShortTurn : kLongTurn;
  if (now >= lease.since + turn) {
    lease.since = now;
    lease.attachment->Reclaim();
  }
  return lease.watched ? std::min(next, lease.since + turn) : core::kNever;
}

bool Duplex::Discard(Lease& lease, core::Urgency urgency) {
  const bool attached = LooksAttached(StatusOf(lease));
  if (!lease.written) {
    const RingReader& reader = readers_[lease.tier];
    if (reader.held() != 0 || (attached && !reader.empty())) return false;
  } else if (RingWriter& writer = writers_[lease.tier]; attached && writer.Refresh() != 0) {
    // A reader that has stopped, with records unread or in use, keeps only their pages.
    if (urgency == core::Urgency::kRoutine) PunchFreePart(writer);
    return false;
  } else {
    peer_bell_.wanted.store(0, std::memory_order_relaxed);
  }
  Free(lease);
  return true;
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
