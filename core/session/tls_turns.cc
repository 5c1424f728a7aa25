#include "core/session/tls_turns.h"

#include <algorithm>
#include <utility>

#include "core/session/channel.h"
#include "core/wire/tls_session.h"

namespace neap::core {
namespace {

constexpr int kStepsPerPass = 2;
constexpr Duration kAbsencePerStep = 2 * kMillisecond;
constexpr int kMostExtraSteps = 64;
// The open handshakes of each side may hold this share of the budget, within these numbers.
constexpr size_t kOpenDivisor = 16;
constexpr size_t kLeastOpen = 4;
constexpr size_t kMostOpen = 256;
// The heap may keep the pages that they have used. So a listener opens more than a few only once it
// has waited this long for a dialler, as it does on a long path.
constexpr size_t kFewOpen = 8;
constexpr Duration kLongWait = 25 * kMillisecond;
// A dialler may be quiet for this share of timeouts.link while others wait for its place.
constexpr int kQuietDivisor = 8;

size_t MostOpen(const Config& config) {
  return std::clamp(config.budget / kOpenDivisor / TlsSession::kHeapBytes, kLeastOpen, kMostOpen);
}

}  // namespace

TlsTurns::Side& TlsTurns::SideOf(const Channel& channel) {
  return channel.dialled() ? diallers_ : listeners_;
}

void TlsTurns::Update(Channel& channel) {
  if (!channel.handshaking()) return;
  if (channel.handshake_.step() == Handshake::Step::kDone) return Remove(channel);
  if (!channel.tls_open_) {
    if (channel.handshake_.wants_turn()) SideOf(channel).waiting.PushBack(channel.hook_);
  } else if (channel.handshake_.wants_turn()) {
    channel.hook_.Unlink();
    ready_.PushBack(channel.hook_);
  } else if (!channel.dialled()) {
    quiet_.PushBack(channel.hook_);
  }
}

void TlsTurns::Remove(Channel& channel) {
  channel.hook_.Unlink();
  if (std::exchange(channel.tls_open_, false)) --SideOf(channel).open;
}

void TlsTurns::AllowFor(Duration absence) {
  extra_steps_ = static_cast<int>(std::min<int64_t>(absence / kAbsencePerStep, kMostExtraSteps));
}

bool TlsTurns::MayBegin(const Side& side) const {
  return !side.waiting.empty() && side.open < MostOpen(env_.config) &&
         (&side == &diallers_ || side.open < kFewOpen || env_.now >= NextPlace());
}

// When a listener's next handshake may begin although none has ended: beside the others, or at the
// limit in the place of one.
Time TlsTurns::NextPlace() const {
  if (listeners_.waiting.empty() || quiet_.empty()) return kNever;
  const Duration patience = env_.config.link_timeout / kQuietDivisor;
  return After(quiet_.front()->unanswered_since_,
               listeners_.open < MostOpen(env_.config) ? std::min(kLongWait, patience) : patience);
}

Time TlsTurns::NextTurn() const {
  return !ready_.empty() || MayBegin(diallers_) || MayBegin(listeners_) ? env_.now : NextPlace();
}

Channel* TlsTurns::PopNext() {
  if (!ready_.empty()) return ready_.PopFront();
  if (!MayBegin(listeners_) && env_.now >= NextPlace()) {
    env_.stats.handshakes_displaced.Add();
    quiet_.front()->Close(LinkFault::kNone, "its handshake has made way for another");
  }
  diallers_first_ = !diallers_first_;
  Side& side =
      MayBegin(diallers_) && (diallers_first_ || !MayBegin(listeners_)) ? diallers_ : listeners_;
  if (!MayBegin(side)) return nullptr;
  Channel* channel = side.waiting.PopFront();
  channel->tls_open_ = true;
  ++side.open;
  return channel;
}

void TlsTurns::Run() {
  for (int steps = kStepsPerPass + std::exchange(extra_steps_, 0); steps != 0; --steps) {
    Channel* channel = PopNext();
    if (channel == nullptr) return;
    channel->Guard([&] { channel->owner_->OnLinkFrame(*channel, Channel::kTurn, {}); });
  }
}

}  // namespace neap::core
