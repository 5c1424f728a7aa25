#include "api/group.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "api/node.h"
#include "api/quiet_thread.h"
#include "core/base/try_heap.h"

namespace neap::api {
namespace {

// A link takes up to a millisecond to set up, and a poll has to stay short.
constexpr int kNewcomersPerPass = 8;
constexpr size_t kMostOrigins = 4096;
// Twice the longest pause between redials.
constexpr core::Duration kHintTime = core::kSecond;
constexpr size_t kMostLines = 16;

std::string KeyOf(const core::Origin& origin) {
  return absl::StrCat(static_cast<int>(origin.kind), " ", origin.address.WithPort(0).ToString(),
                      " ", origin.process);
}

}  // namespace

Group::Group() = default;

absl::StatusOr<std::shared_ptr<Group>> Group::Open(const deploy::Settings& settings) {
  std::shared_ptr<Group> group(new Group);
  const auto log = [](void* self, int level, const char* line) {
    static_cast<Group*>(self)->Log(level, line);
  };
  absl::StatusOr<std::unique_ptr<Node>> door =
      Node::Open(settings, {.context = group.get(), .log = log});
  if (!door.ok()) return door.status();
  group->door_ = *std::move(door);
  core::Engine& engine = group->door_->engine();
  const auto bound = engine.ListenFor(settings.listen, *group);
  if (!bound.ok()) return bound.status();
  for (const core::Address& address : *bound) group->addresses_.push_back(address.ToString());
  group->incarnation_ = core::RandomId(engine.insides().random);
  try {
    group->thread_ = StartQuietThread("neap-group", [self = group.get()] { self->Run(); });
  } catch (const std::system_error& error) {
    return core::Fail(NEAP_SYSTEM_ERROR,
                      absl::StrCat("cannot start a thread: ", error.what(), "; see ulimit -u"));
  }
  return group;
}

Group::~Group() {
  if (!thread_.joinable()) return;
  stop_ = true;
  door_->Wake();
  thread_.join();
}

bool Group::inherited() const { return door_->inherited(); }

void Group::CloseInherited() { door_->loop().CloseInherited(); }

void Group::Run() {
  const core::Clock& clock = door_->memory().clock();
  while (!stop_) {
    const core::Time now = clock.Now();
    while (!undecided_.empty() && undecided_.front().deadline() <= now) undecided_.pop_front();
    core::TryHeap([&] {
      door_->Poll(undecided_.empty() ? core::kForever : undecided_.front().deadline() - now);
    });
  }
}

// A peer that is dropped for lack of memory dials again.
void Group::Sort(std::unique_ptr<core::Newcomer> newcomer) {
  core::TryHeap([&] {
    if (const std::optional<uint64_t> id = newcomer->PeekDiallerId())
      return PassOn(std::move(newcomer), *id);
    // As with a node's pending links, the oldest makes way, so that silent sockets shut nobody out.
    const core::Env& env = door_->engine().insides().env;
    if (undecided_.size() >= env.config.max_pending_links) undecided_.pop_front();
    const auto place = undecided_.emplace(undecided_.end(), *this, std::move(newcomer),
                                          core::After(env.now, env.config.link_timeout));
    if (!place->Watch(place)) undecided_.erase(place);
    // The poll has to start again, with this deadline.
    if (undecided_.size() == 1) door_->Wake();
  });
}

// By edges, since what is peeked at stays readable.
bool Group::Undecided::Watch(std::list<Undecided>::iterator place) {
  place_ = place;
  return group_.door_->loop().Add(newcomer_->fd(), EPOLLIN | EPOLLRDHUP | EPOLLET, *this).ok();
}

std::unique_ptr<core::Newcomer> Group::Undecided::Unwatch() {
  if (newcomer_) group_.door_->loop().Remove(newcomer_->fd(), *this);
  return std::move(newcomer_);
}

void Group::Undecided::OnReady(uint32_t events) {
  bool waits = false;
  core::TryHeap([&] {
    const std::optional<uint64_t> id = newcomer_->PeekDiallerId();
    waits = !id && (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) == 0;
    if (!waits) group_.PassOn(Unwatch(), id.value_or(0));
  });
  if (!waits) group_.undecided_.erase(place_);
}

void Group::PassOn(std::unique_ptr<core::Newcomer> newcomer, uint64_t dialler_id) {
  const size_t most = door_->engine().insides().env.config.max_pending_links;
  const std::scoped_lock lock(mutex_);
  Member* member = Choose(newcomer->origin(), dialler_id);
  if (member == nullptr) return;
  // The inboxes share one allowance of descriptors, since a node may have stopped polling.
  if (member->inbox_.size() > most / std::max<size_t>(taking_.size(), 1))
    member->inbox_.pop_front();
  member->inbox_.push_back(std::move(newcomer));
  member->Ring();
}

// Null if nobody would take it.
Group::Member* Group::Choose(const core::Origin& origin, uint64_t dialler_id) {
  if (dialler_id != 0) {
    if (const auto found = owners_.find(dialler_id); found != owners_.end()) return found->second;
    return taking_.empty() ? nullptr : taking_[turn_++ % taking_.size()];
  }
  Hint& hint = HintFor(origin);
  const auto owner = owners_.find(hint.awaited);
  if (owner != owners_.end()) return owner->second;
  if (std::ranges::count(taking_, hint.member) == 0)
    hint.member = taking_.empty() ? nullptr : taking_[turn_++ % taking_.size()];
  return hint.member;
}

Group::Hint& Group::HintFor(const core::Origin& origin) {
  if (by_origin_.size() >= kMostOrigins) by_origin_.clear();
  return by_origin_[KeyOf(origin)];
}

// The door has no log of its own, and an application's callback may run only on its node's owner.
void Group::Log(int level, const char* line) {
  if (level < NEAP_LOG_WARNING) return;
  const std::scoped_lock lock(mutex_);
  if (lines_.size() < kMostLines) lines_.emplace_back(line);
  if (!taking_.empty()) taking_.front()->Ring();
}

Group::Member::~Member() {
  TakeNoMore();
  if (bell_.valid()) loop_.Remove(bell_.get(), *this);
  const std::scoped_lock lock(group_->mutex_);
  absl::erase_if(group_->owners_, [this](const auto& entry) { return entry.second == this; });
}

absl::StatusOr<std::vector<std::string>> Group::Member::Listen(core::Engine& engine) {
  if (absl::Status status = engine.ListenThrough(group_->door_->engine()); !status.ok())
    return status;
  if (!bell_.valid()) {
    transports::Descriptor bell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!bell.valid()) return transports::SystemError("create an eventfd", errno);
    if (absl::Status status = loop_.Add(bell.get(), EPOLLIN, *this); !status.ok()) return status;
    bell_ = std::move(bell);
  }
  engine_ = &engine;
  std::vector<std::string> addresses = group_->addresses_;
  const std::scoped_lock lock(group_->mutex_);
  group_->taking_.push_back(this);
  if (!group_->lines_.empty()) Ring();
  return addresses;
}

