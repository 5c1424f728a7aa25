// Connecting by name, on the simulated network. There a host is named by its port, and a name
// stands for the addresses of some rails.
#include "absl/strings/str_cat.h"
#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

class ByName : public EngineTest {
 protected:
  static std::string At(uint16_t host) { return sim::Network::AddressOf(host).ToString(); }
  void Connect(const std::string& names, std::optional<Address> after = {}) {
    Target target = Target::Parse(names).value();
    target.after = after;
    client_.peer = client_.engine.Connect(target).value();
    ASSERT_EQ(client_.Send("queued before any address is known"), NEAP_OK);
  }

  App& client_ = Add(kClient);
  App& server_ = Add(kServer);
};

TEST_F(ByName, AnAddressThatSwallowsPacketsDelaysTheNextByOnePathTimeout) {
  world_.names.addresses["s"] = {sim::Network::AddressOf(0, 1), sim::Network::AddressOf(0, 0)};
  world_.network.SetSilent({kServer, 1}, true);
  Connect("s:1");
  EXPECT_TRUE(Await(server_.messages, 1, Config().path_timeout + 10 * kMillisecond));
}

TEST_F(ByName, ALookupThatHangsNeitherBlocksTheOthersNorIsRepeated) {
  world_.names.slow = true;
  Connect("hangs:9, " + At(kServer));
  EXPECT_TRUE(Await(server_.messages, 1, 300 * kMillisecond));
  Connect("hangs:9");
  ASSERT_TRUE(Await(client_.downs, 1));
  EXPECT_EQ(world_.names.lookups, 2);
  EXPECT_TRUE(client_.downs[0].text.starts_with("hangs:9: ")) << client_.downs[0].text;
  EXPECT_EQ(client_.outcomes.at(0).outcome, NEAP_FAILED);
}

TEST_F(ByName, ANameIsWaitedForAtABoundedRate) {
  Connect("late:1");
  world_.RunFor(5 * kSecond);
  EXPECT_LE(world_.names.lookups, 20);
  EXPECT_LT(world_.passes(), 200);
  world_.names.addresses["late"] = {sim::Network::AddressOf(0)};
  EXPECT_TRUE(Await(server_.messages, 1, kSecond));
}

TEST_F(ByName, AServerThatHasMovedIsFoundThoughItsOldAddressIsSilent) {
  world_.names.slow = true;
  world_.names.addresses["s"] = {sim::Network::AddressOf(0, 1)};
  world_.network.SetSilent({kServer, 1}, true);
  Connect("s:1");
  world_.names.FinishLookups();
  world_.names.addresses["s"] = {sim::Network::AddressOf(0)};
  world_.RunFor(Config().path_timeout + 10 * kMillisecond);
  world_.names.FinishLookups();
  EXPECT_TRUE(Await(server_.messages, 1, 100 * kMillisecond));
}

TEST_F(ByName, AnAddressBehindManyOthersIsTried) {
  world_.names.addresses["many"].assign(1, sim::Network::AddressOf(0, 1));
  world_.names.addresses["many"].push_back(sim::Network::AddressOf(0));
  std::string names;
  for (int host = 100; host < 120; ++host) absl::StrAppend(&names, "many:", host, ",");
  Connect(names + At(kServer));
  EXPECT_TRUE(Await(server_.messages, 1, kSecond));
}

TEST_F(ByName, TheListIsTriedInOrderFromBehindTheLastAddress) {
  App& other = Add(3);
  const std::string names = absl::StrCat(At(9), ",", At(3), ",", At(kServer));
  Connect(names);
  EXPECT_TRUE(Await(other.messages, 1, kSecond));
  Connect(names, sim::Network::AddressOf(3));
  EXPECT_TRUE(Await(server_.messages, 1, kSecond));
}

TEST_F(ByName, OnlyTheLastOfTheWrongNodesEndsIt) {
  for (const uint16_t host : {3, 4}) Add(host, {.cluster = "other"});
  Connect(At(3) + "," + At(kServer));
  EXPECT_TRUE(Await(server_.messages, 1, kSecond));
  Connect(At(3) + "," + At(4));
  ASSERT_TRUE(Await(client_.downs, 1, kSecond));
  EXPECT_EQ(client_.downs[0].cause, NEAP_INCOMPATIBLE);
}

}  // namespace
}  // namespace neap::core
