// An endpoint beside a peer that the test plays on a plain node. The numbers here are version 1 of
// the provider's protocol, which deployed endpoints speak. If they stop working, the code is wrong.
#include <arpa/inet.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "bindings/libfabric/tests/rig.h"
#include "neap.hpp"

namespace neap::fabric::testing {
namespace {

// The kind, flags << 8 and error << 32; id; tag; data; size; offset.
using Words = std::array<uint64_t, 6>;
enum : uint64_t {
  kHello = 1,
  kWelcome,
  kMessage,
  kOffer,
  kDone,
  kGrant,
  kStuck,
  kLook,
  kListing,
  kTake,
  kWrite,
  kRead,
  kReserve,
  kRecall,
  kReturn,
  kTagged = 1 << 8,
  kHasData = 2 << 8,
  kAwaitsAck = 4 << 8,
  kAwaitsDone = 8 << 8,
  kTaken = 16 << 8,
  kLast = 32 << 8
};

template <typename Record>
std::string Raw(const Record& record) {
  return {reinterpret_cast<const char*>(&record), sizeof record};
}

class Protocol : public ProviderTest {
 protected:
  struct Datagram {
    Words header{};
    std::string payload;
  };

  Protocol() {
    name_.sin_port = htons(9);
    side_.Insert(name_);
  }
  ~Protocol() override { node_.Close(std::chrono::seconds(1)); }

  static std::string NameOf(const sockaddr_in& name) {
    return Raw(
        std::array<uint32_t, 6>{name.sin_addr.s_addr, 0, 0, 0, 0, ntohs(name.sin_port) | 4U << 16});
  }
  void Connect() {
    down_ = false;
    inbox_.clear();
    const std::string host = inet_ntoa(side_.name.sin_addr);
    peer_ = node_.Connect(host + ":" + std::to_string(ntohs(side_.name.sin_port))).value();
  }
  // Returns the first credit.
  uint64_t Meet() {
    Connect();
    Send({kHello},
         Raw(std::array<uint64_t, 2>{1, ++incarnation_}) + NameOf(name_) + NameOf(side_.name));
    const Datagram welcome = Next();
    EXPECT_EQ(welcome.header, Words{kWelcome});
    EXPECT_EQ(welcome.payload.substr(0, 8), Raw(uint64_t{1}));
    EXPECT_EQ(welcome.payload.substr(16), NameOf(side_.name) + NameOf(name_));
    const Words grant = Next().header;
    EXPECT_EQ(grant[0], kGrant);
    return grant[4];
  }
  void Send(const Words& header, const std::string& payload = "") const {
    Must(port_.Send(peer_, 1, AsBytes(payload), {.header = std::as_bytes(std::span(header))})
             .code());
  }
  void Poll() {
    for (const Event& event : node_.Poll({})) {
      down_ |= event.type() == EventType::kPeerDown && event.peer() == peer_;
      if (event.type() == EventType::kOutcome) outcomes_.push_back(event.outcome());
      if (event.type() != EventType::kMessage) continue;
      Datagram& datagram = inbox_.emplace_back(Datagram{.payload = event.ToString()});
      ASSERT_EQ(event.header().size(), sizeof(Words));
      std::memcpy(datagram.header.data(), event.header().data(), sizeof(Words));
    }
  }
  void Await(const std::function<bool()>& done) {
    Until([&] { return Poll(), done(); });
  }
  Datagram Next() {
    Await([&] { return !inbox_.empty(); });
    Datagram next = std::move(inbox_.front());
    inbox_.pop_front();
    return next;
  }
  Entry NextEntry() {
    Await([&] { return !side_.entries.empty(); });
    return side_.Next();
  }

  static Side Impatient() {
    UseProfile("timeouts: {connect: 2100ms}");
    return Side();
  }

