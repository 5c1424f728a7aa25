// A node as a profile describes it: the core, wired to real transports, a clock and an event loop.
// neap.h gives each call's contract and thread rule.
#ifndef NEAP_API_NODE_H_
#define NEAP_API_NODE_H_

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/group.h"
#include "api/key_files.h"
#include "api/metrics.h"
#include "api/pressure.h"
#include "api/progress_thread.h"
#include "api/resolve.h"
#include "core/calls/calls.h"
#include "core/engine/engine.h"
#include "deploy/machine.h"
#include "deploy/profile.h"
#include "transports/event_loop.h"

namespace neap::api {

class Node {
 public:
  static absl::StatusOr<std::unique_ptr<Node>> Open(const deploy::Settings& settings,
                                                    const neap_node_options& options);
  ~Node();
  // Unlike the destructor, this may be called on an inherited node.
  static void Destroy(Node* node);

  // True in a child of fork(), where nothing else may be called.
  bool inherited() const { return memory_->inherited(); }

  core::Engine& engine() { return *engine_; }
  const core::Engine& engine() const { return *engine_; }
  const core::Stats& stats() const { return memory_->stats(); }

  core::Memory& memory() { return *memory_; }
  core::Logger& logger() { return *logger_; }
  transports::EventLoop& loop() { return *loop_; }

  // Null until a port has been bound for calls.
  core::calls::Calls* calls() { return calls_.get(); }
  // For what the calls do in the engine's place, if there are any.
  template <typename Call>
  auto AtTop(Call&& call) {
    return calls_ ? call(*calls_) : call(*engine_);
  }
  absl::Status Bind(uint16_t& port, const neap_port_options& options);
  void Close(core::Duration timeout);

  // For a call that may come from a thread which must not log. The next poll logs the static
  // `line`.
  void ComplainOnAnyThread(const char* line) const {
    mistake_.store(line, std::memory_order_relaxed);
  }

  neap_status StartThread(uint16_t peer_port);
  ProgressThread* thread() const { return thread_.get(); }
  // Holds nothing unless there is a progress thread.
  ProgressThread::Lock TakeLock() const {
    if (thread_) [[unlikely]]
      return thread_->TakeLock();
    return {};
  }

  absl::Status Reload(const deploy::Settings& settings);
  // The same for a profile that may have been refused, whose list of keys counts all the same.
  absl::Status ReloadOrRevoke(const absl::StatusOr<deploy::Settings>& settings,
                              const deploy::KeyList& listed);
  absl::Status Listen();
  const std::vector<std::string>& addresses() const { return addresses_; }
  const char* metrics_address() const { return metrics_ ? metrics_->address() : nullptr; }
  metrics::Source metrics_source() const { return {settings_.core.name, &stats()}; }

  std::span<const neap_event> Poll(core::Duration timeout);
  // Stands in for a poll with a timeout of 0, or returns false.
  [[gnu::always_inline]] bool TryPollBriefly() {
    return !thread_ && !woken_.load(std::memory_order_relaxed) &&
           mistake_.load(std::memory_order_relaxed) == nullptr && engine_->pass().TryBrief();
  }
  void Flush();
  void Wake();

  int Fd();
  // For a progress thread. Fd() need not be truthful from the first of these until the second
  // succeeds, which it does unless there is work.
  void Unwatch() { fd_state_ = FdState::kUnwatched; }
  bool TryRest();
  // After a poll by the application, which may watch Fd() for edges. A raised one has its edge.
  void RenewEdge() {
    if (fd_state_ == FdState::kQuiet) loop_->RenewEdge();
  }
  // After any call that may have made work: keeps Fd() truthful.
  void NoteChange() {
    engine_->pass().Stir();
    if (fd_state_ != FdState::kUnused) [[unlikely]]
      NoteChangeSlowly();
  }

 private:
  enum class FdState : uint8_t { kUnused, kUnwatched, kQuiet, kRaised };

  explicit Node(deploy::Settings settings) : settings_(std::move(settings)) {}

  bool fd_is_watched() const { return fd_state_ >= FdState::kQuiet; }
  absl::Status TryReload(const deploy::Settings& settings);
  absl::Status AddTransports();
  absl::StatusOr<std::vector<std::string>> ListenAlone();
  absl::Status Join(Metrics& metrics);
  absl::Status ServeMetrics();
  void WarnOfBudget(size_t budget, const deploy::MemoryLimit& limit);
  void NoteChangeSlowly();
  void UpdateFd(bool raise = false);
  void LogMistake();

  const deploy::Settings settings_;  // As opened. The engine has those that a reload changes.
  KeyFiles key_files_{settings_};
  core::Memory::Owner memory_;
  std::unique_ptr<core::Logger> logger_;
  std::unique_ptr<transports::EventLoop> loop_;
  std::unique_ptr<PressureWatch> pressure_;
  std::vector<std::unique_ptr<core::Transport>> transports_;
  SystemResolver resolver_;
  std::unique_ptr<Group::Member> member_;
  std::unique_ptr<core::Engine> engine_;
  std::unique_ptr<core::calls::Calls> calls_;
  std::unique_ptr<Metrics> metrics_;  // Its own, unless it was opened with shared ones.
  metrics::Registry::Membership membership_;

  FdState fd_state_ = FdState::kUnused;
  std::atomic<bool> woken_ = false;
  mutable std::atomic<const char*> mistake_ = nullptr;
  std::vector<std::string> addresses_;
  std::unique_ptr<ProgressThread> thread_;
};

}  // namespace neap::api

#endif  // NEAP_API_NODE_H_
