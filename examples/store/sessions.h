#ifndef NEAP_EXAMPLES_STORE_SESSIONS_H_
#define NEAP_EXAMPLES_STORE_SESSIONS_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <tuple>

#include "examples/store/session.h"
#include "neap.hpp"

namespace store {

inline constexpr std::chrono::seconds kGoodbyeTime{2};

// Gives each request to its session, and disconnects those who break the protocol's rules. Only the
// thread that polls may call.
class Sessions {
 public:
  enum class Phase : uint8_t { kServing, kDraining, kStopped };

  Sessions(Shared& shared, uint64_t break_links_every)
      : shared_(shared), break_links_every_(break_links_every) {}

  // While draining, only the sessions that exist are served.
  void set_phase(Phase phase) { phase_ = phase; }
  bool Admits(const Request& request) const;
  bool empty() const { return entries_.empty(); }

  // Carries out an admitted request, and awaits `respond` unless its peer is dismissed instead.
  // `message` is as for Session::Serve().
  Task Serve(Request request, neap::Event message, std::function<Task(const Reply&)> respond);

  // Ends a connection, and the transfers on it. They are forgotten once it is `down`.
  void Dismiss(neap::Peer peer, bool down);
  void DismissAll();

 private:
  struct Entry {
    Session session;
    size_t unanswered = 0;
    bool exclusive = false;  // Its latest request was not a piece.
    bool dismissed = false;
  };
  using Key = std::tuple<neap::Peer, uint16_t /*port*/, uint64_t /*stream*/>;

  Key KeyOf(const Request& request) const;
  Task Abandon(std::shared_ptr<Entry> entry);
  void CountForDrill(size_t bytes);

  Shared& shared_;
  const uint64_t break_links_every_;
  uint64_t bytes_since_break_ = 0;
  Phase phase_ = Phase::kServing;
  std::map<Key, std::shared_ptr<Entry>> entries_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_SESSIONS_H_
