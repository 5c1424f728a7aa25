// Rations the steps of TLS handshakes, which take up to a millisecond each, and the memory that
// they hold between steps.
//
// A pass takes a few steps. Handshakes that have begun go first, and another begins only while
// fewer than a limit are open. Diallers and listeners are counted apart, or two nodes could each
// fill the other's places. A listener's handshake whose dialler has gone quiet makes way for one
// that waits.
//
// Ownership: it does not own the channels, which leave when they stop. Threading: owner thread
// only.
#ifndef NEAP_CORE_SESSION_TLS_TURNS_H_
#define NEAP_CORE_SESSION_TLS_TURNS_H_

#include <cstddef>

#include "core/base/list.h"
#include "core/flow/env.h"

namespace neap::core {

class Channel;

class TlsTurns {
 public:
  explicit TlsTurns(Env& env) : env_(env) {}

  // Puts a channel where it belongs, after each step of its handshake.
  void Update(Channel& channel);
  void Remove(Channel& channel);

  // An application that is polled seldom gets more steps in its next pass, so that a crowd is
  // through in about the same time.
  void AllowFor(Duration absence);
  bool has_any() const {
    return !ready_.empty() || !diallers_.waiting.empty() || !listeners_.waiting.empty();
  }
  void Run();
  Time NextTurn() const;  // It may be in the past, or kNever.

 private:
  struct Side {
    List<Channel> waiting;  // For their first step.
    size_t open = 0;
  };

  Side& SideOf(const Channel& channel);
  bool MayBegin(const Side& side) const;
  Time NextPlace() const;
  Channel* PopNext();

  Env& env_;
  Side diallers_;
  Side listeners_;
  List<Channel> ready_;  // Open, and with input.
  List<Channel> quiet_;  // A listener's that are open and await input, oldest first.
  int extra_steps_ = 0;
  bool diallers_first_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_TLS_TURNS_H_
