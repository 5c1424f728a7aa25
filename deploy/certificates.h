// Reads the files of a profile's certificates, and checks that `security.encryption` has what it
// needs. No problem that it reports quotes their content.
#ifndef NEAP_DEPLOY_CERTIFICATES_H_
#define NEAP_DEPLOY_CERTIFICATES_H_

#include <optional>

#include "core/base/config.h"
#include "deploy/problems.h"
#include "deploy/reader.h"

namespace neap::deploy {

// Dates are not looked at, so that a node whose clock is wrong still starts.
std::optional<core::Certificates> ReadCertificates(const Reading& reading, Problems& problems);

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_CERTIFICATES_H_
