#include "tests/sim/ranges.h"

#include <algorithm>

namespace neap::sim {
namespace {

constexpr char kUnread = '-';
constexpr char kReused = '!';

bool IsAll(const std::string& text, char filler) {
  return text == std::string(text.size(), filler);
}

std::string Title(uint64_t number) { return "transfer " + std::to_string(number); }

}  // namespace

Range& Ranges::Add(End owner, uint32_t flags, size_t slot_size) {
  Range& range = ranges_.emplace_back(Range{owner, flags, slot_size});
  range.memory = range.original =
      Model::Payload(~ranges_.size(), Range::kSlots * slot_size + 2 * Range::kGuard);
  return range;
}

void Ranges::Close(Range& range) {
  if (std::exchange(range.closed, true)) return;
  range.when_closed = range.memory;
  std::ranges::fill(range.memory, kReused);
}

void Ranges::CloseAll(int life, neap_peer peer) {
  for (Range& range : ranges_) {
    if (range.owner.life == life && (peer == 0 || range.owner.peer == peer)) Close(range);
  }
}

Operation& Ranges::Start(uint64_t number, Range& range, bool write, size_t size, bool intact) {
  const bool valid = intact && !range.closed &&
                     (range.flags & (write ? NEAP_EXPOSE_WRITE : NEAP_EXPOSE_READ)) != 0;
  range.valid_operations += valid ? 1 : 0;
  return operations_[number] = {
             &range, range.slots_used++,
             write,  valid,
             0,      write ? Model::Payload(number, size) : std::string(size, kUnread)};
}

void Ranges::Forget(uint64_t number) {
  const Operation operation = std::move(operations_.extract(number).mapped());
  --operation.range->slots_used;
  operation.range->valid_operations -= operation.valid ? 1 : 0;
}

std::string Ranges::SlotOf(const std::string& memory, const Operation& operation) {
  return memory.substr(Range::kGuard + operation.slot * operation.range->slot_size,
                       operation.local.size());
}

void Ranges::CheckInPlace(uint64_t number, const Operation& operation) {
  const Range& range = *operation.range;
  if (!operation.valid) model_.Violate(Title(number) + " got past a bad cookie");
  const bool in_place =
      operation.write
          ? SlotOf(range.closed ? range.when_closed : range.memory, operation) ==
                Model::Payload(number, operation.local.size())
          : operation.outcome != 0 || operation.local == SlotOf(range.original, operation);
  if (!in_place) model_.Violate(Title(number) + " was announced without its data in place");
}

void Ranges::OnOutcome(const neap_event& event) {
  const auto found = operations_.find(event.tag);
  if (found == operations_.end()) return;
  Operation& operation = found->second;
  Range& range = *operation.range;
  const bool once = (range.flags & NEAP_EXPOSE_ONCE) != 0;
  if (event.outcome == NEAP_DELIVERED) {
    CheckInPlace(event.tag, operation);
    if (++range.completed > 1 && once) model_.Violate("a cookie for one use served twice");
  } else if (event.outcome == NEAP_FAILED && !operation.write && !IsAll(operation.local, kUnread)) {
    model_.Violate(Title(event.tag) + " failed although it had read");
  }
  if (event.cause == NEAP_BAD_COOKIE && operation.valid && !range.closed &&
      (!once || range.valid_operations == 1)) {
    model_.Violate(Title(event.tag) + " was denied although its cookie was good");
  }
  operation.outcome = event.outcome;
  std::ranges::fill(operation.local, kReused);
}

Range* Ranges::OnMessage(uint64_t number) {
  const auto found = operations_.find(number);
  if (found == operations_.end()) return nullptr;
  CheckInPlace(number, found->second);
  return found->second.range;
}

void Ranges::CheckAll() {
  for (const auto& [number, operation] : operations_) {
    if (operation.outcome != 0 && !IsAll(operation.local, kReused)) {
      model_.Violate(Title(number) + " wrote to its buffer after its outcome");
    }
    if (!operation.write || !operation.valid || operation.outcome == NEAP_FAILED) continue;
    // Whatever else has changed should not have.
    Range& range = *operation.range;
    range.when_closed.replace(Range::kGuard + operation.slot * range.slot_size,
                              operation.local.size(), SlotOf(range.original, operation));
  }
  for (const Range& range : ranges_) {
    if (!IsAll(range.memory, kReused)) model_.Violate("a range was written after it was closed");
    if (range.when_closed != range.original) {
      model_.Violate("a range was written by a transfer that failed, or beyond its bytes");
    }
  }
}

}  // namespace neap::sim
