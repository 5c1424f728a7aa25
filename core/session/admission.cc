#include "core/session/admission.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/base/try_heap.h"

namespace neap::core {
namespace {

// Once memory for links runs this low, only a few pending ones may hold any.
constexpr size_t kLowLinkRoom = 512 * kKiB;
constexpr size_t kFewPendingLinks = 32;

void Refuse(Channel& channel, Refusal refusal, Counter& cause, const std::string& reason = {}) {
  cause.Add();
  Hello hello = channel.MakeHello();
  hello.refusal = refusal;
  hello.reason = reason;
  channel.SendHello(hello);
}

}  // namespace

bool Admission::Accept(std::unique_ptr<Link> link, const Address& from) {
  const bool low = env().memory.budget().Room(env().memory.link_account()) < kLowLinkRoom;
  const size_t limit = std::min(env().config.max_pending_links, low ? kFewPendingLinks : SIZE_MAX);
  // Links that have closed earlier in this pass make way first.
  if (pending_.size() >= limit && connections_.channels.teardown.has_closed()) {
    pending_.remove_if([](const Pending& each) { return each.channel->loss() != nullptr; });
  }
  if (pending_.size() >= limit) DropOldest(env().stats.handshakes_displaced);
  // It joins the others only once it has its channel.
  std::list<Pending> added;
  if (!TryHeap([&] { added.emplace_back(*this); })) {
    env().stats.links_dropped_for_memory.Add();
    link->Close();
    return false;
  }
  Pending& pending = added.back();
  pending.place = added.begin();
  pending.channel = Channel::Accept(connections_.channels, std::move(link), from, pending);
  if (!pending.channel) return false;
  pending_.splice(pending_.end(), added);
  return true;
}

void Admission::Expire() {
  constexpr int kMostPerPass = 32;
  for (int count = 0; count < kMostPerPass && env().now >= NextDeadline(); ++count)
    DropOldest(env().stats.handshakes_timed_out);
}

void Admission::DropOldest(Counter& cause) {
  // One that was refused has been counted under another cause.
  if (pending_.front().channel->handshaking()) cause.Add();
  pending_.pop_front();
}

void Admission::OnHandshakeFrame(Pending& pending, const FrameHeader& header, Segments payload) {
  Channel& channel = *pending.channel;
  const auto key_of = [this](const Hello& theirs) -> const Key* {
    const Connection* connection = peers_.FindAccepted(theirs.dialler_id);
    return connection != nullptr ? connection->key() : nullptr;
  };
  const Channel::Greeting greeting =
      channel.ContinueHandshake(header, payload, channel.MakeHello(), {.key_of = key_of});
  if (const auto* distrust = std::get_if<Handshake::Distrust>(&greeting)) {
    Warn(channel, distrust->reason);
    return Refuse(channel, Refusal::kNotAllowed, env().stats.key_failures, distrust->reason);
  }
  const auto* theirs = std::get_if<Hello>(&greeting);
  if (theirs == nullptr) return;
  if (Connection* connection = FindOrMake(channel, *theirs)) {
    ChannelPtr admitted = std::move(pending.channel);
    pending_.erase(pending.place);
    // The channel has no owner for now that could hear of a failure.
    if (!TryHeap([&] { Admit(std::move(admitted), *connection, *theirs); }))
      connection->EndOutOfHeap();
  }
}

// Returns the connection that the link is for, or refuses the link and returns null.
Connection* Admission::FindOrMake(Channel& channel, const Hello& theirs) {
  Stats& stats = env().stats;
  const absl::Cleanup release = [&] { peers_.ReleaseUnlessUsed(theirs.dialler_id); };
  if (const std::string conflict = FindConflict(theirs, channel.MakeHello()); !conflict.empty()) {
    Warn(channel, conflict);
    Refuse(channel, Refusal::kIncompatible, stats.handshakes_incompatible, conflict);
  } else if (Connection* connection = peers_.FindAccepted(theirs.dialler_id)) {
    const Identity& known = connection->identity();
    // A dialler that missed the first answer does not know this end's half of the id yet.
    const bool same = known.incarnation == theirs.incarnation &&
                      (theirs.acceptor_id == 0 || theirs.acceptor_id == known.acceptor_id);
    if (!same || !channel.handshake().MayResume(connection->key(), connections_.channels.keys)) {
      Refuse(channel, Refusal::kUnknownConnection, stats.handshakes_unknown);
    } else if (!connection->MayUse(channel)) {
      Warn(channel, Connection::kNeverInTheClear);
      Refuse(channel, Refusal::kNotAllowed, stats.key_failures, Connection::kNeverInTheClear);
    } else if (!theirs.trial && theirs.generation <= known.generation) {
      Refuse(channel, Refusal::kNotNow, stats.handshakes_superseded,
             "a later link has replaced this one");
    } else {
      peers_.Claim(theirs.dialler_id, channel.origin());
      return connection;
    }
  } else if (!peers_.Claim(theirs.dialler_id, channel.origin())) {
    Refuse(channel, Refusal::kNotNow, stats.handshakes_misdirected,
           "another node at this address has the connection");
  } else if (theirs.acceptor_id != 0 || theirs.trial) {
    Refuse(channel, Refusal::kUnknownConnection, stats.handshakes_unknown);
  } else if (env().closing) {
    Refuse(channel, Refusal::kNotNow, stats.handshakes_while_closing, "it is closing");
  } else if (paused_) {
    Refuse(channel, Refusal::kNotNow, stats.handshakes_without_memory,
           "its application has too many unread events about peers");
  } else if (Connection* made = peers_.Add(
                 Connection::Accept(connections_, peers_.NextHandle(), channel, theirs))) {
    return made;
  } else {
    Refuse(channel, Refusal::kNotNow, stats.handshakes_without_memory,
           "its memory budget is used up");
  }
  return nullptr;
}

void Admission::Admit(ChannelPtr channel, Connection& connection, const Hello& theirs) {
  const Identity& identity = connection.identity();
  Hello hello = channel->MakeHello();
  hello.max_flows = connection.max_flows();
  hello.dialler_id = identity.dialler_id;
  hello.acceptor_id = identity.acceptor_id;
  hello.generation = theirs.trial ? identity.generation : theirs.generation;
  if (!theirs.trial) {
    hello.advertised = connections_.channels.transports.advertised();
    hello.transports = connections_.channels.transports.listening();
  }
  channel->SendHello(hello);
  channel->Agree(theirs);
  if (theirs.trial) {
    connection.HoldTrial(std::move(channel));
  } else {
    connection.Attach(std::move(channel), theirs);
  }
}

void Admission::Warn(const Channel& channel, const std::string& reason) {
  TryHeap([&] {
    env().log.Warn(absl::StrCat("refusing ", channel.address().ToString(), ": ", reason));
  });
}

}  // namespace neap::core
