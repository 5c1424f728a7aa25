// Requests and replies, as a layer on a node's datagrams. It sorts each batch: what belongs to a
// call becomes a REQUEST or a REPLY where it lies, or is taken out. neap.h gives the contracts.
//
// Ownership: the engine must outlive it, and is destroyed right after it.
// Threading: owner thread only, except for the static functions.
#ifndef NEAP_CORE_CALLS_CALLS_H_
#define NEAP_CORE_CALLS_CALLS_H_

#include <functional>

#include "core/calls/client.h"
#include "core/calls/server.h"

namespace neap::core::calls {

class Calls final : private Layer {
 public:
  // As for the Server.
  Calls(Engine& engine, std::function<void()> wake, void* owner);
  Calls(const Calls&) = delete;
  Calls& operator=(const Calls&) = delete;
  ~Calls();

  static bool IsFor(const neap_port_options& options) {
    return (options.flags & (NEAP_PORT_SERVES | NEAP_PORT_CALLS)) != 0;
  }

  // These stand in for the engine's, for ports of any kind.
  absl::Status Bind(uint16_t& port, const neap_port_options& options);
  neap_status Unbind(uint16_t port);
  neap_status Drain(uint16_t port, bool draining);
  neap_status PausePeer(uint16_t port, neap_peer peer, bool paused);
  neap_status Keep(const neap_event* event, const neap_event*& kept);
  void Close(Duration timeout);

  absl::StatusOr<neap_service> Open(uint16_t port, const Target& target, uint16_t remote_port);
  Client& client() { return client_; }
  Server& server() { return server_; }

  // For any event that is kept. Any thread.
  static void Release(const neap_event& kept);

 private:
  void BeginPass() override;
  bool EndPass(bool full) override;
  bool Arm() override;
  Time NextTimer() const override;
  bool owes_events() const override { return !client_.idle() || server_.owes_events(); }

  CallPort* Find(uint16_t port) const;
  void Sift();
  bool Take(neap_event& event);
  bool IsDrained();
  bool close_is_due();
  void CloseEngine();

  Engine& engine_;
  const Engine::Insides insides_;
  Client client_;
  Server server_;
  bool draining_ = false;  // The application has closed the node, and the engine is still open.
  Time close_time_ = kNever;
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_CALLS_H_
