// The functions of neap.h, passed on to the node. Those for calls are in c_calls.cc.
#include <algorithm>
#include <cstdlib>

#include "api/boundary.h"
#include "api/doctor.h"
#include "api/resolve.h"

struct neap_profile {
  neap::deploy::Settings settings;
};

namespace {

using namespace neap::api;  // NOLINT(google-build-using-namespace): the functions must be global.
using neap::core::Engine;
using neap::core::TimeoutOf;

[[gnu::noinline]] neap_status SendWaiting(neap_node* handle, uint16_t port, neap_peer peer,
                                          uint16_t remote_port, neap::core::Segments payload,
                                          neap_send_options options) {
  if (CheckPolled(handle) == NEAP_OK) {
    Complain(handle, "neap_send",
             "NEAP_SEND_WAIT needs a progress thread; start one, or wait for WRITABLE instead");
  }
  options.flags &= ~NEAP_SEND_WAIT;
  const neap::core::Time deadline = neap::core::DeadlineOf(options.deadline_ns);
  return Sleep(handle, [&](ProgressThread& thread, ProgressThread::Lock& lock) {
    for (Node& node = *Unwrap(handle);;) {
      const neap_status status = node.engine().Send(port, peer, remote_port, payload, options);
      node.NoteChange();
      if (neap_status_class(status) != NEAP_CLASS_WAIT || !thread.AwaitRoom(lock, deadline)) {
        return status;
      }
    }
  });
}

neap_status Transfer(neap_node* node, uint16_t port, neap_peer peer, bool write,
                     const neap_cookie* cookie, uint64_t offset, const neap_segment* local,
                     size_t segment_count, const neap_transfer_options* options) {
  const char* call = write ? "neap_write" : "neap_read";
  if (cookie == nullptr)
    return Refuse(node, nullptr, call, "`cookie` is NULL; pass the one that the peer sent");
  if (local == nullptr) {
    return Refuse(node, nullptr, call,
                  write ? "`from` is NULL; pass the segments to write from"
                        : "`into` is NULL; pass the segments to read into");
  }
  neap_transfer_options known{};
  if (const char* mistake = ReadSized(options, known)) return Refuse(node, nullptr, call, mistake);
  CheckSizeOf(node, call, known.size);
  return Change(node, nullptr, [&](Engine& engine) {
    return engine.Transfer(port, peer, write, {*cookie, offset}, {local, segment_count}, known);
  });
}

[[gnu::noinline]] neap_status PollFully(neap_node* node, int64_t timeout_ns, neap_batch* batch) {
  if (batch == nullptr)
    return Refuse(node, nullptr, "neap_poll",
                  "`batch` is NULL; pass the address of a variable for the result");
  *batch = {.event_size = sizeof(neap_event)};
  if (const neap_status fault = CheckPolled(node)) return fault;
  if (Unwrap(node)->engine().closed()) return NEAP_CLOSED;
  return Guard(nullptr, [&] {
    const std::span<const neap_event> events = Unwrap(node)->Poll(TimeoutOf(timeout_ns));
    Unwrap(node)->RenewEdge();
    batch->events = events.data();
    batch->count = events.size();
    return NEAP_OK;
  });
}

const char* MistakeInSettings(const char* const* settings, size_t count) {
  if (settings == nullptr && count != 0)
    return "`settings` is NULL; point it at the texts, or set `setting_count` to 0";
  if (std::count(settings, settings + count, nullptr) != 0)
    return "one of `settings` is NULL; leave the end of the list out of `setting_count`";
  return nullptr;
}

}  // namespace

void neap_string_free(char* text) { std::free(text); }

neap_status neap_profile_load(const char* path, const char* const* settings, size_t setting_count,
                              neap_profile** profile, char** why) {
  if (profile == nullptr)
    return Refuse(nullptr, why, __func__,
                  "`profile` is NULL; pass the address of a variable for the result");
  if (const char* mistake = MistakeInSettings(settings, setting_count))
    return Refuse(nullptr, why, __func__, mistake);
  return Guard(why, [&] {
    auto loaded = neap::deploy::LoadProfile(
        path, std::vector<std::string>(settings, settings + setting_count));
    if (!loaded.ok()) return loaded.status();
    *profile = new neap_profile{*std::move(loaded)};
    return absl::OkStatus();
  });
}

