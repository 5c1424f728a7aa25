#include "transports/shm/records.h"

#include <array>
#include <bitset>
#include <memory>

namespace neap::transports::shm {
namespace {

// Stands for the record area of a new file.
class BlankArea final : public core::Arena {
 public:
  uint32_t OffsetOf(const void* record) const {
    const size_t offset = reinterpret_cast<uintptr_t>(record) - address();
    return offset < bytes_.size() ? offset : UINT32_MAX;
  }

  neap_status Map(size_t size, size_t /*alignment*/, core::Region& region) override {
    if (size > bytes_.size() - used_) return NEAP_NO_MEMORY;
    region = {&bytes_.at(used_), address() + used_, core::RoundUp(size, core::kPageSize)};
    used_ += region.size;
    return NEAP_OK;
  }
  neap_status Unmap(const core::Region& /*region*/) override { return NEAP_OK; }
  bool FencePassed(uint64_t /*fence*/) override { return true; }

 private:
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(bytes_.data()); }

  size_t used_ = 0;
  alignas(core::kPageSize) std::array<std::byte, kRecordAreaSize> bytes_{};
};

}  // namespace

absl::StatusOr<Setup> MakeOffer(size_t ring_size, const core::PoolFactory& factory,
                                const core::Clock& clock) {
  const auto area = std::make_unique<BlankArea>();
  core::PoolCounters unpublished;  // The real pages are counted with the rings.
  const auto pool = factory.NewRecordPool(*area, clock, unpublished, {});
  if (!pool.ok()) return pool.status();
  Setup offer{.ring_size = static_cast<uint32_t>(ring_size)};
  for (auto& side : offer.records) {
    for (uint32_t& offset : side)
      offset = area->OffsetOf((*pool)->Allocate(NEAP_RECORD_CONNECTION_STATUS));
  }
  if (HasPlacedRecords(offer)) return offer;
  return core::Fail(NEAP_BAD_PLUGIN,
                    "the records plugin cannot place six records in 32 KiB of shared memory; "
                    "change allocators.records");
}

bool HasPlacedRecords(const Setup& setup) {
  std::bitset<kRecordAreaSize / kLine> taken;
  for (const auto& side : setup.records) {
    for (const uint32_t offset : side) {
      if (offset >= kRecordAreaSize || offset % kLine != 0 || taken[offset / kLine]) return false;
      taken.set(offset / kLine);
    }
  }
  return true;
}

}  // namespace neap::transports::shm
