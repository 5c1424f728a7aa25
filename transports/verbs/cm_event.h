// The events of rdma_cm, and what two nodes tell each other in their private data.
#ifndef NEAP_TRANSPORTS_VERBS_CM_EVENT_H_
#define NEAP_TRANSPORTS_VERBS_CM_EVENT_H_

#include <rdma/rdma_cma.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace neap::transports::verbs {

// The private data of a request and of its reply. A rejection carries a text instead.
struct Greeting {
  uint32_t magic;
  uint32_t version;
  // The first release sends no more, and the padding reads as 0.
  uint32_t features;
  uint32_t unused;
  uint64_t dialler_id;  // In a request.
};
// It sends the empty SENDs that a window update asks for.
inline constexpr uint32_t kReturnsReceives = 1;
inline constexpr Greeting kGreeting{
    .magic = 0x5641454e /* "NEAV" */, .version = 1, .features = kReturnsReceives};

// How many RDMA READs may be under way at once, as this end sees them.
struct ReadDepths {
  // Without READs both ways, a link does no one-sided work at all.
  bool usable() const { return served != 0 && issued != 0; }

  uint8_t served = 0;
  uint8_t issued = 0;
};

// An event of rdma_cm, copied so that it can be acknowledged before its id is destroyed.
struct CmEvent {
  Greeting greeting() const;

  rdma_cm_event_type type{};
  int status = 0;
  rdma_cm_id* id = nullptr;
  rdma_cm_id* listen_id = nullptr;
  std::array<char, 148> data{};  // The peer's private data, padded with zeros.
  ReadDepths reads;              // The most that the peer allows.
};

// Why this is not the request or the reply of a peer that we can talk to, or empty if it is.
std::string GreetingFault(const CmEvent& event);

// Refuses a connection request, telling the peer why.
void Reject(rdma_cm_id* id, std::string_view reason);

// What to tell the application of an RDMA_CM_EVENT_REJECTED.
std::string RejectionText(const CmEvent& event);

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_CM_EVENT_H_