const char* neap_profile_yaml(const neap_profile* profile) {
  return profile != nullptr ? profile->settings.yaml.c_str() : nullptr;
}

neap_status neap_profile_diagnose(const neap_profile* profile,
                                  void (*report)(void* context, int level, const char* line),
                                  void* context) {
  if (report == nullptr) return NEAP_INVALID_ARGUMENT;
  if (profile == nullptr) {
    report(context, NEAP_LOG_ERROR, "`profile` is NULL; check that neap_profile_load() worked");
    return NEAP_INVALID_ARGUMENT;
  }
  return Guard(nullptr, [&] {
    return neap::api::Diagnose(profile->settings,
                               [&](int level, const char* line) { report(context, level, line); });
  });
}

void neap_profile_free(neap_profile* profile) { delete profile; }

neap_status neap_node_open(const neap_profile* profile, const neap_node_options* options,
                           neap_node** node, char** why) {
  if (profile == nullptr)
    return Refuse(
        nullptr, why, __func__,
        "`profile` is NULL; for the default one, call neap_profile_load() without a path");
  if (node == nullptr)
    return Refuse(nullptr, why, __func__,
                  "`node` is NULL; pass the address of a variable for the result");
  neap_node_options known{};
  if (const char* mistake = ReadSized(options, known))
    return Refuse(nullptr, why, __func__, mistake);
  if ((known.allocate_record == nullptr) != (known.free_record == nullptr)) {
    return Refuse(
        nullptr, why, __func__,
        "only one of `options->allocate_record` and `free_record` is set; set both or neither");
  }
  if (Check(known.metrics) == NEAP_FORKED || Check(known.group) == NEAP_FORKED)
    return Explain(NEAP_FORKED, why);
  return Guard(why, [&] {
    auto opened = Node::Open(profile->settings, known);
    if (opened.ok()) *node = reinterpret_cast<neap_node*>(opened->release());
    return opened.status();
  });
}

neap_status neap_node_listen(neap_node* node, char** why) {
  return Change(node, why, [&](Engine&) { return Unwrap(node)->Listen(); });
}

const char* neap_node_address(const neap_node* node, size_t index) {
  if (Check(node) != NEAP_OK) return nullptr;
  const ProgressThread::Lock lock = Unwrap(node)->TakeLock();
  const std::vector<std::string>& addresses = Unwrap(node)->addresses();
  return index < addresses.size() ? addresses[index].c_str() : nullptr;
}

const char* neap_node_metrics_address(const neap_node* node) {
  if (Check(node) != NEAP_OK) return nullptr;
  const ProgressThread::Lock lock = Unwrap(node)->TakeLock();
  return Unwrap(node)->metrics_address();
}

neap_status neap_node_reload(neap_node* node, const neap_profile* profile, char** why) {
  if (profile == nullptr)
    return Refuse(node, why, __func__, "`profile` is NULL; check that neap_profile_load() worked");
  return Change(node, why, [&](Engine&) { return Unwrap(node)->Reload(profile->settings); });
}

neap_status neap_node_reload_file(neap_node* node, const char* path, const char* const* settings,
                                  size_t setting_count, char** why) {
  if (const char* mistake = MistakeInSettings(settings, setting_count))
    return Refuse(node, why, __func__, mistake);
  if (const neap_status fault = Check(node)) return Explain(fault, why);
  // The files are read before the node's lock is taken.
  absl::StatusOr<neap::deploy::Settings> loaded;
  neap::deploy::KeyList listed;
  const neap_status status = Guard(why, [&] {
    loaded = neap::deploy::LoadProfile(
        path, std::vector<std::string>(settings, settings + setting_count), &listed);
    return absl::OkStatus();
  });
  if (status != NEAP_OK) return status;
  return Change(node, why, [&](Engine&) { return Unwrap(node)->ReloadOrRevoke(loaded, listed); });
}

