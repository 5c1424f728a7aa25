// Makes two servers apply the changes to one name in the same order.
//
// A server locks the name, has its replica apply the change under the replica's lock, applies it
// itself, and unlocks. If both do so at once, each waits for the other. So a lock whose holder
// waits for the replica has a random ticket, and a request with a lower one is sent back.
#ifndef NEAP_EXAMPLES_STORE_NAME_LOCK_H_
#define NEAP_EXAMPLES_STORE_NAME_LOCK_H_

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>

#include "examples/store/loop.h"

namespace store {

// Travels as Kind::kBusy.
struct Busy : std::runtime_error {
  Busy() : std::runtime_error("the name is being changed") {}
};

// Holds the lock from the end of Take() until it is destroyed.
class NameLock {
 public:
  // No more of the other server's requests may wait for such locks, since each holds room in its
  // port. The rest are sent back too.
  static constexpr size_t kMaxRivals = 16;

  struct Table {
    std::map<std::string, NameLock*> holders;
    size_t rivals = 0;
  };

  NameLock(Loop& loop, Table& table, const std::string& name)
      : loop_(loop), table_(table), name_(name) {}
  NameLock(const NameLock&) = delete;
  NameLock& operator=(const NameLock&) = delete;
  ~NameLock() {
    if (held_) table_.holders.erase(name_);
    loop_.WakeAll(waiters_);
  }

  // `rival` is the ticket of the other server's lock, or 0 for a client's request.
  Task Take(uint64_t rival) {
    while (!table_.holders.try_emplace(name_, this).second) {
      NameLock& holder = *table_.holders.at(name_);
      if (rival != 0 && rival < holder.ticket_) throw Busy();
      if (rival != 0 && rival == holder.ticket_) {
        throw std::runtime_error("a server cannot be its own replica; give --replica another one");
      }
      const size_t weight = rival != 0 && holder.ticket_ != 0 ? 1 : 0;
      if (table_.rivals + weight > kMaxRivals) throw Busy();
      table_.rivals += weight;
      co_await holder.waiters_;
      table_.rivals -= weight;
    }
    held_ = true;
  }

  // 0 while the holder waits for no other server.
  void set_ticket(uint64_t ticket) { ticket_ = ticket; }

 private:
  Loop& loop_;
  Table& table_;
  const std::string& name_;
  bool held_ = false;
  uint64_t ticket_ = 0;
  Waiters waiters_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_NAME_LOCK_H_
