// The protocol of one node, with no socket, thread or clock of its own. It owns the node's parts
// and connects them, checks the application's calls, and passes each on. neap.h gives their
// contracts.
//
// Ownership: the memory and the logger must outlive it, and so must the transports.
// Threading: owner thread only.
#ifndef NEAP_CORE_ENGINE_ENGINE_H_
#define NEAP_CORE_ENGINE_ENGINE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/base/random.h"
#include "core/engine/arguments.h"
#include "core/engine/pass.h"
#include "core/engine/ping_service.h"
#include "core/session/admission.h"

namespace neap::core {

class Engine {
 public:
  struct Wiring {
    Memory& memory;
    Logger& logger;
    Random random;
    std::vector<Transport*> transports;  // Best first.
    PoolNames pool_names;
    Resolver& resolver;
    Siblings* siblings = nullptr;
  };

  // What a Layer may use besides the calls below.
  struct Insides {
    Env& env;
    Batch& batch;
    Ports& ports;
    PeerTable& peers;
    const Random& random;
  };

  static absl::StatusOr<std::unique_ptr<Engine>> Create(const Config& config, Wiring wiring);
  ~Engine();

  Pass& pass() { return pass_; }
  Insides insides() { return {env_, batch_, ports_, peers_, random_}; }
  bool closed() const { return pass_.closed(); }

  // Listens on every address, or on none. Returns them with their real ports.
  absl::StatusOr<std::vector<Address>> Listen(std::span<const Address> addresses);
  // The same on behalf of other nodes, which ListenThrough() this one and Adopt() what it sorts.
  absl::StatusOr<std::vector<Address>> ListenFor(std::span<const Address> addresses,
                                                 Acceptor& sorter) {
    return transports_.Listen(addresses, env_.config.advertise, sorter);
  }
  absl::Status ListenThrough(const Engine& other);
  void Adopt(std::unique_ptr<Newcomer> newcomer);
  void StopListening() { transports_.StopListening(); }
  // For an owner that queues events, and has no room for those of more peers.
  void PauseAdmission(bool paused) { admission_.set_paused(paused); }
  void Close(Duration timeout);
  // `config` may differ from the last one only in the keys that a profile can reload.
  absl::Status Reload(const Config& config, std::shared_ptr<const PoolFactory> factory);
  // Ends the use of every key whose secret is not among these, and changes nothing else. If none is
  // left, the node lets in only holders of certificates.
  void RevokeKeysExcept(std::span<const std::string> secrets);
  const Keyring& keys() const { return keys_; }
  // Whether this node can dial with these.
  absl::Status Check(const Wishes& wishes) const;
  void Trim();
  // Logs a mistake in a call of neap.h that has no other way to explain it.
  [[gnu::cold]] void Complain(const char* call, const char* mistake) const;
  // The same, and returns NEAP_INVALID_ARGUMENT.
  [[gnu::cold]] neap_status Refuse(const char* call, const char* mistake) const;
  // Adds their sizes to `size`.
  neap_status CheckSegments(const char* call, Segments segments, size_t limit, size_t& size) const;
  // Complains of one that can hardly be meant.
  void CheckDeadline(const char* call, Time deadline) const;

  absl::Status Bind(uint16_t& port, const neap_port_options& options);
  bool IsBound(uint16_t port) { return FindBound(port) != nullptr; }
  neap_status Unbind(uint16_t port);
  neap_status Pause(uint16_t port, bool paused);
  neap_status PausePeer(uint16_t port, neap_peer peer, bool paused);
  neap_status Drain(uint16_t port, bool draining);
  neap_status GetPortStats(uint16_t port, neap_port_stats& stats);

  absl::StatusOr<neap_peer> Connect(const Address& address);
  absl::StatusOr<neap_peer> Connect(const Target& target);
  neap_status Disconnect(neap_peer peer, Duration timeout);
  neap_status ResetLink(neap_peer peer);
  neap_status GetPeerInfo(neap_peer peer, neap_peer_info& info) const;

