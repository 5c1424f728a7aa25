#include "core/wire/tls_session.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <array>
#include <new>
#include <utility>

#include "absl/strings/escaping.h"

namespace neap::core {
namespace {

// The two ends have settled on a key already, so this need not say which.
constexpr std::string_view kKeyIdentity = "neap";
constexpr std::array<unsigned char, 2> kAes128GcmSha256 = {0x13, 0x01};

const unsigned char* BytesOf(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string_view TextOf(const unsigned char* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

}  // namespace

void TlsSession::Prepare(SSL_CTX* context) {
  SSL_CTX_set_alpn_select_cb(context, SelectProtocol, nullptr);
}

TlsSession::TlsSession(const TlsContext& context, Terms terms) : terms_(std::move(terms)) {
  // TLS signs and authenticates its own messages, and so whatever their extensions hold.
  const std::string name = "neap/1/" + absl::BytesToHexString(terms_.binding);
  protocols_ = static_cast<char>(name.size()) + name;

  const bool keyed = !terms_.shared_key.empty();
  ssl_.reset(SSL_new(keyed ? context.for_keys() : context.for_certificates()));
  OpenSslPtr<BIO> input(BIO_new(BIO_s_mem()));
  OpenSslPtr<BIO> output(BIO_new(BIO_s_mem()));
  SSL* ssl = ssl_.get();
  // Unlike the others, SSL_set_alpn_protos() returns 0 for success.
  if (ssl == nullptr || !input || !output || SSL_set_app_data(ssl, this) != 1 ||
      (terms_.client && SSL_set_alpn_protos(ssl, BytesOf(protocols_), protocols_.size()) != 0)) {
    ERR_clear_error();
    throw std::bad_alloc();
  }
  SSL_set_bio(ssl, input.release(), output.release());
  if (terms_.client) {
    if (keyed) SSL_set_psk_use_session_callback(ssl, OfferKey);
    SSL_set_connect_state(ssl);
  } else {
    if (keyed) {
      SSL_set_psk_find_session_callback(ssl, FindKey);
      // It has no certificate, so it can finish only by the key, and asks for none either.
      SSL_set_verify(ssl, SSL_VERIFY_NONE, nullptr);
    }
    SSL_set_accept_state(ssl);
  }
}

TlsSession::~TlsSession() { OPENSSL_cleanse(terms_.shared_key.data(), terms_.shared_key.size()); }

TlsSession& TlsSession::Of(SSL* ssl) { return *static_cast<TlsSession*>(SSL_get_app_data(ssl)); }

SSL_SESSION* TlsSession::NewKeySession() const {
  SSL_SESSION* session = SSL_SESSION_new();
  const SSL_CIPHER* cipher = SSL_CIPHER_find(ssl_.get(), kAes128GcmSha256.data());
  const std::string& key = terms_.shared_key;
  if (session != nullptr && cipher != nullptr &&
      SSL_SESSION_set1_master_key(session, BytesOf(key), key.size()) == 1 &&
      SSL_SESSION_set_cipher(session, cipher) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

// There is one cipher suite, so a second call cannot be for another digest.
int TlsSession::OfferKey(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity,
                         size_t* size, SSL_SESSION** session) {
  *identity = BytesOf(kKeyIdentity);
  *size = kKeyIdentity.size();
  *session = Of(ssl).NewKeySession();
  return *session != nullptr ? 1 : 0;
}

int TlsSession::FindKey(SSL* ssl, const unsigned char* identity, size_t size,
                        SSL_SESSION** session) {
  *session = TextOf(identity, size) == kKeyIdentity ? Of(ssl).NewKeySession() : nullptr;
  return *session != nullptr ? 1 : 0;
}

int TlsSession::SelectProtocol(SSL* ssl, const unsigned char** selected,
                               unsigned char* selected_size, const unsigned char* offered,
                               unsigned int offered_size, void* /*context*/) {
  if (TextOf(offered, offered_size) != Of(ssl).protocols_) return SSL_TLSEXT_ERR_ALERT_FATAL;
  *selected = offered + 1;
  *selected_size = offered[0];
  return SSL_TLSEXT_ERR_OK;
}

void TlsSession::Feed(std::string_view input) {
  ERR_clear_error();  // SSL_get_error() would take an older one for its own.
  const int size = static_cast<int>(input.size());
  if (size != 0 && BIO_write(SSL_get_rbio(ssl_.get()), input.data(), size) != size)
    throw std::bad_alloc();
}

void TlsSession::Drain(std::string& output) {
  BIO* bio = SSL_get_wbio(ssl_.get());
  char* data = nullptr;
  if (const auto size = BIO_get_mem_data(bio, &data); size > 0) output.append(data, size);
  BIO_reset(bio);
}

// OpenSSL would finish with a peer that leaves out the protocol, and with it the binding.
bool TlsSession::IsAsAgreed() const {
  SSL* ssl = ssl_.get();
  const unsigned char* protocol = nullptr;
  unsigned int size = 0;
  SSL_get0_alpn_selected(ssl, &protocol, &size);
  if (TextOf(protocol, size) != std::string_view(protocols_).substr(1)) return false;
  if (terms_.shared_key.empty()) {
    return SSL_session_reused(ssl) == 0 && SSL_get0_peer_certificate(ssl) != nullptr &&
           SSL_get_verify_result(ssl) == X509_V_OK;
  }
  // The peer's share of the key exchange is what gives forward secrecy.
  EVP_PKEY* share = nullptr;
  const bool exchanged = SSL_get_peer_tmp_key(ssl, &share) == 1;
  EVP_PKEY_free(share);
  return SSL_session_reused(ssl) == 1 && exchanged;
}

TlsSession::Progress TlsSession::Advance(std::string_view input, std::string& output) {
  Feed(input);
  SSL* ssl = ssl_.get();
  const int result = SSL_do_handshake(ssl);
  if (result == 1 && !IsAsAgreed()) {
    failure_ = "TLS has not finished on the terms that were agreed; check what lies on the path";
    return Progress::kFailed;
  }
  if (result == 1 || SSL_get_error(ssl, result) == SSL_ERROR_WANT_READ) {
    Drain(output);
    return result == 1 ? Progress::kFinished : Progress::kUnfinished;
  }
  const std::string cause = TakeOpenSslError();
  // A session that was made from a key starts out with a bad verdict.
  const auto verdict = SSL_get_verify_result(ssl);
  if (terms_.shared_key.empty() && verdict != X509_V_OK) {
    failure_ = std::string(terms_.client ? "the listener's" : "the dialler's") +
               " certificate is refused: " + X509_verify_cert_error_string(verdict) +
               "; run `neap doctor` there, and compare security.ca_file";
  } else {
    failure_ = "the TLS handshake has failed: " + cause + "; check what lies on the path";
  }
  return Progress::kFailed;
}

std::string TlsSession::PeerRole() const { return RoleIn(SSL_get0_peer_certificate(ssl_.get())); }

bool TlsSession::PeerHasName(const std::string& name) const {
  constexpr unsigned kFlags = X509_CHECK_FLAG_ALWAYS_CHECK_SUBJECT | X509_CHECK_FLAG_NO_WILDCARDS;
  // To OpenSSL, a leading dot stands for any name in that domain.
  return name == PeerRole() || (!name.starts_with('.') &&
                                X509_check_host(SSL_get0_peer_certificate(ssl_.get()), name.data(),
                                                name.size(), kFlags, nullptr) == 1);
}

std::string TlsSession::Protect(std::string_view text) {
  std::string record;
  if (SSL_write(ssl_.get(), text.data(), static_cast<int>(text.size())) > 0) Drain(record);
  ERR_clear_error();
  return record;
}

std::optional<std::string> TlsSession::Unprotect(std::string_view record) {
  std::string text(record.size(), '\0');
  Feed(record);
  const int size = SSL_read(ssl_.get(), text.data(), static_cast<int>(text.size()));
  ERR_clear_error();
  if (size <= 0) return std::nullopt;
  text.resize(size);
  return text;
}

std::optional<LinkKeys> TlsSession::ExportKeys() const {
  const auto derive = [&](std::string_view label, SealKey& key) {
    return SSL_export_keying_material(ssl_.get(), key.secret.data(), key.secret.size(),
                                      label.data(), label.size(), BytesOf(terms_.binding),
                                      terms_.binding.size(), /*use_context=*/1) == 1;
  };
  std::optional<LinkKeys> keys(std::in_place);
  if (!derive("EXPERIMENTAL neap dialler 1", terms_.client ? keys->out : keys->in) ||
      !derive("EXPERIMENTAL neap listener 1", terms_.client ? keys->in : keys->out)) {
    ERR_clear_error();
    keys.reset();
  }
  return keys;
}

}  // namespace neap::core