neap_status neap_node_trim(neap_node* node) {
  return Change(node, nullptr, [&](Engine& engine) {
    engine.Trim();
    return NEAP_OK;
  });
}

void neap_node_close(neap_node* node, int64_t timeout_ns) {
  Shut(node, [&](Engine&) {
    Unwrap(node)->Close(TimeoutOf(timeout_ns));
    return NEAP_OK;
  });
}

void neap_node_destroy(neap_node* node) {
  if (node != nullptr) Node::Destroy(Unwrap(node));
}

neap_status neap_node_get_stats(const neap_node* node, neap_node_stats* stats) {
  if (const neap_status fault = Check(node)) return fault;
  if (!HasSize(stats)) {
    Unwrap(node)->ComplainOnAnyThread(
        "neap_node_get_stats: `stats` is NULL or has no `size`; set that to the struct's sizeof");
    return NEAP_INVALID_ARGUMENT;
  }
  if (stats->size == sizeof(void*)) {
    Unwrap(node)->ComplainOnAnyThread(
        "neap_node_get_stats: the struct's `size` is that of a pointer; take sizeof the struct "
        "itself");
  }
  const neap::core::Stats& from = Unwrap(node)->stats();
  return WriteSized(stats, [&](neap_node_stats& to) {
    to.memory_budget_bytes = from.budget_bytes.get();
    to.memory_bytes = from.memory_bytes.get();
    to.memory_peak_bytes = from.peak_bytes.get();
    to.peers = from.peers.get();
    to.messages_sent = from.messages_sent.get();
    to.messages_acknowledged = from.messages_acknowledged.get();
    to.messages_received = from.messages_received.get();
    to.messages_resent = from.messages_resent.get();
    to.reconnects = from.reconnects.get();
    to.refusals = from.refusals.get();
    to.protocol_errors = from.protocol_errors.get();
    to.unencrypted_links = from.unencrypted_links.get();
    return NEAP_OK;
  });
}

neap_status neap_node_metrics_text(const neap_node* node, char** text) {
  if (const neap_status fault = Check(node)) return fault;
  if (text == nullptr) {
    Unwrap(node)->ComplainOnAnyThread(
        "neap_node_metrics_text: `text` is NULL; pass the address of a variable for the result");
    return NEAP_INVALID_ARGUMENT;
  }
  return Guard(nullptr, [&] {
    const neap::metrics::Source source = Unwrap(node)->metrics_source();
    return CopyOut(neap::metrics::Render(neap::metrics::Collect({&source, 1})), text);
  });
}

neap_status neap_metrics_open(const neap_profile* profile, neap_metrics** metrics, char** why) {
  if (metrics == nullptr)
    return Refuse(nullptr, why, __func__,
                  "`metrics` is NULL; pass the address of a variable for the result");
  return Guard(why, [&] {
    auto opened =
        Metrics::Open(profile != nullptr ? profile->settings.metrics_listen : std::nullopt);
    if (opened.ok()) *metrics = reinterpret_cast<neap_metrics*>(opened->release());
    return opened.status();
  });
}

const char* neap_metrics_address(const neap_metrics* metrics) {
  return Check(metrics) == NEAP_OK ? Unwrap(metrics)->address() : nullptr;
}

neap_status neap_metrics_text(const neap_metrics* metrics, char** text) {
  if (const neap_status fault = Check(metrics)) return fault;
  if (text == nullptr) return NEAP_INVALID_ARGUMENT;
  return Guard(nullptr, [&] { return CopyOut(Unwrap(metrics)->Text(), text); });
}

void neap_metrics_destroy(neap_metrics* metrics) {
  if (metrics != nullptr) Metrics::Destroy(reinterpret_cast<Metrics*>(metrics));
}

neap_status neap_group_open(const neap_profile* profile, neap_group** group, char** why) {
  if (profile == nullptr)
    return Refuse(nullptr, why, __func__,
                  "`profile` is NULL; check that neap_profile_load() worked");
  if (group == nullptr)
    return Refuse(nullptr, why, __func__,
                  "`group` is NULL; pass the address of a variable for the result");
  return Guard(why, [&] {
    auto opened = Group::Open(profile->settings);
    if (opened.ok()) *group = reinterpret_cast<neap_group*>(new Group::Handle{*opened});
    return opened.status();
  });
}

