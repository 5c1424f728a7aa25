#include "tests/sim/transport.h"

#include <array>
#include <deque>
#include <vector>

#include "tests/sim/blocks.h"
#include "tests/sim/device.h"
#include "tests/sim/realm.h"

namespace neap::sim {
namespace {

uint32_t NameIn(core::Segments segments, size_t offset) {
  core::HandOverFrame::Name name = 0;
  const core::Segment to{&name, sizeof name};
  core::CopySegments({&to, 1}, 0, segments, offset, sizeof name);
  return name;
}

// Passes a link's calls on, and has what they do count as Neap's.
class Doorway final : public core::LinkHandler {
 public:
  Doorway(LinkHandler& core, Wire& wire) : core_(core), wire_(wire) {}
  LinkHandler* operator->() { return this; }
  LinkHandler& operator*() { return *this; }

 private:
  using Header = core::FrameHeader;

  void OnOpen() override {
    InNeap([&] { core_.OnOpen(); });
  }
  void OnWritable() override {
    InNeap([&] { core_.OnWritable(); });
  }
  void OnClosed(std::string_view cause) override {
    InNeap([&] { core_.OnClosed(cause); });
  }
  void OnViolation(std::string_view cause) override {
    InNeap([&] { core_.OnViolation(cause); });
  }
  bool CanReceive() const override { return core_.CanReceive(); }
  bool Insist() override { return core_.Insist(); }
  std::byte* SealedHeaderSpace() override { return core_.SealedHeaderSpace(); }
  bool OnHeader(const std::byte* bytes, Header& header) override {
    return InNeap([&] { return core_.OnHeader(bytes, header); });
  }
  core::Body* Target(const Header& header) override {
    return InNeap([&] { return core_.Target(header); });
  }
  void OnPayload(const Header& header, core::Segments payload) override {
    if (header.type != core::FrameType::kHandOver)
      return InNeap([&] { core_.OnPayload(header, payload); });
    const uint32_t name = NameIn(payload, 0);
    const auto loan = wire_.loans.extract(name);
    core::BlockPtr block;
    // Now and then there is no room for one, and more seldom it cannot be mapped.
    if (loan && name % 7 != 0) {
      block.reset(HeapBlock::Make(loan.mapped().size()));
      loan.mapped().copy(reinterpret_cast<char*>(block->bytes.data()), loan.mapped().size());
    }
    core_.OnCanBorrow(name % 49 != 0);
    InNeap([&] { core_.OnHandOver(header, payload, std::move(block)); });
  }
  void OnPlaced(const Header& header) override {
    InNeap([&] { core_.OnPlaced(header); });
  }
  void OnDropped(const Header& header) override {
    InNeap([&] { core_.OnDropped(header); });
  }
  void OnPart(const Header& header, size_t size) override {
    InNeap([&] { core_.OnPart(header, size); });
  }
  void OnMoved(uint64_t transfer, core::Moved result) override {
    InNeap([&] { core_.OnMoved(transfer, result); });
  }

  LinkHandler& core_;
  Wire& wire_;
};

}  // namespace

class Transport::Link final : public core::Link, private PipeReader {
 public:
  Link(Transport& transport, std::shared_ptr<Wire> wire, int direction)
      : transport_(transport),
        network_(transport.network_),
        wire_(std::move(wire)),
        direction_(direction),
        opening_(direction == 0),
        decoder_(transport.stream_buffers_),
        device_(network_, *wire_, direction) {
    in().reader = wire_->device_pipes[1 - direction].reader = this;
    OnInput();
  }
  ~Link() override { Close(); }

  core::TransportKind kind() const override { return transport_.kind_; }
  core::LinkLimits limits() const override {
    return {.frame_size = transport_.frame_size_,
            .fragment_size = std::max(transport_.frame_size_, network_.conditions.fragment_size),
            .can_fail_silently = kind() != transports::kShm,
            .lends_blocks = network_.conditions.lends_blocks,
            .local = kind() == transports::kShm,
            .sizes_are_tight = kind() == transports::kVerbs};
  }
  void ExpectSeals() override {
    sealed_ = true;
    decoder_.ExpectSeals();
  }
  // Like a ring that comes and goes, it sometimes wants small frames.
  core::Room room() const override {
    return {capacity(), dice().OneIn(8) ? core::kMinFrameSize : core::kMaxFrameSize};
  }

