#include "core/memory/body_store.h"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <utility>

#include "core/base/try_heap.h"

namespace neap::core {
namespace {

// Below this, pages waste less than chunks and are as quick.
constexpr size_t kMinChunk = 32 * kKiB;

constexpr size_t ShellSize(size_t header_size, size_t segment_count) {
  return sizeof(Body) + segment_count * sizeof(Segment) + header_size;
}

constexpr bool TableFits(size_t header_size, size_t segment_count) {
  return ShellSize(header_size, segment_count) <= Slab::kMaxSize;
}

constexpr bool PayloadFits(size_t header_size, size_t payload_size) {
  return ShellSize(header_size, 1) + payload_size <= Slab::kMaxSize;
}

constexpr size_t MappedTableSize(size_t segment_count) {
  return RoundUp(segment_count * sizeof(Segment), kPageSize);
}

// A body that grows starts with as long a table as fits its shell.
constexpr size_t kFirstTableCount =
    (Slab::kMaxSize - ShellSize(NEAP_MAX_HEADER, 0)) / sizeof(Segment);

// Beyond that the table doubles, up to the worst case for which the body is charged.
size_t GrownTableSize(const Body& body, size_t segment_count) {
  return MappedTableSize(
      std::min(std::bit_ceil(segment_count), RoundUp(body.size(), kPageSize) / kPageSize));
}

bool HasOwnTable(const Body& body) {
  return body.event.payload != reinterpret_cast<const Segment*>(&body + 1);
}

// Such a body has one more place in its table, which holds these.
TakenPages::Neighbours* NeighboursOf(const Body& body) {
  static_assert(sizeof(TakenPages::Neighbours) == sizeof(Segment));
  return reinterpret_cast<TakenPages::Neighbours*>(
      const_cast<Segment*>(body.event.payload + body.event.segment_count));
}
size_t TakenShellCost(const Body& body) {
  return Slab::Cost(ShellSize(body.event.header_size, body.event.segment_count + 1));
}

Account& WholeOf(Account& account) { return account.whole != nullptr ? *account.whole : account; }
Lifetime LifetimeOf(Account& account) {
  return WholeOf(account).of_port ? Lifetime::kKept : Lifetime::kPassing;
}

}  // namespace

size_t BodyStore::BorrowedCost(size_t header_size, size_t segment_count) {
  return TableFits(header_size, segment_count) ? Slab::Cost(ShellSize(header_size, segment_count))
                                               : kPageSize + MappedTableSize(segment_count);
}

size_t BodyStore::Cost(size_t header_size, size_t payload_size) {
  if (PayloadFits(header_size, payload_size)) {
    return Slab::Cost(ShellSize(header_size, 1) + payload_size);
  }
  // The table is charged for the worst case, in which no chunk can be had.
  const size_t rounded = RoundUp(payload_size, kPageSize);
  return rounded + BorrowedCost(header_size, rounded / kPageSize);
}

Body* BodyStore::New(Account& account, size_t header_size, size_t payload_size) {
  Body* body = nullptr;
  if (PayloadFits(header_size, payload_size)) {
    const Segment segment{nullptr, payload_size};
    body = NewShell(account, header_size, {&segment, payload_size == 0 ? 0U : 1U}, payload_size);
  } else {
    scratch_.clear();
    if (TakePooled(payload_size, LifetimeOf(account)))
      body = NewShell(account, header_size, scratch_, 0);
    if (body == nullptr) {
      pools_.Free(scratch_, kNoFence, LifetimeOf(account));
      return nullptr;
    }
    body->storage = Body::Storage::kPooled;
  }
  return Charged(body, account, Cost(header_size, payload_size));
}

Body* BodyStore::NewUnfilled(Account& account, size_t header_size, size_t payload_size) {
  if (payload_size <= Body::kGrowthStep) return New(account, header_size, payload_size);
  if (!TryHeap([&] { scratch_.assign(kFirstTableCount, {}); })) return nullptr;
  Body* body = NewShell(account, header_size, scratch_, 0);
  if (body == nullptr) return nullptr;
  body->storage = Body::Storage::kGrown;
  body->event.segment_count = 0;
  body->event.payload_size = static_cast<uint32_t>(payload_size);
  return Charged(body, account, Cost(header_size, payload_size));
}

bool BodyStore::GrowSlowly(Body& body, size_t size) {
  const Lifetime lifetime = LifetimeOf(*body.account);
  for (neap_event& event = body.event; size > body.size() - body.missing(); ++body.steps_) {
    scratch_.clear();
    const bool taken = TakePooled(std::min(body.missing(), Body::kGrowthStep), lifetime);
    const size_t count = event.segment_count + scratch_.size();
    const size_t before = HasOwnTable(body) ? GrownTableSize(body, event.segment_count) : 0;
    const size_t after = count > kFirstTableCount ? GrownTableSize(body, count) : 0;
    auto* table = const_cast<Segment*>(event.payload);
    if (taken && after != before)
      table = reinterpret_cast<Segment*>(pools_.MapAlone(PoolKind::kPages, after));
    if (!taken || table == nullptr) {
      pools_.Free(scratch_, kNoFence, lifetime);
      return false;
    }
    if (after != before) {
      std::ranges::copy(body.segments(), table);
      if (before != 0) pools_.UnmapAlone(PoolKind::kPages, event.payload, before);
      event.payload = table;
    }
    std::ranges::copy(scratch_, table + event.segment_count);
    event.segment_count = static_cast<uint32_t>(count);
  }
  return true;
}

Body* BodyStore::NewBorrowed(Account& account, size_t header_size, Segments payload) {
  Body* body = NewShell(account, header_size, payload, 0);
  if (body == nullptr) return nullptr;
  body->storage = Body::Storage::kBorrowed;
  borrowed_bytes_ += body->size();
  return Charged(body, account, BorrowedCost(header_size, payload.size()));
}

Body* BodyStore::NewForBlock(Account& account, size_t header_size, const Block& block, size_t size,
                             size_t cost) {
  const std::array<Segment, 2> table{{{block.bytes.data(), size}, {}}};
  Body* body = NewShell(account, header_size, table, 0);
  if (body == nullptr) return nullptr;
  body->event.segment_count = 1;
  body->storage = Body::Storage::kBlock;
  return Charged(body, account, cost);
}

Body* BodyStore::TakeOver(PortAccount& account, size_t header_size, Segments payload) {
  const size_t size = SizeOf(payload);
  std::array<Segment, PoolSet::kMostTakenOver + 1> table;  // NOLINT(*-member-init)
  if (size <= kPageSize || payload.size() >= table.size()) return nullptr;
  *std::ranges::copy(payload, table.begin()).out = {};
  Body* body = NewShell(account, header_size, std::span(table).first(payload.size() + 1), 0);
  if (body == nullptr) return nullptr;
  --body->event.segment_count;
  const size_t taken =
      taken_.Take(payload, &account, *new (NeighboursOf(*body)) TakenPages::Neighbours);
  if (taken == 0) {
    Slab::Free(body);
    return nullptr;
  }
  body->storage = Body::Storage::kTaken;
  const size_t cost = Cost(header_size, size);
  account.OnTakenOver(taken + TakenShellCost(*body), cost);
  return Charged(body, account, cost);
}

Body* BodyStore::Charged(Body* body, Account& account, size_t cost) {
  if (body == nullptr) return nullptr;
  body->account = &account;
  body->cost = static_cast<uint32_t>(cost);
  budget_.Charge(account, cost);
  Settle(account);
  return body;
}

void BodyStore::Settle(Account& account) {
  if (account.of_port) return static_cast<PortAccount&>(account).Settle(budget_);
  budget_.ChangeWaste(std::exchange(waste_, slab_.waste()), slab_.waste());
}

// With an `inline_size`, the one segment is pointed at that many bytes behind the header.
Body* BodyStore::NewShell(Account& account, size_t header_size, Segments payload,
                          size_t inline_size) {
  const size_t inline_count = TableFits(header_size, payload.size()) ? payload.size() : 0;
  Slab& slab = account.of_port ? static_cast<PortAccount&>(account).slab() : slab_;
  void* slot = slab.Allocate(ShellSize(header_size, inline_count) + inline_size);
  if (slot == nullptr) return nullptr;
  Body* body = new (slot) Body;
  body->memory = &owner_;
  auto* table = reinterpret_cast<Segment*>(body + 1);
  auto* header = reinterpret_cast<std::byte*>(table + inline_count);

  if (inline_count != payload.size()) {
    table = reinterpret_cast<Segment*>(
        pools_.MapAlone(PoolKind::kPages, MappedTableSize(payload.size())));
    if (table == nullptr) {
      Slab::Free(slot);
      return nullptr;
    }
  }
  size_t size = 0;
  for (size_t index = 0; index < payload.size(); ++index) {
    table[index] = payload[index];
    size += payload[index].size;
  }
  if (inline_size != 0) table->data = header + header_size;

  // Field by field: zeroing it first would take a string instruction, and as long as all the rest.
  neap_event& event = body->event;
  event.type = NEAP_EVENT_MESSAGE;
  event.outcome = event.port = event.remote_port = 0;
  event.cause = NEAP_OK;
  event.peer = event.tag = 0;
  event.header_size = static_cast<uint32_t>(header_size);
  event.header = header;
  event.payload = table;
  event.segment_count = static_cast<uint32_t>(payload.size());
  event.payload_size = static_cast<uint32_t>(size);
  event.internal = body;
  return body;
}

// Takes chunks of falling powers of two, so that only the rest of the last page is lost to
// rounding. Pages stand in where no chunk can be had, so any memory that the accounts call free can
// serve.
bool BodyStore::TakePooled(size_t size, Lifetime lifetime) {
  const size_t rounded = RoundUp(size, kPageSize);
  // Nothing may throw once memory has been taken.
  if (!TryHeap([&] { scratch_.reserve(rounded / kPageSize); })) return false;
  size_t left = rounded;
  while (left >= kMinChunk && pools_.chunks().max_size() >= kMinChunk) {
    const size_t chunk = std::min(std::bit_floor(left), pools_.chunks().max_size());
    std::byte* data = pools_.TakeChunk(chunk, lifetime);
    if (data == nullptr) break;
    scratch_.push_back({data, chunk});
    left -= chunk;
  }
  for (; left != 0; left -= kPageSize) {
    std::byte* page = pools_.TakePage(lifetime);
    if (page == nullptr) return false;
    scratch_.push_back({page, kPageSize});
  }
  scratch_.back().size -= rounded - size;
  return true;
}

void BodyStore::Free(Body* body) {
  const size_t cost = body->cost;
  Account& account = WholeOf(*body->account);
  Account* part = body->account != &account ? body->account : nullptr;
  const bool grown = body->storage == Body::Storage::kGrown;
  if (grown || body->storage == Body::Storage::kPooled) {
    pools_.Free(body->segments(), body->fence, LifetimeOf(account));
  } else if (body->storage == Body::Storage::kTaken) {
    const size_t freed = taken_.Give(body->segments(), *NeighboursOf(*body));
    static_cast<PortAccount&>(account).OnGivenBack(freed + TakenShellCost(*body), cost);
  } else if (body->storage == Body::Storage::kBorrowed) {
    borrowed_bytes_ -= body->size();
  } else if (const BlockPtr block{body->block()}) {
    block->fence = body->fence;
  }
  if (HasOwnTable(*body)) {
    const size_t count = body->event.segment_count;
    pools_.UnmapAlone(PoolKind::kPages, body->event.payload,
                      grown ? GrownTableSize(*body, count) : MappedTableSize(count));
  }
  budget_.Refund(account, cost);
  Slab::Free(body);
  Settle(account);
  if (account.watcher != nullptr) account.watcher->OnFreed(cost);
  if (part != nullptr) {
    part->used -= cost;
    part->watcher->OnFreed(cost);
  }
  if (account.orphaned && account.used == 0) delete static_cast<PortAccount*>(&account);
}

}  // namespace neap::core
