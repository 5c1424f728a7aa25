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

  void Info(const std::string& line) { Write(NEAP_LOG_INFO, line); }
  void Warn(const std::string& line) { Write(NEAP_LOG_WARNING, line); }

 private:
  static constexpr Duration kInterval = kSecond;
  static constexpr int kBurst = 20;
  // Routine lines leave this much of it, so that they cannot crowd out a warning.
  static constexpr int kForWarnings = 5;

  void Write(int level, std::string line) {
    if (!sink_) return;
    const Time now = clock_.Now();
    const int burst = level == NEAP_LOG_INFO ? kBurst - kForWarnings : kBurst;
    if (paid_until_ >= now + burst * kInterval) {
      ++suppressed_;
      return;
    }
    paid_until_ = std::max(paid_until_, now) + kInterval;
    if (suppressed_ != 0) {
      line += " (" + std::to_string(std::exchange(suppressed_, 0)) + " earlier lines suppressed)";
    }
    sink_(level, line.c_str());
  }

  const Clock& clock_;
  const Sink sink_;
  Time paid_until_;
  uint64_t suppressed_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_LOGGER_H_