void neap_group_destroy(neap_group* group) {
  if (Check(group) == NEAP_FORKED) return Unwrap(group)->group->CloseInherited();
  delete Unwrap(group);
}

neap_status neap_port_bind(neap_node* node, uint16_t* port, const neap_port_options* options,
                           char** why) {
  if (port == nullptr)
    return Refuse(node, why, __func__,
                  "`port` is NULL; pass the address of its number, or of a 0 for a free one");
  neap_port_options known{};
  if (const char* mistake = ReadSized(options, known)) return Refuse(node, why, __func__, mistake);
  CheckSizeOf(node, __func__, known.size);
  return Change(node, why, [&](Engine&) { return Unwrap(node)->Bind(*port, known); });
}

neap_status neap_port_unbind(neap_node* node, uint16_t port) {
  return Shut(node, [&](Engine&) {
    if (ProgressThread* thread = Unwrap(node)->thread()) thread->OnUnbind(port);
    return Unwrap(node)->AtTop([&](auto& top) { return top.Unbind(port); });
  });
}

neap_status neap_port_pause(neap_node* node, uint16_t port, int paused) {
  return Change(node, nullptr, [&](Engine& engine) { return engine.Pause(port, paused != 0); });
}

neap_status neap_port_pause_peer(neap_node* node, uint16_t port, neap_peer peer, int paused) {
  return Change(node, nullptr, [&](Engine&) {
    return Unwrap(node)->AtTop([&](auto& top) { return top.PausePeer(port, peer, paused != 0); });
  });
}

neap_status neap_port_drain(neap_node* node, uint16_t port, int draining) {
  return Change(node, nullptr, [&](Engine&) {
    return Unwrap(node)->AtTop([&](auto& top) { return top.Drain(port, draining != 0); });
  });
}

neap_status neap_port_get_stats(neap_node* node, uint16_t port, neap_port_stats* stats) {
  if (const neap_status fault = Check(node)) return fault;
  if (!HasSize(stats)) {
    return Refuse(node, nullptr, __func__,
                  "`stats` is NULL or has no `size`; set that to the struct's sizeof");
  }
  CheckSizeOf(node, __func__, stats->size);
  return WriteSized(stats, [&](neap_port_stats& to) {
    const ProgressThread::Lock lock = Unwrap(node)->TakeLock();
    return Unwrap(node)->engine().GetPortStats(port, to);
  });
}

neap_status neap_resolve(const char* name, char** address, char** why) {
  if (name == nullptr)
    return Refuse(nullptr, why, __func__, "`name` is NULL; pass a text such as localhost:18700");
  if (address == nullptr)
    return Refuse(nullptr, why, __func__,
                  "`address` is NULL; pass the address of a variable for the result");
  return Guard(why, [&] {
    const auto resolved = neap::api::Resolve(name);
    return resolved.ok() ? CopyOut(resolved->ToString(), address) : resolved.status();
  });
}

neap_status neap_connect(neap_node* node, const char* address, neap_peer* peer, char** why) {
  if (address == nullptr)
    return Refuse(node, why, __func__, "`address` is NULL; pass a text such as 192.0.2.1:18700");
  if (peer == nullptr)
    return Refuse(node, why, __func__,
                  "`peer` is NULL; pass the address of a variable for the result");
  return Change(node, why, [&](Engine& engine) {
    const auto parsed = neap::core::Address::Parse(address);
    if (!parsed.ok()) return parsed.status();
    const absl::StatusOr<neap_peer> handle = engine.Connect(*parsed);
    if (handle.ok()) *peer = *handle;
    return handle.status();
  });
}

neap_status neap_connect_by_name(neap_node* node, const char* names,
                                 const neap_connect_options* options, neap_peer* peer, char** why) {
  if (peer == nullptr)
    return Refuse(node, why, __func__,
                  "`peer` is NULL; pass the address of a variable for the result");
  return Change(node, why, [&](Engine& engine) {
    const absl::StatusOr<neap::core::Target> target = TargetOf(names, options);
    if (!target.ok()) return target.status();
    const absl::StatusOr<neap_peer> handle = engine.Connect(*target);
    if (handle.ok()) *peer = *handle;
    return handle.status();
  });
}

