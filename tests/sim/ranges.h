// The promises of one-sided transfers, restated from the application's side. It owns the memory
// that is exposed and that is read into, and sees only calls, events and those bytes.
#ifndef NEAP_TESTS_SIM_RANGES_H_
#define NEAP_TESTS_SIM_RANGES_H_

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>

#include "tests/sim/model.h"

namespace neap::sim {

// Each operation has a slot of the range to itself, so that its effect can be told from the
// others'.
struct Range {
  static constexpr size_t kSlots = 4;
  static constexpr size_t kGuard = 64;

  std::span<char> exposed() { return std::span(memory).subspan(kGuard, kSlots * slot_size); }

  End owner;
  uint32_t flags = 0;
  size_t slot_size = 0;
  neap_cookie cookie{};
  size_t slots_used = 0;
  int valid_operations = 0;
  int completed = 0;
  bool closed = false;
  std::string original;  // These three have a guard at each end.
  std::string memory;
  std::string when_closed;
};

struct Operation {
  Range* range = nullptr;
  size_t slot = 0;
  bool write = false;
  bool valid = false;  // Its cookie gave it the right, as far as could be known at its start.
  uint16_t outcome = 0;
  std::string local;
};

class Ranges {
 public:
  explicit Ranges(Model& model) : model_(model) {}

  Range& Add(End owner, uint32_t flags, size_t slot_size);
  // The application has been told that it is closed, and reuses the memory.
  static void Close(Range& range);
  void CloseAll(int life, neap_peer peer);  // For every peer, if that is 0.

  // Takes the next slot. `number` is that of its letter. Forget() undoes it.
  Operation& Start(uint64_t number, Range& range, bool write, size_t size, bool intact);
  void Forget(uint64_t number);
  void OnOutcome(const neap_event& event);
  // Returns the range, if that message is attached to an operation.
  Range* OnMessage(uint64_t number);

  // Once every node is gone.
  void CheckAll();

 private:
  static std::string SlotOf(const std::string& memory, const Operation& operation);
  void CheckInPlace(uint64_t number, const Operation& operation);

  Model& model_;
  std::deque<Range> ranges_;
  std::map<uint64_t, Operation> operations_;
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_RANGES_H_
