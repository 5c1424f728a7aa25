// Nodes on threads of Neap's own: any thread sends, and a receive blocks, as on an RDS socket.
#include <chrono>
#include <iostream>
#include <thread>

#include "neap.hpp"

int main() {
  const neap::Profile profile = neap::Profile::Load("", {"listen=127.0.0.1:0"}).value();

  neap::Node server = neap::Node::Open(profile).value();
  const neap::Port inbox = server.Bind(4000).value();
  const std::string address = server.Listen().value().front();
  neap::Node client = neap::Node::Open(profile).value();
  const neap::Port outbox = client.Bind(0).value();
  if (!server.StartThread().ok() || !client.StartThread().ok()) return 1;

  const std::jthread sender([&] {
    const neap::Peer peer = client.Connect(address).value();
    const neap::Status status = outbox.Send(peer, 4000, neap::AsBytes("hello"), {.wait = true});
    if (!status.ok()) std::cerr << status.text() << '\n';
  });
  std::cout << inbox.Receive(std::chrono::seconds(60)).value()->ToString() << '\n';
}
