// Tells Neap's own code from that of a test, which calls it and is called by it. A test can then
// refuse Neap its allocations, and still have its own.
#ifndef NEAP_TESTS_SIM_REALM_H_
#define NEAP_TESTS_SIM_REALM_H_

#include <utility>

namespace neap::sim {

// Says whose code this thread runs, for as long as it lives.
class Realm {
 public:
  enum Owner { kTest, kNeap };

  explicit Realm(Owner owner) : before_(std::exchange(current_, owner)) {}
  Realm(const Realm&) = delete;
  Realm& operator=(const Realm&) = delete;
  ~Realm() { current_ = before_; }

  static Owner current() { return current_; }

 private:
  static inline thread_local Owner current_ = kTest;
  const Owner before_;
};

template <typename Call>
auto InNeap(Call&& call) {
  const Realm realm(Realm::kNeap);
  return call();
}

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_REALM_H_
