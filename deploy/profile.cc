#include "deploy/profile.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "core/memory/memory.h"
#include "deploy/certificates.h"
#include "deploy/inheritance.h"
#include "deploy/keys.h"
#include "deploy/problems.h"
#include "deploy/reader.h"
#include "transports/kinds.h"

namespace neap::deploy {
namespace {

// The reader passes these on by number.
static_assert(schema::SHM == static_cast<int>(transports::kShm) &&
              schema::VERBS == static_cast<int>(transports::kVerbs) &&
              schema::TCP == static_cast<int>(transports::kTcp));
static_assert(schema::Verbs::SHARED == static_cast<int>(transports::ReceiveMode::kShared) &&
              schema::Verbs::PER_LINK == static_cast<int>(transports::ReceiveMode::kPerLink));
static_assert(schema::Security::PREFERRED == static_cast<int>(core::Encryption::kPreferred) &&
              schema::Security::REQUIRED == static_cast<int>(core::Encryption::kRequired));
static_assert(schema::Key::PAGES == static_cast<int>(plugins::Role::kPages) &&
              schema::Key::RECORDS == static_cast<int>(plugins::Role::kRecords) &&
              schema::Key::CHUNKS == static_cast<int>(plugins::Role::kChunks) &&
              schema::Key::RING == static_cast<int>(plugins::Role::kRing));

class StoppedClock final : public core::Clock {
 public:
  core::Time Now() const override { return {}; }
};

// The reader has checked them.
template <typename Texts>
std::vector<core::Address> AddressesOf(const Texts& texts) {
  std::vector<core::Address> addresses;
  addresses.reserve(texts.size());
  for (const std::string& text : texts) addresses.push_back(core::Address::Parse(text).value());
  return addresses;
}

std::map<uint16_t, core::PortLimits> PortsOf(const schema::Profile& profile) {
  std::map<uint16_t, core::PortLimits> ports;
  for (const auto& [number, limits] : profile.ports()) {
    ports[number] = {.queue_limit = limits.queue_limit(), .peer_limit = limits.peer_limit()};
  }
  return ports;
}

core::Config ConfigOf(const schema::Profile& profile) {
  return {
      .name = profile.name(),
      .cluster = profile.cluster(),
      .budget = profile.memory().budget(),
      .max_message_size = profile.limits().message_size(),
      .flow_window = profile.limits().flow_window(),
      .peer_window = profile.limits().peer_window(),
      .max_flows = static_cast<uint32_t>(profile.limits().flows_per_peer()),
      .ports = PortsOf(profile),
      .connect_timeout = core::Duration(profile.timeouts().connect()),
      .link_timeout = core::Duration(profile.timeouts().link()),
      .peer_timeout = core::Duration(profile.timeouts().peer()),
      .idle_probe = core::Duration(profile.timeouts().idle_probe()),
      .path_timeout = core::Duration(profile.timeouts().path()),
      .failback_time = core::Duration(profile.timeouts().failback()),
      .checksums = profile.checksums(),
  };
}

transports::ShmOptions OptionsOf(const schema::SharedMemory& shm) {
  return {.ring_size = shm.ring_size(),
          .allowed_users = {shm.allowed_users().begin(), shm.allowed_users().end()}};
}

transports::VerbsOptions OptionsOf(const schema::Verbs& verbs) {
  return {
      .min_receives = static_cast<uint32_t>(verbs.min_receives()),
      .max_receives = static_cast<uint32_t>(verbs.max_receives()),
      .sends_in_flight = static_cast<uint32_t>(verbs.sends_in_flight()),
      .ack_timeout = core::Duration(verbs.ack_timeout()),
      .traffic_class = static_cast<uint32_t>(verbs.traffic_class()),
      .receive_mode = static_cast<transports::ReceiveMode>(verbs.receive_queue()),
      .min_loan = verbs.register_from(),
  };
}

// The reserves depend on the limits and the plugins, and only the core knows how.
void CheckBudget(const Reading& reading, Problems& problems) {
  if (reading.refused.contains("memory") || reading.refused.contains("limits")) return;
  for (const plugins::Choice& choice : reading.plugins) {
    if (choice.plugin == nullptr) return;
  }
  const auto memory = core::Memory::Create(ConfigOf(reading.profile),
                                           {.factory = plugins::NewPoolFactory(reading.plugins),
                                            .clock = std::make_shared<StoppedClock>()});
  if (memory.ok()) return;

  Place place;  // Of the likeliest culprit that was given; the last wins.
  for (const char* name : {"ring", "allocators", "limits.message_size", "memory.budget"}) {
    if (reading.places.contains(name)) place = reading.places.at(name);
  }
  problems.Add(place, "memory.budget", std::string(memory.status().message()));
}

}  // namespace

absl::StatusOr<Settings> LoadProfile(const char* path, std::span<const std::string> settings,
                                     KeyList* listed) {
  const std::string file = path != nullptr ? path : "the default profile";
  Problems problems(file);
  std::optional<Value> root = path != nullptr ? ReadWithBases(file, problems) : Value();
  if (!root) return problems.ToStatus();
  for (const std::string& setting : settings) ApplySetting(setting, *root, problems);

  const bool whole = problems.count() == 0;
  Reading reading = ReadProfile(*root, problems);
  // Where keys are unknown, a list that is missing may only be misspelt.
  if (listed != nullptr && whole && !reading.refused.contains("security.key_file") &&
      (problems.count() == 0 || reading.places.contains("security.key_file"))) {
    *listed = ListKeyFiles(reading);
  }
  CheckBudget(reading, problems);
  std::vector<core::Key> keys = ReadKeys(reading, problems);
  std::optional<core::Certificates> certificates = ReadCertificates(reading, problems);
  if (problems.count() > 0) return problems.ToStatus();

  const schema::Profile& profile = reading.profile;
  Settings result{.core = ConfigOf(profile),
                  .shm = OptionsOf(profile.shm()),
                  .verbs = OptionsOf(profile.verbs()),
                  .heed_pressure = profile.memory().heed_pressure(),
                  .pools = plugins::NewPoolFactory(reading.plugins),
                  .yaml = std::move(reading.yaml),
                  .fixed = std::move(reading.fixed)};
  const schema::Security& security = profile.security();
  result.core.keys = std::move(keys);
  result.core.encryption = static_cast<core::Encryption>(security.encryption());
  result.core.certificates = std::move(certificates);
  result.private_key_file = security.private_key_file();
  result.core.info_keys.assign(security.info_keys().begin(), security.info_keys().end());
  result.key_files.assign(security.key_file().begin(), security.key_file().end());
  for (const plugins::Choice& choice : reading.plugins)
    result.plugins.push_back(choice.plugin->Describe());
  result.listen = AddressesOf(profile.listen());
  result.core.advertise = AddressesOf(profile.advertise());
  for (const int transport : profile.transports()) {
    result.transports.push_back(static_cast<core::TransportKind>(transport));
  }
  if (!profile.metrics().listen().empty()) {
    result.metrics_listen = core::Address::Parse(profile.metrics().listen()).value();
  }
  return result;
}

absl::Status CheckReload(const Settings& running, const Settings& wanted) {
  std::set<std::string> keys;
  for (const auto& [one, other] :
       {std::tie(running.fixed, wanted.fixed), std::tie(wanted.fixed, running.fixed)}) {
    for (const auto& [key, values] : one) {
      if (!other.contains(key) || other.at(key) != values) keys.insert(key);
    }
  }
  if (keys.empty()) return absl::OkStatus();
  return core::Fail(NEAP_NEEDS_RESTART, "a running node cannot change " +
                                            absl::StrJoin(keys, ", ") +
                                            "; restore that and reload again, or restart");
}

}  // namespace neap::deploy
