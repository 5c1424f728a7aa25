// nsge: each receive is a header and N separate pages, as in RDS over InfiniBand. One pool of pages
// then serves every size, a short message gives back the pages that it did not reach, and one that
// is kept can take its pages with it.
#include <algorithm>
#include <cstddef>

#include "neap_plugin.h"
#include "plugins/rings/ring.h"

namespace neap::support {
namespace {

class Pages {
 public:
  Pages(const neap_plugin_host& host, const neap_plugin_config& /*config*/, size_t wanted_size,
        size_t max_pieces)
      : host_(host), count_(std::min(wanted_size / kPageSize, max_pieces)) {}

  static size_t piece_size() { return kPageSize; }
  size_t piece_count() const { return count_; }

  size_t Take(void** pages) const { return host_.take_pages(host_.context, pages, count_); }
  void Give(void* const* pages, size_t count) const {
    host_.give_pages(host_.context, pages, count);
  }

 private:
  const neap_plugin_host& host_;
  const size_t count_;
};

constexpr neap_plugin kTable = [] {
  neap_plugin table = Ring<Pages>::Table();
  table.swap_page = Thunk<Ring<Pages>, &Ring<Pages>::SwapPage>::Call;
  return table;
}();

}  // namespace
}  // namespace neap::support

const neap_plugin* neap_plugin_entry() { return &neap::support::kTable; }
