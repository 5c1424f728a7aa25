#include "api/node.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/base/try_heap.h"
#include "transports/kinds.h"
#include "transports/shm/shm_transport.h"
#include "transports/tcp/tcp_transport.h"
#include "transports/verbs/verbs_transport.h"

namespace neap::api {
namespace {

using core::Duration;
using core::kNever;
using core::Time;
using core::TransportKind;

// Fails with NEAP_NO_DEVICE where this machine lacks what the transport needs.
absl::StatusOr<std::unique_ptr<core::Transport>> NewTransport(TransportKind kind,
                                                              const deploy::Settings& settings,
                                                              core::LinkMemory memory,
                                                              transports::EventLoop& loop,
                                                              core::Logger& logger) {
  if (kind == transports::kTcp) return transports::NewTcpTransport(memory, loop, logger);
  if (kind == transports::kShm) {
    return transports::NewShmTransport(settings.shm, memory, loop, logger);
  }
  if (kind == transports::kVerbs) {
    return transports::NewVerbsTransport(memory, loop, logger, settings.verbs);
  }
  return core::Fail(NEAP_NO_DEVICE, std::string("this build has no ") + transports::NameOf(kind) +
                                        " transport; add another to `transports`");
}

// What std::random_device draws on depends on whose libstdc++ the process has loaded.
uint64_t SystemRandom() {
  uint64_t number = 0;
  if (getentropy(&number, sizeof number) == 0) return number;
  throw std::system_error(errno, std::generic_category(), "getentropy");
}

core::Logger::Sink SinkOf(const neap_node_options& options) {
  if (options.log == nullptr) return nullptr;
  return [options](int level, const char* line) { options.log(options.context, level, line); };
}

// Pending links get at most a quarter of the descriptors, or they could shut everyone else out.
core::Config FitToProcess(core::Config config) {
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    config.max_pending_links = std::clamp<rlim_t>(limit.rlim_cur / 4, 1, config.max_pending_links);
  }
  return config;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Node>> Node::Open(const deploy::Settings& settings,
                                                 const neap_node_options& options) {
  if (char byte = 0; getentropy(&byte, 1) != 0) {
    return core::Fail(NEAP_SYSTEM_ERROR, "cannot get random bytes: " + core::ErrnoText(errno) +
                                             "; a sandbox must allow getrandom()");
  }
  std::unique_ptr<Node> node(new Node(settings));
  absl::StatusOr<core::Memory::Owner> memory = core::Memory::Create(
      settings.core, {.factory = settings.pools,
                      .clock = std::make_shared<transports::SystemClock>(),
                      .records = {options.context, options.allocate_record, options.free_record},
                      .huge_page_size = deploy::ReadHugePageSize()});
  if (!memory.ok()) return memory.status();
  node->memory_ = *std::move(memory);
  node->logger_ = std::make_unique<core::Logger>(node->memory_->clock(), SinkOf(options));

  auto loop = transports::EventLoop::Create();
  if (!loop.ok()) return loop.status();
  node->loop_ = *std::move(loop);
  node->memory_->set_waker([loop = node->loop_.get()] { loop->Wake(); });
  const deploy::MemoryLimit limit = deploy::ReadMemoryLimit();
  node->WarnOfBudget(settings.core.budget, limit);
  node->pressure_ = std::make_unique<PressureWatch>(*node->memory_, *node->loop_, limit.cgroup);
  node->pressure_->set_enabled(settings.heed_pressure);

  if (absl::Status status = node->AddTransports(); !status.ok()) return status;
  std::vector<core::Transport*> transports;
  transports.reserve(node->transports_.size());
  for (const auto& transport : node->transports_) transports.push_back(transport.get());
  if (const auto* handle = reinterpret_cast<const Group::Handle*>(options.group))
    node->member_ = std::make_unique<Group::Member>(handle->group, *node->loop_, *node->logger_);
  auto engine =
      core::Engine::Create(FitToProcess(settings.core),
                           {*node->memory_, *node->logger_, SystemRandom, std::move(transports),
                            transports::kPoolNames, node->resolver_, node->member_.get()});
  if (!engine.ok()) return engine.status();
  node->engine_ = *std::move(engine);
  if (auto* shared = reinterpret_cast<Metrics*>(options.metrics)) {
    if (absl::Status status = node->Join(*shared); !status.ok()) return status;
  }
  return node;
}

Node::~Node() {
  thread_.reset();
  LogMistake();
  if (memory_) memory_->set_waker(nullptr);  // Kept messages may outlive the loop.
}

void Node::Destroy(Node* node) {
  if (!node->inherited()) {
    delete node;
    return;
  }
  // Destructors would act on kernel objects that the parent shares, wait for threads that the child
  // lacks, and walk lists that the fork may have caught half changed. So the memory stays.
  node->loop_->CloseInherited();
  if (node->member_) node->member_->group().CloseInherited();
  if (node->metrics_) Metrics::Destroy(node->metrics_.get());
}

// One that the machine lacks or forbids is passed over, as long as the profile lists another.
absl::Status Node::AddTransports() {
  absl::Status missing;
  for (const TransportKind kind : settings_.transports) {
    auto transport = NewTransport(kind, settings_, core::LinkMemory(*memory_), *loop_, *logger_);
    if (transport.ok()) {
      transports_.push_back(*std::move(transport));
    } else if (core::CodeOf(transport.status()) == NEAP_NO_DEVICE) {
      missing = transport.status();
      core::LogPassedOver(*logger_, transports::NameOf(kind), missing);
    } else {
      return transport.status();
    }
  }
  return transports_.empty() ? missing : absl::OkStatus();
}

absl::Status Node::Join(Metrics& metrics) {
  auto membership = metrics.Add(metrics_source());
  if (!membership.ok()) return membership.status();
  membership_ = *std::move(membership);
  return absl::OkStatus();
}

absl::Status Node::ServeMetrics() {
  if (membership_ || !settings_.metrics_listen) return absl::OkStatus();
  auto own = Metrics::Open(settings_.metrics_listen);
  if (!own.ok()) return own.status();
  absl::Status status = Join(**own);
  if (status.ok()) metrics_ = *std::move(own);
  return status;
}

absl::Status Node::Reload(const deploy::Settings& settings) {
  memory_->stats().reload_refused.Set(1);  // It stays so if the heap runs out.
  absl::Status status = TryReload(settings);
  if (status.ok()) return status;
  return core::Fail(core::CodeOf(status),
                    std::string(status.message()) + key_files_.Describe(engine_->keys()));
}

absl::Status Node::ReloadOrRevoke(const absl::StatusOr<deploy::Settings>& settings,
                                  const deploy::KeyList& listed) {
  memory_->stats().reload_refused.Set(1);
  absl::Status status = settings.ok() ? TryReload(*settings) : settings.status();
  if (status.ok()) return status;
  const std::string revoked = listed ? key_files_.RevokeUnlisted(*listed, *engine_) : "";
  const std::string changed =
      revoked.empty() ? "nothing has changed: "
                      : "nothing has changed but that the keys of " + revoked + " are revoked: ";
  return core::Fail(core::CodeOf(status),
                    changed + std::string(status.message()) + key_files_.Describe(engine_->keys()));
}

absl::Status Node::TryReload(const deploy::Settings& settings) {
  KeyFiles key_files(settings);
  absl::Status status = deploy::CheckReload(settings_, settings);
  if (status.ok()) status = engine_->Reload(FitToProcess(settings.core), settings.pools);
  if (!status.ok()) return status;
  key_files_ = std::move(key_files);
  memory_->stats().reload_refused.Set(0);
  pressure_->set_enabled(settings.heed_pressure);
  // The reload has happened, so it must not fail now.
  core::TryHeap([&] { WarnOfBudget(settings.core.budget, deploy::ReadMemoryLimit()); });
  return status;
}

void Node::WarnOfBudget(size_t budget, const deploy::MemoryLimit& limit) {
  if (budget > limit.bytes) logger_->Warn(limit.Judge(budget));
}

absl::Status Node::Listen() {
  if (!addresses_.empty())
    return core::Fail(NEAP_INVALID_ARGUMENT,
                      "the node listens already; call neap_node_listen() once");
  const auto stop = [](Node* node) {
    if (node->member_) node->member_->TakeNoMore();
    node->engine_->StopListening();
  };
  // GCC 12 takes an absl::Cleanup here for uninitialised, when it builds for ThreadSanitizer.
  std::unique_ptr<Node, decltype(stop)> undo(this, stop);
  auto addresses = member_ ? member_->Listen(*engine_) : ListenAlone();
  if (!addresses.ok()) return addresses.status();
  if (absl::Status status = ServeMetrics(); !status.ok()) return status;
  addresses_ = *std::move(addresses);
  std::ignore = undo.release();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Node::ListenAlone() {
  const absl::StatusOr<std::vector<core::Address>> bound = engine_->Listen(settings_.listen);
  if (!bound.ok()) return bound.status();
  std::vector<std::string> addresses;
  for (const core::Address& address : *bound) addresses.push_back(address.ToString());
  return addresses;
}

absl::Status Node::Bind(uint16_t& port, const neap_port_options& options) {
  if (!calls_ && core::calls::Calls::IsFor(options)) {
    calls_ = std::make_unique<core::calls::Calls>(
        *engine_, [loop = loop_.get()] { loop->Wake(); }, this);
  }
  return AtTop([&](auto& top) { return top.Bind(port, options); });
}

void Node::Close(Duration timeout) {
  if (member_) member_->TakeNoMore();
  AtTop([&](auto& top) { top.Close(timeout); });
}

void Node::LogMistake() {
  if (const char* line = mistake_.exchange(nullptr)) core::TryHeap([&] { logger_->Warn(line); });
}

neap_status Node::StartThread(uint16_t peer_port) {
  if (thread_) return NEAP_WRONG_MODE;
  if (engine_->closed()) return NEAP_CLOSED;
  if (peer_port != NEAP_PING_PORT && !engine_->IsBound(peer_port)) return NEAP_NOT_BOUND;
  auto thread = std::make_unique<ProgressThread>(*this, peer_port);
  if (const neap_status status = thread->Start()) return status;
  thread_ = std::move(thread);
  return NEAP_OK;
}

std::span<const neap_event> Node::Poll(Duration timeout) {
  if (mistake_.load(std::memory_order_relaxed) != nullptr) [[unlikely]]
    LogMistake();
  core::Pass& pass = engine_->pass();
  loop_->set_spinning(timeout == Duration::zero() && fd_state_ == FdState::kUnused);
  pass.Begin(loop_->spinning());
  const Time deadline = core::After(pass.now(), timeout);
  for (;;) {
    Duration wait{};
    if (pass.now() < deadline && pass.events().empty() && !woken_.load(std::memory_order_relaxed) &&
        pass.Arm()) {
      const Time until = std::min(deadline, pass.NextTimer());
      wait = until == kNever ? core::kForever : std::max(until, pass.now()) - pass.now();
    }
    bool interrupted = loop_->Wait(wait, /*all=*/pass.catching_up());
    if (wait != Duration::zero()) pass.UpdateTime();
    // Only a full pass frees what the transports take from their descriptors.
    if (loop_->found_input()) pass.StopSpinning();
    loop_->Dispatch();
    pass.End();
    pressure_->Tend(pass.now(), fd_state_ != FdState::kUnused && pass.events().empty());
    if (woken_.load(std::memory_order_relaxed)) interrupted = woken_.exchange(false);
    if (interrupted || !pass.events().empty() || pass.now() >= deadline) break;
    pass.Begin(/*spinning=*/false);
  }
  if (fd_is_watched()) {
    // After input with events, raising it is the cheapest way to a new edge, and replies need it
    // anyway.
    UpdateFd(/*raise=*/loop_->found_input() && !pass.events().empty());
  }
  return pass.events();
}

void Node::Flush() {
  if (calls_) calls_->server().Collect();
  engine_->pass().Flush();
  engine_->pass().Stir();
  if (!fd_is_watched()) return;
  if (fd_state_ == FdState::kRaised) loop_->ClearWake();
  UpdateFd();
}

void Node::Wake() {
  woken_.store(true);
  loop_->Wake();
}

int Node::Fd() {
  if (fd_state_ == FdState::kUnused) {
    if (!loop_->SetAlarm(kNever).ok()) return -1;
    engine_->pass().StopSpinning();
    UpdateFd();
  }
  return loop_->fd();
}

void Node::NoteChangeSlowly() {
  if (thread_ && thread_->LeavesFlushToCaller()) {
    engine_->pass().Flush();
  } else if (fd_state_ == FdState::kQuiet) {
    UpdateFd();
  }
}

void Node::UpdateFd(bool raise) {
  if (!raise && TryRest()) return;
  fd_state_ = FdState::kRaised;
  loop_->Wake();
}

bool Node::TryRest() {
  if (woken_.load() || !engine_->pass().Arm()) return false;
  fd_state_ = FdState::kQuiet;
  loop_->SetAlarm(engine_->pass().NextTimer()).IgnoreError();  // Only the first can fail.
  return true;
}

}  // namespace neap::api
