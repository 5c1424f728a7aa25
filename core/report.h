// A node's account of itself, as JSON: who holds its memory, and who waits for whom.
// docs/operating.md describes the fields. Owner thread only.
#ifndef NEAP_CORE_REPORT_H_
#define NEAP_CORE_REPORT_H_

#include <string>

#include "core/context.h"

namespace neap::core {

// Of bounded length: it lists the ports, peers and flows that hold the most.
std::string WriteReport(Context& context, const Connection& asker);

// Whether this message to the ping port asks for a report, and its sender may have one.
bool IsDueAReport(const Context& context, Connection& asker, const neap_event& message);

}  // namespace neap::core

#endif  // NEAP_CORE_REPORT_H_
