// The other nodes behind a node's address. Each link of a connection has to reach the one node that
// has it, so they keep a register of whose each connection is.
//
// Threading: each node has an object of its own, which only its owner calls.
#ifndef NEAP_CORE_SESSION_SIBLINGS_H_
#define NEAP_CORE_SESSION_SIBLINGS_H_

#include <cstdint>

#include "core/link/link.h"

namespace neap::core {

class Siblings {
 public:
  // They all have the same, so that no dialler takes a sibling's refusal for a restart.
  virtual uint64_t incarnation() const = 0;

  // For each link: enters its connection as this node's. If a sibling has it, this returns false,
  // and the next link from `origin` that does not name its connection goes to that sibling.
  virtual bool Claim(uint64_t dialler_id, const Origin& origin) = 0;
  virtual void Release(uint64_t dialler_id) = 0;  // Does not throw.

 protected:
  ~Siblings() = default;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_SIBLINGS_H_
