#ifndef NEAP_CORE_SESSION_IDENTITY_H_
#define NEAP_CORE_SESSION_IDENTITY_H_

#include <cstdint>

namespace neap::core {

// What ties a new link to its connection. hello.proto explains the fields.
struct Identity {
  uint64_t incarnation = 0;  // The peer's.
  uint64_t dialler_id = 0;
  uint64_t acceptor_id = 0;  // At a dialler it is 0 until the first answer.
  uint64_t generation = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_IDENTITY_H_
