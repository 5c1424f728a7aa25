// One end of one TLS 1.3 handshake, on bytes in memory. The dialler is the client.
//
// Ownership: it keeps what it needs of the context. Threading: one thread at a time.
#ifndef NEAP_CORE_WIRE_TLS_SESSION_H_
#define NEAP_CORE_WIRE_TLS_SESSION_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/wire/seal.h"
#include "core/wire/tls_context.h"

struct ssl_session_st;

namespace neap::core {

class TlsSession {
 public:
  // About the most that OpenSSL holds for one, with a chain of the usual length.
  static constexpr size_t kHeapBytes = 64 * kKiB;

  struct Terms {
    bool client = false;
    // A digest of all that was said before. The handshake fails unless both ends have the same.
    std::string binding;
    std::string shared_key;  // 32 bytes. Without one, both ends show certificates.
  };
  enum class Progress : uint8_t { kUnfinished, kFinished, kFailed };

  // For a new context, on which it sets its callbacks.
  static void Prepare(SSL_CTX* context);

  TlsSession(const TlsContext& context, Terms terms);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // Takes what the peer has sent, and adds to `output`. This is the costly call.
  Progress Advance(std::string_view input, std::string& output);
  const std::string& failure() const { return failure_; }

  // The rest is for a handshake that has finished. A result is empty if OpenSSL fails.

  std::string PeerRole() const;  // Of its certificate.
  bool PeerHasName(const std::string& name) const;
  // One record of application data, each way.
  std::string Protect(std::string_view text);
  std::optional<std::string> Unprotect(std::string_view record);
  std::optional<LinkKeys> ExportKeys() const;

 private:
  static TlsSession& Of(SSL* ssl);
  static int OfferKey(SSL* ssl, const EVP_MD* digest, const unsigned char** identity, size_t* size,
                      ssl_session_st** session);
  static int FindKey(SSL* ssl, const unsigned char* identity, size_t size,
                     ssl_session_st** session);
  static int SelectProtocol(SSL* ssl, const unsigned char** selected, unsigned char* selected_size,
                            const unsigned char* offered, unsigned int offered_size, void* context);

  ssl_session_st* NewKeySession() const;
  void Feed(std::string_view input);
  void Drain(std::string& output);
  bool IsAsAgreed() const;

  Terms terms_;
  std::string protocols_;  // A list of one name, as ALPN encodes it.
  OpenSslPtr<SSL> ssl_;
  std::string failure_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_TLS_SESSION_H_
