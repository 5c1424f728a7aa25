// Keys are proven on every transport, and on every link.
#include <gtest/gtest.h>

#include <fstream>

#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

std::string KeyFile(const std::string& name) {
  std::string path = ::testing::TempDir() + name + ".key";
  std::ofstream(path) << name << std::string(32, 'k') << "\n";
  return path;
}

TEST_F(Conformance, OnlyHoldersOfAKeyGetInAndOnlyToTheirPorts) {
  Start({"security.key_file=[" + KeyFile("replica") + ", " + KeyFile("client") + "]"},
        {"security.key_file=" + KeyFile("client")});
  server_->node.Bind(kService + 1, {.keys = {"replica"}}).value();
  Send("first");
  ASSERT_TRUE(Await(server_->messages, 1));
  EXPECT_STREQ(server_->node.Info(server_->ups[0].peer).value_or(neap_peer_info{}).key, "client");
  EXPECT_EQ(client_->node.Info(peer_).value_or(neap_peer_info{}).encrypted,
            Cluster::encrypted() && Cluster::transport() != "shm");
  ASSERT_TRUE(client_->node.ResetLink(peer_).ok());
  Send("over a new link", {}, kService + 1);
  ASSERT_TRUE(Await(client_->outcomes, 1));
  EXPECT_EQ(client_->outcomes[0].outcome, Outcome::kFailed);
  EXPECT_EQ(client_->outcomes[0].cause, NEAP_NOT_ALLOWED);

  for (const std::string& files : {KeyFile("stranger"), std::string("[]")}) {
    std::vector<std::string> settings = {"security.key_file=" + files};
    if (files == "[]") settings.emplace_back("security.encryption=off");
    TestNode& stranger = cluster_.Add(settings);
    stranger.node.Connect(server_->address).value();
    ASSERT_TRUE(Await(stranger.downs, 1));
    EXPECT_EQ(stranger.downs[0].cause, NEAP_NOT_ALLOWED);
  }
  EXPECT_EQ(server_->ups.size(), 1);
}

}  // namespace
}  // namespace neap::testing
