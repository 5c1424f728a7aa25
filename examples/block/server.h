#ifndef NEAP_EXAMPLES_BLOCK_SERVER_H_
#define NEAP_EXAMPLES_BLOCK_SERVER_H_

#include <cstdint>
#include <exception>
#include <functional>
#include <set>

#include "examples/block/protocol.h"
#include "examples/block/volume.h"
#include "examples/store/loop.h"
#include "examples/store/task.h"
#include "neap_calls.hpp"

namespace block {

// Serves a volume: a task for each request, with the disk's work on other threads. It keeps nothing
// for a client but its open requests, which count against the budget. Only the node's owner may
// call.
class Server {
 public:
  // Binds the port; the caller then makes the node listen. Node and volume must outlive this.
  // For drills, a client's link is broken after each `break_links_every` bytes, unless that is 0.
  Server(neap::Node& node, Volume& volume, uint64_t break_links_every = 0);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { loop_.Abort(); }

  // Serves until `stop` is true after a poll. Then it answers the requests that it has, closes the
  // node and finishes the volume.
  void Run(const std::function<bool()>& stop);

 private:
  void Poll(neap::Duration timeout);
  void OnRequest(const neap::Event& event);
  Reply ReplyOf(Verdict verdict) const;
  bool IsStale(const Request& request) const;
  void Validate(const Request& request, const neap::Event& event) const;
  void Refuse(const neap::Event& event, const std::exception& error) const;
  void CountForDrill(const Request& request, neap::Peer peer);
  bool AnswerFromCache(const Request& request, const neap::Event& event) const;

  store::Task Serve(Request request, neap::Message kept);
  store::Task Read(const Request& request, const neap::Event& event);
  store::Task Change(const Request& request, const neap::Event& event);
  store::Task Fence();
  store::Task Flush();

  neap::Node& node_;
  Volume& volume_;
  store::Loop loop_;
  uint32_t piece_size_ = 0;
  neap::Port port_;

  uint64_t era_ = 0;
  std::multiset<uint64_t> changing_;  // The era of each change that the disk threads have.
  store::Waiters fences_;

  uint64_t syncs_begun_ = 0;
  uint64_t syncs_ended_ = 0;
  std::exception_ptr sync_failure_;
  store::Waiters flushes_;

  const uint64_t break_links_every_;
  uint64_t bytes_since_break_ = 0;
};

}  // namespace block

#endif  // NEAP_EXAMPLES_BLOCK_SERVER_H_
