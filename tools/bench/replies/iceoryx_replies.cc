// iceoryx's requests and responses under driver.h. It needs `iox-roudi -c roudi.toml` to be
// running.
//
// The server copies a reply once, into a chunk on loan, and the client reads it there. Both spin.
// The sequence number is the slot.
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "tools/bench/replies/driver.h"

extern "C" {
#include <iceoryx_binding_c/client.h>
#include <iceoryx_binding_c/log.h>
#include <iceoryx_binding_c/request_header.h>
#include <iceoryx_binding_c/response_header.h>
#include <iceoryx_binding_c/runtime.h>
#include <iceoryx_binding_c/server.h>
}

namespace neap::bench {
namespace {

constexpr const char* kService = "store";
constexpr const char* kMethod = "read";
constexpr uint32_t kReplyAlignment = 64;
// A client's queue holds no more responses, so a greater depth takes several clients.
constexpr Slot kSlotsPerClient = 16;

void Require(bool ok, const char* what) {
  if (!ok) throw std::runtime_error(std::string("cannot ") + what);
}

// Returns the name by which the daemon knows this process.
std::string Register() {
  std::string name = "neap-bench-" + std::to_string(getpid());
  iox_set_loglevel(Iceoryx_LogLevel_Warn);
  iox_runtime_init(name.c_str());
  return name;
}

// The C binding does not tell a payload's size, so both ends have to know it.
std::span<const std::byte> BytesOf(const void* payload, size_t size) {
  return {static_cast<const std::byte*>(payload), size};
}

class IceoryxServer final : public ReplyServer {
 public:
  IceoryxServer(const ReplyOptions& /*options*/, const WorkingSet& set)
      : set_(set),
        name_(Register()),
        server_(iox_server_init(&storage_, kService, name_.c_str(), kMethod, nullptr)) {}
  ~IceoryxServer() override { iox_server_deinit(server_); }

  std::string Listen() override { return name_; }

  void Serve() override {
    const void* request = nullptr;
    const iox_ServerRequestResult result = iox_server_take_request(server_, &request);
    if (result == ServerRequestResult_NO_PENDING_REQUESTS) return;
    Require(result == ServerRequestResult_SUCCESS, "take a request");
    const std::span<const std::byte> bytes =
        set_.Read(Request::From(BytesOf(request, sizeof(Request))));
    void* reply = nullptr;
    Require(iox_server_loan_aligned_response(server_, request, &reply, bytes.size(),
                                             kReplyAlignment) == AllocationResult_SUCCESS,
            "borrow a chunk for a reply");
    std::memcpy(reply, bytes.data(), bytes.size());
    Require(iox_server_send(server_, reply) == ServerSendResult_SUCCESS, "send a reply");
    iox_server_release_request(server_, request);
  }

 private:
  const WorkingSet& set_;
  const std::string name_;
  iox_server_storage_t storage_{};
  iox_server_t server_;
};

class IceoryxClient final : public ReplyClient {
 public:
  IceoryxClient(const ReplyOptions& options, Reader& reader)
      : reader_(reader),
        reply_bytes_(options.shape.reply_bytes),
        storage_((options.shape.depth - 1) / kSlotsPerClient + 1) {
    Register();
    iox_client_options_t queue;
    iox_client_options_init(&queue);
    queue.responseQueueCapacity = kSlotsPerClient;
    for (iox_client_storage_t& storage : storage_) {
      clients_.push_back(
          iox_client_init(&storage, kService, options.address.c_str(), kMethod, &queue));
      Require(iox_client_get_connection_state(clients_.back()) == ConnectionState_CONNECTED,
              "find the server");
    }
  }
  ~IceoryxClient() override {
    for (iox_client_t client : clients_) iox_client_deinit(client);
  }

  void Send(const Request& request) override {
    iox_client_t client = clients_[request.slot / kSlotsPerClient];
    void* chunk = nullptr;
    Require(iox_client_loan_request(client, &chunk, sizeof request) == AllocationResult_SUCCESS,
            "borrow a chunk for a request");
    std::memcpy(chunk, &request, sizeof request);
    iox_request_header_set_sequence_id(iox_request_header_from_payload(chunk), request.slot);
    Require(iox_client_send(client, chunk) == ClientSendResult_SUCCESS, "send a request");
  }

  void Receive() override {
    for (iox_client_t client : clients_) {
      const void* reply = nullptr;
      const iox_ChunkReceiveResult result = iox_client_take_response(client, &reply);
      if (result == ChunkReceiveResult_NO_CHUNK_AVAILABLE) continue;
      Require(result == ChunkReceiveResult_SUCCESS, "take a reply");
      const int64_t slot =
          iox_response_header_get_sequence_id_const(iox_response_header_from_payload_const(reply));
      reader_.Take(static_cast<Slot>(slot), BytesOf(reply, reply_bytes_));
      iox_client_release_response(client, reply);
    }
  }

 private:
  Reader& reader_;
  const size_t reply_bytes_;
  std::vector<iox_client_storage_t> storage_;
  std::vector<iox_client_t> clients_;
};

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) {
  return neap::bench::RunReplies<neap::bench::IceoryxServer, neap::bench::IceoryxClient>(argc,
                                                                                         argv);
}
