// The public calls as a careless user would make them. Each mistake gets a text of its own.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <string>
#include <thread>
#include <utility>

#include "tests/conformance/harness.h"

namespace neap::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::IsEmpty;

class Mistakes : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(cluster_.RunUntil([&] { return !client_.ups.empty(); }));
  }

  // `pattern` names the call, the argument and the fix.
  void ExpectLogged(neap_status status, const char* pattern,
                    neap_status expected = NEAP_INVALID_ARGUMENT) {
    EXPECT_EQ(status, expected) << pattern;
    EXPECT_THAT(std::exchange(log_, {}), ContainsRegex(pattern));
  }
  void ExpectExplained(neap_status status, const char* pattern) {
    EXPECT_EQ(status, NEAP_INVALID_ARGUMENT) << pattern;
    EXPECT_THAT(why_ != nullptr ? why_ : "", ContainsRegex(pattern));
    neap_string_free(std::exchange(why_, nullptr));
    EXPECT_THAT(log_, IsEmpty());
  }
  neap_status Send(neap_send_options options, uint32_t size = sizeof(neap_send_options)) {
    options.size = size;
    return neap_send(node_, port_, peer_, 4000, &segment_, 1, &options);
  }
  static int64_t Nanos(auto time) { return Duration(time.time_since_epoch()).count(); }

  std::string log_;
  char* why_ = nullptr;
  Cluster cluster_;
  TestNode& server_ = cluster_.AddServer();
  TestNode& client_ = cluster_.Add({}, {.log = [this](LogLevel level, std::string_view line) {
                                     if (level >= LogLevel::kWarning) log_ += line;
                                   }});
  neap_node* const node_ = client_.node.get();
  Port inbox_ = server_.node.Bind(4000).value();
  Port outbox_ = client_.node.Bind(4001).value();
  const uint16_t port_ = 4001;
  const neap_peer peer_ = static_cast<neap_peer>(client_.node.Connect(server_.address).value());
  std::array<char, 512> bytes_{};
  const neap_segment segment_{bytes_.data(), bytes_.size()};
};

TEST_F(Mistakes, InASend) {
  ExpectLogged(Send({}, 0), "neap_send: `options->size` is not set; .*sizeof");
  ExpectLogged(Send({.flags = 64}), "neap_send: `options->flags` .*NEAP_SEND_");
  ExpectLogged(Send({.deadline_ns = -1}), "`options->deadline_ns` is negative; .*pass 0");
  ExpectLogged(Send({.header = bytes_.data(), .header_size = 257}),
               "`options->header_size` is above .*256.*payload");
  ExpectLogged(Send({.header_size = 1}), "`options->header` is NULL; ");
  ExpectLogged(neap_send(node_, port_, peer_, 4000, nullptr, 1, nullptr), "`payload` is NULL; ");
  ExpectLogged(neap_send(node_, port_, peer_, 4000, &segment_, 65537, nullptr),
               "`segment_count` is above .*not of bytes");
  ExpectLogged(Send({.flags = NEAP_SEND_WAIT}), "NEAP_SEND_WAIT needs a progress", NEAP_WRONG_MODE);
  const neap_segment hollow{nullptr, 1};
  ExpectLogged(neap_send(node_, port_, peer_, 4000, &hollow, 1, nullptr),
               "segment's `data` is NULL");
  const std::pair<neap_send_options, uint64_t> newer{{.size = sizeof newer}, 1};
  ExpectLogged(neap_send(node_, port_, peer_, 4000, &segment_, 1, &newer.first), "newer libneap");
}

TEST_F(Mistakes, ThatAreValidAreLoggedAndGoAhead) {
  ExpectLogged(Send({.deadline_ns = 500'000'000}), "neap_send: .* not a duration", NEAP_OK);
  ExpectLogged(Send({.deadline_ns = Nanos(std::chrono::system_clock::now())}),
               "not from the time of day", NEAP_OK);
  ExpectLogged(Send({}, sizeof(void*)), "`size` is that of a pointer", NEAP_OK);
  for (const int64_t deadline : {Nanos(std::chrono::steady_clock::now()), INT64_MAX}) {
    EXPECT_EQ(Send({.deadline_ns = deadline}), NEAP_OK);
  }
  EXPECT_THAT(log_, IsEmpty());
}

