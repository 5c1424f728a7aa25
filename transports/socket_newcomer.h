// An accepted socket that has yet to become a link. One thread at a time.
#ifndef NEAP_TRANSPORTS_SOCKET_NEWCOMER_H_
#define NEAP_TRANSPORTS_SOCKET_NEWCOMER_H_

#include <optional>
#include <utility>

#include "core/link/link.h"
#include "transports/descriptor.h"

namespace neap::transports {

class SocketNewcomer final : public core::Newcomer {
 public:
  using Peek = std::optional<uint64_t> (*)(const Descriptor& socket);

  SocketNewcomer(Descriptor socket, const core::Origin& origin, Peek peek)
      : Newcomer(origin), socket_(std::move(socket)), peek_(peek) {}
  ~SocketNewcomer() override {
    if (socket_.valid()) HangUp(std::move(socket_));
  }

  static Descriptor TakeSocket(core::Newcomer& newcomer) {
    return std::move(static_cast<SocketNewcomer&>(newcomer).socket_);
  }

  std::optional<uint64_t> PeekDiallerId() override { return peek_(socket_); }
  int fd() const override { return socket_.get(); }

 private:
  Descriptor socket_;
  const Peek peek_;
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_SOCKET_NEWCOMER_H_
