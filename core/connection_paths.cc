// How a connection changes its path: the dialler's promotion of a trial link, the trial links that
// the listener holds for it, and what both ends report.
#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "core/connection.h"

namespace neap::core {

// False if that has cost the link.
bool Connection::LearnPaths(const Hello& theirs) {
  const std::vector<Route> routes = ListRoutes(context_, address_, channel_->kind(), theirs);
  if (routes.size() == 1) return true;
  pathfinder_ = Pathfinder::Create(context_, *this, routes, *channel_);
  if (!pathfinder_) DropLinkForMemory("a peer's paths");
  return pathfinder_ != nullptr;
}

bool Connection::Promote(std::unique_ptr<Channel>& trial, bool failback) {
  if (phase_ == Phase::kLeaving || !trial->SendPromotion(identity_.generation + 1, failback)) {
    return false;
  }
  TakeOver(std::move(trial), identity_.generation + 1, failback);
  return true;
}

void Connection::OnPromoted(Channel& trial, uint64_t generation, bool failback) {
  if (generation <= identity_.generation) return trial.Drop("a later link has replaced this one");
  trial.hook.Unlink();
  TakeOver(std::unique_ptr<Channel>(&trial), generation, failback);
}

void Connection::TakeOver(std::unique_ptr<Channel> trial, uint64_t generation, bool failback) {
  trial->EndTrial();
  Adopt(std::move(trial), generation);
  failing_back_ = failback;
  StartLink();
}

// A dialler needs one for each path. Beyond that the oldest is likely one that it has given up.
void Connection::HoldTrial(std::unique_ptr<Channel> trial) {
  const size_t paths = std::popcount(context_.listening) * (1 + context_.advertised.size());
  size_t held = 0;
  for (auto each = held_trials_.begin(); each != held_trials_.end(); ++each) ++held;
  if (held != 0 && held >= paths) held_trials_.front()->Drop({});
  Schedule(trial->handshake_deadline());
  held_trials_.PushBack(trial.release()->hook);
}

void Connection::OnTrialLost(Channel& trial, const std::string& cause) {
  if (dialler_) return pathfinder_->OnLost(trial, cause);
  trial.hook.Unlink();
  Channel::Discard(std::unique_ptr<Channel>(&trial));
}

Time Connection::WatchPaths() {
  if (pathfinder_) return pathfinder_->Run();
  Time next = kNever;
  for (Channel& trial : held_trials_) {
    if (context_.now >= trial.handshake_deadline()) {
      trial.Drop({});
    } else {
      next = std::min(next, trial.handshake_deadline());
    }
  }
  return next;
}

void Connection::DropAllLinks() {
  Channel::Discard(std::move(channel_));
  pathfinder_.reset();
  while (Channel* trial = held_trials_.front()) trial->Drop({});
}

// The frame that has brought the link up has left room in the batch.
void Connection::ReportMove() {
  (failing_back_ ? context_.stats.failbacks : context_.stats.failovers).Add();
  const std::string text =
      absl::StrCat(failing_back_ ? "failed back" : "failed over", " from ",
                   context_.NameOf(path_.kind), " ", address_.ToString(), " to ",
                   context_.NameOf(channel_->kind()), " ", channel_->address().ToString());
  const std::string line =
      absl::StrCat("connection ", name_.empty() ? "" : "with " + name_ + " ", text);
  failing_back_ ? context_.log.Info(line) : context_.log.Warn(line);
  std::byte* details = context_.batch.AddScratch(text.size() + 1);
  std::memcpy(details, text.c_str(), text.size() + 1);
  context_.batch.Add({.type = NEAP_EVENT_PEER_MOVED,
                      .peer = peer_,
                      .header_size = static_cast<uint32_t>(text.size()),
                      .header = details});
}

}  // namespace neap::core
