#include "transports/verbs/test_rig.h"

#include <poll.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <random>
#include <utility>

#include "plugins/test_pools.h"
#include "transports/kinds.h"
#include "transports/verbs/verbs_transport.h"

namespace neap::transports::verbs {
namespace {

using core::kFrameHeaderSize;
using core::kMillisecond;

// What frame `number` carries. Each starts at another place in the same noise.
const std::byte* Pattern(uint64_t number) {
  static const std::vector<std::byte> noise = [] {
    std::vector<std::byte> bytes(128 * core::kKiB);
    std::minstd_rand random(1);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() >> 8);
    return bytes;
  }();
  return &noise[number * 61 % (noise.size() / 2)];
}

bool Intact(const core::FrameHeader& header, core::Segments payload) {
  size_t offset = 0;
  for (const core::Segment& part : payload) {
    if (std::memcmp(part.data, Pattern(header.sequence) + offset, part.size) != 0) return false;
    offset += part.size;
  }
  return offset == header.length;
}

}  // namespace

End::End(std::unique_ptr<core::Link> owned) : link(std::move(owned)) { link->set_handler(this); }

void End::Queue(size_t count, size_t size) {
  for (; count != 0; --count) {
    const uint64_t number = written + queue_.size();
    queue_.push_back({{.length = static_cast<uint32_t>(size), .sequence = number},
                      {{}, {Pattern(number), size}}});
  }
}

void End::Queue(core::Body& body, uint8_t flags) {
  const size_t step = link->limits().fragment_size;
  for (size_t offset = 0; offset < body.size(); offset += step) {
    Queue(1, std::min(step, body.size() - offset));
    Frame& frame = queue_.back();
    core::CopySegments(body.segments(), offset, frame.segments, 0, frame.header.length);
    frame.body = &body;
    frame.header.flags = flags;
    frame.header.size = offset;
    frame.segments.pop_back();
    core::ForEachPiece(body.segments(), offset, frame.header.length,
                       [&](std::byte* data, size_t size) {
                         frame.segments.push_back({data, size});
                       });
  }
}

void End::Flush() {
  while (!blocked_ && !queue_.empty()) {
    std::vector<core::OutFrame> frames;
    for (size_t index = 0; index < std::min<size_t>(queue_.size(), 64); ++index) {
      Frame& frame = queue_[index];
      frame.segments[0] = {&frame.header, kFrameHeaderSize};
      frames.push_back(
          {frame.segments, kFrameHeaderSize + frame.header.length, frame.body, frame.header.size});
    }
    const size_t taken = link->Write(frames);
    blocked_ = taken < frames.size();
    written += taken;
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<ptrdiff_t>(taken));
  }
}

bool End::WriteRaw(size_t size, uint32_t length) {
  std::vector<std::byte> bytes(size + kFrameHeaderSize);
  const core::FrameHeader header{.length = length};
  std::memcpy(bytes.data(), &header, sizeof header);
  const core::Segment segment{bytes.data(), size};
  const core::OutFrame frame{{&segment, 1}, size};
  return link->Write({&frame, 1}) == 1;
}

bool End::OnHeader(const std::byte* bytes, core::FrameHeader& header) {
  std::memcpy(static_cast<void*>(&header), bytes, sizeof header);
  return true;
}

void End::OnPayload(const core::FrameHeader& header, core::Segments payload) {
  if (header.sequence != received++ || !Intact(header, payload)) ++damaged;
  batch_.push_back({header, {payload.begin(), payload.end()}});
}

void End::EndBatch() {
  for (const Frame& frame : batch_) damaged += Intact(frame.header, frame.segments) ? 0 : 1;
  batch_.clear();
}

