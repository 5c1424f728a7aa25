#ifndef NEAP_CORE_BASE_LOGGER_H_
#define NEAP_CORE_BASE_LOGGER_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "core/base/base.h"

namespace neap::core {

// Passes lines to the application, at a rate that a crowd of peers cannot raise. Owner thread only.
class Logger {
 public:
  using Sink = std::function<void(int level, const char* line)>;

  Logger(const Clock& clock, Sink sink) : clock_(clock), sink_(std::move(sink)) {}

  void Info(const std::string& line) { Write(NEAP_LOG_INFO, infos_, line); }
  void Warn(const std::string& line) { Write(NEAP_LOG_WARNING, warnings_, line); }

 private:
  static constexpr Duration kInterval = kSecond;
  static constexpr int kBurst = 20;

  // Each level has its own, so that routine lines cannot crowd out a warning.
  struct Ration {
    Time paid_until{};
    uint64_t suppressed = 0;
  };

  void Write(int level, Ration& ration, std::string line) {
    if (!sink_) return;
    const Time now = clock_.Now();
    if (ration.paid_until >= now + kBurst * kInterval) {
      ++ration.suppressed;
      return;
    }
    ration.paid_until = std::max(ration.paid_until, now) + kInterval;
    if (const uint64_t suppressed = std::exchange(ration.suppressed, 0); suppressed != 0) {
      line += " (" + std::to_string(suppressed) + " earlier lines suppressed)";
    }
    sink_(level, line.c_str());
  }

  const Clock& clock_;
  const Sink sink_;
  Ration infos_;
  Ration warnings_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_LOGGER_H_
