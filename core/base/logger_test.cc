#include "core/base/logger.h"

#include <map>
#include <vector>

#include "gtest/gtest.h"

namespace neap::core {
namespace {

struct SetClock final : Clock {
  Time Now() const override { return now; }
  Time now = TimeAt(1);
};

TEST(Logger, RoutineLinesLeaveRoomForWarnings) {
  SetClock clock;
  std::map<int, std::vector<std::string>> lines;
  Logger log(clock, [&](int level, const char* line) { lines[level].emplace_back(line); });
  for (int n = 0; n < 100; ++n) log.Info("link lost");
  for (int n = 0; n < 25; ++n) log.Warn("stalled");
  EXPECT_EQ(lines[NEAP_LOG_INFO], std::vector<std::string>(15, "link lost"));
  EXPECT_EQ(lines[NEAP_LOG_WARNING].size(), 5);

  clock.now += kSecond;
  log.Info("link lost");
  log.Warn("stalled");
  EXPECT_EQ(lines[NEAP_LOG_INFO].size(), 15);
  EXPECT_EQ(lines[NEAP_LOG_WARNING].back(), "stalled (21 earlier lines suppressed)");
}

}  // namespace
}  // namespace neap::core
