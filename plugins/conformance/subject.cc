#include "plugins/conformance/subject.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <utility>

namespace neap::plugins::conformance {
namespace {

// Only this much of each region and piece is written, so that huge ones stay cheap.
constexpr size_t kTouched = 4 * kPage;
constexpr int kDirt = 0xdb;

Subject& Of(void* context) { return *static_cast<Subject*>(context); }
uint64_t AddressOf(const void* data) { return reinterpret_cast<uintptr_t>(data); }
uint8_t MarkOf(Piece piece) { return 1 + piece.address / 8 % 251; }

// So that touching a discarded page is a crash. Larger pages of the system's would take in others.
void Protect(Piece pages, int rights) {
  if (core::SystemPageSize() == kPage)
    mprotect(reinterpret_cast<void*>(pages.address), pages.length, rights);
}

}  // namespace

void Require(bool holds, const char* breach) {
  if (holds) return;
  std::printf("FAILED: %s\n", breach);
  std::fflush(stdout);
  _exit(kBreachStatus);
}

Subject::Subject(const Candidate& candidate, neap_plugin_config config, Release host)
    : table_(candidate.plugin.table()), config_(config), host_(Host(host)) {
  if (table_.role == NEAP_PLUGIN_RING) {
    if (config_.max_segments == 0) config_.max_segments = 64;
    if (config_.max_block_size == 0) config_.max_block_size = core::kMiB;
  }
  const std::vector<uint64_t> options = candidate.plugin.Resolve(candidate.options);
  config = config_;
  config.size =
      host == Release::kFirst ? offsetof(neap_plugin_config, huge_page_size) : sizeof(config);
  config.options = options.data();
  self_ = table_.create(&host_, &config, &info_);
  Require(self_ != nullptr, info_.error != nullptr ? info_.error : "create() gave no instance");
  const char* fault = FaultOf(candidate.plugin.role(), config, info_);
  Require(fault == nullptr, fault);
  Require(held_ == 0, "create() took memory before any was needed");
}

Subject::~Subject() {
  pieces_.clear();
  conditions_.unmap_fails = false;
  table_.destroy(self_);
  Unreserve();
  Require(held_ == 0, "destroy() did not give all memory back");
}

neap_plugin_host Subject::Host(Release release) {
  neap_plugin_host host{.size = sizeof(host), .context = this};
  if (release == Release::kFirst) host.size = offsetof(neap_plugin_host, discard);
  if (table_.role == NEAP_PLUGIN_RING) {
    host.take_pages = [](void* context, void** pages, size_t count) {
      for (size_t i = 0; i < count; ++i) {
        const neap_plugin_region* page = Of(context).Give(kPage, kPage, false);
        if (page == nullptr) return i;
        pages[i] = page->data;
      }
      return count;
    };
    host.give_pages = [](void* context, void* const* pages, size_t count) {
      for (size_t i = 0; i < count; ++i) Of(context).TakeBack(AddressOf(pages[i]), kPage, false);
    };
    host.take_block = [](void* context, size_t length) {
      Require(std::has_single_bit(length) && length >= kPage &&
                  length <= Of(context).config_.max_block_size,
              "it asked for a block that is no power of two from a page to max_block_size");
      const neap_plugin_region* block = Of(context).Give(length, length, true);
      return block == nullptr ? nullptr : block->data;
    };
    host.give_block = [](void* context, void* block, size_t length) {
      Of(context).TakeBack(AddressOf(block), length, true);
    };
    return host;
  }
  host.map = [](void* context, size_t length, size_t alignment) {
    Require(length != 0 && std::has_single_bit(alignment),
            "it asked for no bytes, or for an alignment that is no power of two");
    return Of(context).Give(length, alignment, false);
  };
  host.unmap = [](void* context, const neap_plugin_region* region) {
    Require(Of(context).Gave(region), "it unmapped a region that it does not have");
    if (Of(context).conditions_.unmap_fails) return false;
    Of(context).TakeBack(region->address, region->length, false);
    return true;
  };
  host.fence_passed = [](void* context, uint64_t fence) {
    return fence <= Of(context).conditions_.passed_fence;
  };
  host.now = [](void* context) { return Of(context).conditions_.now; };
  AddLaterEntries(host);
  return host;
}

Subject& Subject::Later(void* context) {
  Require(Of(context).host_.size == sizeof(neap_plugin_host),
          "it called a function beyond the host's size");
  return Of(context);
}

void Subject::AddLaterEntries(neap_plugin_host& host) {
  host.discard = [](void* context, const neap_plugin_region* region, size_t offset, size_t length) {
    return Later(context).Discard(region, offset, length);
  };
  host.populate = [](void* context, const neap_plugin_region* region, size_t offset,
                     size_t length) { return Later(context).Populate(region, offset, length); };
  host.reserve = [](void* context, size_t length) { return Later(context).Reserve(length); };
  host.map_at = [](void* context, uint64_t address, size_t length, bool huge) {
    return Later(context).MapAt(address, length, huge);
  };
}

bool Subject::Fits(size_t bytes) const {
  return bytes <= core::Less(conditions_.limit, resident());
}

// Its region has no length if the system refuses.
Subject::Grant Subject::FindSpace(size_t length, size_t alignment) {
  const size_t skew = conditions_.misalignment;
  if (skew != 0) alignment = std::bit_ceil(std::max(length, 2 * skew));

  Grant grant{.mapping_size = length + alignment + skew};
  uint64_t start = next_device_address_;
  if (conditions_.device) {
    next_device_address_ += grant.mapping_size;
  } else {
    grant.mapping = mmap(nullptr, grant.mapping_size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (grant.mapping == MAP_FAILED) return {};
    start = AddressOf(grant.mapping);
  }
  grant.region = {.address = core::RoundUp(start, alignment) + skew, .length = length};
  return grant;
}

const neap_plugin_region* Subject::Give(size_t length, size_t alignment, bool block) {
  if (!conditions_.device) length = core::RoundUp(length, kPage);
  Grant grant = Fits(length) ? FindSpace(length, alignment) : Grant{};
  grant.block = block;
  return grant.region.length != 0 ? Give(grant) : nullptr;
}

const neap_plugin_region* Subject::Give(Grant grant) {
  if (!conditions_.device) {
    grant.region.data = reinterpret_cast<void*>(grant.region.address);
    std::memset(grant.region.data, kDirt, std::min(grant.region.length, kTouched));
  }
  held_ += grant.region.length;
  return &grants_.emplace(grant.region.address, grant).first->second.region;
}

uint64_t Subject::Reserve(size_t length) {
  Require(length != 0, "it reserved no bytes");
  Unreserve();
  if (!conditions_.device) reserved_ = FindSpace(core::RoundUp(length, kPage), kPage);
  return reserved_.region.address;
}

void Subject::Unreserve() {
  if (reserved_.mapping != nullptr) munmap(reserved_.mapping, reserved_.mapping_size);
  reserved_ = {};
}

const neap_plugin_region* Subject::MapAt(uint64_t address, size_t length, bool huge) {
  const size_t offset = address - reserved_.region.address;
  Require(length != 0 && offset % kPage == 0 && offset < reserved_.region.length &&
              length <= reserved_.region.length - offset,
          "it asked map_at() for what it had not reserved");
  Require(
      !huge || (config_.huge_page_size != 0 && (address | length) % config_.huge_page_size == 0),
      "it asked for huge pages that were not offered, or not for whole ones");
  reserved_.region = {.address = address, .length = core::RoundUp(length, kPage)};
  if (Fits(reserved_.region.length)) return Give(std::exchange(reserved_, {}));
  Unreserve();
  return nullptr;
}

Piece Subject::PagesOf(const neap_plugin_region* region, size_t offset, size_t length) const {
  Require(Gave(region) && offset <= region->length && length <= region->length - offset &&
              (offset | length) % kPage == 0,
          "it discarded or populated what is not whole pages of its own");
  return {region->address + offset, length};
}

bool Subject::IsTracked(Piece range) const {
  const auto next = pieces_.lower_bound(range.address + range.length);
  return next != pieces_.begin() &&
         std::prev(next)->first + std::prev(next)->second > range.address;
}

bool Subject::Discard(const neap_plugin_region* region, size_t offset, size_t length) {
  if (region == &shared_) {
    Require((*shared_status_ & NEAP_ATTACH_LOCKED) != 0, "it discarded a ring without its lock");
    shared_has_pages_ = conditions_.shared_is_needed;
    return !shared_has_pages_;
  }
  const Piece pages = PagesOf(region, offset, length);
  Require(!IsTracked(pages), "it discarded memory that is still in use or hot");
  for (size_t done = 0; done < length; done += kPage) discarded_.insert(pages.address + done);
  Protect(pages, PROT_NONE);
  return true;
}

bool Subject::Populate(const neap_plugin_region* region, size_t offset, size_t length) {
  if (region == &shared_) return shared_has_pages_ = Fits(length);
  const Piece pages = PagesOf(region, offset, length);
  const auto first = discarded_.lower_bound(pages.address);
  const auto end = discarded_.lower_bound(pages.address + length);
  if (!Fits(std::distance(first, end) * kPage)) return false;
  discarded_.erase(first, end);
  Protect(pages, PROT_READ | PROT_WRITE);
  return true;
}

const neap_plugin_region* Subject::Share(const uint64_t* status) {
  shared_status_ = status;
  // The plugin has no reason to touch it.
  shared_ = {reinterpret_cast<void*>(kPage), kPage, 16 * kPage};
  return &shared_;
}

void* Subject::SwapPage(void* page) {
  void* other = Give(kPage, kPage, false)->data;  // First, so that its address differs.
  TakeBack(AddressOf(page), kPage, false);
  return other;
}

void Subject::TakeBack(uint64_t address, size_t length, bool block) {
  const auto found = grants_.find(address);
  Require(found != grants_.end() && found->second.region.length == length &&
              found->second.block == block,
          "it gave back memory that it does not have");
  Require(!IsTracked({address, length}), "it gave back memory that is still in use or hot");
  discarded_.erase(discarded_.lower_bound(address), discarded_.lower_bound(address + length));
  if (found->second.mapping != nullptr) munmap(found->second.mapping, found->second.mapping_size);
  grants_.erase(found);
  held_ -= length;
}

bool Subject::Gave(const neap_plugin_region* region) const {
  return std::any_of(grants_.begin(), grants_.end(),
                     [&](const auto& entry) { return &entry.second.region == region; });
}

void Subject::Track(Piece piece) {
  const uint64_t end = piece.address + piece.length;
  const auto after = grants_.upper_bound(piece.address);
  Require(after != grants_.begin() &&
              end <= std::prev(after)->first + std::prev(after)->second.region.length,
          "it handed out memory that did not come from the host");
  Require(!IsTracked(piece), "it handed out memory that is still in use or hot");
  Require(discarded_.lower_bound(piece.address / kPage * kPage) == discarded_.lower_bound(end),
          "it handed out a discarded page without populate()");
  pieces_.emplace(piece.address, piece.length);
  if (conditions_.device) return;
  std::memset(reinterpret_cast<void*>(piece.address), MarkOf(piece),
              std::min(piece.length, kTouched));
}

void Subject::Forget(Piece piece) {
  pieces_.erase(piece.address);
  if (conditions_.device) return;
  const auto* bytes = reinterpret_cast<const uint8_t*>(piece.address);
  Require(std::all_of(bytes, bytes + std::min(piece.length, kTouched),
                      [&](uint8_t byte) { return byte == MarkOf(piece); }),
          "it wrote to memory that is in use");
}

}  // namespace neap::plugins::conformance
