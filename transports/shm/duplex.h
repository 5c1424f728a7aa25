// One side's view of a link's shared memory: three rings each way, and the doorbells.
//
// Records are numbered across the rings of a direction, so the writer may change rings at any
// record. A medium or large ring has pages while its status word says "attached". The writer asks
// for it, the reader attaches it, and the plugin of either may take the pages of an empty one away.
// Each of these, and writing, happens under the word's lock. Nobody ever waits for that lock, since
// the small ring needs none.
//
// Ownership: it owns its file, and what that is charged. Threading: owner thread only.
#ifndef NEAP_TRANSPORTS_SHM_DUPLEX_H_
#define NEAP_TRANSPORTS_SHM_DUPLEX_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/list.h"
#include "core/memory/slab.h"
#include "transports/shm/layout.h"
#include "transports/shm/ring.h"
#include "transports/shm/ring_pool.h"
#include "transports/shm/shared_file.h"

namespace neap::transports::shm {

class Duplex final : public core::SlabObject, private RingHolder {
 public:
  // Null if the budget or the system has no room for the small rings.
  static std::unique_ptr<Duplex> Create(core::LinkMemory memory, RingPool& pool, SharedFile file,
                                        Side side);
  Duplex(RingPool& pool, SharedFile file, Side side);
  ~Duplex();

  // Once, before any traffic. `ring_size` is at most the file's.
  void Start(size_t ring_size);

  // Writing.
  RingWriter& writer(Tier tier) { return writers_[tier]; }
  uint32_t TakeNumber() { return written_++; }
  // Locks and returns `best`, or else the other elastic tier, or else returns kSmall.
  Tier Acquire(Tier best);
  void Release(Tier tier);
  // Asks the reader for `best`, or for less if this side cannot afford that.
  void Ask(Tier best);

  // Reading. A record stays as it is until ReleaseRead() or ReleaseAllRead().
  [[gnu::always_inline]] RingReader::Found Pop(Record& record) {
    RingReader::Found found = Pop(kSmall, record);
    if (found == RingReader::Found::kNothing) found = Pop(kMedium, record);
    if (found == RingReader::Found::kNothing) found = Pop(kLarge, record);
    return found;
  }
  bool HasRecord() const {
    return readers_[kSmall].Has(read_) || (readable(kMedium) && readers_[kMedium].Has(read_)) ||
           (readable(kLarge) && readers_[kLarge].Has(read_));
  }
  RingReader& latest_reader() { return readers_[latest_]; }  // That of the last Pop().
  void ReleaseAllRead();
  // Attaches what the writer has asked for, if anything.
  void Serve() {
    if (bell_.wanted.load(std::memory_order_relaxed) != 0) [[unlikely]]
      GrantWish();
  }

  // Doorbells. After Await(), look once more: what came just before it rings no bell.
  void Await(uint64_t awaited);
  void StopAwaiting() { bell_.awaited.store(0, std::memory_order_relaxed); }
  // After making any of `done` true. True if the caller has to wake the peer.
  bool TakeBell(uint64_t done);

  // The words in which this side and the peer return blocks.
  Word& returned() const { return file_.record<ReleaseRecord>(side_, kReleaseRecord).returned; }
  Word& peer_returned() const {
    return file_.record<ReleaseRecord>(Other(side_), kReleaseRecord).returned;
  }

  core::Hook<Duplex> hook{this};  // For whoever keeps it after its link.

 private:
  // This side's own account of an elastic ring. The shared word could be forged.
  struct Lease final : RingPages {
    // A ring that has only been asked for is watched too, but not touched.
    bool Populate() override { return !charged || shm::Populate(duplex->RingOf(*this).bytes()); }
    bool Discard(core::Urgency urgency) override { return duplex->Discard(*this, urgency); }

    Duplex* duplex = nullptr;
    std::unique_ptr<core::SharedAttachment> attachment;
    uint64_t start = 0;  // The ring's position when it was attached.
    uint64_t position = 0;
    core::Time since = core::kNever;  // When it was first seen there.
    Tier tier = kSmall;
    bool written = false;
    bool watched = false;   // It has pages, or may get them.
    bool promised = false;  // The pool keeps room for them.
    bool charged = false;   // This process may touch them.
  };

  bool readable(Tier tier) const { return tier == kSmall || read_leases_[tier].charged; }
  [[gnu::always_inline]] RingReader::Found Pop(Tier tier, Record& record) {
    if (!readable(tier)) return RingReader::Found::kNothing;
    const RingReader::Found found = readers_[tier].Pop(read_, record);
    if (found == RingReader::Found::kNothing) return found;
    ++read_;
    latest_ = tier;
    return found;
  }
  uint64_t* write_status(Tier tier) const { return &write_status_.status[tier]; }
  uint64_t* StatusOf(const Lease& lease) const;
  const RingEnd& RingOf(const Lease& lease) const;
  std::array<Lease*, 4> elastic_leases();

  bool TryAcquire(Tier tier);
  bool MayHaveMedium(Lease& lease);
  void EndPromise(Lease& lease);
  void GrantWish();
  bool Grant(Tier tier);
  bool Watch(Lease& lease);
  bool Attach(Lease& lease);
  void Detach(Lease& lease);
  void Free(Lease& lease);

  core::Time Review(core::Time now, core::Urgency urgency) override;
  bool has_rings() const override;
  core::Time Review(Lease& lease, core::Time now, core::Urgency urgency);
  bool Discard(Lease& lease, core::Urgency urgency);

  RingPool& pool_;
  const SharedFile file_;
  BellRecord& bell_;
  BellRecord& peer_bell_;
  StatusRecord& write_status_;
  const Side side_;
  Tier latest_ = kSmall;
  uint32_t written_ = 0;
  uint32_t read_ = 0;
  std::array<RingWriter, kTierCount> writers_;
  std::array<RingReader, kTierCount> readers_;
  std::array<Lease, kTierCount> write_leases_;
  std::array<Lease, kTierCount> read_leases_;
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_DUPLEX_H_
