#include "tools/neap/borrower.h"

#include <cstring>
#include <string>

#include "tools/neap/protocol.h"

namespace neap::perf {
namespace {

// Unchecked transfers that are under way at once: enough that the link never runs dry.
constexpr uint64_t kDepthBytes = 16 << 20;
constexpr uint64_t kDepthCount = 128;

}  // namespace

Borrower::Borrower(const cli::PerfOptions& options, const Pattern& pattern, uint64_t seed,
                   Port port)
    : options_(options),
      pattern_(pattern),
      seed_(seed),
      port_(port),
      verifier_(pattern, seed, options.size, options.verify ? options.warmup + options.count : 0) {}

void Borrower::Open(Node& node, const Event& lent) {
  const std::string cookie = lent.ToString();
  if (cookie.size() != sizeof cookie_ || is_open()) {
    throw Error(NEAP_INCOMPATIBLE, options_.address + " does not answer as `neap serve` does");
  }
  std::memcpy(&cookie_, cookie.data(), sizeof cookie_);
  peer_ = lent.peer();

  const uint64_t size = Slots::BytesFor(options_.size, options_.verify);
  Result<Buffer> buffer = node.Allocate(size);
  if (!buffer.ok()) {
    throw Error(buffer.error().status().code(), "no room for a buffer of " + std::to_string(size) +
                                                    " bytes; raise memory.budget, or lower --size");
  }
  slots_.emplace(std::move(buffer).value(), options_.size);
}

uint64_t Borrower::allowed() const {
  if (!slots_) return finished();
  return finished() + (options_.verify
                           ? slots_->count()
                           : std::clamp<uint64_t>(kDepthBytes / options_.size, 2, kDepthCount));
}

Status Borrower::Start(uint64_t number) {
  const Slots& slots = slots_.value();
  const Stamp stamp = Stamp::Of(seed_, number);
  TransferOptions transfer{.tag = number + 1};
  if (options_.verify) transfer.attached = {.remote_port = kPort, .header = BytesOf(stamp)};
  if (options_.mode == Mode::kRead) {
    return port_.Read(peer_, cookie_, slots.OffsetOf(number), slots.At(number), transfer);
  }
  if (options_.verify) pattern_.Fill(stamp, slots.At(number));
  return port_.Write(peer_, cookie_, slots.OffsetOf(number), slots.At(number), transfer);
}

void Borrower::OnDelivered(uint64_t number) {
  ++delivered_;
  if (!options_.verify) return;
  const Stamp stamp = Stamp::Of(seed_, number);
  const std::span<std::byte> slot = slots_.value().At(number);
  const Segment bytes{slot.data(), slot.size()};
  verifier_.Check(BytesOf(stamp), {&bytes, 1});
}

}  // namespace neap::perf
