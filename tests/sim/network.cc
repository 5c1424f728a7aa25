#include "tests/sim/network.h"

#include <algorithm>

#include "tests/sim/transport.h"

namespace neap::sim {
namespace {

// Larger than on a real path, which would only make a run longer.
constexpr size_t kSegmentSize = 4 * core::kKiB;

bool Strikes(Dice& dice, size_t every, size_t size, size_t& at) {
  if (every == 0) return false;
  at = dice.Below(every);
  return at < size;
}

}  // namespace

core::Address Network::AddressOf(uint16_t host, uint8_t rail) {
  return core::Address::Parse("192.0.2." + std::to_string(1 + rail) + ":1")->WithPort(host);
}

Path Network::PathTo(const core::Address& address, core::TransportKind kind) {
  const in_addr host = reinterpret_cast<const sockaddr_in*>(address.raw())->sin_addr;
  return {address.port(), static_cast<uint8_t>(ntohl(host.s_addr) - 1), kind};
}

std::shared_ptr<Wire> Network::Connect(uint16_t from, Path path) {
  ++dials_[path];
  const uint16_t to = diversions_.contains(path) ? diversions_[path] : path.host;
  auto wire = std::make_shared<Wire>();
  wire->pipes = {Pipe{.from = from, .to = to, .path = path},
                 Pipe{.from = to, .to = from, .path = path}};
  wire->device_pipes = wire->pipes;
  for (const int direction : {0, 1}) {
    wire->pipes[direction].dice = wire_dice_.Fork();
    wire->device_pipes[direction].dice = wire_dice_.Fork();
    wire->ends[direction] = wire_dice_.Fork();
  }
  if (wires_.size() == wires_.capacity())
    std::erase_if(wires_, [](const std::weak_ptr<Wire>& old) { return old.expired(); });
  wires_.push_back(wire);
  const auto listener = listeners_.find({to, path.kind});
  if (listener != listeners_.end() && !broken_.contains(path)) {
    listener->second->Knock(wire);
  } else if (on_stray) {
    on_stray(wire);
  } else {
    Shut(wire->pipes[1]);
  }
  return wire;
}

void Network::Launch(Pipe& pipe, std::string bytes) {
  Time arrival = now() + conditions.delay + pipe.dice.Below(conditions.delay + Duration(1));
  if (!pipe.packets.empty()) arrival = std::max(arrival, pipe.packets.back().arrival);
  pipe.packets.push_back({arrival, std::move(bytes)});
  if (pipe.reader != nullptr) pipe.reader->OnInput();
}

void Network::Push(Pipe& pipe, std::string bytes) {
  ++packets_;
  pipe.size += bytes.size();
  if (pipe.lost) return;
  if (pipe.unsent.empty()) return Launch(pipe, std::move(bytes));
  pipe.unsent.push_back(std::move(bytes));
}

void Network::Enqueue(Wire& wire, Pipe& pipe, const Uplink& uplink, const std::string& bytes) {
  if (pipe.unsent.empty()) {
    auto found = std::ranges::find_if(bottlenecks_, [&](const Bottleneck& each) {
      return uplink.shared && each.pipes.front()->from == pipe.from;
    });
    if (found == bottlenecks_.end()) found = bottlenecks_.insert(found, {uplink.rate, now()});
    found->pipes.emplace_back(wire.shared_from_this(), &pipe);
  }
  ++packets_;
  pipe.size += bytes.size();
  for (size_t at = 0; at < bytes.size(); at += kSegmentSize)
    pipe.unsent.push_back(bytes.substr(at, kSegmentSize));
}

Time Network::Transmit() {
  Time next = core::kNever;
  std::erase_if(bottlenecks_, [&](Bottleneck& bottleneck) {
    for (auto& pipes = bottleneck.pipes; !pipes.empty(); pipes.pop_front()) {
      Pipe& pipe = *pipes.front();
      const Time done = bottleneck.free_at + core::kSecond *
                                                 static_cast<int64_t>(pipe.unsent.front().size()) /
                                                 static_cast<int64_t>(bottleneck.rate);
      if (done > now()) {
        next = std::min(next, done);
        return false;
      }
      bottleneck.free_at = done;
      Launch(pipe, std::move(pipe.unsent.front()));
      pipe.unsent.pop_front();
      if (!pipe.unsent.empty()) pipes.push_back(pipes.front());
    }
    return true;
  });
  return next;
}

void Network::Send(Wire& wire, int direction, std::string bytes) {
  Pipe& pipe = wire.pipes[direction];
  if (pipe.closed) return;
  size_t at = 0;
  if (Strikes(pipe.dice, conditions.corrupt_every, bytes.size(), at)) {
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << pipe.dice.Below(8)));
  }
  const bool cut = Strikes(pipe.dice, conditions.cut_every, bytes.size(), at);
  if (cut) bytes.resize(at);
  const auto found = uplinks_.find(pipe.from);
  const Uplink uplink = found != uplinks_.end() ? found->second : Uplink();
  pipe.lost |= bytes.size() > uplink.longest_write;
  if (!bytes.empty() && uplink.rate != 0 && (uplink.to == 0 || uplink.to == pipe.to) &&
      !pipe.lost) {
    Enqueue(wire, pipe, uplink, bytes);
  } else if (!bytes.empty()) {
    Push(pipe, std::move(bytes));
  }
  if (cut) {
    for (Pipe& each : wire.pipes) Shut(each);
  }
}

void Network::Shut(Pipe& pipe) {
  if (!std::exchange(pipe.closed, true)) Push(pipe, {});
}

void Network::CutAll() {
  for (const std::weak_ptr<Wire>& weak : wires_) {
    if (const std::shared_ptr<Wire> wire = weak.lock()) {
      for (Pipe& pipe : wire->pipes) Shut(pipe);
    }
  }
}

void Network::ForgetLinks(uint16_t host) {
  for (const std::weak_ptr<Wire>& weak : wires_) {
    const std::shared_ptr<Wire> wire = weak.lock();
    if (!wire || wire->pipes[0].from != host) continue;
    for (Pipe& pipe : wire->pipes) pipe.lost = true;
  }
}

void Network::SetPartition(uint16_t from, uint16_t to, bool partitioned) {
  if (partitioned) {
    partitions_.emplace(from, to);
  } else {
    partitions_.erase({from, to});
  }
}

void Network::SetSilent(Path path, bool silent) {
  if (silent) {
    silent_.insert(path);
  } else {
    silent_.erase(path);
  }
}

void Network::SetBroken(Path path, bool broken) {
  if (!broken) {
    broken_.erase(path);
    return;
  }
  broken_.insert(path);
  for (const std::weak_ptr<Wire>& weak : wires_) {
    const std::shared_ptr<Wire> wire = weak.lock();
    if (!wire || wire->pipes[0].path != path) continue;
    for (Pipe& pipe : wire->pipes) Shut(pipe);
  }
}

void Network::Heal() {
  partitions_.clear();
  silent_.clear();
  broken_.clear();
  diversions_.clear();
}

size_t Network::open_links(Path path) const {
  return std::ranges::count_if(wires_, [&](const std::weak_ptr<Wire>& weak) {
    const std::shared_ptr<Wire> wire = weak.lock();
    return wire && wire->pipes[0].path == path && !wire->pipes[0].closed && !wire->pipes[1].closed;
  });
}

Time Network::NextArrival(const Pipe& pipe) const {
  const bool silent = pipe.packets.empty() || partitions_.contains({pipe.from, pipe.to}) ||
                      silent_.contains(pipe.path);
  return silent ? core::kNever : pipe.packets.front().arrival;
}

}  // namespace neap::sim
