// One instance of the plugin under test, on a host that trusts nothing and can misbehave to order.
//
// Each check has a process of its own, so a breach ends that process, even from inside a callback.
#ifndef NEAP_PLUGINS_CONFORMANCE_SUBJECT_H_
#define NEAP_PLUGINS_CONFORMANCE_SUBJECT_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "neap_plugin.h"
#include "plugins/loader.h"

namespace neap::plugins::conformance {

inline constexpr size_t kPage = NEAP_PLUGIN_PAGE_SIZE;
inline constexpr int kBreachStatus = 99;  // Sanitisers exit with others.

// Unless `holds`, prints what the plugin did wrong and exits with kBreachStatus.
void Require(bool holds, const char* breach);

struct Candidate {
  const LoadedPlugin& plugin;
  OptionValues options;
};

struct Check {
  const char* name;
  void (*run)(const Candidate& candidate);
};

std::vector<Check> PoolChecks(const LoadedPlugin& plugin);
std::vector<Check> RingChecks(const LoadedPlugin& plugin);

// Memory that the plugin has handed out.
struct Piece {
  uint64_t address = 0;
  size_t length = 0;
};

class Subject {
 public:
  struct Conditions {
    size_t limit = SIZE_MAX;  // On resident().
    size_t misalignment = 0;  // Every region starts this far past a large boundary.
    bool device = false;
    bool unmap_fails = false;
    uint64_t passed_fence = 0;
    int64_t now = core::kSecond.count();
    bool shared_is_needed = false;  // The other process has written to shared().
  };

  enum class Release : uint8_t { kFirst, kThis };

  // A ring's config gets defaults for the limits that are left at 0.
  explicit Subject(const Candidate& candidate, neap_plugin_config config = {},
                   Release host = Release::kThis);
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;
  // Destroys the instance, which must give everything back.
  ~Subject();

  const neap_plugin& table() const { return table_; }
  void* self() const { return self_; }
  const neap_plugin_info& info() const { return info_; }
  const neap_plugin_config& config() const { return config_; }
  Conditions& conditions() { return conditions_; }
  size_t held() const { return held_; }  // Bytes that the plugin has from the host.
  size_t resident() const { return held_ - discarded_.size() * kPage; }

  // For attach_region(). It starts without pages.
  const neap_plugin_region* Share(const uint64_t* status);
  bool shared_has_pages() const { return shared_has_pages_; }
  // For swap_page(): takes the plugin's page from it, and returns another.
  void* SwapPage(void* page);

  // The piece must lie in what the plugin holds, and overlap no other. Until it is forgotten, it
  // must keep its contents and stay with the plugin.
  void Track(Piece piece);
  void Forget(Piece piece);
  bool Gave(const neap_plugin_region* region) const;

 private:
  struct Grant {
    neap_plugin_region region;
    void* mapping;  // Null for device memory.
    size_t mapping_size;
    bool block;
  };

  neap_plugin_host Host(Release release);
  static Subject& Later(void* context);
  static void AddLaterEntries(neap_plugin_host& host);
  Grant FindSpace(size_t length, size_t alignment);
  const neap_plugin_region* Give(size_t length, size_t alignment, bool block);
  const neap_plugin_region* Give(Grant grant);
  bool Fits(size_t bytes) const;
  uint64_t Reserve(size_t length);
  const neap_plugin_region* MapAt(uint64_t address, size_t length, bool huge);
  void Unreserve();
  bool Discard(const neap_plugin_region* region, size_t offset, size_t length);
  bool Populate(const neap_plugin_region* region, size_t offset, size_t length);
  Piece PagesOf(const neap_plugin_region* region, size_t offset, size_t length) const;
  bool IsTracked(Piece range) const;
  void TakeBack(uint64_t address, size_t length, bool block);

  const neap_plugin& table_;
  neap_plugin_config config_;
  const neap_plugin_host host_;
  neap_plugin_info info_{.size = sizeof(neap_plugin_info)};
  void* self_ = nullptr;

  Conditions conditions_;
  std::map<uint64_t, Grant> grants_;   // By address.
  std::map<uint64_t, size_t> pieces_;  // Lengths, by address.
  std::set<uint64_t> discarded_;       // Pages.
  Grant reserved_{};
  neap_plugin_region shared_{};
  const uint64_t* shared_status_ = nullptr;
  bool shared_has_pages_ = false;
  size_t held_ = 0;
  uint64_t next_device_address_ = 0;
};

}  // namespace neap::plugins::conformance

#endif  // NEAP_PLUGINS_CONFORMANCE_SUBJECT_H_
