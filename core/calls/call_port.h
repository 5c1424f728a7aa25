// What the two kinds of port for calls have in common. It is the port's `call_account`, and stays
// after the port is unbound for as long as anything is charged to it. Owner thread only.
#ifndef NEAP_CORE_CALLS_CALL_PORT_H_
#define NEAP_CORE_CALLS_CALL_PORT_H_

#include <cstdint>

#include "core/memory/budget.h"

namespace neap::core::calls {

struct CallPort : Account {
  explicit CallPort(bool for_serving) : serves(for_serving) {}

  const bool serves;
  bool bound = true;
  uint16_t number = 0;
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_CALL_PORT_H_
