#include "transports/verbs/cm_event.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_format.h"
#include "core/base/status.h"

namespace neap::transports::verbs {
namespace {

// Reasons for a rejection, in InfiniBand's numbering.
constexpr int kNoSuchService = 8;
constexpr int kRefusedByConsumer = 28;

}  // namespace

std::string RejectionText(const CmEvent& event) {
  if (event.status == kNoSuchService) return "nothing listens for RDMA at that address";
  const std::string_view reason(event.data.data(), strnlen(event.data.data(), event.data.size()));
  if (event.status == kRefusedByConsumer && !reason.empty()) {
    return "the peer refused the RDMA connection: " + core::Printable(reason, reason.size());
  }
  return absl::StrFormat("the peer refused the RDMA connection (reason %d)", event.status);
}

Greeting CmEvent::greeting() const {
  Greeting theirs{};
  std::memcpy(&theirs, data.data(), sizeof theirs);
  return theirs;
}

std::string GreetingFault(const CmEvent& event) {
  const Greeting theirs = event.greeting();
  if (theirs.magic != kGreeting.magic) return "only one of the two ends is a Neap node";
  if (theirs.version == kGreeting.version) return {};
  return absl::StrFormat("one end has version %d of the verbs transport, the other %d",
                         theirs.version, kGreeting.version);
}

void Reject(rdma_cm_id* id, std::string_view reason) {
  rdma_reject(id, reason.data(), std::min(reason.size(), sizeof CmEvent::data));
}

}  // namespace neap::transports::verbs
