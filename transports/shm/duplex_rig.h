// What it takes to have one side of a link's shared memory, without a socket or a node.
#ifndef NEAP_TRANSPORTS_SHM_DUPLEX_RIG_H_
#define NEAP_TRANSPORTS_SHM_DUPLEX_RIG_H_

#include <memory>
#include <string>

#include "plugins/test_pools.h"
#include "transports/shm/duplex.h"
#include "transports/shm/records.h"

namespace neap::transports::shm {

class DuplexRig {
 public:
  explicit DuplexRig(size_t budget = 8 * core::kMiB,
                     const std::shared_ptr<const core::PoolFactory>& pools = Pools())
      : memory_(core::Memory::Create({.budget = budget, .max_message_size = core::kKiB},
                                     {.factory = pools, .clock = clock_})
                    .value()),
        pool_(core::LinkMemory(*memory_)) {
    NEAP_ASSERT(pool_.Open().ok());
  }
  ~DuplexRig() {
    duplex_.reset();
    NEAP_ASSERT(pool_.footprint().in_use == 0);
  }

  Setup Dial(Descriptor& memfd) {
    const Setup offer = MakeOffer(kMinRingSize, memory_->factory(), *clock_).value();
    Start(SharedFile::Create(offer, memfd).value(), kDialler);
    return offer;
  }
  void Accept(const Descriptor& memfd, const Setup& offer) {
    Start(SharedFile::Open(memfd, offer).value(), kAcceptor);
  }

  Duplex& duplex() { return *duplex_; }
  core::LinkMemory memory() { return core::LinkMemory(*memory_); }
  RingPool& pool() { return pool_; }
  size_t charged() const { return pool_.footprint().in_use; }

  // As a link does it: asks for `best` if it gets less. `bytes` is a head and a payload.
  bool Push(Tier best, const std::string& bytes) {
    const Segment payload{bytes.data() + kHeadSize, bytes.size() - kHeadSize};
    const Tier tier = best == kSmall ? kSmall : duplex_->Acquire(best);
    RingWriter& ring = duplex_->writer(tier);
    const bool fits = ring.Fits(payload.size);
    if (fits) ring.Push(duplex_->TakeNumber(), bytes.data(), {&payload, 1}, 0, payload.size);
    duplex_->Release(tier);
    if (tier < best) duplex_->Ask(best);
    return fits;
  }
  static std::string BytesOf(const Record& record) {
    std::string bytes(reinterpret_cast<const char*>(record.head), kHeadSize);
    for (const Segment& piece : record.payload()) {
      bytes.append(static_cast<const char*>(piece.data), piece.size);
    }
    return bytes;
  }
  void Shrink(core::Duration later, core::Urgency urgency) {
    pool_.Shrink(clock_->now += later, urgency);
  }

 private:
  using Segment = core::Segment;

  struct SetClock final : core::Clock {
    core::Time Now() const override { return now; }
    core::Time now{core::kSecond};
  };

  static const std::shared_ptr<const core::PoolFactory>& Pools() {
    static const auto pools = plugins::TestPools();
    return pools;
  }
  void Start(SharedFile file, Side side) {
    const size_t ring_size = file.setup().ring_size;
    duplex_ = Duplex::Create(core::LinkMemory(*memory_), pool_, std::move(file), side);
    NEAP_ASSERT(duplex_ != nullptr);
    duplex_->Start(ring_size);
  }

  const std::shared_ptr<SetClock> clock_ = std::make_shared<SetClock>();
  core::Memory::Owner memory_;
  RingPool pool_;
  std::unique_ptr<Duplex> duplex_;
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_DUPLEX_RIG_H_