  size_t Write(std::span<const core::OutFrame> frames) override {
    const Realm realm(Realm::kTest);
    std::string bytes;
    size_t taken = 0;
    for (; taken < frames.size() && out().size + bytes.size() < capacity(); ++taken) {
      for (const core::Segment& segment : frames[taken].segments) {
        bytes.append(static_cast<const char*>(segment.data), segment.size);
      }
      if (!sealed_ && *static_cast<const core::FrameType*>(frames[taken].segments[0].data) ==
                          core::FrameType::kHandOver)
        Lend(NameIn(frames[taken].segments, core::kFrameHeaderSize));
      if (core::Body* body = frames[taken].body;
          body && network_.conditions.holds_bodies != Duration()) {
        held_.emplace_back(network_.now() + network_.conditions.holds_bodies, core::BodyRef(*body));
      }
    }
    network_.Send(*wire_, direction_, std::move(bytes));
    blocked_ = taken < frames.size();
    if (blocked_ || !held_.empty()) OnInput();
    return taken;
  }

  core::BlockPtr NewSharedBlock(size_t size, size_t room, size_t /*most*/) override {
    if (!network_.conditions.lends_blocks || core::RoundUp(size, core::kPageSize) > room)
      return nullptr;
    HeapBlock* block = HeapBlock::Make(size);
    block->name = ++wire_->blocks_made;
    blocks_.PushBack(block->hook);
    return core::BlockPtr(block);
  }

  core::DirectAccess* direct() override {
    return kind() == transports::kVerbs ? &device_ : nullptr;
  }

  void Close() final {
    const Realm realm(Realm::kTest);
    device_.Close();
    network_.Shut(out());
    decoder_.Stop();
    DropHeld(core::kNever);
    while (HeapBlock* block = blocks_.PopFront()) block->name = 0;
    hook_.Unlink();
    in().reader = wire_->device_pipes[1 - direction_].reader = nullptr;
  }

  Time NextArrival() const {
    const bool due = opening_ || decoder_.wants_feed() || (blocked_ && out().size < capacity());
    return due ? Time() : std::min(network_.NextArrival(in()), device_.NextArrival());
  }

  void Progress() {
    DropHeld(network_.now());
    if (open() && std::exchange(opening_, false)) handler()->OnOpen();
    while (open() && device_.NextArrival() <= network_.now()) device_.TakePacket(*handler());
    transports::Input none;
    if (open()) decoder_.Feed(none, *handler());
    while (open() && handler()->CanReceive() && network_.NextArrival(in()) <= network_.now())
      Read(SIZE_MAX);
    if (open() && blocked_ && out().size < capacity()) {
      blocked_ = false;
      handler()->OnWritable();
    }
    if (idle()) hook_.Unlink();
  }

  void CatchUp() {
    const auto has_input = [&] { return open() && network_.NextArrival(in()) <= network_.now(); };
    if (!(has_input() || decoder_.wants_feed()) || !handler()->Insist()) return;
    transports::Input none;
    decoder_.Feed(none, *handler());
    for (size_t read = 0; read < kLateTurn && has_input() && handler()->CanReceive();)
      read += Read(kLateTurn);
  }

 private:
  static constexpr size_t kLateTurn = 32 * core::kKiB;

  Doorway handler() const { return Doorway(*core::Link::handler(), *wire_); }
  void OnInput() final {
    if (open()) transport_.busy_.PushBack(hook_);
  }
  bool idle() const {
    return in().packets.empty() && wire_->device_pipes[1 - direction_].packets.empty() &&
           !blocked_ && held_.empty() && !decoder_.wants_feed();
  }
  size_t capacity() const { return network_.conditions.capacity; }
  bool open() const { return in().reader != nullptr; }
  Dice& dice() const { return wire_->ends[direction_]; }
  Pipe& out() const { return wire_->pipes[direction_]; }
  Pipe& in() const { return wire_->pipes[1 - direction_]; }

  void Lend(uint32_t name) {
    for (HeapBlock& block : blocks_) {
      if (block.name != name) continue;
      wire_->loans[name].assign(reinterpret_cast<const char*>(block.bytes.data()),
                                block.bytes.size());
      block.name = 0;
      return block.hook.Unlink();
    }
    NEAP_ASSERT(false);
  }

  void DropHeld(Time now) {
    while (!held_.empty() && held_.front().first <= now) held_.pop_front();
  }

