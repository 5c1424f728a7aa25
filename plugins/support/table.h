// Joins a C++ class to a plugin's C table.
#ifndef NEAP_PLUGINS_SUPPORT_TABLE_H_
#define NEAP_PLUGINS_SUPPORT_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <new>

#include "neap_plugin.h"

namespace neap::support {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kGiB = 1024 * kMiB;
inline constexpr size_t kPageSize = NEAP_PLUGIN_PAGE_SIZE;
inline constexpr int64_t kMillisecond = 1'000'000;
inline constexpr int64_t kSecond = 1000 * kMillisecond;
inline constexpr int64_t kHour = 3600 * kSecond;

// Whether the host is later than the first release's, and so has discard() and all that follows.
inline bool IsExtended(const neap_plugin_host& host) {
  return host.size >= offsetof(neap_plugin_host, map_at) + sizeof(host.map_at);
}

template <typename T, auto Method>
struct Thunk;

// Calls a method of the instance. An exhausted heap becomes 0, false or null, so a method that
// allocates must leave all as it was when it throws.
template <typename T, typename Base, typename Result, typename... Args,
          Result (Base::*Method)(Args...)>
struct Thunk<T, Method> {
  static Result Call(void* self, Args... args) noexcept {
    try {
      return (static_cast<T*>(self)->*Method)(args...);
    } catch (const std::bad_alloc&) {
      return Result();
    }
  }
};

// The part of the table that all roles have. T has kOptions, Check(), Refusal(), which says why
// a config cannot be served, a constructor from the host and the config, and Describe().
template <typename T>
constexpr neap_plugin TableOf(uint32_t role) {
  return {
      .abi_version = NEAP_PLUGIN_ABI_VERSION,
      .size = sizeof(neap_plugin),
      .role = role,
      .option_count = T::kOptions.size(),
      .option_size = sizeof(neap_plugin_option),
      .options = T::kOptions.data(),
      .check = T::Check,
      .create = [](const neap_plugin_host* host, const neap_plugin_config* config,
                   neap_plugin_info* info) noexcept -> void* {
        info->error = T::Refusal(*config);
        if (info->error != nullptr) return nullptr;
        try {
          auto* self = new T(*host, *config);
          self->Describe(*info);
          return self;
        } catch (const std::bad_alloc&) {
          return nullptr;
        }
      },
      .destroy = [](void* self) noexcept { delete static_cast<T*>(self); },
      .version = "1.0",
  };
}

// Adds Shrink(), Usage() and Retune(), which all but rings have.
template <typename T>
constexpr neap_plugin PoolTableOf(uint32_t role) {
  neap_plugin table = TableOf<T>(role);
  table.shrink = Thunk<T, &T::Shrink>::Call;
  table.usage = Thunk<T, &T::Usage>::Call;
  table.retune = Thunk<T, &T::Retune>::Call;
  return table;
}

}  // namespace neap::support

#endif  // NEAP_PLUGINS_SUPPORT_TABLE_H_
