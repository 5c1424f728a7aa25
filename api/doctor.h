// Checks a profile against this machine. Any thread.
#ifndef NEAP_API_DOCTOR_H_
#define NEAP_API_DOCTOR_H_

#include "core/base/logger.h"
#include "deploy/profile.h"

namespace neap::api {

// Passes each finding to `say`. Returns the cause of the first that would stop a server.
neap_status Diagnose(const deploy::Settings& settings, const core::Logger::Sink& say);

}  // namespace neap::api

#endif  // NEAP_API_DOCTOR_H_
