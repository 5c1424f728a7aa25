// Holds accepted links through their handshake, and then gives each to its connection or refuses
// it. Such a link is pending. Its other end has proven nothing yet, so their number and their time
// are bounded.
//
// Ownership: it owns the pending links. Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_ADMISSION_H_
#define NEAP_CORE_SESSION_ADMISSION_H_

#include <list>
#include <memory>
#include <string>

#include "core/session/channel.h"
#include "core/session/connection.h"
#include "core/session/peer_table.h"

namespace neap::core {

class Admission final : public Acceptor {
 public:
  // Both must outlive it.
  Admission(Connection::Shared& connections, PeerTable& peers)
      : connections_(connections), peers_(peers) {}

  bool Accept(std::unique_ptr<Link> link, const Address& from) override;

  // While it is paused, links for new connections are told to try again later.
  void set_paused(bool paused) { paused_ = paused; }

  // When the oldest pending link runs out of time.
  Time NextDeadline() const {
    return pending_.empty() ? kNever : pending_.front().channel->deadline();
  }
  void Expire();
  void DropAll() { pending_.clear(); }

 private:
  struct Pending final : ChannelOwner {
    explicit Pending(Admission& owner) : admission(owner) {}
    void OnLinkFrame(Channel& /*channel*/, const FrameHeader& header, Segments payload) override {
      admission.OnHandshakeFrame(*this, header, payload);
    }
    void OnLost(Channel& /*channel*/, const LinkLoss& /*loss*/) override {
      admission.pending_.erase(place);
    }
    void OnOutOfHeap(Channel& link) override { link.Close(LinkFault::kNone, kOutOfHeap); }

    Admission& admission;
    ChannelPtr channel;
    std::list<Pending>::iterator place;
  };

  Env& env() const { return connections_.env; }
  void DropOldest(Counter& cause);
  void OnHandshakeFrame(Pending& pending, const FrameHeader& header, Segments payload);
  Connection* FindOrMake(Channel& channel, const Hello& theirs);
  void Admit(ChannelPtr channel, Connection& connection, const Hello& theirs);
  void Warn(const Channel& channel, const std::string& reason);

  Connection::Shared& connections_;
  PeerTable& peers_;
  std::list<Pending> pending_;  // Oldest first.
  bool paused_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_ADMISSION_H_
