#include "bindings/libfabric/settings.h"

#include <rdma/providers/fi_prov.h>

#include <string>
#include <utility>

#include "bindings/libfabric/boundary.h"

namespace neap::fabric {
namespace {

std::string Parameter(const char* name) {
  char* value = nullptr;
  return fi_param_get_str(&provider, name, &value) == 0 ? value : "";
}

void ForwardLog(LogLevel level, std::string_view line) noexcept {
  Guard([&] {
    Log(level == LogLevel::kInfo ? FI_LOG_INFO : FI_LOG_WARN, std::string(line).c_str());
    return 0;
  });
}

}  // namespace

void DefineParameters() {
  fi_param_define(&provider, "profile", FI_PARAM_STRING,
                  "The Neap profile of each endpoint: its budget, transports, timeouts and keys "
                  "(default: the built-in one)");
  fi_param_define(&provider, "iface", FI_PARAM_STRING,
                  "The network interface to listen on. Any but loopback needs a profile with a key "
                  "(default: lo)");
}

std::optional<Address> DefaultAddress(int family, const std::optional<Address>& destination) {
  std::string interface = Parameter("iface");
  if (interface.empty() && destination) return Address::Towards(*destination);
  if (interface.empty()) interface = "lo";
  const std::optional<Address> address = Address::OfInterface(interface.c_str(), family);
  if (!address) {
    Refuse(FI_ENODATA, "the interface \"" + interface +
                           "\" has no address of the kind asked for; set FI_NEAP_IFACE to another");
  }
  return address;
}

std::optional<Carrier> OpenCarrier(Address& name, int& error) {
  try {
    // No datagram is larger, so a higher limit would only tie up the budget.
    const Profile profile =
        Profile::Load(Parameter("profile"), {"listen=\"" + name.Text() + '"',
                                             "limits.message_size=" + std::to_string(kMaxEager)})
            .value();
    Node node = Node::Open(profile, {.log = ForwardLog}).value();
    const size_t reserve = 2 * RoomFor(node);
    const Result<Port> port = node.Bind(kPort, {.reserve_bytes = reserve});
    if (!port.ok()) {
      error = Refuse(FI_ENOMEM,
                     "half of memory.budget is for unexpected messages, and the rest is "
                     "too little; raise it: " +
                         std::string(port.error().what()));
      return {};
    }
    const std::string address = node.Listen().value().at(0);
    name.port = static_cast<uint16_t>(std::stoul(address.substr(address.rfind(':') + 1)));
    return Carrier{std::move(node), port.value()};
  } catch (const Error& failure) {
    const neap_status code = failure.status().code();
    error = Refuse(code == NEAP_ADDRESS_IN_USE ? FI_EADDRINUSE
                   : code == NEAP_NO_MEMORY    ? FI_ENOMEM
                                               : FI_EINVAL,
                   failure.what());
    return {};
  }
}

}  // namespace neap::fabric