  size_t Read(size_t most) {
    std::string& bytes = in().packets.front().bytes;
    if (bytes.empty()) {
      handler()->OnClosed("the wire was cut");
      return 0;
    }
    const size_t size = std::min(
        network_.conditions.split_reads ? 1 + dice().Below(bytes.size()) : bytes.size(), most);
    const std::string& buffer = transport_.buffers_.emplace_back(bytes, 0, size);

    std::array<core::Segment, 4> places{};
    const core::Segments direct(places.data(), decoder_.Destination(*handler(), places));
    const size_t placed = std::min(size, core::SizeOf(direct));
    const core::Segment whole{buffer.data(), size};
    core::CopySegments(direct, 0, {&whole, 1}, 0, placed);
    decoder_.OnPlaced(placed);

    // In pages, as a ring would hold them.
    std::vector<core::Segment> pages;
    for (size_t at = placed; at < size; at += core::kPageSize) {
      pages.push_back({buffer.data() + at, std::min(core::kPageSize, size - at)});
    }
    transports::Input input(pages.data(), 0, size - placed);
    decoder_.Feed(input, *handler());

    in().size -= size - input.size();
    if (bytes.erase(0, size - input.size()).empty()) in().packets.pop_front();
    return size;
  }

  Transport& transport_;
  Network& network_;
  const std::shared_ptr<Wire> wire_;
  const int direction_;
  bool opening_;
  bool blocked_ = false;
  bool sealed_ = false;
  std::deque<std::pair<Time, core::BodyRef>> held_;  // And until when.
  transports::StreamDecoder decoder_;
  core::List<HeapBlock> blocks_;  // Those that it may yet lend.
  Device device_;
  core::Hook<Link> hook_{this};
};

absl::StatusOr<core::Address> Transport::Listen(const core::Address& address,
                                                core::Acceptor& acceptor) {
  const Realm realm(Realm::kTest);
  if (!network_.listeners_.emplace(std::pair(host_, kind_), this).second) {
    return core::Fail(NEAP_ADDRESS_IN_USE, address.ToString() + " is in use");
  }
  acceptor_ = &acceptor;
  return Network::AddressOf(host_);
}

void Transport::StopListening() {
  const Realm realm(Realm::kTest);
  if (std::exchange(acceptor_, nullptr) != nullptr) network_.listeners_.erase({host_, kind_});
  for (const std::shared_ptr<Wire>& wire : backlog_) network_.Shut(wire->pipes[1]);
  backlog_.clear();
}

absl::StatusOr<std::unique_ptr<core::Link>> Transport::Dial(const core::Address& address,
                                                            uint64_t /*dialler_id*/) {
  const Realm realm(Realm::kTest);
  const std::shared_ptr<Wire> wire = network_.Connect(host_, Network::PathTo(address, kind_));
  if (auto link = memory_.New<Link>(*this, wire, 0)) return link;
  network_.Shut(wire->pipes[0]);
  return core::Fail(NEAP_NO_MEMORY, "no memory for a link");
}

void Transport::Recycle() {
  buffers_.clear();
  stream_buffers_.spent.Clear();
}

core::Polled Transport::Progress() {
  const Realm realm(Realm::kTest);
  const bool busy = !busy_.empty();
  for (; !backlog_.empty(); backlog_.pop_front()) {
    const std::shared_ptr<Wire>& wire = backlog_.front();
    if (auto link = memory_.New<Link>(*this, wire, 1)) {
      const core::Address from = Network::AddressOf(wire->pipes[0].from, wire->pipes[0].path.rail);
      InNeap([&] { acceptor_->Accept(std::move(link), from); });
    } else {
      network_.Shut(wire->pipes[1]);
    }
  }
  for (Link* link : InSomeOrder()) link->Progress();
  return busy ? core::Polled::kSomething : core::Polled::kNoBusyLinks;
}

void Transport::CatchUp() {
  const Realm realm(Realm::kTest);
  for (Link* link : InSomeOrder()) link->CatchUp();
}

// A copy, because one link's frames can close another. None is destroyed before the next pass.
std::vector<Transport::Link*> Transport::InSomeOrder() {
  std::vector<Link*> links;
  for (Link& link : busy_) links.push_back(&link);
  const size_t first = links.empty() ? 0 : Dice(core::NanosOf(network_.now())).Below(links.size());
  std::rotate(links.begin(), links.begin() + static_cast<ptrdiff_t>(first), links.end());
  return links;
}

Time Transport::NextArrival() const {
  Time next = backlog_.empty() ? core::kNever : Time();
  for (const Link& link : busy_) next = std::min(next, link.NextArrival());
  return next;
}

}  // namespace neap::sim
