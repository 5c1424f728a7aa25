// The headers of a ring's receives, packed many to a page. The pages are the host's, so that a
// device can write them, and each goes back with its last header.
#ifndef NEAP_PLUGINS_RINGS_HEADER_POOL_H_
#define NEAP_PLUGINS_RINGS_HEADER_POOL_H_

#include <cstddef>
#include <list>

#include "neap_plugin.h"
#include "plugins/support/bitmap.h"
#include "plugins/support/table.h"

namespace neap::support {

class HeaderPool {
  struct Page {
    Bitmap slots;
    void* data = nullptr;
  };

 public:
  struct Header {
    void* data = nullptr;
    std::list<Page>::iterator page;
  };

  // Headers are aligned for any field of a wire format.
  HeaderPool(const neap_plugin_host& host, size_t header_size)
      : host_(host), stride_((header_size + 7) / 8 * 8) {}

  // The header's data is null if there is no page to be had.
  Header Take() {
    if (open_.empty()) {
      open_.push_back({Bitmap(kPageSize / stride_)});
      if (host_.take_pages(host_.context, &open_.front().data, 1) == 0) {
        open_.clear();
        return {};
      }
    }
    Header header{.page = open_.begin()};
    header.page->slots.Take(header.page->data, stride_, &header.data, 1);
    if (header.page->slots.free_count() == 0) full_.splice(full_.end(), open_, header.page);
    return header;
  }

  void Give(const Header& header) {
    Page& page = *header.page;
    if (page.slots.free_count() == 0) open_.splice(open_.begin(), full_, header.page);
    const size_t offset = static_cast<std::byte*>(header.data) - static_cast<std::byte*>(page.data);
    page.slots.Give(offset / stride_);
    if (page.slots.all_free()) {
      host_.give_pages(host_.context, &page.data, 1);
      open_.erase(header.page);
    }
  }

 private:
  const neap_plugin_host& host_;
  const size_t stride_;
  std::list<Page> open_;  // Those that were full last come first, so that the others drain.
  std::list<Page> full_;
};

}  // namespace neap::support

#endif  // NEAP_PLUGINS_RINGS_HEADER_POOL_H_
