// What a node of the second release says beside its frames. It takes no device to read that.
#include <gtest/gtest.h>

#include "tests/compatibility/recording.h"
#include "transports/verbs/cm_event.h"
#include "transports/verbs/window.h"

namespace neap::transports::verbs {
namespace {

std::string BytesOf(const std::string& scene) {
  for (const testing::Recorded& recorded : testing::ReadRecording("verbs_v1.txt")) {
    if (recorded.scene == scene) return recorded.bytes;
  }
  return {};
}

CmEvent EventOf(const std::string& scene) {
  CmEvent event;
  BytesOf(scene).copy(event.data.data(), event.data.size());
  return event;
}

WindowUpdate UpdateOf(const std::string& scene) {
  __be32 immediate = 0;
  BytesOf(scene).copy(reinterpret_cast<char*>(&immediate), sizeof immediate);
  return WindowUpdate::Decode(immediate);
}

TEST(RecordedVerbs, BothEndsGreetingsAreUnderstood) {
  for (const char* scene : {"request", "reply"}) {
    EXPECT_EQ(GreetingFault(EventOf(scene)), "") << scene;
    EXPECT_NE(EventOf(scene).greeting().features & kReturnsReceives, 0) << scene;
  }
  EXPECT_EQ(EventOf("request").greeting().dialler_id, 0x0807060504030201);
}

TEST(RecordedVerbs, WindowUpdatesAreUnderstood) {
  const auto fields = [](const WindowUpdate& update) {
    return std::array<int, 4>{update.delivered, update.window, update.asks ? 1 : 0, update.recalls};
  };
  EXPECT_EQ(fields(UpdateOf("update that asks for one")), (std::array{258, 48, 1, 0}));
  EXPECT_EQ(fields(UpdateOf("update that recalls receives")), (std::array{258, 2, 0, 45}));
}

}  // namespace
}  // namespace neap::transports::verbs
