#include "tools/bench/encryption.h"

#include <gcrypt.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "tools/bench/reply_contenders.h"
#include "tools/bench/server.h"

namespace neap::bench {
namespace {

// A key, and a P-256 certificate that is its own authority, for as long as the benchmark runs.
class Secrets {
 public:
  static const Secrets& Get() {
    static const Secrets kSecrets;
    return kSecrets;
  }
  Secrets(const Secrets&) = delete;
  Secrets& operator=(const Secrets&) = delete;
  ~Secrets() {
    std::error_code ignored;
    std::filesystem::remove_all(directory_, ignored);
  }

  const std::string& directory() const { return directory_; }
  Words ByKey() const {
    return {"security.encryption=required", "security.key_file=" + directory_ + "/bench.key"};
  }
  Words ByCertificate() const {
    return {"security.encryption=required",
            "security.certificate_file=" + directory_ + "/certificate.pem",
            "security.ca_file=" + directory_ + "/certificate.pem",
            "security.private_key_file=" + directory_ + "/private.pem"};
  }

 private:
  Secrets() : directory_(std::filesystem::temp_directory_path() / "neap-bench-XXXXXX") {
    Check(mkdtemp(directory_.data()) != nullptr ? 0 : -1, "make a directory for keys");
    Process({"sh", "-ec",
             R"(cd "$0"; openssl rand -hex 32 >bench.key
                openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 \
                  -subj /CN=bench -addext subjectAltName=DNS:bench -keyout private.pem \
                  -out certificate.pem 2>/dev/null
                echo made)",
             directory_})
        .Read("made");
  }

  std::string directory_;
};

// The files are made only if such a row is run.
Contender Later(const std::string& name, const std::function<Contender(const Secrets&)>& make) {
  return {name,
          [=](const Load& load, uint64_t count) { return make(Secrets::Get()).run(load, count); }};
}

Sample SealAlone(const Load& load, uint64_t count) {
  const auto check = [](gcry_error_t error) {
    if (error != 0) throw std::runtime_error(gcry_strerror(error));
  };
  gcry_check_version(nullptr);
  gcry_cipher_hd_t cipher = nullptr;
  check(gcry_cipher_open(&cipher, GCRY_CIPHER_AES128, GCRY_CIPHER_MODE_GCM, 0));
  const std::unique_ptr<gcry_cipher_handle, decltype(&gcry_cipher_close)> owner(cipher,
                                                                                gcry_cipher_close);
  std::array<char, 16> block{};
  check(gcry_cipher_setkey(cipher, block.data(), block.size()));
  const std::string message(load.size, 'm');
  std::string sealed = message;
  const Clock::time_point start = Clock::now();
  for (uint64_t done = 0; done < count; ++done) {
    check(gcry_cipher_setiv(cipher, block.data(), 12));
    check(
        gcry_cipher_encrypt(cipher, sealed.data(), sealed.size(), message.data(), message.size()));
    check(gcry_cipher_gettag(cipher, block.data(), block.size()));
  }
  return {static_cast<double>(count) / SecondsSince(start)};
}

}  // namespace

Contender EncryptedNeap() {
  return Later("encrypted", [](const Secrets& secrets) { return Neap("", secrets.ByKey()); });
}

Contender EncryptedReplies(const std::string& name, const Words& options) {
  return Later(name, [=](const Secrets& secrets) {
    return NeapReplies("", SetOptions(secrets.ByKey()) + options);
  });
}

Contender GrpcRepliesWithTls() {
  return Later("gRPC with TLS", [](const Secrets& secrets) {
    return GrpcReplies({"--tls=" + secrets.directory()});
  });
}

Contender CipherAlone() { return {"the cipher alone", SealAlone}; }

Contender SlowerOf(const Contender& one, const Contender& other) {
  return {
      "the slower of the two", [=](const Load& load, uint64_t count) {
        return Sample{std::min(one.run(load, count).per_second, other.run(load, count).per_second)};
      }};
}

void IdleEncryptedPeers(const std::string& row, Words& /*failures*/) {
  constexpr int kPeers = 10'000;
  const auto measure = [](const Words& settings) {
    Server server(NeapPeer("tcp", settings + Words{kRoomyBudget, "timeouts.connect=60s"}));
    const double before = server.Resident();
    Crowd crowd = server.Join(kPeers);
    Sleep(kSettleSeconds);
    const double each = (server.Resident() - before) / kPeers;
    crowd.Ask("pending");  // Throws if a peer has been lost.
    return each;
  };
  const double clear = measure({});
  for (const auto& [how, settings] : {std::pair("a key", Secrets::Get().ByKey()),
                                      {"certificates", Secrets::Get().ByCertificate()}}) {
    const double more = measure(settings) - clear;
    Print(row, {absl::StrFormat("Resident for each of %d idle peers with %s, over one in the clear",
                                kPeers, how),
                absl::StrFormat("%.0f B", more), "at most 256 B", more <= 256});
  }
}

void EncryptedCrowd(const std::string& row, Words& /*failures*/) {
  constexpr int kPeers = 1000;
  for (const auto& [how, settings] : {std::pair("a key", Secrets::Get().ByKey()),
                                      {"certificates", Secrets::Get().ByCertificate()}}) {
    const Words program = NeapPeer("tcp", settings);
    Server server(program);
    Crowd early = server.Join(1);
    const double goal = server.Number("received") + kPeers;
    Process crowd(program);
    const Clock::time_point start = Clock::now();
    crowd.Ask("connect " + server.address() + " " + std::to_string(kPeers));
    crowd.Ask("send 1 64 64");
    server.AwaitReceived(goal);
    const double seconds = SecondsSince(start);
    const double lost = early.Ask("metric neap_reconnects_total");
    Print(row, {absl::StrFormat("Until %d peers that connect at once with %s are up", kPeers, how),
                absl::StrFormat("%.2f s, and an earlier peer lost %.0f links", seconds, lost),
                "at most 5 s, and none", seconds <= 5 && lost == 0});
  }
}

}  // namespace neap::bench
