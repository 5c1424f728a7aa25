// What this machine offers for RDMA, for `neap doctor`. Any thread.
#ifndef NEAP_TRANSPORTS_VERBS_SURVEY_H_
#define NEAP_TRANSPORTS_VERBS_SURVEY_H_

#include <cstddef>
#include <span>

#include "core/base/address.h"
#include "core/base/logger.h"
#include "transports/verbs/options.h"

namespace neap::transports {

// A line for each device, port and GID that says whether `listen` would use it, and why. Then one
// on locked memory, if there is a device.
void SurveyRdma(std::span<const core::Address> listen, size_t budget, const VerbsOptions& options,
                const core::Logger::Sink& say);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_VERBS_SURVEY_H_