void Group::Member::TakeNoMore() {
  const std::scoped_lock lock(group_->mutex_);
  std::erase(group_->taking_, this);
}

bool Group::Member::Claim(uint64_t dialler_id, const core::Origin& origin) {
  const core::Time now = transports::SystemClock().Now();
  const std::scoped_lock lock(group_->mutex_);
  Member* owner = group_->owners_.try_emplace(dialler_id, this).first->second;
  if (owner == this && group_->by_origin_.empty()) return true;
  if (owner != this) {
    Hint& hint = group_->HintFor(origin);
    if (hint.awaited == 0 || now >= hint.until) hint = {owner, dialler_id, now + kHintTime};
    return false;
  }
  const auto found = group_->by_origin_.find(KeyOf(origin));
  if (found != group_->by_origin_.end() && found->second.awaited == dialler_id)
    found->second.awaited = 0;
  return true;
}

void Group::Member::Release(uint64_t dialler_id) {
  const std::scoped_lock lock(group_->mutex_);
  const auto found = group_->owners_.find(dialler_id);
  if (found != group_->owners_.end() && found->second == this) group_->owners_.erase(found);
}

void Group::Member::Ring() const { eventfd_write(bell_.get(), 1); }

void Group::Member::OnReady(uint32_t /*events*/) {
  for (int count = 0; count < kNewcomersPerPass; ++count) {
    std::unique_lock lock(group_->mutex_);
    const auto lines = std::exchange(group_->lines_, {});
    std::unique_ptr<core::Newcomer> next;
    if (inbox_.empty()) {
      eventfd_t rings = 0;
      eventfd_read(bell_.get(), &rings);
    } else {
      next = std::move(inbox_.front());
      inbox_.pop_front();
    }
    lock.unlock();
    const bool last = !next;
    core::TryHeap([&] {
      for (const std::string& line : lines) logger_.Warn(line);
      if (next) engine_->Adopt(std::move(next));
    });
    if (last) return;
  }
}

}  // namespace neap::api