TEST_F(Mistakes, InBuffersAndTransfers) {
  void* data = nullptr;
  neap_cookie cookie{};
  ExpectLogged(neap_buffer_allocate(node_, 0, &data), "neap_buffer_allocate: `size` is 0");
  ExpectLogged(neap_buffer_allocate(node_, 1, nullptr), "neap_buffer_allocate: `data` is NULL");
  ExpectLogged(neap_buffer_register(node_, bytes_.data(), SIZE_MAX),
               "`size` runs past the end of m");
  ASSERT_EQ(neap_buffer_register(node_, bytes_.data(), 100), NEAP_OK);
  ExpectLogged(neap_buffer_register(node_, &bytes_[99], 2), "overlap a buffer");
  ExpectLogged(neap_buffer_release(node_, &bytes_[1]), "no buffer starts at `data`",
               NEAP_NOT_FOUND);
  ExpectLogged(neap_expose(node_, peer_, bytes_.data(), 101, NEAP_EXPOSE_READ, &cookie),
               "neap_expose: `size` runs past the end of the buffer");
  ExpectLogged(neap_expose(node_, peer_, bytes_.data(), 1, NEAP_EXPOSE_ONCE, &cookie),
               "`flags` allows nothing; add NEAP_EXPOSE_READ");
  ExpectLogged(neap_expose(node_, peer_, bytes_.data(), 1, 9, &cookie), "`flags` has a bit");
  ExpectLogged(neap_revoke(node_, peer_, nullptr), "neap_revoke: `cookie` is NULL");
  ExpectLogged(neap_read(node_, port_, peer_, &cookie, 0, nullptr, 1, nullptr),
               "neap_read: `into` is NULL");
  const auto write = [&](size_t count, neap_transfer_options options) {
    options.size = sizeof options;
    return neap_write(node_, port_, peer_, &cookie, 0, &segment_, count, &options);
  };
  ExpectLogged(write(0, {}), "neap_write: the segments hold no bytes");
  ExpectLogged(write(1, {.flags = 2}), "neap_write: `options->flags` .*NEAP_TRANSFER_ATTACH");
  ExpectLogged(write(1, {.flags = NEAP_TRANSFER_ATTACH, .segment_count = 1}),
               "neap_write: `options->payload` is NULL");
  ExpectLogged(write(1, {.header = "x", .header_size = 1}), "not sent; add NEAP_TRANSFER_A",
               NEAP_OK);
  ExpectLogged(write(1, {.deadline_ns = 1000}), "neap_write: .* not a duration", NEAP_OK);
}

TEST_F(Mistakes, InKeepingAMessage) {
  ASSERT_EQ(neap_send(node_, port_, peer_, NEAP_PING_PORT, nullptr, 0, nullptr), NEAP_OK);
  neap_batch batch{};
  while (batch.count == 0) {
    server_.Poll();
    ASSERT_EQ(neap_poll(node_, 1'000'000, &batch), NEAP_OK);
  }
  const neap_event* message = neap_batch_event(&batch, 0);
  const neap_event copy = *message;
  const neap_event* kept = nullptr;
  neap_message_release(message);  // It was never kept, and this does no harm.
  ExpectLogged(neap_message_keep(node_, &copy, &kept), "not in the current batch; .*not a copy");
  ASSERT_EQ(neap_message_keep(node_, message, &kept), NEAP_OK);
  ExpectLogged(neap_message_keep(node_, message, &kept), "`message` is kept already");
  neap_message_release(kept);
}

TEST_F(Mistakes, InAskingForFigures) {
  neap_port_stats port{};
  neap_peer_info peer{};
  ExpectLogged(neap_port_get_stats(node_, port_, &port), "neap_port_get_stats: `stats` .*sizeof");
  ExpectLogged(neap_peer_get_info(node_, peer_, &peer), "neap_peer_get_info: `info` .*sizeof");
  ExpectLogged(neap_poll(node_, 0, nullptr), "neap_poll: `batch` is NULL");

  // The log is the owner's, so this waits for its next poll.
  neap_node_stats node{};
  neap_status status = NEAP_OK;
  std::thread([&] { status = neap_node_get_stats(node_, &node); }).join();
  EXPECT_THAT(log_, IsEmpty());
  client_.Poll();
  ExpectLogged(status, "neap_node_get_stats: `stats` .*sizeof");
}

TEST_F(Mistakes, GoToWhyIfThereIsOneAndElseToTheLog) {
  uint16_t port = 0;
  neap_peer peer = 0;
  neap_node* node = nullptr;
  neap_profile* profile = nullptr;
  const std::array<const char*, 1> settings{};
  const neap_port_options unsized{};
  const neap_port_options flagged{.size = sizeof flagged, .flags = 64};
  ExpectExplained(neap_port_bind(node_, &port, &unsized, &why_), "`options->size` is not set");
  ExpectExplained(neap_port_bind(node_, &port, &flagged, &why_), "`options->flags` .*NEAP_PORT_");
  ExpectExplained(neap_port_bind(nullptr, &port, nullptr, &why_), "`node` is NULL");
  ExpectExplained(neap_connect(node_, nullptr, &peer, &why_), "`address` is NULL");
  ExpectExplained(neap_node_open(nullptr, nullptr, &node, &why_), "`profile` is NULL; for the def");
  ExpectExplained(neap_profile_load(nullptr, settings.data(), 1, &profile, &why_),
                  "one of `settings` is NULL");
  ExpectLogged(neap_port_bind(node_, &port, &unsized, nullptr), "neap_port_bind: `options->size`");
  const neap_port_options large{.size = sizeof large, .max_message_size = UINT32_MAX};
  ExpectLogged(neap_port_bind(node_, &port, &large, nullptr), "limits.message_size",
               NEAP_TOO_LARGE);
  ExpectLogged(neap_connect(node_, "localhost:1", &peer, nullptr), "is not an address");
}

}  // namespace
}  // namespace neap::testing
