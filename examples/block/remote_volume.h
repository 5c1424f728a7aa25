#ifndef NEAP_EXAMPLES_BLOCK_REMOTE_VOLUME_H_
#define NEAP_EXAMPLES_BLOCK_REMOTE_VOLUME_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "examples/block/ledger.h"
#include "examples/block/protocol.h"
#include "neap_calls.hpp"

namespace block {

struct IoError : std::runtime_error {
  IoError(int error_number, const std::string& text) : runtime_error(text), number(error_number) {}
  int number;  // EIO, ENOSPC or EINVAL.
};

// A server's volume, as its client sees it. Any number of threads may call at once. Each call
// blocks, uses the caller's buffer only until it returns, and throws an IoError if it fails.
class RemoteVolume {
 public:
  // Starts the node's progress thread, and does not connect yet. `timeout` is for each piece of a
  // request. Throws a neap::Error if the address is malformed, or the budget too small.
  RemoteVolume(neap::Node node, const std::string& address, neap::Duration timeout);
  RemoteVolume(const RemoteVolume&) = delete;
  RemoteVolume& operator=(const RemoteVolume&) = delete;
  ~RemoteVolume();

  // One NBD connection. The calls below need one to exist, and it must not outlive the volume.
  class User {
   public:
    explicit User(RemoteVolume& volume);  // Asks the server for the size.
    User(const User&) = delete;
    User& operator=(const User&) = delete;
    ~User();

    uint64_t volume_size() const { return volume_size_; }

   private:
    RemoteVolume& volume_;
    uint64_t volume_size_;
    uint64_t entry_;
  };

  // The flags are those of a Request.
  void Read(uint64_t offset, std::span<std::byte> into);
  void Write(uint64_t offset, neap::Bytes from, uint32_t flags = 0);
  void Trim(uint64_t offset, uint64_t length, uint32_t flags = 0);
  void Zero(uint64_t offset, uint64_t length, uint32_t flags = 0);
  // Succeeds only if every change that any user has seen succeed is on the server's disk.
  void Flush();

 private:
  using Clock = std::chrono::steady_clock;

  // `request` is as it was last sent: stamped, and cut to one piece.
  struct Exchange {
    Request request;
    neap::Reply reply;
  };

  void Change(Request whole, const std::byte* data);
  Exchange Complete(const Request& wanted, const std::byte* data, Clock::time_point deadline);
  std::optional<Exchange> Attempt(Request request, const std::byte* data,
                                  Clock::time_point deadline);
  bool OnAnswer(const Exchange& exchange, const Ledger::Stamp& stamp);
  void OnSilence(const Exchange& exchange, Clock::time_point deadline);
  Clock::time_point NewDeadline() const { return Clock::now() + timeout_; }

  const std::string address_;
  const neap::Duration timeout_;
  neap::Node node_;
  uint32_t own_piece_size_ = 0;
  neap::Client client_;
  const neap::Service service_;

  std::mutex mutex_;  // For all that follows. It is never held during a call.
  Ledger ledger_;
  uint32_t piece_size_ = 0;
  uint64_t volume_size_ = 0;
};

}  // namespace block

#endif  // NEAP_EXAMPLES_BLOCK_REMOTE_VOLUME_H_
