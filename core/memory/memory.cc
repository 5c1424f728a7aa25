#include "core/memory/memory.h"

#include "absl/strings/str_format.h"

namespace neap::core {
namespace {

// Enough for the rings at their minimum depth, and for the state of the first few hundred peers.
constexpr size_t kLinkReserve = 2 * kMiB;
// Messages leave this share of the budget free, so that new peers get in when it is full.
constexpr size_t kHeadroomDivisor = 32;
// Pools leave this share unmapped, for the indexes and bookkeeping that grow with them.
constexpr size_t kMarginDivisor = 32;
// Huge pages are used only if one is no more than this share of the budget.
constexpr size_t kHugeDivisor = 64;

// Marks for `released_`. No body lies at these addresses.
// NOLINTBEGIN(performance-no-int-to-ptr)
Body* Armed() { return reinterpret_cast<Body*>(uintptr_t{1}); }
Body* Orphaned() { return reinterpret_cast<Body*>(uintptr_t{2}); }
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

Memory::Memory(Parts parts)
    : parts_(std::move(parts)),
      pools_(budget_, link_account_, *parts_.mapper, *parts_.clock, stats_) {}

absl::StatusOr<Memory::Owner> Memory::Create(const Config& config, Parts parts) {
  Owner memory(new Memory(std::move(parts)));
  if (absl::Status status = memory->fork_mark_.Set(); !status.ok()) return status;
  // A plugin may map its minimum as it starts, before the reserves can be worked out.
  memory->budget_.SetLimit(config.budget, config.budget / kHeadroomDivisor,
                           config.budget / kMarginDivisor);
  const size_t huge = memory->parts_.huge_page_size;
  if (absl::Status status = memory->pools_.Open(memory->factory(), memory->parts_.records,
                                                config.budget / kHugeDivisor >= huge ? huge : 0);
      !status.ok()) {
    return status;
  }

  const size_t default_port = ReserveFor(config.max_message_size);
  if (absl::Status status =
          memory->SetLimits(config, ReserveFor(NEAP_MAX_PING) + default_port, "one port");
      !status.ok()) {
    return status;
  }
  return memory;
}

absl::Status Memory::SetLimits(const Config& config, size_t port_reserves, const char* ports) {
  const size_t slack = pools_.pages().unit_size() + 2 * PoolSet::kStateUnit;
  const size_t send_reserve = ReserveFor(config.max_message_size);
  const size_t claims = slack + kLinkReserve + send_reserve + port_reserves;
  const auto usable = [](size_t budget) {
    return budget - budget / kHeadroomDivisor - budget / kMarginDivisor;
  };
  size_t least = RoundUp(claims, 64 * kKiB);
  while (usable(least) < claims) least += 64 * kKiB;
  const std::string budget = config.budget < kMiB ? absl::StrFormat("%d bytes", config.budget)
                                                  : absl::StrFormat("%d KiB", config.budget / kKiB);
  if (config.budget < least) {
    return Fail(NEAP_BUDGET_TOO_SMALL,
                absl::StrFormat("a budget of %s does not cover the reserves for links, sending "
                                "and %s, with messages of up to %d KiB; raise memory.budget "
                                "to at least %dKiB, or lower limits.message_size",
                                budget, ports, config.max_message_size / kKiB, least / kKiB));
  }
  // A region that can never be mapped would be asked for in vain by every large message.
  if (pools_.chunks().max_size() > usable(config.budget)) {
    return Fail(NEAP_BUDGET_TOO_SMALL,
                absl::StrFormat("a budget of %s has no room for a region of %d KiB; raise "
                                "memory.budget, or lower that size in allocators.chunks",
                                budget, pools_.chunks().max_size() / kKiB));
  }
  budget_.set_slack(slack);
  budget_.SetReserve(link_account_, kLinkReserve);
  budget_.SetReserve(send_account_, send_reserve);
  budget_.SetLimit(config.budget, config.budget / kHeadroomDivisor, config.budget / kMarginDivisor);
  stats_.budget_bytes.Set(config.budget);
  return absl::OkStatus();
}

absl::Status Memory::Reload(const Config& config, size_t port_reserves,
                            std::shared_ptr<const PoolFactory> factory) {
  if (absl::Status status = SetLimits(config, port_reserves, "the bound ports"); !status.ok()) {
    return status;
  }
  parts_.factory = std::move(factory);
  pools_.Retune(*parts_.factory);
  return absl::OkStatus();
}

size_t Memory::ReserveFor(size_t max_message_size) {
  // The two pages are for the send queue. The floor lets a batch of small messages in.
  return std::max(BodyStore::Cost(NEAP_MAX_HEADER, max_message_size) + 2 * kPageSize, 256 * kKiB);
}

void Memory::Retire(std::unique_ptr<PortAccount> account) {
  budget_.SetReserve(*account, 0);
  if (account->used != 0) account.release()->orphaned = true;
}

void Memory::Release(Body* body) {
  Memory* memory = body->memory;
  // The lock may have been held at the fork, and the waker would wake the parent.
  if (memory->inherited()) return;
  std::atomic<Body*>& stack = memory->released_;
  Body* top = stack.load(std::memory_order_relaxed);
  while (top != Armed() && top != Orphaned()) {
    body->next = top;
    if (stack.compare_exchange_weak(top, body, std::memory_order_release,
                                    std::memory_order_relaxed)) {
      return;
    }
  }

  // The lock comes before the push: once the body is pushed, nothing else keeps `memory` alive.
  std::unique_lock lock(memory->mutex_);
  top = stack.load(std::memory_order_relaxed);
  if (top != Orphaned()) {
    do {
      body->next = top == Armed() ? nullptr : top;
    } while (!stack.compare_exchange_weak(top, body, std::memory_order_release,
                                          std::memory_order_relaxed));
    if (memory->waker_) memory->waker_();
    return;
  }
  memory->bodies_.Unref(body);
  const bool last = --memory->kept_count_ == 0;
  lock.unlock();
  if (last) delete memory;
}

void Memory::FreeReleased(Body* stack) {
  while (stack != nullptr && stack != Armed()) {
    --kept_count_;
    bodies_.Unref(std::exchange(stack, stack->next));
  }
}

bool Memory::ArmRelease() {
  Body* top = nullptr;
  return released_.compare_exchange_strong(top, Armed(), std::memory_order_relaxed) ||
         top == Armed();
}

void Memory::set_waker(std::function<void()> waker) {
  const std::lock_guard lock(mutex_);
  waker_ = std::move(waker);
}

void Memory::Orphan() {
  std::unique_lock lock(mutex_);
  waker_ = nullptr;
  buffers_.ReleaseAll();
  peer_buffers_.ReleaseAll();
  FreeReleased(released_.exchange(Orphaned(), std::memory_order_acquire));
  const bool last = kept_count_ == 0;
  if (!last) pools_.ReleaseCached();
  lock.unlock();
  if (last) delete this;
}

Time Memory::Maintain(Time now) {
  const Time next = pools_.Maintain(now);
  budget_.ForgetChanges();
  return next;
}

}  // namespace neap::core
