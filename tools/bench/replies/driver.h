// The command that each library's program shares. A library adds a server and a client.
//
//   PROGRAM serve [OPTION...]           Prints "listening on ADDRESS", and answers until SIGTERM.
//   PROGRAM ask ADDRESS [OPTION...]     Prints "replies a second: RATE".
//
// Give both ends the same options. Each ends by itself after two minutes.
//
// Threading: the driver makes every call on the main thread. Failures are exceptions.
#ifndef NEAP_TOOLS_BENCH_REPLIES_DRIVER_H_
#define NEAP_TOOLS_BENCH_REPLIES_DRIVER_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tools/bench/replies/workload.h"

namespace neap::bench {

struct ReplyOptions {
  Shape shape;
  std::string address;
  // Only for gRPC: a directory with private.pem, and a certificate.pem for the name "bench".
  std::string tls;
  // Only Neap's program heeds these.
  std::vector<std::string> settings;
  std::string wait = "spin";
  bool borrow = false;
  bool calls = false;
};

class ReplyServer {
 public:
  virtual ~ReplyServer() = default;

  virtual std::string Listen() = 0;
  // Answers the requests that have come. Returns within about a second.
  virtual void Serve() = 0;
};

class ReplyClient {
 public:
  virtual ~ReplyClient() = default;

  // It is also called from within Reader::Take().
  virtual void Send(const Request& request) = 0;
  // Gives the reader what has come.
  virtual void Receive() = 0;
};

// What a factory is given outlives what it makes.
struct ReplyLibrary {
  std::function<std::unique_ptr<ReplyServer>(const ReplyOptions&, const WorkingSet&)> server;
  std::function<std::unique_ptr<ReplyClient>(const ReplyOptions&, Reader&)> client;
};

// Returns the exit status.
int RunReplies(int argc, char** argv, const ReplyLibrary& library);

template <typename Server, typename Client>
int RunReplies(int argc, char** argv) {
  return RunReplies(argc, argv,
                    {[](const ReplyOptions& options, const WorkingSet& set) {
                       return std::make_unique<Server>(options, set);
                     },
                     [](const ReplyOptions& options, Reader& reader) {
                       return std::make_unique<Client>(options, reader);
                     }});
}

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_REPLIES_DRIVER_H_
