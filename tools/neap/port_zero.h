// A client of port 0, where every node answers pings and asks for its report.
#ifndef NEAP_TOOLS_NEAP_PORT_ZERO_H_
#define NEAP_TOOLS_NEAP_PORT_ZERO_H_

#include <optional>
#include <string>

#include "tools/neap/cli.h"
#include "tools/neap/commands.h"

namespace neap::cli {

// Its calls throw on a failure, and return false or nothing if a signal cuts them short.
class PortZero {
 public:
  // `max_answer` is as a port's max_message_size.
  PortZero(const Profile& profile, const std::string& address, uint64_t max_answer);

  bool Connect() { return Await(EventType::kPeerUp, Clock::time_point::max()).has_value(); }
  // Returns the answer's payload.
  std::optional<std::string> Ask(Bytes header, Bytes payload);
  bool Sleep(Duration time);
  void Close() { node_.Close(kCloseTimeout); }

  neap_peer_info info() const { return node_.Info(peer_).value_or(neap_peer_info{}); }
  std::string Describe() const;

 private:
  std::optional<std::string> Await(EventType wanted, Clock::time_point deadline);

  const std::string address_;
  Node node_;
  const StopSignal stop_;
  const Port port_;
  const Peer peer_;
};

}  // namespace neap::cli

#endif  // NEAP_TOOLS_NEAP_PORT_ZERO_H_
