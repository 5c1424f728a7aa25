#include "tests/sim/actor.h"

#include <array>
#include <cstring>

namespace neap::sim {

using core::kKiB;
using core::kMiB;
using core::kMillisecond;

namespace {

std::array<core::Segment, 2> Split(const std::string& bytes, size_t cut) {
  return {{{bytes.data(), cut}, {&bytes[cut], bytes.size() - cut}}};
}

}  // namespace

Actor::Actor(Stage& stage, uint16_t host, const NodeOptions& options)
    : stage_(stage),
      host_(host),
      life_(++stage.lives),
      config_(options.config),
      node_(stage.world.Start(host, options)) {
  node_.spins = stage_.OneIn(2);
  node_.on_event = [this](const neap_event& event) { OnEvent(event); };
  BindAll();
}

Actor::~Actor() {
  const core::Stats& stats = node_.stats();
  TrialResult& result = stage_.result;
  result.reached["reconnects"] += stats.reconnects.get();
  result.reached["refusals"] += stats.refusals.get();
  result.reached["pauses"] += stats.pauses.get();
  result.reached["failovers"] += stats.failovers.get();
  result.reached["failbacks"] += stats.failbacks.get();
  result.reached["bytes moved by frames"] += stats.transferred_framed_bytes.get();
  result.reached["bytes moved directly"] += stats.transferred_direct_bytes.get();

  // A new link would hide that from the application.
  if (!stage_.corrupts && stats.protocol_errors.get() != 0) {
    stage_.model.Violate("a node broke the rules of the wire");
  }
  CheckBudget();
  const std::shared_ptr<FlakyMapper> mapper = node_.mapper;
  stage_.model.OnCrash(life_, host_);
  stage_.world.Crash(host_);
  stage_.ranges.CloseAll(life_, 0);
  Release(kept_.size());
  if (mapper->mapped != 0) stage_.model.Violate("a node left memory behind");
}

// The mapper keeps its peak, so no step between two checks escapes.
void Actor::CheckBudget() {
  FlakyMapper& mapper = *node_.mapper;
  if (mapper.peak > allowed_) stage_.model.Violate("a node went over its budget");
  mapper.peak = mapper.mapped;
}

void Actor::Reload(const core::Config& config, std::shared_ptr<const core::PoolFactory> pools) {
  CheckBudget();
  if (!engine().Reload(config, std::move(pools)).ok()) return;
  ++stage_.result.reached["reloads"];
  config_ = config;
  allowed_ = std::max(allowed_, config.budget);
}

std::optional<neap_peer> Actor::AnyPeer() {
  if (peers_.empty()) return std::nullopt;
  return std::next(peers_.begin(), static_cast<int>(stage_.Below(peers_.size())))->first;
}

int64_t Actor::AnyDeadline() {
  if (!stage_.OneIn(30)) return 0;
  return core::NanosOf(stage_.world.network.now() + stage_.Below(20 * kMillisecond));
}

void Actor::Bind(uint16_t port) {
  const neap_port_options options{
      .flags = static_cast<uint32_t>((port == 1 ? NEAP_PORT_URGENT : 0) |
                                     (stage_.model.next_number() % 4 != 0 ? NEAP_PORT_SHARED : 0) |
                                     (stage_.OneIn(3) ? NEAP_PORT_ALIGNED : 0)),
      .max_message_size = stage_.OneIn(4) ? stage_.max_size / 2 : 0,
      .queue_limit_bytes = stage_.Pick<uint64_t>({0, 1, 32 * kMiB}),
      .peer_limit_bytes = stage_.Pick<uint64_t>({0, 0, 0, 20 * kKiB})};
  engine().Bind(port, options).IgnoreError();  // Then it is simply not bound.
}

void Actor::BindAll() {
  for (uint16_t port = 1; port <= kPorts; ++port) Bind(port);
}

void Actor::OnEvent(const neap_event& event) {
  stage_.model.OnEvent(life_, event);
  if (event.type == NEAP_EVENT_MESSAGE) OnMessage(event);
  if (event.type == NEAP_EVENT_OUTCOME) {
    stage_.ranges.OnOutcome(event);
    if (auto lent = lent_.extract(event.tag)) std::ranges::fill(lent.mapped(), 'x');
  }
  if (event.type == NEAP_EVENT_PEER_UP) peers_.emplace(event.peer, 0);
  if (event.type == NEAP_EVENT_PEER_DOWN) {
    peers_.erase(event.peer);
    stage_.ranges.CloseAll(life_, event.peer);
  }
}

void Actor::OnMessage(const neap_event& event) {
  const uint64_t number = Model::NumberOf(event);
  if (auto offer = stage_.offers.extract(number)) cookies_.push_back({event.peer, offer.mapped()});
  if (Range* range = stage_.ranges.OnMessage(number);
      range != nullptr && (range->flags & NEAP_EXPOSE_ONCE) != 0 &&
      engine().Revoke(event.peer, range->cookie) == NEAP_OK) {
    stage_.model.Violate("a range for one use was still open when its datagram came");
  }
  const neap_event* kept = nullptr;
  if (keeps_ && engine().Keep(&event, kept) == NEAP_OK) kept_.push_back(kept);
}

void Actor::Release(size_t count) {
  for (; count != 0; --count) {
    std::swap(kept_[stage_.Below(kept_.size())], kept_.back());
    stage_.model.CheckBytes(*kept_.back());
    core::Memory::Release(static_cast<core::Body*>(kept_.back()->internal));
    kept_.pop_back();
  }
}

neap_status Actor::Send(neap_peer peer, uint16_t port, uint16_t remote_port, size_t size,
                        bool plain) {
  const uint64_t number = stage_.model.next_number();
  const std::string header = Model::Header(number, stage_.OneIn(8) ? 8 + stage_.Below(249) : 8);
  const auto segments = Split(lent_[number] = Model::Payload(number, size), stage_.Below(size + 1));
  neap_send_options options{.flags = stage_.Pick<uint32_t>({plain ? uint32_t{NEAP_SEND_REPORT} : 0,
                                                            NEAP_SEND_REPORT, NEAP_SEND_BORROW}),
                            .tag = number,
                            .deadline_ns = plain ? 0 : AnyDeadline(),
                            .header = header.data(),
                            .header_size = header.size()};
  // Only a payload in one piece can take the engine's short cut.
  core::Segment whole{segments[0].data, size};
  const bool reported = options.flags != 0;
  void* buffer = nullptr;
  if (number % 3 == 0 && size != 0 && options.flags != NEAP_SEND_BORROW &&
      engine().AllocateBufferFor(peer, size, buffer) == NEAP_OK) {
    whole.data = std::memcpy(buffer, whole.data, size);
    options.flags |= NEAP_SEND_HAND_OVER;
  }
  const bool in_one_piece = buffer != nullptr || (options.flags == 0 && number % 2 == 0);
  const neap_status status = engine().Send(
      port, peer, remote_port, in_one_piece ? core::Segments(&whole, 1) : segments, options);
  if (status != NEAP_OK && buffer != nullptr) engine().ReleaseBuffer(buffer);
  if (status != NEAP_OK || options.flags != NEAP_SEND_BORROW) lent_.erase(number);
  stage_.model.OnSend({.from = {life_, peer},
                       .port = port,
                       .remote_port = remote_port,
                       .to_host = peers_[peer],
                       .header_size = static_cast<uint32_t>(header.size()),
                       .size = static_cast<uint32_t>(size),
                       .reported = reported},
                      status);
  if (healthy_ && status != NEAP_OK) stage_.model.Violate("an idle flow took no message");
  return status;
}

void Actor::SendBurst(neap_peer peer) {
  const uint16_t port = AnyPort();
  const uint16_t remote_port = stage_.OneIn(15) ? kPorts + 1 : AnyPort();
  const auto limit = stage_.Pick<size_t>({1, 100, 2 * kKiB, stage_.max_size});
  const uint64_t most =
      std::min<uint64_t>(300, (limit > 100 * kKiB ? 2 * kMiB : 600 * kKiB) / limit);
  for (uint64_t count = stage_.OneIn(3) ? stage_.Below(most) : 1; count != 0; --count) {
    if (Send(peer, port, remote_port, stage_.Below(limit + 1), false) != NEAP_OK) break;
  }
}

void Actor::Offer(neap_peer peer, bool plain) {
  constexpr uint32_t kBoth = NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE;
  const uint32_t flags =
      plain ? kBoth
            : stage_.Pick<uint32_t>({kBoth, kBoth, kBoth | NEAP_EXPOSE_ONCE, NEAP_EXPOSE_READ,
                                     NEAP_EXPOSE_WRITE | NEAP_EXPOSE_ONCE});
  const size_t slot_size = 1 + stage_.Below(plain ? 10 * kKiB : stage_.max_size / 2);
  Range& range = stage_.ranges.Add({life_, peer}, flags, slot_size);
  const std::span<char> bytes = range.exposed();
  if (engine().Expose(peer, {bytes.data(), bytes.size()}, flags, range.cookie) != NEAP_OK) return;
  exposed_.push_back(&range);
  const uint64_t number = stage_.model.next_number();
  if (Send(peer, AnyPort(), AnyPort(), 0, plain) == NEAP_OK) stage_.offers[number] = &range;
}

void Actor::Transfer(Held held, bool plain) {
  Range& range = *held.range;
  if (range.slots_used == Range::kSlots || !peers_.contains(held.peer)) return;
  core::AskPayload ask{range.cookie, range.slots_used * range.slot_size};
  const size_t size = 1 + stage_.Below(range.slot_size);
  neap_peer peer = held.peer;
  const uint64_t spoil = plain ? UINT64_MAX : stage_.Below(30);
  if (spoil == 0) ask.cookie.bytes[8 + stage_.Below(sizeof ask.cookie.bytes - 8)] ^= 1;
  if (spoil == 1) ask.offset = Range::kSlots * range.slot_size - size + 1;
  if (spoil == 2) peer = AnyPeer().value_or(peer);

  const uint64_t number = stage_.model.next_number();
  const bool write = stage_.OneIn(2);
  const Operation& operation =
      stage_.ranges.Start(number, range, write, size, spoil > 1 && peer == held.peer);
  const bool attach = stage_.OneIn(2);
  const std::string header = Model::Header(number, 8);
  const std::string payload = Model::Payload(number, stage_.Pick<size_t>({0, stage_.max_size / 2}));
  const core::Segment note{payload.data(), payload.size()};
  const neap_transfer_options options{.flags = attach ? uint32_t{NEAP_TRANSFER_ATTACH} : 0,
                                      .tag = number,
                                      .deadline_ns = plain ? 0 : AnyDeadline(),
                                      .remote_port = attach ? AnyPort() : uint16_t{0},
                                      .header = header.data(),
                                      .header_size = header.size(),
                                      .payload = &note,
                                      .segment_count = 1};
  const uint16_t port = AnyPort();
  const neap_status status = engine().Transfer(port, peer, write, ask,
                                               Split(operation.local, stage_.Below(size)), options);
  if (status != NEAP_OK) stage_.ranges.Forget(number);
  stage_.model.OnSend({.from = {life_, peer},
                       .port = port,
                       .remote_port = options.remote_port,
                       .to_host = peers_[peer],
                       .header_size = static_cast<uint32_t>(header.size()),
                       .size = static_cast<uint32_t>(payload.size()),
                       .reported = true,
                       .bare = !attach},
                      status);
}

void Actor::Revoke(Range& range) {
  engine().Revoke(range.owner.peer, range.cookie);
  Ranges::Close(range);
}

void Actor::ChurnBuffers() {
  void* data = nullptr;
  if (!buffers_.empty() && stage_.OneIn(2)) {
    engine().ReleaseBuffer(buffers_.back());
    buffers_.pop_back();
  } else if (engine().AllocateBuffer(1 + stage_.Below(2 * kMiB), data) == NEAP_OK) {
    buffers_.push_back(data);
  }
}

void Actor::Act() {
  const std::optional<neap_peer> peer = AnyPeer();
  const uint64_t choice = stage_.Below(100);
  if (!peer || choice < 2) {
    const uint16_t host = 1 + stage_.Below(stage_.hosts);
    if (const auto dialled = engine().Connect(Network::AddressOf(host)); dialled.ok()) {
      peers_[*dialled] = host;
    }
  } else if (choice < 14 && !cookies_.empty()) {
    for (uint64_t count = 1 + stage_.Below(4); count != 0; --count) {
      Transfer(cookies_[cookies_.size() - 1 - stage_.Below(std::min<size_t>(cookies_.size(), 2))],
               false);
    }
  } else if (choice < 18) {
    Offer(*peer, false);
  } else if (choice < 21 && !exposed_.empty()) {
    Revoke(*exposed_[stage_.Below(exposed_.size())]);
  } else if (choice < 22) {
    ChurnBuffers();
  } else if (choice < 70) {
    SendBurst(*peer);
  } else if (choice < 78) {
    for (uint64_t back = 1; back < 20; back += 1 + stage_.Below(4)) {
      engine().Cancel(AnyPort(), *peer, stage_.model.next_number() - back);
    }
  } else if (choice < 86) {
    const uint16_t port = AnyPort();
    const bool paused = stage_.OneIn(2);
    stage_.OneIn(3) ? engine().PausePeer(port, *peer, paused) : engine().Pause(port, paused);
  } else if (choice < 90) {
    const uint16_t port = AnyPort();
    engine().Drain(port, stage_.OneIn(4));
  } else if (choice < 95) {
    keeps_ = !stage_.OneIn(3);
  } else {
    Release(stage_.Below(kept_.size() + 1));
  }
}

void Actor::RebindAPort() {
  const uint16_t port = AnyPort();
  stage_.model.OnQueueDropped(host_);
  engine().Unbind(port);
  Bind(port);
}

void Actor::DisconnectAPeer() {
  if (const std::optional<neap_peer> peer = AnyPeer()) {
    stage_.model.OnClose({life_, *peer});
    engine().Disconnect(*peer, stage_.Pick<Duration>({{}, kMillisecond, core::kSecond}));
  }
}

void Actor::ResetALink() {
  if (const std::optional<neap_peer> peer = AnyPeer()) engine().ResetLink(*peer);
}

void Actor::StopStalling() {
  keeps_ = false;
  Release(kept_.size());
  for (uint16_t port = 1; port <= kPorts; ++port) {
    engine().Pause(port, false);
    engine().Drain(port, false);
    for (const auto& [peer, host] : peers_) engine().PausePeer(port, peer, false);
  }
  for (void* data : std::exchange(buffers_, {})) engine().ReleaseBuffer(data);
}

void Actor::ExerciseAll(const std::function<void()>& await) {
  healthy_ = true;
  CheckBudget();
  allowed_ = config_.budget;
  for (const auto& [peer, host] : std::map(peers_)) {
    for (uint16_t port = 1; port <= kPorts; ++port) {
      Send(peer, 1, port, stage_.max_size / 2, true);
      await();
    }
    Offer(peer, true);
    await();
  }
  for (const Held held : std::exchange(cookies_, {})) {
    Transfer(held, true);
    await();
  }
}

void Actor::ReleaseRanges() {
  cookies_.clear();
  for (Range* range : std::exchange(exposed_, {})) Revoke(*range);
}

}  // namespace neap::sim
