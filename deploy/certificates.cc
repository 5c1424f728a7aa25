#include "deploy/certificates.h"

#include <array>
#include <string>
#include <tuple>
#include <utility>

#include "absl/strings/str_split.h"
#include "core/wire/tls_context.h"
#include "deploy/keys.h"

namespace neap::deploy {
namespace {

constexpr size_t kMaxPemFile = core::kMiB;

}  // namespace

std::optional<core::Certificates> ReadCertificates(const Reading& reading, Problems& problems) {
  if (reading.refused.contains("security")) return std::nullopt;
  const schema::Security& security = reading.profile.security();
  const size_t problems_before = problems.count();
  const auto refuse = [&](const std::string& key, const std::string& text) {
    problems.Add(reading.PlaceOf(key), key, text);
  };
  core::Certificates certificates;
  const std::array files = {
      std::tuple("security.certificate_file", &security.certificate_file(), &certificates.chain),
      std::tuple("security.private_key_file", &security.private_key_file(),
                 &certificates.private_key),
      std::tuple("security.ca_file", &security.ca_file(), &certificates.authorities)};
  const bool certified =
      !(security.certificate_file() + security.private_key_file() + security.ca_file()).empty();

  if (certified && security.encryption() == schema::Security::OFF) {
    refuse("security.encryption",
           "is off, so the certificate would not be used; set it to required");
  } else if (security.key_file().empty() && security.encryption() == schema::Security::PREFERRED) {
    refuse("security.encryption",
           "preferred needs security.key_file, whose proof keeps the offer from being removed on "
           "the way; name a key, or use certificates with required");
  } else if (security.key_file().empty() && !certified &&
             security.encryption() == schema::Security::REQUIRED) {
    refuse("security.encryption",
           "peers have nothing to prove; set security.key_file, or security.certificate_file, "
           "private_key_file and ca_file");
  }
  if (!certified) return std::nullopt;

  for (const auto& [key, path, content] : files) {
    if (path->empty()) {
      refuse(key, "is missing; set certificate_file, private_key_file and ca_file together");
    } else if (absl::StatusOr<std::string> text = ReadStart(*path, kMaxPemFile + 1); !text.ok()) {
      refuse(key, std::string(text.status().message()));
    } else if (text->size() > kMaxPemFile) {
      refuse(key, "the file is larger than 1 MiB; check the path");
    } else {
      *content = *std::move(text);
    }
  }
  if (problems.count() != problems_before) return std::nullopt;
  if (const absl::Status status = core::TlsContext::Create(certificates).status(); !status.ok()) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(status.message(), absl::MaxSplits(": ", 1));
    refuse(parts.first, parts.second);
  }
  return certificates;
}

}  // namespace neap::deploy
