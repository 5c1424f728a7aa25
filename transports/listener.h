// A listening stream socket in the event loop. Owner thread only.
#ifndef NEAP_TRANSPORTS_LISTENER_H_
#define NEAP_TRANSPORTS_LISTENER_H_

#include <sys/socket.h>

#include <functional>
#include <memory>

#include "core/base/logger.h"
#include "core/base/stats.h"
#include "transports/event_loop.h"

namespace neap::transports {

class Listener final : private Watcher {
 public:
  // The socket is non-blocking and closes on exec.
  using OnAccept = std::function<void(Descriptor socket, const sockaddr* from)>;

  // `socket` is bound. The loop, the logger and the stats must outlive the listener.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(Descriptor socket, EventLoop& loop,
                                                         core::Logger& logger,
                                                         core::LinkStats& stats,
                                                         OnAccept on_accept);
  ~Listener();

 private:
  Listener(Descriptor socket, EventLoop& loop, core::Logger& logger, core::LinkStats& stats,
           OnAccept on_accept)
      : socket_(std::move(socket)),
        loop_(loop),
        logger_(logger),
        stats_(stats),
        on_accept_(std::move(on_accept)) {}

  void OnReady(uint32_t events) override;
  int TurnAway();
  void KeepSpare();
  void SetStuck(bool stuck);

  const Descriptor socket_;
  EventLoop& loop_;
  core::Logger& logger_;
  core::LinkStats& stats_;
  const OnAccept on_accept_;
  Descriptor spare_;  // Given up to turn a peer away when descriptors have run out.
  bool stuck_ = false;
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_LISTENER_H_
