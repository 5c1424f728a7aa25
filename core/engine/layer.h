// Something that is built on a node's datagrams, and has a part in each pass. It sees the batch
// before the application does, and may rewrite it. A node without one only tests a pointer.
//
// Threading: owner thread only. None of these throws.
#ifndef NEAP_CORE_ENGINE_LAYER_H_
#define NEAP_CORE_ENGINE_LAYER_H_

#include "core/base/clock.h"

namespace neap::core {

class Layer {
 public:
  // The application is done with the batch, which is still there. A flush follows.
  virtual void BeginPass() = 0;
  // The batch is complete. Timers are left to a `full` pass. Returns whether it has work left.
  virtual bool EndPass(bool full) = 0;
  // As those of Pass.
  virtual bool Arm() = 0;
  virtual Time NextTimer() const = 0;
  // While this holds, NEAP_EVENT_CLOSED waits.
  virtual bool owes_events() const = 0;

 protected:
  ~Layer() = default;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_LAYER_H_
