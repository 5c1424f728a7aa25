// Divides the memory for unexpected messages among an endpoint's connections. A message is sent
// only against credit, so it always has room, and Neap's port never has to hold a sender back.
#ifndef NEAP_BINDINGS_LIBFABRIC_ROOM_H_
#define NEAP_BINDINGS_LIBFABRIC_ROOM_H_

#include <cstddef>
#include <cstdint>

namespace neap::fabric {

// All figures are costs, as CostOf() gives them. One thread at a time.
class Room {
 public:
  struct Account {
    uint64_t granted = 0;  // All the credit so far.
    size_t credit = 0;     // What is left of that.
    size_t stored = 0;
    size_t window = 0;  // What a grant fills the credit up to.
  };

  explicit Room(size_t capacity) : capacity_(capacity) {}

  // True each time that the accounts have doubled. The earlier ones then have to be cut down to
  // share(), or idle peers would keep all the room.
  bool Open();
  // The most credit that an account is to have.
  size_t share() const;
  // Takes the credit back. What is stored stays until it is released.
  void Close(Account& account);

  // False if the sender has gone beyond its credit.
  bool Spend(Account& account, size_t cost);
  void Store(Account& account, size_t cost);
  void Release(Account& account, size_t cost);

  static bool IsLow(const Account& account) { return account.credit <= account.window / 2; }

  // Raises the credit to `need` or more, or else changes nothing. `held` is what the stored
  // messages really hold, which is above their cost if they are scattered over many pages.
  bool Grant(Account& account, size_t need, size_t held);

 private:
  size_t capacity_;
  size_t accounts_ = 0;
  size_t fewest_accounts_ = 0;  // Since Open() last returned true.
  size_t credit_ = 0;
  size_t stored_ = 0;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_ROOM_H_
