// Nodes in the application's own epoll loop, where its sockets and timers would be too.
#include <sys/epoll.h>

#include <iostream>

#include "neap.hpp"

int main() {
  const neap::Profile profile = neap::Profile::Load("", {"listen=127.0.0.1:0"}).value();

  neap::Node server = neap::Node::Open(profile).value();
  const neap::Port inbox = server.Bind(4000).value();
  neap::Node client = neap::Node::Open(profile).value();
  const neap::Port outbox = client.Bind(0).value();
  const neap::Peer peer = client.Connect(server.Listen().value().front()).value();
  if (!outbox.Send(peer, inbox.number(), neap::AsBytes("hello")).ok()) return 1;

  const int loop = epoll_create1(EPOLL_CLOEXEC);
  for (neap::Node* node : {&server, &client}) {
    epoll_event wanted{EPOLLIN, {node}};
    if (epoll_ctl(loop, EPOLL_CTL_ADD, node->fd(), &wanted) != 0) return 1;
  }
  // No timeout is needed: the descriptor also announces a node's timers and unsent messages.
  for (epoll_event ready{}; epoll_wait(loop, &ready, 1, -1) == 1;) {
    for (const neap::Event& event : static_cast<neap::Node*>(ready.data.ptr)->Poll({})) {
      if (event.type() == neap::EventType::kPeerDown) return 1;
      if (event.type() != neap::EventType::kMessage) continue;
      std::cout << event.ToString() << '\n';
      return 0;
    }
  }
  return 1;
}
