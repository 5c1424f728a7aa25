#include "core/wire/tls_context.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <ctime>
#include <new>
#include <span>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "core/wire/tls_session.h"

namespace neap::core {
namespace {

constexpr size_t kMaxRole = 63;
// 112 bits: RSA from 2,048 bits on, and no SHA-1.
constexpr int kSecurityLevel = 2;
constexpr int kMaxChainSize = 16 * kKiB;

absl::Status BadFile(const char* key, const std::string& text) {
  ERR_clear_error();
  return Fail(NEAP_BAD_PROFILE, absl::StrCat("security.", key, ": ", text));
}

// Whatever the machine's openssl.cnf says, this is all that is spoken.
OpenSslPtr<SSL_CTX> NewContext() {
  OpenSslPtr<SSL_CTX> owner(SSL_CTX_new(TLS_method()));
  SSL_CTX* context = owner.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
      SSL_CTX_set1_groups_list(context, "X25519") != 1 ||
      SSL_CTX_set_num_tickets(context, 0) != 1) {
    return nullptr;
  }
  SSL_CTX_set_security_level(context,
                             std::max(SSL_CTX_get_security_level(context), kSecurityLevel));
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN | SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_max_cert_list(context, kMaxChainSize);
  // Where a key is to be proven there is no authority, so no certificate can stand in for it.
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // A common name counts as a peer's name, so an authority's name constraints must bind it too.
  X509_VERIFY_PARAM_set_hostflags(SSL_CTX_get0_param(context),
                                  X509_CHECK_FLAG_ALWAYS_CHECK_SUBJECT);
  TlsSession::Prepare(context);
  return owner;
}

OpenSslPtr<BIO> ReaderOf(const std::string& text) {
  OpenSslPtr<BIO> bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
  if (!bio) throw std::bad_alloc();
  return bio;
}

// Without this OpenSSL would ask on the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

// Empty if there is none, or if any is damaged.
std::vector<OpenSslPtr<X509>> CertificatesIn(const std::string& pem) {
  ERR_clear_error();
  const OpenSslPtr<BIO> bio = ReaderOf(pem);
  std::vector<OpenSslPtr<X509>> all;
  while (OpenSslPtr<X509> next{PEM_read_bio_X509(bio.get(), nullptr, NoPassphrase, nullptr)})
    all.push_back(std::move(next));
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) all.clear();
  ERR_clear_error();
  return all;
}

int64_t ExpiryOf(const OpenSslPtr<X509>& certificate) {
  std::tm time{};
  return ASN1_TIME_to_tm(X509_get0_notAfter(certificate.get()), &time) == 1 ? timegm(&time) : 0;
}

std::string RoleOfName(const ASN1_STRING* name) {
  unsigned char* text = nullptr;
  const int size = ASN1_STRING_to_UTF8(&text, name);
  if (size < 0) return {};
  const auto release = [](unsigned char* bytes) { OPENSSL_free(bytes); };
  const std::unique_ptr<unsigned char, decltype(release)> owner(text);
  const std::string_view whole(reinterpret_cast<const char*>(text), size);
  const std::string role(whole.substr(0, whole.find('.')));
  return role == Printable(role, kMaxRole) ? role : std::string();
}

}  // namespace

void FreeOpenSsl::operator()(BIO* bio) const { BIO_free(bio); }
void FreeOpenSsl::operator()(EVP_PKEY* key) const { EVP_PKEY_free(key); }
void FreeOpenSsl::operator()(SSL* session) const { SSL_free(session); }
void FreeOpenSsl::operator()(SSL_CTX* context) const { SSL_CTX_free(context); }
void FreeOpenSsl::operator()(X509* certificate) const { X509_free(certificate); }
void FreeOpenSsl::operator()(X509_STORE_CTX* context) const { X509_STORE_CTX_free(context); }

std::string TakeOpenSslError() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "OpenSSL gives no cause";
}

std::string RoleIn(X509* certificate) {
  const X509_NAME* subject = X509_get_subject_name(certificate);
  if (const int index = X509_NAME_get_index_by_NID(subject, NID_commonName, -1); index >= 0) {
    // With two, whoever signed it may have looked at the other.
    if (X509_NAME_get_index_by_NID(subject, NID_commonName, index) >= 0) return {};
    return RoleOfName(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, index)));
  }
  const std::unique_ptr<GENERAL_NAMES, decltype(&GENERAL_NAMES_free)> names(
      static_cast<GENERAL_NAMES*>(
          X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  for (int index = 0; index < sk_GENERAL_NAME_num(names.get()); ++index) {
    int type = 0;
    const void* name = GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(names.get(), index), &type);
    if (type == GEN_DNS) return RoleOfName(static_cast<const ASN1_STRING*>(name));
  }
  return {};
}

