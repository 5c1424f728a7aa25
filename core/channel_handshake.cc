// How a link finds its connection.
#include "absl/strings/str_cat.h"
#include "core/channel.h"
#include "core/connection.h"

namespace neap::core {

Hello Channel::OurHello() const {
  const Config& config = context_.config;
  Hello hello{.cluster = config.cluster,
              .name = config.name,
              .incarnation = context_.incarnation,
              .frame_size = static_cast<uint32_t>(limits_.frame_size),
              .fragment_size = static_cast<uint32_t>(limits_.fragment_size),
              .max_flows = config.max_flows,
              .checksums = config.checksums};
  if (connection_ != nullptr) {
    const Identity& identity = connection_->identity();
    hello.max_flows = connection_->max_flows();
    hello.dialler_id = identity.dialler_id;
    hello.acceptor_id = identity.acceptor_id;
    hello.generation = identity.generation;
    if (dialled_) {
      hello.trial = trial_;
      hello.address_number = address_number_;
    } else if (!trial_) {
      hello.advertised = context_.advertised;
      hello.transports = context_.listening;
    }
  }
  return hello;
}

bool Channel::SendHandshake(FrameType type, const std::string& bytes, size_t proof_size) {
  FrameBuilder& builder = context_.builder;
  builder.Reset(terms_, {});
  builder.Open();
  std::memcpy(builder.Stage(bytes.size()), bytes.data(), bytes.size());
  builder.Finish({.type = type, .sequence = kMagic, .size = static_cast<uint32_t>(proof_size)});
  if (Write(builder.frames()) == 1) return true;
  Drop("the link takes no handshake");
  return false;
}

void Channel::OnOpen() { SendHello(OurHello()); }

// The link stays until the dialler has read this and closes it, or the handshake's time is up.
void Channel::Refuse(Refusal refusal, Counter& cause, const std::string& reason) {
  cause.Add();
  Hello hello = OurHello();
  hello.refusal = refusal;
  hello.reason = reason;
  state_ = State::kRefused;
  SendHello(hello);
}

void Channel::Answer(const Hello& theirs) {
  Stats& stats = context_.stats;
  if (const std::string conflict = FindConflict(theirs, OurHello()); !conflict.empty()) {
    context_.log.Warn(absl::StrCat("refusing ", address_.ToString(), ": ", conflict));
    Refuse(Refusal::kIncompatible, stats.handshakes_incompatible, conflict);
    return;
  }
  const auto found = context_.peers.accepted.find(theirs.dialler_id);
  Connection* connection = found != context_.peers.accepted.end() ? found->second : nullptr;
  if (connection != nullptr) {
    // A dialler that missed our first answer does not know our half of the id yet.
    const Identity& known = connection->identity();
    if (known.incarnation != theirs.incarnation || !MayResumeWith(known.key) ||
        (theirs.acceptor_id != 0 && theirs.acceptor_id != known.acceptor_id)) {
      Refuse(Refusal::kUnknownConnection, stats.handshakes_unknown, {});
      return;
    }
    if (!theirs.trial && theirs.generation <= known.generation) {
      Refuse(Refusal::kNotNow, stats.handshakes_superseded, "a later link has replaced this one");
      return;
    }
  } else if (theirs.acceptor_id != 0 || theirs.trial) {
    Refuse(Refusal::kUnknownConnection, stats.handshakes_unknown, {});
    return;
  } else if (context_.closing) {
    Refuse(Refusal::kNotNow, stats.handshakes_while_closing, "it is closing");
    return;
  } else {
    connection = Connection::Accept(context_, address_, theirs, key_);
    if (connection == nullptr) {
      Refuse(Refusal::kNotNow, stats.handshakes_without_memory, "its memory budget is used up");
      return;
    }
  }

  hook.Unlink();
  --context_.stranger_count;
  connection_ = connection;
  trial_ = theirs.trial;
  address_number_ = theirs.address_number;
  if (trial_) {
    connection->HoldTrial(std::unique_ptr<Channel>(this));
  } else {
    connection->Adopt(std::unique_ptr<Channel>(this), theirs.generation);
  }
  if (SendHello(OurHello())) Agree(theirs);
}

// Only the dialled address, or the peer itself, can tell that the peer has gone. And while a link
// to it is up, it has not.
void Channel::OnTurnedAway(neap_status cause, const std::string& details, bool by_peer) {
  if ((by_peer || address_number_ == 0) && !connection_->linked()) {
    connection_->End(cause, details);
  } else if (trial_ && !by_peer) {
    connection_->pathfinder()->OnStranger(*this, details);
  } else {
    Drop(details);
  }
}

void Channel::OnAnswer(const Hello& theirs) {
  const Identity& identity = connection_->identity();
  const bool restarted = identity.acceptor_id != 0 && identity.incarnation != theirs.incarnation;
  const std::string conflict = FindConflict(OurHello(), theirs);
  if (restarted) {
    OnTurnedAway(NEAP_PEER_RESTARTED, "it has restarted, or another node has its address",
                 /*by_peer=*/false);
  } else if (!conflict.empty() || theirs.refusal == Refusal::kIncompatible) {
    OnTurnedAway(NEAP_INCOMPATIBLE, conflict.empty() ? theirs.reason : conflict, /*by_peer=*/false);
  } else if (theirs.refusal == Refusal::kUnknownConnection) {
    OnTurnedAway(NEAP_TIMED_OUT, "it has given this connection up, after too long a silence",
                 /*by_peer=*/true);
  } else if (theirs.refusal != Refusal::kNone) {
    Drop("refused for now: " + theirs.reason);
  } else if (theirs.dialler_id != identity.dialler_id || theirs.acceptor_id == 0 ||
             (identity.acceptor_id != 0 && theirs.acceptor_id != identity.acceptor_id)) {
    OnViolation("it answers for another connection");
  } else {
    Agree(theirs);
  }
}

void Channel::Agree(const Hello& theirs) {
  terms_.frame_size = std::min<size_t>(limits_.frame_size, theirs.frame_size);
  terms_.fragment_size = std::min<size_t>(limits_.fragment_size, theirs.fragment_size);
  terms_.checksums = limits_.checksums && (context_.config.checksums || theirs.checksums);
  // The dialler paces a trial's probes by its own profile, which may be the slower.
  handshake_deadline_ =
      After(context_.now, trial_ ? context_.config.peer_timeout : context_.config.link_timeout);
  state_ = trial_ ? State::kOnTrial : State::kOpen;
  if (!trial_) {
    connection_->OnHandshake(theirs);
  } else if (dialled_) {
    connection_->pathfinder()->OnAnswer(*this);
  }
}

}  // namespace neap::core
