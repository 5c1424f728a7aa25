// A thread that polls a domain's endpoints while the application does not, so that a process that
// only computes is not taken for dead. Neap's own progress thread would take the polling over for
// good, and copy every message.
#ifndef NEAP_BINDINGS_LIBFABRIC_KEEPER_H_
#define NEAP_BINDINGS_LIBFABRIC_KEEPER_H_

#include <mutex>
#include <thread>
#include <vector>

#include "bindings/libfabric/waiter.h"

namespace neap::fabric {

class Keeper {
 public:
  // A source that tells when it was last polled.
  class Ward : public Source {
   public:
    bool polled = false;  // Progress() sets it, and the keeper clears it.

   protected:
    ~Ward() = default;
  };

  // `mutex` guards the wards. An eager keeper sleeps on their descriptors, and so keeps data moving
  // at full speed. Any other polls them now and then.
  Keeper(std::mutex& mutex, bool eager);
  // Call it without the lock.
  ~Keeper();

  // These two need the lock. A ward stays until it is removed.
  void Add(Ward& ward);
  void Remove(Ward& ward);

 private:
  void Run() noexcept;
  bool Tend(std::vector<int>& descriptors);
  bool Sleep(Clock::duration time, const std::vector<int>& descriptors) const;

  std::mutex& mutex_;
  bool eager_;
  std::vector<Ward*> wards_;
  unsigned tries_ = 0;
  int stop_;
  std::thread thread_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_KEEPER_H_