  [[gnu::always_inline]] inline neap_status Send(uint16_t port, neap_peer peer,
                                                 uint16_t remote_port, const Segments& payload,
                                                 const neap_send_options& options);
  neap_status Cancel(uint16_t port, neap_peer peer, uint64_t tag);
  neap_status Keep(const neap_event* message, const neap_event*& kept);
  // For an owner that passes events on to other threads. Each message gets memory of its own before
  // it is acknowledged, so that no Keep() can fail, and the room behind a writable event stays set
  // aside for long enough for another thread to use it.
  void ExpectOtherThreads();
  // Whether messages of less than that many bytes are under way, as far as that is cheap to tell.
  bool HasLittleToSend(size_t most) const {
    return env_.memory.send_account().used + env_.memory.bodies().borrowed_bytes() < most;
  }
  bool has_budget_waiters() const { return senders_.budget.has_waiters(); }

  neap_status AllocateBuffer(size_t size, void*& data);
  neap_status AllocateBufferFor(neap_peer peer, size_t size, void*& data);
  neap_status RegisterBuffer(Segment buffer);
  neap_status ReleaseBuffer(const void* data);
  neap_status Expose(neap_peer peer, Segment range, uint32_t flags, neap_cookie& cookie);
  neap_status Revoke(neap_peer peer, const neap_cookie& cookie);
  neap_status Transfer(uint16_t port, neap_peer peer, bool write, const AskPayload& ask,
                       Segments local, const neap_transfer_options& given);

 private:
  Engine(const Config& config, Wiring wiring);

  absl::StatusOr<neap_peer> Dial(const Address& address, const Target* target,
                                 const Wishes& wishes);
  absl::StatusOr<Keyring::Set> PrepareKeys(const Config& config);
  void AdoptKeys(Keyring::Set keys, bool new_encryption);
  neap_status CheckAndSend(uint16_t port, neap_peer peer, uint16_t remote_port,
                           const Segments& payload, const neap_send_options& options);
  neap_status CheckSend(const char* call, uint16_t port, neap_peer peer, uint16_t remote_port,
                        Segments payload, const neap_send_options& options, SendRequest& request);
  neap_status HandOver(Sender& sender, SendRequest& request);
  Port* FindBound(uint16_t port);

  // From the lowest layer up. Each part is given only what it needs.
  Env env_;
  const Time opened_ = env_.now;
  const Random random_;
  Resolver& resolver_;
  Keyring keys_;
  Scheduler scheduler_{env_};
  Intake intake_{batch_};
  Ports ports_{env_, batch_, intake_, keys_, peers_};
  Sender::Shared senders_{env_, batch_};
  Receiver::Shared receivers_{env_, batch_, intake_, ports_, ping_service_};
  OneSided::Shared one_sided_{env_, batch_, random_};

  TransportSet transports_;
  Channel::Shared channels_;
  Connection::Shared connections_{env_, scheduler_, batch_, channels_, senders_, receivers_};
  PeerTable peers_;
  Admission admission_{connections_, peers_};

  PingService ping_service_;
  Pass pass_{{env_, scheduler_, batch_, intake_, ports_, senders_.budget, peers_, admission_,
              transports_, channels_}};

  // These two are large and mostly untouched, so they come last.
  Batch batch_;
  FrameBuilder builder_;
};

neap_status Engine::Send(uint16_t port, neap_peer peer, uint16_t remote_port,
                         const Segments& payload, const neap_send_options& options) {
  if (!IsPlain(payload, options)) return CheckAndSend(port, peer, remote_port, payload, options);
  const Port* from = ports_.FindRecent(port);
  Connection* connection = peers_.Find(peer);
  if (Likely(from != nullptr) && Likely(port != NEAP_PING_PORT) && Likely(connection != nullptr) &&
      Likely(!connection->closing()) &&
      Likely(connection->traffic().sender().TrySendPlain(
          port, {remote_port, from->lane}, options.tag, {options.header, options.header_size},
          payload[0]))) {
    env_.stats.messages_sent.Add();
    return NEAP_OK;
  }
  return CheckAndSend(port, peer, remote_port, payload, options);
}

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_ENGINE_H_
