// Tells the application how its operations ended, through what is bound to their endpoint.
#ifndef NEAP_BINDINGS_LIBFABRIC_REPORTER_H_
#define NEAP_BINDINGS_LIBFABRIC_REPORTER_H_

#include <array>
#include <cstdint>

#include "bindings/libfabric/address.h"
#include "bindings/libfabric/address_vector.h"
#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/completion_queue.h"
#include "bindings/libfabric/counter.h"

namespace neap::fabric {

Failure FailureFrom(neap_status cause);

// It needs the domain's lock. A completion's flags choose its queue and its counter.
class Reporter {
 public:
  // These three answer fi_ep_bind().
  int Bind(CompletionQueue& queue, uint64_t flags);
  int Bind(Counter& counter, uint64_t flags);
  int Bind(AddressVector& vector, bool names_sources);

  // Has all that is bound drive `source`.
  void Attach(Source& source);
  // From then on nothing is reported.
  void Unbind(Source& source);

  bool is_bound_for(uint64_t direction) const;
  bool is_crowded() const { return receive_ && receive_->is_crowded(); }
  AddressVector* vector() const { return vector_.get(); }

  // An operation's flags, with FI_COMPLETION added unless completions are selective.
  uint64_t WithCompletion(uint64_t flags, uint64_t direction) const {
    return (selective_ & direction) != 0 ? flags : flags | FI_COMPLETION;
  }

  // A failure is queued whether it is wanted or not.
  void Report(const Completion& completion, bool wanted, const Address* from = nullptr) {
    Count(completion.entry.flags, static_cast<bool>(completion.failure));
    if (wanted || completion.failure) Queue(completion, from);
  }
  void Queue(Completion completion, const Address* from = nullptr);
  void Count(uint64_t flags, bool failed);

 private:
  static constexpr std::array<uint64_t, 6> kCounted = {FI_SEND,  FI_RECV,        FI_READ,
                                                       FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE};

  template <typename Visit>
  void ForEachWaiter(Visit&& visit);

  Use<CompletionQueue> transmit_;
  Use<CompletionQueue> receive_;
  std::array<Use<Counter>, kCounted.size()> counters_;
  Use<AddressVector> vector_;
  uint64_t counted_ = 0;
  uint64_t selective_ = 0;
  bool names_sources_ = false;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_REPORTER_H_
