#include "core/wire/hello.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/base/config.h"
#include "core/base/status.h"
#include "core/wire/hello.pb.h"

namespace neap::core {
namespace {

constexpr size_t kMaxName = 63;
constexpr size_t kMaxReason = 400;

bool IsUsable(const Hello& hello) {
  return hello.frame_size >= kMinFrameSize && hello.fragment_size >= kMinFrameSize &&
         hello.max_flows != 0;
}

// One that a later version writes in another way is of no use here, but no reason to refuse.
std::vector<Address> AdvertisedIn(const wire::Hello& message) {
  std::vector<Address> addresses;
  for (const std::string& text : message.advertised()) {
    if (addresses.size() == kMaxAdvertised) break;
    const absl::StatusOr<Address> address = Address::Parse(text, Address::Scope::kNumber);
    if (address.ok()) addresses.push_back(*address);
  }
  return addresses;
}

}  // namespace

std::string Encode(const Hello& hello) {
  wire::Hello message;
  message.set_min_version(hello.min_version);
  message.set_max_version(hello.max_version);
  message.set_cluster(hello.cluster);
  message.set_name(hello.name);
  message.set_incarnation(hello.incarnation);
  message.set_dialler_id(hello.dialler_id);
  message.set_acceptor_id(hello.acceptor_id);
  message.set_generation(hello.generation);
  message.set_frame_size(hello.frame_size);
  message.set_fragment_size(hello.fragment_size);
  message.set_max_flows(hello.max_flows);
  message.set_checksums(hello.checksums);
  message.set_refusal(static_cast<wire::Hello::Refusal>(hello.refusal));
  message.set_reason(hello.reason);
  message.set_nonce(hello.nonce);
  message.set_trial(hello.trial);
  message.set_address_number(hello.address_number);
  for (const Address& address : hello.advertised) message.add_advertised(address.ToString());
  message.set_transports(hello.transports);
  message.set_first_allowance(hello.first_allowance);
  message.set_peer_timeout(hello.peer_timeout_ms);
  message.set_encryption(static_cast<uint32_t>(hello.encryption));
  message.set_local(hello.local);
  message.set_certificate(hello.certificate);
  return message.SerializeAsString();
}

std::optional<Hello> DecodeHello(const std::string& bytes) {
  wire::Hello message;
  if (!message.ParseFromString(bytes)) return std::nullopt;
  // A refusal that a later version has added is at worst a passing one.
  const Refusal refusal = wire::Hello::Refusal_IsValid(message.refusal())
                              ? static_cast<Refusal>(message.refusal())
                              : Refusal::kNotNow;
  return Hello{.min_version = message.min_version(),
               .max_version = message.max_version(),
               .cluster = Printable(message.cluster(), kMaxName + 1),
               .name = Printable(message.name(), kMaxName),
               .incarnation = message.incarnation(),
               .dialler_id = message.dialler_id(),
               .acceptor_id = message.acceptor_id(),
               .generation = message.generation(),
               .frame_size = message.frame_size(),
               .fragment_size = message.fragment_size(),
               .max_flows = message.max_flows(),
               .checksums = message.checksums(),
               .refusal = refusal,
               .reason = Printable(message.reason(), kMaxReason),
               .nonce = message.nonce(),
               .trial = message.trial(),
               .address_number = static_cast<uint8_t>(message.address_number()),
               .advertised = AdvertisedIn(message),
               .transports = message.transports(),
               .first_allowance = message.first_allowance(),
               .peer_timeout_ms = message.peer_timeout(),
               .encryption = static_cast<Encryption>(
                   std::min(message.encryption(), static_cast<uint32_t>(Encryption::kRequired))),
               .local = message.local(),
               .certificate = message.certificate()};
}

Hello Redacted(const Hello& hello) {
  return {.cluster = hello.cluster,
          .frame_size = hello.frame_size,
          .fragment_size = hello.fragment_size,
          .max_flows = hello.max_flows,
          .refusal = hello.refusal,
          .reason = hello.reason};
}

std::string FindConflict(const Hello& dialler, const Hello& acceptor) {
  if (dialler.min_version > acceptor.max_version || acceptor.min_version > dialler.max_version) {
    return absl::StrFormat(
        "the dialler speaks wire versions %d to %d, the listener %d to %d; upgrade the older one",
        dialler.min_version, dialler.max_version, acceptor.min_version, acceptor.max_version);
  }
  if (dialler.cluster != acceptor.cluster) {
    return absl::StrFormat(
        R"(the dialler is in cluster "%s", the listener in "%s"; check the address and `cluster`)",
        dialler.cluster, acceptor.cluster);
  }
  if (!IsUsable(dialler) || !IsUsable(acceptor)) {
    return absl::StrFormat(
        "the dialler takes frames of %d bytes, fragments of %d and %d flows, the listener %d, %d "
        "and %d; each needs at least %d bytes and one flow",
        dialler.frame_size, dialler.fragment_size, dialler.max_flows, acceptor.frame_size,
        acceptor.fragment_size, acceptor.max_flows, kMinFrameSize);
  }
  return {};
}

}  // namespace neap::core
