// What every function of the C API goes through: handles and sizes are checked, the lock is taken
// if there is one, and no exception gets past.
#ifndef NEAP_API_BOUNDARY_H_
#define NEAP_API_BOUNDARY_H_

#include <algorithm>
#include <cstring>
#include <new>
#include <type_traits>

#include "api/node.h"
#include "neap.h"

namespace neap::api {

inline Node* Unwrap(neap_node* node) { return reinterpret_cast<Node*>(node); }
inline const Node* Unwrap(const neap_node* node) { return reinterpret_cast<const Node*>(node); }
inline const Metrics* Unwrap(const neap_metrics* metrics) {
  return reinterpret_cast<const Metrics*>(metrics);
}

inline const Group::Handle* Unwrap(const neap_group* group) {
  return reinterpret_cast<const Group::Handle*>(group);
}

// Every call on a node or on metrics starts with this.
neap_status Check(const auto* handle) {
  if (handle == nullptr) [[unlikely]]
    return NEAP_INVALID_ARGUMENT;
  if (Unwrap(handle)->inherited()) [[unlikely]]
    return NEAP_FORKED;
  return NEAP_OK;
}

inline neap_status Explain(neap_status code, const char* text, char** why) {
  if (why != nullptr) *why = code == NEAP_OK ? nullptr : strdup(text);
  return code;
}

inline neap_status Explain(neap_status code, char** why) {
  return why == nullptr ? code : Explain(code, neap_status_text(code), why);
}

inline neap_status Explain(const absl::Status& status, char** why) {
  return Explain(core::CodeOf(status), std::string(status.message()).c_str(), why);
}

// Runs `call`, which returns a neap_status or an absl::Status.
template <typename Call>
neap_status Guard(char** why, Call&& call) noexcept {
  try {
    return Explain(call(), why);
  } catch (const std::bad_alloc&) {
    return Explain(NEAP_NO_MEMORY, why);
  } catch (const std::exception& error) {
    return Explain(NEAP_INTERNAL, error.what(), why);
  }
}

// Only the log is left to a call without a `why`. The caller is the node's owner.
[[gnu::cold]] inline void Complain(const neap_node* node, const char* call, const char* mistake) {
  if (Check(node) != NEAP_OK) return;
  Guard(nullptr, [&] {
    const ProgressThread::Lock lock = Unwrap(node)->TakeLock();
    Unwrap(node)->engine().Complain(call, mistake);
    return NEAP_OK;
  });
}

// `mistake` names the argument of `call` and the fix. `node` and `why` may each be null.
[[gnu::cold]] inline neap_status Refuse(const neap_node* node, char** why, const char* call,
                                        const char* mistake) {
  if (why == nullptr) Complain(node, call, mistake);
  return Explain(NEAP_INVALID_ARGUMENT, mistake, why);
}

// For calls that may leave work for the next poll.
template <typename Call>
neap_status Change(neap_node* handle, char** why, Call&& call) {
  if (handle == nullptr) [[unlikely]]
    return Explain(NEAP_INVALID_ARGUMENT, "`node` is NULL; check that neap_node_open() worked",
                   why);
  if (const neap_status fault = Check(handle)) return Explain(fault, why);
  Node& node = *Unwrap(handle);
  return Guard(why, [&] {
    const ProgressThread::Lock lock = node.TakeLock();
    try {
      auto result = call(node.engine());
      node.NoteChange();
      if constexpr (std::is_same_v<decltype(result), absl::Status>) {
        if (why == nullptr && !result.ok()) {
          node.logger().Warn(std::string(result.message()));
        }
      }
      return result;
    } catch (const std::bad_alloc&) {
      node.NoteChange();  // What it has undone may have to be freed.
      throw;
    }
  });
}

// For calls after which a send that waits for room may have to fail instead.
template <typename Call>
neap_status Shut(neap_node* handle, Call&& call) {
  return Change(handle, nullptr, [&](core::Engine& engine) {
    if (ProgressThread* thread = Unwrap(handle)->thread()) thread->WakeSenders();
    return call(engine);
  });
}

// For calls that need a progress thread, and may sleep.
template <typename Call>
neap_status Sleep(neap_node* handle, Call&& call) {
  if (const neap_status fault = Check(handle)) return fault;
  ProgressThread* thread = Unwrap(handle)->thread();
  if (thread == nullptr) return NEAP_WRONG_MODE;
  return Guard(nullptr, [&] {
    ProgressThread::Lock lock = thread->TakeLock();
    return call(*thread, lock);
  });
}

// For calls that a progress thread has taken over.
inline neap_status CheckPolled(const neap_node* node) {
  if (const neap_status fault = Check(node)) return fault;
  return Unwrap(node)->thread() == nullptr ? NEAP_OK : NEAP_WRONG_MODE;
}

// Reads options of any release. Fields that this one does not know must be zero. Returns what is
// wrong with them, or null.
template <typename Options>
const char* ReadSized(const Options* given, Options& options) {
  if (given == nullptr) return nullptr;
  if (given->size < sizeof given->size)
    return "`options->size` is not set; set it to the struct's sizeof";
  std::memcpy(&options, given, std::min<size_t>(given->size, sizeof options));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (given->size <= sizeof options ||
      std::all_of(bytes + sizeof options, bytes + given->size, [](char c) { return c == 0; })) {
    return nullptr;
  }
  return "`options->size` takes in fields that this release does not know; zero the struct and set "
         "it to its sizeof, or use a newer libneap";
}

// No release had a struct as short as a pointer. The call goes on without the later fields.
inline void CheckSizeOf(const neap_node* node, const char* call, uint32_t size) {
  if (size != sizeof(void*)) return;
  Complain(node, call,
           "the struct's `size` is that of a pointer, so its fields are ignored; take sizeof the "
           "struct itself");
}

inline absl::StatusOr<core::Target> TargetOf(const char* names, const neap_connect_options* given) {
  if (names == nullptr)
    return core::Fail(NEAP_INVALID_ARGUMENT,
                      "`names` is NULL; pass a text such as localhost:18700");
  neap_connect_options options{};
  if (const char* mistake = ReadSized(given, options))
    return core::Fail(NEAP_INVALID_ARGUMENT, mistake);
  absl::StatusOr<core::Target> target = core::Target::Parse(names);
  if (target.ok() && options.role != nullptr) target->wishes.role = options.role;
  if (target.ok() && options.expected_name != nullptr)
    target->wishes.expected_name = options.expected_name;
  return target;
}

inline bool HasSize(const auto* out) { return out != nullptr && out->size >= sizeof out->size; }

// Writes as much of a result as the caller's release knows, and zeroes what only it knows. `out`
// must have passed HasSize().
template <typename Result, typename Fill>
neap_status WriteSized(Result* out, Fill&& fill) {
  return Guard(nullptr, [&] {
    Result result{.size = out->size};
    const neap_status status = fill(result);
    if (status != NEAP_OK) return status;
    std::memset(out, 0, result.size);
    std::memcpy(out, &result, std::min<size_t>(result.size, sizeof result));
    return status;
  });
}

inline absl::Status CopyOut(const std::string& text, char** out) {
  *out = strdup(text.c_str());
  if (*out == nullptr) throw std::bad_alloc();
  return absl::OkStatus();
}

}  // namespace neap::api

#endif  // NEAP_API_BOUNDARY_H_