absl::StatusOr<std::shared_ptr<const TlsContext>> TlsContext::Create(
    const std::optional<Certificates>& certificates) {
  auto context = std::make_shared<TlsContext>();
  context->for_keys_ = NewContext();
  if (certificates) context->for_certificates_ = NewContext();
  if (!context->for_keys_ || (certificates && !context->for_certificates_)) {
    return BadFile("encryption", "OpenSSL cannot set up TLS 1.3 with X25519 and AES-128-GCM (" +
                                     TakeOpenSslError() +
                                     "); check its configuration on this machine");
  }
  if (certificates) {
    if (absl::Status status = context->Load(*certificates); !status.ok()) return status;
  }
  return context;
}

absl::Status TlsContext::Load(const Certificates& certificates) {
  constexpr const char* kNoCertificate =
      "it holds no certificate, or a damaged one; give a file in PEM format";
  SSL_CTX* context = for_certificates();
  const std::vector<OpenSslPtr<X509>> chain = CertificatesIn(certificates.chain);
  if (chain.empty()) return BadFile("certificate_file", kNoCertificate);
  role_ = RoleIn(chain.front().get());
  if (role_.empty()) {
    return BadFile("certificate_file",
                   "its name gives no role; issue it with one common name, which starts with 1 to "
                   "63 printable characters before any dot");
  }
  int size = 0;
  for (const OpenSslPtr<X509>& each : chain) {
    constexpr int kFraming = 16;
    size += i2d_X509(each.get(), nullptr) + kFraming;
    const bool taken = &each == &chain.front() ? SSL_CTX_use_certificate(context, each.get()) == 1
                                               : SSL_CTX_add1_chain_cert(context, each.get()) == 1;
    if (!taken) {
      return BadFile("certificate_file", "OpenSSL refuses it (" + TakeOpenSslError() +
                                             "); issue it for a P-256 key, with SHA-256");
    }
  }
  if (size > kMaxChainSize)
    return BadFile("certificate_file", "its chain is above 16 KiB; leave out the root");

  const OpenSslPtr<EVP_PKEY> key(PEM_read_bio_PrivateKey(ReaderOf(certificates.private_key).get(),
                                                         nullptr, NoPassphrase, nullptr));
  if (!key) {
    return BadFile("private_key_file",
                   "it holds no private key; give a file in PEM format, without a passphrase");
  }
  if (X509_check_private_key(chain.front().get(), key.get()) != 1 ||
      SSL_CTX_use_PrivateKey(context, key.get()) != 1) {
    return BadFile("private_key_file",
                   "it is not the key of the first certificate in security.certificate_file; "
                   "replace the two together");
  }

  authorities_ = CertificatesIn(certificates.authorities);
  if (authorities_.empty()) return BadFile("ca_file", kNoCertificate);
  X509_STORE* store = SSL_CTX_get_cert_store(context);
  // Each one in the file is trusted as it is, be it a root or not.
  X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN);
  for (const OpenSslPtr<X509>& each : authorities_) {
    if (X509_STORE_add_cert(store, each.get()) != 1) throw std::bad_alloc();
  }
  expiry_ = std::min(ExpiryOf(*std::ranges::min_element(chain, {}, ExpiryOf)),
                     ExpiryOf(*std::ranges::min_element(authorities_, {}, ExpiryOf)));
  ERR_clear_error();
  return absl::OkStatus();
}

bool TlsContext::TrustsAllOf(const TlsContext& other) const {
  return std::ranges::all_of(other.authorities_, [&](const OpenSslPtr<X509>& theirs) {
    return std::ranges::any_of(authorities_, [&](const OpenSslPtr<X509>& ours) {
      return X509_cmp(ours.get(), theirs.get()) == 0;
    });
  });
}

std::string TlsContext::FindFault() const {
  SSL_CTX* context = for_certificates();
  if (context == nullptr) return {};
  STACK_OF(X509)* chain = nullptr;
  SSL_CTX_get0_chain_certs(context, &chain);
  for (const int purpose : {X509_PURPOSE_SSL_SERVER, X509_PURPOSE_SSL_CLIENT}) {
    const OpenSslPtr<X509_STORE_CTX> check(X509_STORE_CTX_new());
    if (!check || X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(context),
                                      SSL_CTX_get0_certificate(context), chain) != 1) {
      throw std::bad_alloc();
    }
    X509_STORE_CTX_set_purpose(check.get(), purpose);
    X509_VERIFY_PARAM* rules = X509_STORE_CTX_get0_param(check.get());
    X509_VERIFY_PARAM_set_auth_level(rules, SSL_CTX_get_security_level(context));
    X509_VERIFY_PARAM_set_hostflags(rules, X509_CHECK_FLAG_ALWAYS_CHECK_SUBJECT);
    if (X509_verify_cert(check.get()) == 1) continue;
    ERR_clear_error();
    const int error = X509_STORE_CTX_get_error(check.get());
    const char* use = purpose == X509_PURPOSE_SSL_SERVER ? " for listening" : " for dialling";
    return absl::StrCat(X509_verify_cert_error_string(error),
                        error == X509_V_ERR_INVALID_PURPOSE ? use : "");
  }
  return {};
}

}  // namespace neap::core