Rig::Rig(const RigOptions& options)
    : loop(EventLoop::Create().value()),
      logger(*clock, [this](int /*level*/, const char* line) { log += std::string(line) + "\n"; }) {
  using plugins::Role;
  const plugins::OptionValues prompt = {{"hysteresis", 50 * kMillisecond.count()}};
  auto pools =
      plugins::TestPools(options.ring, {{Role::kPages, prompt},
                                        {Role::kChunks, prompt},
                                        {Role::kRing, {{"fragment_size", options.fragment_size}}}});
  memory = core::Memory::Create(
               {.budget = options.budget,
                .max_message_size = std::min(options.budget / 16, core::Config().max_message_size)},
               {.factory = pools, .clock = clock, .records = options.records})
               .value();
  VerbsOptions verbs = options.verbs;
  verbs.ack_timeout = 2 * core::kSecond;  // Nothing is lost here, but the machine may be busy.
  verbs.command_time = options.command_time;
  auto made = NewVerbsTransport(core::LinkMemory(*memory), *loop, logger, verbs);
  status = made.status();
  if (made.ok()) transport = *std::move(made);
}

absl::StatusOr<core::Address> Rig::Listen(const std::string& address) {
  return transport->Listen(core::Address::Parse(address).value(), *this);
}

absl::StatusOr<End*> Rig::Dial(const core::Address& address) {
  auto link = transport->Dial(address, /*dialler_id=*/0);
  if (!link.ok()) return link.status();
  return &ends.emplace_back(*std::move(link));
}

bool Rig::Accept(std::unique_ptr<core::Link> link, const core::Address& /*from*/) {
  if (accepting) ends.emplace_back(std::move(link)).open = true;
  return accepting;
}

core::Time Rig::Pass() {
  for (End& end : ends) end.EndBatch();
  transport->Recycle();
  const core::Time now = clock->Now();
  core::Time next = transport->Maintain(now);
  next = std::min(next, memory->Maintain(now));

  const core::TransportStats& counts = stats().transports[kVerbs];
  const uint64_t before = counts.reads.get() + counts.writes.get();
  pollfd events{.fd = loop->fd(), .events = POLLIN};
  const bool ready = poll(&events, 1, 0) == 1;
  transport->Progress();
  if (ready) {
    loop->Wait({});
    loop->Dispatch();
  }
  for (End& end : ends) end.Flush();
  // Activity is followed by upkeep.
  const bool active = ready || counts.reads.get() + counts.writes.get() != before;
  return active || !transport->Arm() ? now : next;
}

bool Run(const std::vector<Rig*>& rigs, const std::function<bool()>& done, core::Duration timeout) {
  const SystemClock clock;
  const core::Time deadline = clock.Now() + timeout;
  while (clock.Now() < deadline) {
    core::Time next = deadline;
    std::vector<pollfd> descriptors;
    for (Rig* rig : rigs) {
      next = std::min(next, rig->Pass());
      descriptors.push_back({.fd = rig->loop->fd(), .events = POLLIN});
    }
    if (done()) return true;
    const core::Duration wait = std::max(next - clock.Now(), core::Duration());
    poll(descriptors.data(), descriptors.size(),
         static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait).count()));
  }
  return false;
}

size_t KernelFigure(const char* file, const std::string& name) {
  std::ifstream figures(file);
  for (std::string word; figures >> word && word != name;) continue;
  size_t kibibytes = 0;
  NEAP_ASSERT(figures >> kibibytes);
  return kibibytes * core::kKiB;
}

size_t QueueBytes() {
  std::ifstream maps("/proc/self/maps");
  size_t bytes = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/infiniband/") == std::string::npos) continue;
    size_t dash = 0;
    const size_t start = std::stoull(line, &dash, 16);
    bytes += std::stoull(line.substr(dash + 1), nullptr, 16) - start;
  }
  return bytes;
}

size_t DeviceCounter(const std::string& name) {
  poll(nullptr, 0, 20);  // The kernel caches them for 10 ms.
  std::ifstream counter("/sys/class/infiniband/rxe0/ports/1/hw_counters/" + name);
  size_t value = 0;
  NEAP_ASSERT(counter >> value);
  return value;
}

}  // namespace neap::transports::verbs
