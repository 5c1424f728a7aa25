// What all the TLS handshakes of a node have in common: the protocol's settings, the node's
// certificate, and the authorities that it trusts.
//
// Threading: it does not change, so any thread may use it.
#ifndef NEAP_CORE_WIRE_TLS_CONTEXT_H_
#define NEAP_CORE_WIRE_TLS_CONTEXT_H_

#include <openssl/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/config.h"
#include "core/base/status.h"

namespace neap::core {

struct FreeOpenSsl {
  void operator()(BIO* bio) const;
  void operator()(EVP_PKEY* key) const;
  void operator()(SSL* session) const;
  void operator()(SSL_CTX* context) const;
  void operator()(X509* certificate) const;
  void operator()(X509_STORE_CTX* context) const;
};
template <typename T>
using OpenSslPtr = std::unique_ptr<T, FreeOpenSsl>;

// The cause of this thread's first error in OpenSSL. It clears them all.
std::string TakeOpenSslError();

// The subject's common name, or without one its first DNS name, up to the first dot. It is empty
// unless that is 1 to 63 printable characters.
std::string RoleIn(X509* certificate);

class TlsContext {
 public:
  // Fails with NEAP_BAD_PROFILE, and a text that starts with the profile's key that is at fault.
  static absl::StatusOr<std::shared_ptr<const TlsContext>> Create(
      const std::optional<Certificates>& certificates);

  SSL_CTX* for_keys() const { return for_keys_.get(); }
  SSL_CTX* for_certificates() const { return for_certificates_.get(); }  // Null without any.

  // The rest is empty, 0 or true without certificates.

  const std::string& role() const { return role_; }
  // When the first of the node's chain and authorities runs out, in seconds since 1970.
  int64_t expiry() const { return expiry_; }
  bool TrustsAllOf(const TlsContext& other) const;
  // Why a peer with the same authorities would refuse this node's certificate now; empty if none.
  std::string FindFault() const;

 private:
  absl::Status Load(const Certificates& certificates);

  OpenSslPtr<SSL_CTX> for_keys_;
  OpenSslPtr<SSL_CTX> for_certificates_;
  std::vector<OpenSslPtr<X509>> authorities_;
  std::string role_;
  int64_t expiry_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_TLS_CONTEXT_H_
