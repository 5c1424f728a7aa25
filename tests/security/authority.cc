#include "tests/security/authority.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <stdexcept>

namespace neap::testing {
namespace {

constexpr int64_t kDay = 86'400;

void Require(bool done) {
  if (!done) throw std::runtime_error("OpenSSL cannot make a certificate");
}

std::shared_ptr<EVP_PKEY> NewKey() {
  return {EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free};
}

void Extend(X509* certificate, int kind, const std::string& value) {
  if (value.empty()) return;
  const std::shared_ptr<X509_EXTENSION> extension(
      X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str()), X509_EXTENSION_free);
  Require(extension && X509_add_ext(certificate, extension.get(), -1) == 1);
}

// Without an issuer, it is an authority's own.
std::shared_ptr<X509> Sign(const Subject& subject, EVP_PKEY* key, X509* issuer, EVP_PKEY* signer) {
  std::shared_ptr<X509> owner(X509_new(), X509_free);
  X509* certificate = owner.get();
  X509_set_version(certificate, X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1);
  X509_gmtime_adj(X509_getm_notBefore(certificate), -30 * kDay);
  X509_gmtime_adj(X509_getm_notAfter(certificate), subject.days * kDay + kDay / 2);
  X509_set_pubkey(certificate, key);
  const bool named = !subject.common_name.empty();
  Require(X509_NAME_add_entry_by_txt(
              X509_get_subject_name(certificate), named ? "CN" : "O", MBSTRING_UTF8,
              reinterpret_cast<const unsigned char*>(named ? subject.common_name.c_str() : "tests"),
              -1, -1, 0) == 1);
  X509_set_issuer_name(certificate,
                       X509_get_subject_name(issuer != nullptr ? issuer : certificate));
  Extend(certificate, NID_basic_constraints, issuer != nullptr ? "CA:FALSE" : "critical,CA:TRUE");
  Extend(certificate, NID_subject_alt_name, subject.alternative_names);
  Extend(certificate, NID_ext_key_usage, subject.purposes);
  Extend(certificate, NID_name_constraints, subject.constraints);
  Extend(certificate, NID_netscape_comment, std::string(subject.padding, 'p'));
  Require(X509_sign(certificate, signer, nullptr) > 0);
  return owner;
}

template <typename Write>
std::string TextFrom(Write&& write) {
  const std::shared_ptr<BIO> bio(BIO_new(BIO_s_mem()), BIO_free);
  Require(write(bio.get()) == 1);
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(bio.get(), &data));
  return {data, size};
}

std::string PemOf(X509* certificate) {
  return TextFrom([&](BIO* bio) { return PEM_write_bio_X509(bio, certificate); });
}

}  // namespace

Authority::Authority(const std::string& name, const std::string& constraints)
    : key_(NewKey()),
      certificate_(Sign({.common_name = name, .days = 3650, .constraints = constraints}, key_.get(),
                        nullptr, key_.get())) {}

std::string Authority::pem() const { return PemOf(certificate_.get()); }

Issued Authority::Issue(const Subject& subject) const {
  const std::shared_ptr<EVP_PKEY> key = NewKey();
  return {PemOf(Sign(subject, key.get(), certificate_.get(), key_.get()).get()),
          TextFrom([&](BIO* bio) {
            return PEM_write_bio_PrivateKey(bio, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

}  // namespace neap::testing
