// For tests: a verbs transport with stand-ins for the core, driven by the core's own kind of pass.
#ifndef NEAP_TRANSPORTS_VERBS_TEST_RIG_H_
#define NEAP_TRANSPORTS_VERBS_TEST_RIG_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/base/logger.h"
#include "core/link/link.h"
#include "core/memory/memory.h"
#include "transports/event_loop.h"
#include "transports/kinds.h"
#include "transports/verbs/options.h"

namespace neap::transports::verbs {

// One end of a link. It numbers the frames that it sends, and checks every byte that it receives.
class End final : public core::LinkHandler {
 public:
  explicit End(std::unique_ptr<core::Link> owned);
  ~End() = default;

  // Queues frames with payloads of `size` bytes.
  void Queue(size_t count, size_t size);
  // Fills a body, and queues it as fragments. It must live until they have been written.
  void Queue(core::Body& body, uint8_t flags = 0);
  void Flush();
  size_t queued() const { return queue_.size(); }
  // Writes `size` bytes as they are, the first of them a header that announces `length`.
  bool WriteRaw(size_t size, uint32_t length);
  // The bytes of the current batch must still be as they came.
  void EndBatch();

  std::unique_ptr<core::Link> link;
  bool open = false;
  std::string closed;  // The causes.
  std::string violation;
  size_t batch_limit = SIZE_MAX;
  size_t written = 0;
  size_t received = 0;
  size_t damaged = 0;
  std::map<uint64_t, core::Moved> moved;  // By transfer.

 private:
  struct Frame {
    core::FrameHeader header;
    std::vector<core::Segment> segments;  // The first is left for the header.
    core::Body* body = nullptr;
  };

  void OnOpen() override { open = true; }
  void OnWritable() override { blocked_ = false; }
  void OnClosed(std::string_view cause) override { closed = cause; }
  void OnViolation(std::string_view cause) override { violation = cause; }
  bool CanReceive() const override { return batch_.size() < batch_limit; }
  bool Insist() override { return false; }
  bool OnHeader(const std::byte* bytes, core::FrameHeader& header) override;
  core::Body* Target(const core::FrameHeader& /*header*/) override { return nullptr; }
  void OnPayload(const core::FrameHeader& header, core::Segments payload) override;
  void OnPlaced(const core::FrameHeader& /*header*/) override { ++damaged; }
  void OnDropped(const core::FrameHeader& /*header*/) override { ++damaged; }
  void OnMoved(uint64_t transfer, core::Moved result) override {
    if (!moved.emplace(transfer, result).second) ++damaged;
  }

  std::deque<Frame> queue_;
  std::vector<Frame> batch_;
  bool blocked_ = false;
};

struct RigOptions {
  std::string ring = "nsge";
  size_t fragment_size = 16 * core::kKiB;
  VerbsOptions verbs;
  // Under emulation, real commands would use the usual time up at random.
  core::Duration command_time = 10 * core::kSecond;
  size_t budget = core::Config().budget;
  core::RecordCallbacks records;
};

class Rig final : public core::Acceptor {
 public:
  explicit Rig(const RigOptions& options = {});
  ~Rig() = default;

  absl::StatusOr<core::Address> Listen(const std::string& address);
  absl::StatusOr<End*> Dial(const core::Address& address);
  // Returns when the next pass is due, unless a descriptor becomes readable first.
  core::Time Pass();

  core::Stats& stats() { return memory->stats(); }
  core::PoolStats& pool() { return stats().pools[kVerbsPool]; }

  const std::shared_ptr<SystemClock> clock = std::make_shared<SystemClock>();
  core::Memory::Owner memory;
  std::unique_ptr<EventLoop> loop;
  std::string log;
  core::Logger logger;
  absl::Status status;  // Of making the transport.
  std::unique_ptr<core::Transport> transport;
  std::deque<End> ends;  // Dialled and accepted, in order.
  bool accepting = true;

 private:
  bool Accept(std::unique_ptr<core::Link> link, const core::Address& from) override;
};

// Runs the rigs until `done`, or else until `timeout`, and returns `done`. It sleeps whenever they
// allow it, so a lost wake-up shows as a timeout.
bool Run(const std::vector<Rig*>& rigs, const std::function<bool()>& done,
         core::Duration timeout = 60 * core::kSecond);

// A line of /proc/self/status or /proc/meminfo, in bytes.
size_t KernelFigure(const char* file, const std::string& name);
inline size_t PinnedBytes() { return KernelFigure("/proc/self/status", "VmPin:"); }
// What the provider has mapped for the queues of this process.
size_t QueueBytes();
// One of rxe0's counters, as `rdma statistic` names them.
size_t DeviceCounter(const std::string& name);

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_TEST_RIG_H_
