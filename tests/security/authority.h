// A certificate authority for tests. Its keys are Ed25519, so that sizes do not vary between runs.
#ifndef NEAP_TESTS_SECURITY_AUTHORITY_H_
#define NEAP_TESTS_SECURITY_AUTHORITY_H_

#include <openssl/types.h>

#include <memory>
#include <string>

namespace neap::testing {

// What to put into a certificate.
struct Subject {
  std::string common_name;        // May be empty.
  std::string alternative_names;  // As "DNS:a.example,DNS:b.example".
  std::string purposes;           // As "serverAuth". Empty for any.
  int days = 365;                 // Negative for one that has expired.
  size_t padding = 0;             // Makes it longer by about that much.
  std::string constraints;        // For an authority, as "permitted;DNS:.example".
};

// Texts in PEM format.
struct Issued {
  std::string certificate;
  std::string private_key;
};

class Authority {
 public:
  explicit Authority(const std::string& name = "authority", const std::string& constraints = {});

  std::string pem() const;
  Issued Issue(const Subject& subject) const;

 private:
  std::shared_ptr<EVP_PKEY> key_;
  std::shared_ptr<X509> certificate_;
};

}  // namespace neap::testing

#endif  // NEAP_TESTS_SECURITY_AUTHORITY_H_