neap_status neap_peer_close(neap_node* node, neap_peer peer, int64_t timeout_ns) {
  return Shut(node, [&](Engine& engine) { return engine.Disconnect(peer, TimeoutOf(timeout_ns)); });
}

neap_status neap_peer_reset_link(neap_node* node, neap_peer peer) {
  return Change(node, nullptr, [&](Engine& engine) { return engine.ResetLink(peer); });
}

neap_status neap_peer_get_info(const neap_node* node, neap_peer peer, neap_peer_info* info) {
  if (const neap_status fault = Check(node)) return fault;
  if (!HasSize(info)) {
    return Refuse(node, nullptr, __func__,
                  "`info` is NULL or has no `size`; set that to the struct's sizeof");
  }
  CheckSizeOf(node, __func__, info->size);
  return WriteSized(info, [&](neap_peer_info& to) {
    const ProgressThread::Lock lock = Unwrap(node)->TakeLock();
    return Unwrap(node)->engine().GetPeerInfo(peer, to);
  });
}

[[gnu::hot]] neap_status neap_send(neap_node* node, uint16_t port, neap_peer peer,
                                   uint16_t remote_port, const neap_segment* payload,
                                   size_t segment_count, const neap_send_options* options) {
  if (payload == nullptr && segment_count != 0) [[unlikely]] {
    return Refuse(node, nullptr, __func__,
                  "`payload` is NULL; point it at the segments, or set `segment_count` to 0");
  }
  if (options == nullptr || options->size != sizeof *options) [[unlikely]] {
    neap_send_options known{};
    if (const char* mistake = ReadSized(options, known))
      return Refuse(node, nullptr, __func__, mistake);
    CheckSizeOf(node, __func__, known.size);
    known.size = sizeof known;
    return neap_send(node, port, peer, remote_port, payload, segment_count, &known);
  }
  if ((options->flags & NEAP_SEND_WAIT) != 0) [[unlikely]] {
    return SendWaiting(node, port, peer, remote_port, {payload, segment_count}, *options);
  }
  return Change(node, nullptr, [&](Engine& engine) {
    return engine.Send(port, peer, remote_port, {payload, segment_count}, *options);
  });
}

neap_status neap_cancel(neap_node* node, uint16_t port, neap_peer peer, uint64_t tag) {
  return Change(node, nullptr, [&](Engine& engine) { return engine.Cancel(port, peer, tag); });
}

void neap_flush(neap_node* node) {
  if (Check(node) != NEAP_OK) return;
  Guard(nullptr, [&] {
    const ProgressThread::Lock lock = Unwrap(node)->TakeLock();
    Unwrap(node)->Flush();
    return NEAP_OK;
  });
}

neap_status neap_buffer_allocate(neap_node* node, size_t size, void** data) {
  if (data == nullptr)
    return Refuse(node, nullptr, __func__,
                  "`data` is NULL; pass the address of a variable for the result");
  return Change(node, nullptr, [&](Engine& engine) { return engine.AllocateBuffer(size, *data); });
}

neap_status neap_buffer_allocate_for(neap_node* node, neap_peer peer, size_t size, void** data) {
  if (data == nullptr)
    return Refuse(node, nullptr, __func__,
                  "`data` is NULL; pass the address of a variable for the result");
  return Change(node, nullptr,
                [&](Engine& engine) { return engine.AllocateBufferFor(peer, size, *data); });
}

neap_status neap_buffer_register(neap_node* node, void* data, size_t size) {
  return Change(node, nullptr, [&](Engine& engine) { return engine.RegisterBuffer({data, size}); });
}

neap_status neap_buffer_release(neap_node* node, void* data) {
  return Change(node, nullptr, [&](Engine& engine) { return engine.ReleaseBuffer(data); });
}