  Side side_ = Impatient();
  sockaddr_in name_ = side_.name;  // The played peer's. Nobody dials it.
  Node node_ =
      Node::Open(Profile::Load(std::getenv("FI_NEAP_PROFILE"), {"timeouts.connect=1m"}).value())
          .value();
  Port port_ = node_.Bind(1).value();
  Peer peer_{};
  std::deque<Datagram> inbox_;
  std::vector<Outcome> outcomes_;
  uint64_t incarnation_ = 0;
  bool down_ = false;
};

TEST_F(Protocol, AnEndpointReceivesVersionOne) {
  ASSERT_GE(Meet(), 2 * 5 + 512 + 4096);
  std::string got(5, 0);
  Must(fi_trecv(side_.endpoint, got.data(), got.size(), nullptr, 0, 7, 0, nullptr));
  Send({kMessage | kTagged | kHasData | kAwaitsDone, 1, 7, 42, 5}, "short");
  const Entry entry = NextEntry();
  EXPECT_EQ(std::tuple(entry.err, entry.data, entry.source, got), std::tuple(0, 42, 0, "short"));
  EXPECT_EQ(Next().header, (Words{kDone, 1}));

  std::string offered = "offer";
  const Cookie cookie =
      node_.Expose(peer_, std::as_writable_bytes(std::span(offered)), {.read = true}).value();
  Send({kOffer, 2, 0, 0, 5}, Raw(cookie) + Raw(uint64_t{5}));
  Must(fi_recv(side_.endpoint, got.data(), got.size(), nullptr, 0, nullptr));
  EXPECT_EQ(Next().header, (Words{kDone, 2}));
  EXPECT_EQ(got, "offer");

  Data memory(8, '.');
  side_.Register(memory, 9, FI_REMOTE_READ | FI_REMOTE_WRITE);
  Send({kWrite, 3, 9, 0, 2, 1}, "ab");
  Send({kRead, 4, 9, 0, 4, 0});
  Send({kRead, 5, 8, 0, 4, 0});
  EXPECT_EQ(Next().header, (Words{kDone, 3}));
  EXPECT_EQ(Next().payload, ".ab.");
  EXPECT_EQ(Next().header, (Words{kDone | uint64_t{FI_EACCES} << 32, 5}));
}

TEST_F(Protocol, AnEndpointSendsVersionOne) {
  Meet();
  Must(fi_tsend(side_.endpoint, "first", 5, nullptr, 0, 7, nullptr));
  Must(fi_tinjectdata(side_.endpoint, "second", 6, 42, 0, 8));
  const Words first{kMessage | kTagged | kAwaitsAck, 1, 7, 0, 5};
  Words second{kMessage | kTagged | kHasData, 2, 8, 42, 6};
  EXPECT_EQ(Next().header, (Words{kStuck, 0, 0, 2 * 5 + 512, 0}));

  Send({kLook, 0});
  const Datagram listing = Next();
  EXPECT_EQ(listing.header, Words{kListing | kLast});
  EXPECT_EQ(listing.payload, Raw(first) + Raw(second));
  Send({kReserve, 2});
  Send({kTake, 2});
  second[0] |= kTaken;
  const Datagram taken = Next();
  EXPECT_EQ(std::tuple(taken.header, taken.payload), std::tuple(second, "second"));
  Send({kGrant, 0, 0, 0, 2 * 5 + 512 + 1000});
  EXPECT_EQ(Next().header, first);
  Send({kRecall, 0, 0, 0, 300});
  EXPECT_EQ(Next().header, (Words{kReturn, 0, 0, 0, 700}));
  EXPECT_EQ(NextEntry().err, 0);
}

TEST_F(Protocol, APeerThatBreaksTheRulesLosesItsConnectionAndNothingElseHappens) {
  const std::string piece = Raw(Cookie{}) + Raw(uint64_t{1});
  const std::vector<Datagram> mistakes = {
      {{99}},
      {{kHello}, std::string(64, 1)},
      {{kWelcome}, std::string(64, 1)},
      {{kMessage, 1, 0, 0, 4}, "longer"},
      {{kMessage, 1, 0, 0, 100'000}, std::string(100'000, 'x')},
      {{kMessage | kTaken, 1}},
      {{kOffer, 1, 0, 0, 2}, piece},
      {{kOffer, 1, 0, 0, 5}, piece + piece + piece + piece + piece},
      {{kDone, 1}},
      {{kStuck, 0, 0, UINT64_MAX}},
      {{kLook}},
      {{kListing | kLast}},
      {{kTake, 1}},
      {{kReserve, 1}},
      {{kReturn, 0, 0, 0, UINT64_MAX}},
      {{kWrite, 1, 0, 0, 2}, "x"},
      {{kRead, 1, 0, 0, kMiB}, piece},
  };
  Must(fi_recv(side_.endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr));
  for (const Datagram& mistake : mistakes) {
    SCOPED_TRACE(mistake.header[0]);
    Meet();
    Send(mistake.header, mistake.payload);
    Await([&] { return down_; });
  }
  Connect();
  Must(port_.Send(peer_, 1, AsBytes("a plain program")).code());
  Await([&] { return down_; });
  EXPECT_TRUE(side_.entries.empty());

  Meet();
  Send({kMessage, 1});
  EXPECT_EQ(NextEntry().err, 0);
}

// The endpoint's own dial never gets through, since nobody listens at the name of the played peer.
TEST_F(Protocol, OfTwoDialsThatCrossTheOneFromTheLowerAddressCarriesBothWays) {
  Must(fi_send(side_.endpoint, "queued", 6, nullptr, 0, nullptr));
  Meet();
  Send({kGrant, 0, 0, 0, 1000});
  Await([&] { return !inbox_.empty() && inbox_.back().payload == "queued"; });
  EXPECT_EQ(NextEntry().err, 0);
}

TEST_F(Protocol, TheOneFromTheHigherAddressIsWelcomedOnlyWhenTheOtherHasFailed) {
  name_.sin_port = htons(65535);
  const auto start = std::chrono::steady_clock::now();
  Must(fi_send(side_.endpoint, "queued", 6, nullptr, side_.Insert(name_), nullptr));
  Meet();
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::seconds(2));
  Send({kGrant, 0, 0, 0, 1000});
  Await([&] { return !inbox_.empty() && inbox_.back().payload == "queued"; });
  EXPECT_EQ(NextEntry().err, 0);
}

TEST_F(Protocol, AnEndpointThatIsReplacedStillDeliversItsLastMessages) {
  Meet();
  const Peer earlier = peer_;
  Meet();
  peer_ = earlier;
  Must(fi_recv(side_.endpoint, nullptr, 0, nullptr, 0, nullptr));
  Send({kMessage, 1});
  EXPECT_EQ(NextEntry().err, 0);
}

TEST_F(Protocol, AnAckThatIsLostWithItsLinkIsSentAgainBeforeTheEndpointCloses) {
  Meet();
  Must(fi_recv(side_.endpoint, nullptr, 0, nullptr, 0, nullptr));
  const Words header{kMessage | kAwaitsAck, 1};
  Must(port_.Send(peer_, 1, Bytes(), {.header = std::as_bytes(std::span(header)), .report = true})
           .code());
  node_.Flush();
  side_.Next();
  Must(node_.ResetLink(peer_).code());
  const std::jthread closer([&] { side_.CloseEndpoint(); });
  Until([&] { return side_.TryCloseVector(); });
  Await([&] { return down_; });
  EXPECT_EQ(outcomes_, std::vector{Outcome::kDelivered});
}

TEST_F(Protocol, AForgedCookieFailsOnlyItsReceive) {
  Meet();
  char got = 0;
  Must(fi_recv(side_.endpoint, &got, 1, nullptr, 0, nullptr));
  Send({kOffer, 1, 0, 0, 1}, Raw(Cookie{}) + Raw(uint64_t{1}));
  EXPECT_EQ(NextEntry().prov_errno, NEAP_BAD_COOKIE);
  EXPECT_EQ(Next().header, (Words{kDone | uint64_t{FI_EIO} << 32, 1}));
}

}  // namespace
}  // namespace neap::fabric::testing
