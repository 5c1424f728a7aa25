#include "core/link/link_memory.h"

namespace neap::core {

BodyRef LinkMemory::NewBuffer(size_t size) const {
  BodyRef buffer;
  if (BodyStore::Cost(0, size) <= room()) {
    buffer.body_ = memory_->bodies().New(memory_->link_account(), 0, size);
  }
  return buffer;
}

bool LinkMemory::TryHold(size_t bytes) const {
  return memory_->budget().TryCharge(memory_->link_account(), bytes);
}

void LinkMemory::LetGo(size_t bytes) const {
  memory_->budget().Refund(memory_->link_account(), bytes);
}

bool LinkMemory::TryHoldMapping(size_t bytes) const {
  Budget& budget = memory_->budget();
  if (bytes > room() || !budget.TryMap(bytes)) return false;
  budget.Charge(memory_->link_account(), bytes);
  budget.NotePeak();
  return true;
}

void LinkMemory::LetGoOfMapping(size_t bytes) const {
  memory_->budget().Unmap(bytes);
  LetGo(bytes);
}

bool LinkMemory::TryMapCache(size_t bytes) const {
  Budget& budget = memory_->budget();
  while (!budget.TryMap(bytes)) {
    if (!ReleaseCached()) return false;
  }
  budget.NotePeak();
  return true;
}

bool LinkMemory::CanSpare(size_t bytes) const {
  const Budget& budget = memory_->budget();
  return bytes <= budget.reservable() && bytes <= budget.limit() - budget.mapped();
}

void LinkMemory::AttachDevice(Registrar* registrar, Buffers::Observer* observer) const {
  memory_->pools().chunk_arena().set_registrar(registrar);
  memory_->buffers().set_observer(observer);
}

}  // namespace neap::core
