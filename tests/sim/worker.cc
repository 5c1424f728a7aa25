#include "tests/sim/worker.h"

#include <cstring>

namespace neap::sim {
namespace {

struct Label {
  uint32_t stream;
  uint32_t number;
};

// The safety mode checks payloads. Here they would only take time.
const void* Zeroes() {
  static const std::vector<char> zeroes(16 * core::kMiB);
  return zeroes.data();
}

size_t WeightOf(const neap_event& message) {
  return core::Weight(message.header_size + message.payload_size);
}

void Release(const neap_event* kept) {
  core::Memory::Release(static_cast<core::Body*>(kept->internal));
}

}  // namespace

Worker::Worker(World& world, uint16_t host, const NodeOptions& options, std::deque<Stream>& streams,
               TrialResult& result)
    : world_(world),
      host_(host),
      old_(!options.config.offers_credit),
      node_(world.Start(host, options)),
      streams_(streams),
      result_(result) {
  node_.on_event = [this](const neap_event& event) { OnEvent(event); };
}

Worker::~Worker() {
  for (const auto& [port, desk] : desks_) std::ranges::for_each(desk.kept, Release);
  world_.Crash(host_);
}

void Worker::Bind(uint16_t port, const neap_port_options& options, const Service& service) {
  NEAP_ASSERT(node_.engine().Bind(port, options).ok());
  desks_[port].service = service;
}

neap_peer Worker::Connect(const Worker& other) {
  return node_.engine().Connect(Network::AddressOf(other.host_)).value();
}

Stream& Worker::Start(neap_peer peer, Stream stream) {
  stream.sender = this;
  stream.peer = peer;
  stream.id = streams_.size();
  stream.due = now();
  Stream& added = streams_.emplace_back(std::move(stream));
  own_[{peer, added.port}] = &added;
  if (added.think != core::kForever) lone_.push_back(&added);
  Feed(added);
  return added;
}

void Worker::Feed(Stream& stream) {
  const bool lone = stream.think != core::kForever;
  while (!stream.blocked && (!lone || (stream.sent == stream.received && now() >= stream.due))) {
    const Label label{stream.id, stream.sent};
    const core::Segment payload{Zeroes(), stream.sizes[stream.sent % stream.sizes.size()]};
    const neap_send_options options{.flags = stream.borrow ? uint32_t{NEAP_SEND_BORROW} : 0,
                                    .header = &label,
                                    .header_size = sizeof label};
    stream.blocked =
        node_.engine().Send(stream.port, stream.peer, stream.port, {&payload, 1}, options) != 0;
    if (!stream.blocked) ++stream.sent;
  }
}

void Worker::Tick() {
  for (Stream* stream : lone_) Feed(*stream);
  for (auto& [port, desk] : desks_) {
    if (desk.kept.empty()) desk.next_release = std::max(desk.next_release, now());
    for (; !desk.kept.empty() && desk.next_release <= now(); desk.kept.pop_front()) {
      desk.next_release += core::kSecond * static_cast<int64_t>(WeightOf(*desk.kept.front())) /
                           static_cast<int64_t>(desk.service.release_rate);
      Release(desk.kept.front());
    }
  }
}

void Worker::OnEvent(const neap_event& event) {
  result_.trace = (result_.trace ^ event.type ^ event.peer ^ core::NanosOf(now())) * 0x100000001b3;
  if (event.type == NEAP_EVENT_MESSAGE) {
    OnMessage(event);
  } else if (event.type == NEAP_EVENT_WRITABLE) {
    Stream& stream = *own_.at({event.peer, event.port});
    stream.blocked = false;
    Feed(stream);
  } else if (event.type == NEAP_EVENT_PEER_UP) {
    ++ups;
    latest_up = event.peer;
  } else if (event.type == NEAP_EVENT_PEER_DOWN) {
    downs.emplace_back(static_cast<const char*>(event.header));
  }
}

void Worker::OnMessage(const neap_event& event) {
  Label label{};
  std::memcpy(&label, event.header, sizeof label);
  Stream& stream = streams_.at(label.stream);
  if (label.number != stream.received++) result_.Violate("a message was lost or repeated");
  stream.weight += WeightOf(event);

  Desk& desk = desks_.at(event.port);
  node_.frozen_until = std::max(node_.frozen_until, now()) + desk.service.cost;
  longest_batch = std::max(longest_batch, node_.frozen_until - now());
  if (desk.service.release_rate != 0)
    NEAP_ASSERT(node_.engine().Keep(&event, desk.kept.emplace_back()) == NEAP_OK);
  if (stream.think == core::kForever) return;
  stream.longest_delay = std::max(stream.longest_delay, node_.frozen_until - stream.due);
  stream.due = node_.frozen_until + stream.think;
}

}  // namespace neap::sim
