// Today's node at one end of a simulated connection, and a recording at the other.
#ifndef NEAP_TESTS_COMPATIBILITY_REPLAY_H_
#define NEAP_TESTS_COMPATIBILITY_REPLAY_H_

#include <algorithm>
#include <functional>
#include <optional>

#include "tests/compatibility/recording.h"
#include "tests/sim/engine_fixture.h"
#include "tests/sim/played_link.h"

namespace neap::core {

class ReplayTest : public EngineTest {
 protected:
  enum End : uint8_t { kDialler, kListener };

  // What the two applications did when a scene began.
  struct Scene {
    std::string name;
    std::function<void()> dialler;
    std::function<void()> listener;
    Duration length = 20 * kMillisecond;  // The recorded frames are spread over it.
    bool new_link = false;
  };

  static constexpr uint64_t kEveryRandomNumber = 0x0807060504030201;

  explicit ReplayTest(const std::string& file) : recording_(testing::ReadRecording(file)) {
    world_.network.fixed_random = kEveryRandomNumber;
    world_.network.on_stray = [this](const auto& wire) {
      Collect();
      link_.emplace(world_.network, wire, 1);
    };
  }

  virtual void Start(End end) {
    today_ = end;
    const sim::NodeOptions options{end == kDialler ? dialler_ : listener_, kMinFrameSize, pools_};
    app_ = &apps_.emplace_back(world_, end == kDialler ? kClient : kServer, options,
                               neap_port_options{});
  }
  // Puts today's choices into a frame of the other end that quotes the recorded ones.
  virtual void Adapt(Frame& /*frame*/) {}

  // Goes on to the end of that scene.
  void PlayThrough(const std::string& name) {
    do {
      Play(scenes_.at(next_scene_++));
    } while (scenes_[next_scene_ - 1].name != name);
  }
  void PlayToTheEnd() {
    PlayThrough(scenes_.back().name);
    EXPECT_EQ(next_frame_, recording_.size());
    EXPECT_EQ(app_->node.stats().protocol_errors.get(), 0);
  }
  void RunFor(Duration duration) {
    world_.RunFor(duration);
    Collect();
  }

  // The headers of that type that today's node has sent. Types are given as numbers, since their
  // names' values are under test.
  std::vector<FrameHeader> Said(uint8_t type, std::optional<uint16_t> port = {}) const {
    std::vector<FrameHeader> headers;
    for (const auto& [header, payload] : said_) {
      if (header.type == FrameType{type} && header.port == port.value_or(header.port))
        headers.push_back(header);
    }
    return headers;
  }
  std::vector<std::string> Messages() const {
    std::vector<std::string> lines;
    lines.reserve(app_->messages.size());
    for (const Seen& seen : app_->messages)
      lines.push_back(std::to_string(seen.port) + ": " + seen.text);
    return lines;
  }
  std::vector<uint64_t> TagsWith(neap_status cause) const {
    std::vector<uint64_t> tags;
    for (const Seen& seen : app_->outcomes) {
      if (seen.cause == cause) tags.push_back(seen.tag);
    }
    return tags;
  }
  void Send(const std::string& payload, uint16_t to, uint64_t tag) {
    EXPECT_EQ(app_->Send(payload, {.flags = NEAP_SEND_REPORT, .tag = tag}, to), NEAP_OK);
  }

  const std::vector<testing::Recorded> recording_;
  std::vector<Scene> scenes_;
  Config dialler_{.name = "dialler"};
  Config listener_{.name = "listener"};
  End today_ = kDialler;
  App* app_ = nullptr;
  std::vector<Frame> said_;

 private:
  void Collect() {
    if (link_) std::ranges::move(link_->Read(), std::back_inserter(said_));
  }
  void Play(const Scene& scene) {
    if (scene.new_link) link_->Cut();
    if (today_ == kListener && (scene.new_link || !link_))
      link_.emplace(world_.network, world_.network.Connect(kClient, kServer), 0);
    if (const auto& act = today_ == kDialler ? scene.dialler : scene.listener) act();
    const auto count = std::ranges::count(recording_, scene.name, &testing::Recorded::scene);
    const Duration step = scene.length / (count + 1);
    RunFor(step);
    for (const size_t end = next_frame_ + count; next_frame_ != end; ++next_frame_) {
      const testing::Recorded& recorded = recording_.at(next_frame_);
      if (recorded.from_dialler != (today_ == kDialler)) Write(recorded.bytes);
      RunFor(step);
    }
  }
  // A frame that stays as it is keeps its recorded checksums.
  void Write(const std::string& bytes) {
    ASSERT_TRUE(link_.has_value());
    Frame frame = Frame::Parse(bytes);
    Adapt(frame);
    link_->Write(bytes.ends_with(frame.payload) ? bytes : frame.Sealed());
  }

  std::optional<PlayedLink> link_;
  size_t next_scene_ = 0;
  size_t next_frame_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_TESTS_COMPATIBILITY_REPLAY_H_
