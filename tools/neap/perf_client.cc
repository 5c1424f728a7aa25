#include "tools/neap/perf_client.h"

#include <algorithm>

#include "tools/neap/cli.h"

namespace neap::perf {
namespace {

// Sent between two polls: enough to make a poll's cost vanish, yet still in the cache.
constexpr uint64_t kBatchBytes = 512 * 1024;
constexpr uint64_t kBatchCount = 2048;

uint64_t LargestMessage(const cli::PerfOptions& options) {
  return std::max<uint64_t>(
      IsOneSided(options.mode) || options.mode == Mode::kCall ? 0 : options.size,
      kMaxControlPayload);
}

}  // namespace

Client::Client(const Profile& profile, Run& run, uint64_t index)
    : run_(run),
      options_(run.options),
      seed_(Stamp::Of(run.id, index).check),
      batch_size_(std::min(kBatchBytes / (options_.size + 1) + 1, kBatchCount)),
      node_(cli::OpenNode(profile)),
      port_(node_.Bind(0, {.max_message_size = LargestMessage(options_)}).value()) {
  if (options_.verify && is_echoed()) {
    echo_verifier_.emplace(run.pattern, seed_, options_.size, options_.warmup + options_.count);
  }
  if (IsOneSided(options_.mode)) borrower_.emplace(options_, run.pattern, seed_, port_);
  if (options_.mode == Mode::kCall)
    caller_ = neap::Client::Open(node_, {.max_message_size = std::max<uint64_t>(options_.size, 1)})
                  .value();
  if (options_.urgent_pings) pings_.emplace(node_, run.urgent_round_trips);
}

void Client::Begin(Phase phase) {
  phase_ = phase;
  done_ = false;
  switch (phase) {
    case Phase::kStart:
      peer_ = cli::Connect(node_, options_.address);
      due_ = Control::Type::kStart;
      break;
    case Phase::kWarmUp:
    case Phase::kMeasure:
      goal_ = sent_ + (phase == Phase::kWarmUp ? options_.warmup : options_.count);
      allowed_ = is_echoed() ? std::min(sent_ + options_.depth, goal_) : goal_;
      if (borrower_) AdvanceTransfers();
      if (borrower_ && !borrower_->is_open()) due_ = Control::Type::kBorrow;
      NoteTransport();
      break;
    case Phase::kFinish:
      tally_.sent = sent_ - options_.warmup;
      // An echo proves delivery, and may overtake the ack.
      tally_.delivered = is_echoed() ? echoes_ : acknowledged_;
      if (borrower_) tally_.delivered = borrower_->delivered();
      tally_.delivered -= options_.warmup;
      if (borrower_) borrower_->Close();
      due_ = Control::Type::kFinish;
      break;
    case Phase::kLinger:
      break;
    case Phase::kClose:
      allowed_ = sent_;
      due_.reset();
      service_.reset();
      node_.StartClose(cli::kCloseTimeout);
      break;
  }
}

void Client::Step(Duration timeout) {
  const bool pinging = pings_ && phase_ == Phase::kMeasure && !done_;
  const Batch batch = node_.Poll(pinging ? pings_->Limit(timeout) : timeout);
  if (!batch.status().ok()) throw Error(batch.status());
  for (const Event& event : batch) OnEvent(event);
  if (can_send()) {
    if (due_) {
      SendControl(*due_);
    } else if (service_) {
      Call();
    } else {
      borrower_ ? Transfer() : Send();
    }
  }
  if (pinging && !done_) pings_->SendIfDue(peer_);
}

void Client::OnEvent(const Event& event) {
  if (phase_ >= Phase::kLinger) {
    // The result is out, so the server may go.
    done_ |= event.type() == (phase_ == Phase::kClose ? EventType::kClosed : EventType::kPeerDown);
  } else if (event.type() == EventType::kMessage) {
    if (pings_ && pings_->Owns(event)) {
      pings_->OnReply();
    } else {
      Control::IsIn(event) ? OnControl(event) : OnEcho(event);
    }
  } else if (event.type() == EventType::kReply) {
    OnReply(event);
  } else if (event.type() == EventType::kOutcome) {
    OnOutcome(event);
  } else if (event.type() == EventType::kWritable) {
    blocked_ = false;
  } else if (event.type() == EventType::kPeerMoved) {
    ++tally_.moves;
    if (!done_) NoteTransport();
  } else if (event.type() == EventType::kPeerDown && (phase_ != Phase::kFinish || !done_)) {
    throw cli::PeerDownError(options_.address, event);
  }
}

void Client::NoteTransport() {
  if (phase_ != Phase::kMeasure) return;
  const std::string name = node_.Info(peer_).value_or(neap_peer_info{}).transport;
  if (!name.empty() && std::ranges::count(run_.transports, name) == 0) {
    run_.transports.push_back(name);
  }
}

void Client::Send() {
  const bool latency = options_.mode == Mode::kLatency;
  if (latency && sent_at_ == cli::Clock::time_point()) sent_at_ = cli::Clock::now();

  // Locals, which the calls into the library cannot change.
  const bool verify = options_.verify;
  const uint64_t last = latency ? 0 : goal_;
  const uint64_t end = std::min(allowed_, sent_ + batch_size_);
  Stamp stamp{};
  Bytes payload = run_.pattern.plain();
  SendOptions send{.header = verify ? BytesOf(stamp) : Bytes(), .borrow = options_.borrow};
  uint64_t number = sent_;
  for (; number < end; ++number) {
    if (verify) {
      stamp = Stamp::Of(seed_, number);
      payload = run_.pattern.At(stamp);
    }
    send.tag = number + 1;
    send.report = send.tag == last;  // Acks are cumulative, so the last stands for all.
    const Status status = port_.Send(peer_, kPort, payload, send);
    if (!status.ok() && !Accepted(status)) break;
  }
  sent_ = number;
}

void Client::Call() {
  CallStamp header{.seed = seed_};
  Bytes payload = run_.pattern.plain();
  // The connection for control tells of a server that has gone, and a deep queue takes its time.
  const CallOptions call{.header = options_.verify ? BytesOf(header) : Bytes(),
                         .deadline = cli::Clock::time_point::max(),
                         .max_reply_size = std::max<uint64_t>(options_.size, 1),
                         .borrow = options_.borrow};
  for (const uint64_t end = std::min(allowed_, sent_ + batch_size_); sent_ < end; ++sent_) {
    if (options_.verify) {
      header.stamp = Stamp::Of(seed_, sent_);
      payload = run_.pattern.At(header.stamp);
    }
    const Status status = service_.value().Start(payload, call).error().status();
    if (status.ok()) continue;
    blocked_ = status.code() == NEAP_NO_MEMORY && echoes_ != sent_;
    if (!blocked_) throw SendError(status);
    return;
  }
}

void Client::OnReply(const Event& reply) {
  if (!reply.cause().ok()) {
    const bool answered = reply.outcome() == Outcome::kDelivered;
    throw Error(reply.cause().code(),
                "a call to " + options_.address + " has failed: " +
                    std::string(answered ? reply.cause().text() : reply.details()));
  }
  if (echo_verifier_)
    echo_verifier_->Check(reply.header().first(std::min(reply.header().size(), sizeof(Stamp))),
                          reply.payload());
  blocked_ = false;
  done_ = ++echoes_ == goal_;
  allowed_ = std::min(echoes_ + options_.depth, goal_);
}

void Client::OnReady(const Control& ready) {
  if (caller_ && ready.position == 0) {
    throw Error(NEAP_INCOMPATIBLE,
                options_.address + " takes no calls; run a later `neap serve` there");
  }
  if (caller_) {
    service_ =
        caller_->Find(node_.Info(peer_).value().address, static_cast<uint16_t>(ready.position))
            .value();
  }
  // A lone node borrows before the clock starts. Several might wait for each other's loans.
  done_ = !borrower_ || options_.peers > 1;
  if (!done_) due_ = Control::Type::kBorrow;
}

void Client::Transfer() {
  while (sent_ < allowed_ && Accepted(borrower_.value().Start(sent_))) ++sent_;
}

void Client::AdvanceTransfers() {
  const Borrower& borrower = borrower_.value();
  allowed_ = std::min(goal_, borrower.allowed());
  if (borrower.finished() < goal_ || done_) return;
  if (options_.peers == 1) {
    done_ = true;
  } else {
    due_ = Control::Type::kReturn;  // Others of this run may be waiting for the memory.
  }
}

void Client::SendControl(Control::Type type) {
  const Control control{
      .type = type,
      .mode = options_.mode,
      .verify = static_cast<uint8_t>(options_.verify),
      .run = run_.id,
      .peers = options_.peers,
      .seed = seed_,
      .size = options_.size,
      .warmup = options_.warmup,
      .count = options_.count,
      .position = sent_,
  };
  if (!Accepted(port_.Send(peer_, kPort, Bytes(), {.header = BytesOf(control)}))) return;
  due_.reset();
  if (type == Control::Type::kReturn) {
    borrower_.value().Close();
    done_ = true;
  }
}

// When the connection has ended, PEER_DOWN follows and says more.
bool Client::Accepted(Status status) {
  if (status.ok()) return true;
  if (!status.would_block() && status.error_class() != NEAP_CLASS_RECONNECT)
    throw SendError(status);
  blocked_ = true;
  return false;
}

void Client::OnEcho(const Event& echo) {
  if (echoes_ == sent_ || options_.mode != Mode::kLatency) {
    ++tally_.faults.duplicated;
    return;
  }
  if (echo_verifier_) echo_verifier_->Check(echo.header(), echo.payload());
  done_ = ++echoes_ == goal_;
  allowed_ = std::min(echoes_ + 1, goal_);
  // The clock is read while the next message is under way. One reading ends a round trip and starts
  // the next, so none of the time goes uncounted.
  if (can_send()) Send();
  node_.Flush();
  const cli::Clock::time_point now = cli::Clock::now();
  if (phase_ == Phase::kMeasure) run_.round_trips.Add((now - sent_at_).count());
  sent_at_ = done_ ? cli::Clock::time_point() : now;
}

void Client::OnControl(const Event& message) {
  const Control reply = Control::From(message);
  if (reply.version != kVersion) {
    throw Error(NEAP_INCOMPATIBLE, options_.address + " speaks version " +
                                       std::to_string(reply.version) + " of perf, and this is " +
                                       std::to_string(kVersion) + "; use one release at both ends");
  }
  if (phase_ == Phase::kStart && reply.type == Control::Type::kReady) {
    OnReady(reply);
  } else if (phase_ == Phase::kFinish && reply.type == Control::Type::kResult) {
    OnResult(reply);
  } else if (reply.type == Control::Type::kRefused) {
    throw Error(NEAP_NO_MEMORY, options_.address + " refuses: " + message.ToString());
  } else if (borrower_ && reply.type == Control::Type::kLent) {
    borrower_->Open(node_, message);
    AdvanceTransfers();
  } else if (borrower_ && reply.type == Control::Type::kChecked && phase_ != Phase::kFinish) {
    borrower_->OnChecked(reply.position);
    AdvanceTransfers();
  }
}

void Client::OnResult(const Control& result) {
  if (!options_.verify && !borrower_ && !caller_ && result.position != sent_) {
    throw Error(NEAP_INTERNAL, "sent " + std::to_string(sent_) + " messages, but the server saw " +
                                   std::to_string(result.position) + "; run again with --verify");
  }
  tally_.faults += result.faults;
  if (echo_verifier_) tally_.faults += echo_verifier_->faults();
  if (borrower_) tally_.faults += borrower_->faults();
  tally_.reconnects = node_.stats().reconnects;
  tally_.unencrypted_links = node_.stats().unencrypted_links;
  tally_.resent = node_.stats().messages_resent;
  done_ = true;
}

void Client::OnOutcome(const Event& outcome) {
  if (outcome.outcome() == Outcome::kDelivered) {
    if (borrower_) {
      borrower_->OnDelivered(outcome.tag() - 1);
      AdvanceTransfers();
    } else if (options_.mode != Mode::kLatency && outcome.tag() == goal_) {
      // Any message before it that was not delivered has had an outcome that says so.
      acknowledged_ = goal_;
      done_ = true;
    }
  } else if (outcome.cause().error_class() != NEAP_CLASS_RECONNECT) {
    throw SendError(outcome.cause());
  }
}

Error Client::SendError(Status status) const {
  const char* action = options_.mode == Mode::kRead ? "cannot read from " : "cannot send to ";
  std::string text = action + options_.address + ": " + status.text();
  if (status.code() == NEAP_NO_SUCH_PORT) {
    text += " (port " + std::to_string(kPort) + "; perf needs `neap serve` at the other end)";
  }
  return {status.code(), text};
}

}  // namespace neap::perf
