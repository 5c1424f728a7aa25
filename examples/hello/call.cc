// The shortest call: one node echoes, and another calls it and waits.
#include <chrono>
#include <iostream>
#include <thread>

#include "neap_calls.hpp"

int main() {
  const neap::Profile profile = neap::Profile::Load("", {"listen=127.0.0.1:0"}).value();

  neap::Node server = neap::Node::Open(profile).value();
  const neap::Port port = server.Bind(4000, {.serves = true}).value();
  const std::string address = server.Listen().value().front();
  if (!server.StartThread().ok()) return 1;
  const std::jthread worker([&] {
    const neap::Message request = port.Receive(neap::kForever).value();
    static_cast<void>(neap::Answer(*request, request->payload()));
  });

  neap::Node node = neap::Node::Open(profile).value();
  if (!node.StartThread().ok()) return 1;
  neap::Client client = neap::Client::Open(node).value();
  const neap::Service service = client.Find(address, 4000).value();
  const neap::Reply reply =
      service.Call(neap::AsBytes("hello"), {.timeout = std::chrono::seconds(30)});
  std::cout << (reply.ok() ? reply->ToString() : reply.error()) << '\n';
}