neap_status neap_expose(neap_node* node, neap_peer peer, void* data, size_t size, uint32_t flags,
                        neap_cookie* cookie) {
  if (cookie == nullptr)
    return Refuse(node, nullptr, __func__,
                  "`cookie` is NULL; pass the address of a variable for the result");
  return Change(node, nullptr, [&](Engine& engine) {
    return engine.Expose(peer, {data, size}, flags, *cookie);
  });
}

neap_status neap_revoke(neap_node* node, neap_peer peer, const neap_cookie* cookie) {
  if (cookie == nullptr)
    return Refuse(node, nullptr, __func__, "`cookie` is NULL; pass the one from neap_expose()");
  return Change(node, nullptr, [&](Engine& engine) { return engine.Revoke(peer, *cookie); });
}

neap_status neap_read(neap_node* node, uint16_t port, neap_peer peer, const neap_cookie* cookie,
                      uint64_t offset, const neap_mutable_segment* into, size_t segment_count,
                      const neap_transfer_options* options) {
  // The two kinds differ only in const, and the core has one list for both directions.
  const auto* local = reinterpret_cast<const neap_segment*>(into);
  return Transfer(node, port, peer, /*write=*/false, cookie, offset, local, segment_count, options);
}

neap_status neap_write(neap_node* node, uint16_t port, neap_peer peer, const neap_cookie* cookie,
                       uint64_t offset, const neap_segment* from, size_t segment_count,
                       const neap_transfer_options* options) {
  return Transfer(node, port, peer, /*write=*/true, cookie, offset, from, segment_count, options);
}

[[gnu::hot]] neap_status neap_poll(neap_node* node, int64_t timeout_ns, neap_batch* batch) {
  if (timeout_ns != 0 || batch == nullptr || Check(node) != NEAP_OK) [[unlikely]]
    return PollFully(node, timeout_ns, batch);
  const neap_status status = Guard(
      nullptr, [&]() __attribute__((always_inline)) {
        const neap::core::Pass& pass = Unwrap(node)->engine().pass();
        if (!Unwrap(node)->TryPollBriefly()) [[unlikely]]
          return PollFully(node, 0, batch);
        const std::span<const neap_event> events = pass.events();
        *batch = {events.data(), events.size(), sizeof(neap_event)};
        return neap_status{NEAP_OK};
      });
  if (status != NEAP_OK) [[unlikely]]
    *batch = {.event_size = sizeof(neap_event)};
  return status;
}

int neap_node_fd(neap_node* node) {
  int fd = -1;
  if (CheckPolled(node) != NEAP_OK) {
    Complain(node, __func__, "the node has a progress thread; wait in neap_receive() instead");
    return fd;
  }
  Guard(nullptr, [&] {
    fd = Unwrap(node)->Fd();
    return NEAP_OK;
  });
  return fd;
}

void neap_node_wake(neap_node* node) {
  if (Check(node) == NEAP_OK) Unwrap(node)->Wake();
}

neap_status neap_message_keep(neap_node* node, const neap_event* message, const neap_event** kept) {
  if (const neap_status fault = CheckPolled(node)) return fault;
  if (kept == nullptr)
    return Refuse(node, nullptr, __func__,
                  "`kept` is NULL; pass the address of a variable for the result");
  return Guard(nullptr, [&] {
    return Unwrap(node)->AtTop([&](auto& top) { return top.Keep(message, *kept); });
  });
}

void neap_message_release(const neap_event* kept) {
  if (kept != nullptr) ProgressThread::Release(kept);
}

neap_status neap_node_start_thread(neap_node* node, uint16_t peer_port) {
  if (const neap_status fault = Check(node)) return fault;
  return Guard(nullptr, [&] { return Unwrap(node)->StartThread(peer_port); });
}

neap_status neap_receive(neap_node* node, uint16_t port, int64_t timeout_ns,
                         const neap_event** event) {
  if (event == nullptr)
    return Refuse(node, nullptr, __func__,
                  "`event` is NULL; pass the address of a variable for the result");
  return Sleep(node, [&](ProgressThread& thread, ProgressThread::Lock& lock) {
    return thread.Receive(lock, port, TimeoutOf(timeout_ns), *event);
  });
}
