#include "core/engine/ping_service.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "core/base/try_heap.h"

namespace neap::core {

// A ping that cannot be answered now goes unanswered, as in RDS.
void PingService::OnMessage(PeerState& from, const neap_event& ping, Lane lane) {
  if (ping.remote_port == NEAP_PING_PORT) return;  // Two nodes would answer each other for ever.
  TryHeap([&] { Answer(Connection::Of(from), ping, lane); });
}

void PingService::Answer(Connection& asker, const neap_event& ping, Lane lane) {
  const std::string_view header(static_cast<const char*>(ping.header), ping.header_size);
  const std::string info =
      header == NEAP_INFO_HEADER && MayHaveInfo(asker) ? WriteInfo(sources_, asker) : "";
  const Segment payload{info.data(), info.size()};
  asker.traffic().sender().Send(
      {.port = NEAP_PING_PORT,
       .flow = {ping.remote_port, lane},
       .flags = Entry::kInternal,
       .essential = !info.empty(),  // It is wanted most when the budget is used up.
       .header = {ping.header, ping.header_size},
       .payload = {&payload, 1},
       .payload_size = payload.size});
}

bool PingService::MayHaveInfo(const Connection& asker) const {
  const Key* key = asker.key();
  const bool listed =
      key != nullptr && std::ranges::count(sources_.env.config.info_keys, key->name) != 0;
  return listed || asker.IsSameUser();
}

}  // namespace neap::core
