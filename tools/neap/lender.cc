#include "tools/neap/lender.h"

#include <bit>

namespace neap::perf {
namespace {

// How long other traffic may keep the budget full before a client is turned away.
constexpr Duration kShortageTimeout = std::chrono::seconds(5);

// A buffer is a power of two, and at least a page.
uint64_t BufferCost(uint64_t size) { return std::bit_ceil(std::max<uint64_t>(size, 4096)); }

}  // namespace

void Lender::Ask(Peer peer, const Control& request) {
  TakeBack(peer);
  waiting_.push_back({peer, request});
}

void Lender::TakeBack(Peer peer) {
  if (const auto loan = loans_.extract(peer)) {
    lent_ -= BufferCost(loan.mapped().slots.bytes().size());
  } else {
    std::erase_if(waiting_, [peer](const Waiter& waiter) { return waiter.peer == peer; });
  }
}

std::vector<Lender::Answer> Lender::Lend() {
  std::vector<Answer> answers;
  for (; !waiting_.empty(); waiting_.pop_front()) {
    std::optional<Answer> answer = Serve(waiting_.front());
    if (!answer) break;
    answers.push_back(std::move(*answer));
  }
  return answers;
}

// Nothing if the client has to go on waiting.
std::optional<Lender::Answer> Lender::Serve(Waiter& waiter) {
  const Control& request = waiter.request;
  const auto refuse = [&](const std::string& why) {
    return Answer{waiter.peer, Control::Type::kRefused, why};
  };
  const uint64_t limit = node_.stats().memory_budget_bytes / 4;  // A reload may change it.
  if (request.size == 0 || request.size > limit) {
    return refuse("it exposes 1 to " + std::to_string(limit) +
                  " bytes, a quarter of its memory.budget; raise that, or lower --size");
  }
  const uint64_t size = Slots::BytesFor(request.size, request.verify != 0);
  if (lent_ != 0 && lent_ + BufferCost(size) > limit) return {};

  Result<Buffer> buffer = node_.Allocate(size);
  if (!buffer.ok()) {
    if (lent_ != 0) return {};
    if (!waiter.give_up_at) waiter.give_up_at = cli::Clock::now() + kShortageTimeout;
    if (cli::Clock::now() < *waiter.give_up_at) return {};
    return refuse("it has no room for " + std::to_string(size) +
                  " bytes; raise its memory.budget, or lower --size");
  }
  Loan loan{request, Slots(std::move(buffer).value(), request.size)};
  const bool read = request.mode == Mode::kRead;
  for (uint64_t i = 0; read && i < loan.slots.count(); ++i) Fill(loan, request.position + i);

  Result<Cookie> cookie =
      node_.Expose(waiter.peer, loan.slots.bytes(), {.read = read, .write = !read});
  if (!cookie.ok()) return refuse(std::string("it cannot expose memory: ") + cookie.error().what());
  lent_ += BufferCost(size);
  loans_.emplace(waiter.peer, std::move(loan));
  const auto& bytes = cookie.value().bytes;
  return Answer{waiter.peer, Control::Type::kLent, {std::begin(bytes), std::end(bytes)}};
}

void Lender::Fill(const Loan& loan, uint64_t number) const {
  pattern_.Fill(Stamp::Of(loan.request.seed, number), loan.slots.At(number));
}

std::optional<uint64_t> Lender::Check(const Event& attached, Verifier& verifier) {
  const auto found = loans_.find(attached.peer());
  const std::optional<Stamp> stamp = Stamp::In(attached.header());
  if (found == loans_.end() || !stamp) {
    verifier.Check(attached.header(), {});
    return {};
  }
  const Loan& loan = found->second;
  const std::span<std::byte> slot = loan.slots.At(stamp->number);
  const Segment bytes{slot.data(), slot.size()};
  // After a read, this shows that the slot held the right bytes, and that they were left alone.
  verifier.Check(attached.header(), {&bytes, 1});
  if (loan.request.mode == Mode::kRead) Fill(loan, stamp->number + loan.slots.count());
  return stamp->number;
}

}  // namespace neap::perf
