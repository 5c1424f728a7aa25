// All of a ring plugin but where its fragments come from: headers, the cache and the watermark.
//
// A fragment is some equal pieces, each one segment. `Source` provides them:
//   Source(host, config, wanted_size, max_pieces)
//   size_t piece_size() const, piece_count() const
//   size_t Take(void** pieces)                   fills a prefix of piece_count()
//   void Give(void* const* pieces, size_t count)
#ifndef NEAP_PLUGINS_RINGS_RING_H_
#define NEAP_PLUGINS_RINGS_RING_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <new>
#include <vector>

#include "neap_plugin.h"
#include "plugins/rings/header_pool.h"
#include "plugins/support/table.h"

namespace neap::support {

template <typename Source>
class Ring {
 public:
  enum Option : uint8_t { kFragmentSize, kCacheSize, kRefillPercent };
  static constexpr auto kOptions = std::to_array<neap_plugin_option>({
      {"fragment_size", NEAP_OPTION_BYTES, 16 * kKiB, kPageSize, 128 * kKiB,
       "The size of one receive, in whole pages. It is reduced to fit a device."},
      {"cache_size", NEAP_OPTION_BYTES, 256 * kKiB, 0, 64 * kMiB,
       "How much is kept in whole fragments for the next refill."},
      {"refill_percent", NEAP_OPTION_COUNT, 75, 0, 100,
       "The ring is refilled once no more than this share of its depth is posted."},
  });

  static const char* Check(const uint64_t* options, uint32_t* blamed) {
    *blamed = kFragmentSize;
    return options[kFragmentSize] % kPageSize == 0 ? nullptr
                                                   : "must be a multiple of the page size, 4KiB";
  }

  static const char* Refusal(const neap_plugin_config& config) {
    if (config.header_size > kPageSize) return "a header must fit in a page";
    if (config.max_segments <= HeaderSegments(config.header_size)) {
      return "the device allows too few segments: a receive needs one, and one more for a header";
    }
    return nullptr;
  }

  Ring(const neap_plugin_host& host, const neap_plugin_config& config)
      : header_size_(config.header_size),
        source_(host, config, config.options[kFragmentSize],
                config.max_segments - HeaderSegments(header_size_)),
        cache_limit_(config.options[kCacheSize] / fragment_size()),
        refill_percent_(config.options[kRefillPercent]),
        headers_(host, header_size_) {}
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() {
    cached_.splice(cached_.end(), out_);
    DropCache();
  }

  void Describe(neap_plugin_info& info) const {
    info.fragment_size = fragment_size();
    info.segment_count = segment_count();
  }

  size_t Acquire(neap_plugin_receive* receives, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      if (cached_.empty() && !Build()) return i;
      Buffer& buffer = cached_.front();
      out_.splice(out_.end(), cached_, buffer.position);
      // Every segment is written afresh: the last user may have changed them.
      neap_plugin_segment* segment = buffer.segments.data();
      if (header_size_ != 0) *segment++ = {buffer.header.data, header_size_};
      for (void* piece : buffer.pieces) *segment++ = {piece, source_.piece_size()};
      receives[i] = {buffer.segments.data(), segment_count(), &buffer};
    }
    return count;
  }

  void Trim(neap_plugin_receive* receive, size_t length) {
    uint32_t kept = 0;
    for (; kept < receive->segment_count && length > 0; ++kept) {
      neap_plugin_segment& segment = receive->segments[kept];
      segment.length = std::min(segment.length, length);
      length -= segment.length;
    }
    receive->segment_count = kept;
    GivePieces(*static_cast<Buffer*>(receive->handle),
               kept - std::min(kept, HeaderSegments(header_size_)));
  }

  // Only if the pieces are pages.
  void SwapPage(neap_plugin_receive* receive, uint32_t segment, void* page) {
    static_cast<Buffer*>(receive->handle)->pieces[segment - HeaderSegments(header_size_)] = page;
    receive->segments[segment].data = page;
  }

  void Release(const neap_plugin_receive* receives, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      Buffer& buffer = *static_cast<Buffer*>(receives[i].handle);
      if (buffer.held == source_.piece_count() && cached_.size() < cache_limit_) {
        cached_.splice(cached_.begin(), out_, buffer.position);
        continue;
      }
      Strip(buffer);
      bare_.splice(bare_.begin(), out_, buffer.position);
      if (bare_.size() > kBareLimit) bare_.pop_back();
    }
  }

  size_t RefillCount(size_t posted, size_t depth) {
    return posted < depth && posted * 100 <= depth * refill_percent_ ? depth - posted : 0;
  }

  void DropCache() {
    for (Buffer& buffer : cached_) Strip(buffer);
    cached_.clear();
    bare_.clear();
  }

  static constexpr neap_plugin Table() {
    neap_plugin table = TableOf<Ring>(NEAP_PLUGIN_RING);
    table.acquire = Thunk<Ring, &Ring::Acquire>::Call;
    table.trim = Thunk<Ring, &Ring::Trim>::Call;
    table.release = Thunk<Ring, &Ring::Release>::Call;
    table.refill_count = Thunk<Ring, &Ring::RefillCount>::Call;
    table.drop_cache = Thunk<Ring, &Ring::DropCache>::Call;
    return table;
  }

 private:
  struct Buffer {
    std::vector<neap_plugin_segment> segments;
    std::vector<void*> pieces;
    size_t held = 0;  // How many of the pieces it has.
    HeaderPool::Header header{};
    std::list<Buffer>::iterator position{};
  };

  // Descriptions without memory are kept too, so that steady traffic stays off the heap.
  static constexpr size_t kBareLimit = 1024;

  static uint32_t HeaderSegments(size_t header_size) { return header_size != 0 ? 1 : 0; }

  size_t fragment_size() const { return source_.piece_size() * source_.piece_count(); }
  uint32_t segment_count() const { return HeaderSegments(header_size_) + source_.piece_count(); }

  // Puts one whole buffer in the cache, or gives back exactly what it got.
  bool Build() {
    try {
      if (bare_.empty()) {
        bare_.push_front({std::vector<neap_plugin_segment>(segment_count()),
                          std::vector<void*>(source_.piece_count())});
        bare_.front().position = bare_.begin();
      }
      if (header_size_ != 0) {
        bare_.front().header = headers_.Take();
        if (bare_.front().header.data == nullptr) return false;
      }
    } catch (const std::bad_alloc&) {
      return false;  // Caught here, since Acquire() must still report the receives before this.
    }
    Buffer& buffer = bare_.front();
    buffer.held = source_.Take(buffer.pieces.data());
    if (buffer.held < source_.piece_count()) {
      Strip(buffer);
      return false;
    }
    cached_.splice(cached_.begin(), bare_, buffer.position);
    return true;
  }

  void GivePieces(Buffer& buffer, size_t kept) {
    if (kept >= buffer.held) return;
    source_.Give(buffer.pieces.data() + kept, buffer.held - kept);
    buffer.held = kept;
  }

  void Strip(Buffer& buffer) {
    GivePieces(buffer, 0);
    if (buffer.header.data != nullptr) headers_.Give(buffer.header);
    buffer.header = {};
  }

  const size_t header_size_;
  Source source_;
  const size_t cache_limit_;
  const size_t refill_percent_;
  HeaderPool headers_;
  std::list<Buffer> out_;
  std::list<Buffer> cached_;  // Whole; the most recently used first.
  std::list<Buffer> bare_;
};

}  // namespace neap::support

#endif  // NEAP_PLUGINS_RINGS_RING_H_
