// gRPC under driver.h, over loopback TCP: one bidirectional stream on the asynchronous API.
//
// Messages are raw byte buffers, so nothing is serialised, and a reply is sent straight from the
// working set. Both ends spin on their completion queue. A stream keeps its order, so a reply need
// not name its slot.
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <deque>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "tools/bench/replies/driver.h"

namespace neap::bench {
namespace {

// The tags of a completion queue.
enum class Done : uintptr_t { kNothing, kOpen, kRead, kWrite, kBroken };

void* Tag(Done done) { return reinterpret_cast<void*>(done); }

void Drain(grpc::CompletionQueue& queue) {
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) continue;
}

// One end of the stream. gRPC allows one read and one write at a time, so other writes wait here.
template <typename Stream>
class Pump {
 public:
  // Opening the stream must complete with Done::kOpen on that queue.
  Pump(Stream& stream, grpc::CompletionQueue& queue) : stream_(stream), queue_(queue) {}

  void Write(grpc::Slice message) {
    unwritten_.push_back(std::move(message));
    if (writable_) WriteNext();
  }

  // Passes on the slices of a message, if one has come. False if the stream has broken.
  bool Turn(const auto& on_message) {
    const Done done = Next();
    if (done == Done::kRead) {
      if (!incoming_.Dump(&slices_).ok()) return false;
      incoming_.Clear();
      on_message(slices_);
    }
    if (done == Done::kOpen || done == Done::kRead) stream_.Read(&incoming_, Tag(Done::kRead));
    if (done == Done::kOpen || done == Done::kWrite) {
      writable_ = true;
      if (!unwritten_.empty()) WriteNext();
    }
    return done != Done::kBroken;
  }

 private:
  Done Next() {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) !=
        grpc::CompletionQueue::GOT_EVENT) {
      return Done::kNothing;
    }
    return ok ? Done{reinterpret_cast<uintptr_t>(tag)} : Done::kBroken;
  }

  void WriteNext() {
    grpc::WriteOptions how;
    if (unwritten_.size() > 1) how.set_buffer_hint();  // Lets several share a system call.
    stream_.Write(grpc::ByteBuffer(&unwritten_.front(), 1), how, Tag(Done::kWrite));
    unwritten_.pop_front();
    writable_ = false;
  }

  Stream& stream_;
  grpc::CompletionQueue& queue_;
  grpc::ByteBuffer incoming_;
  std::vector<grpc::Slice> slices_;
  std::deque<grpc::Slice> unwritten_;
  bool writable_ = false;
};

std::span<const std::byte> BytesOf(const grpc::Slice& slice) {
  return std::as_bytes(std::span(slice.begin(), slice.size()));
}

std::string TlsFile(const ReplyOptions& options, const std::string& name) {
  std::ostringstream text;
  text << std::ifstream(options.tls + "/" + name).rdbuf();
  return text.str();
}

std::shared_ptr<grpc::ServerCredentials> CredentialsOfServer(const ReplyOptions& options) {
  if (options.tls.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back(
      {TlsFile(options, "private.pem"), TlsFile(options, "certificate.pem")});
  return grpc::SslServerCredentials(tls);
}

// Serves one client.
class GrpcServer final : public ReplyServer {
 public:
  GrpcServer(const ReplyOptions& options, const WorkingSet& set) : set_(set) {
    builder_.AddListeningPort("127.0.0.1:0", CredentialsOfServer(options), &port_);
    builder_.RegisterAsyncGenericService(&service_);
    server_ = builder_.BuildAndStart();
    if (!server_) throw std::runtime_error("cannot listen");
    service_.RequestCall(&context_, &stream_, queue_.get(), queue_.get(), Tag(Done::kOpen));
  }
  ~GrpcServer() override {
    server_->Shutdown(gpr_inf_past(GPR_CLOCK_MONOTONIC));
    Drain(*queue_);
  }

  std::string Listen() override { return "ipv4:127.0.0.1:" + std::to_string(port_); }

  // The stream breaks when the client has all its replies, which is no fault.
  void Serve() override {
    pump_.Turn([this](const std::vector<grpc::Slice>& slices) {
      request_.clear();
      for (const grpc::Slice& slice : slices) {
        request_.insert(request_.end(), BytesOf(slice).begin(), BytesOf(slice).end());
      }
      const std::span<const std::byte> reply = set_.Read(Request::From(request_));
      pump_.Write(grpc::Slice(reply.data(), reply.size(), grpc::Slice::STATIC_SLICE));
    });
  }

 private:
  const WorkingSet& set_;
  int port_ = 0;
  grpc::AsyncGenericService service_;
  grpc::ServerBuilder builder_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_ = builder_.AddCompletionQueue();
  std::unique_ptr<grpc::Server> server_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Pump<grpc::GenericServerAsyncReaderWriter> pump_{stream_, *queue_};
  std::vector<std::byte> request_;
};

class GrpcClient final : public ReplyClient {
 public:
  GrpcClient(const ReplyOptions& options, Reader& reader) : reader_(reader), stub_(Dial(options)) {
    stream_->StartCall(Tag(Done::kOpen));
  }
  ~GrpcClient() override {
    context_.TryCancel();
    Drain(queue_);
  }

  void Send(const Request& request) override {
    awaited_.push_back(request.slot);
    pump_.Write(grpc::Slice(&request, sizeof request));
  }

  void Receive() override {
    const bool open = pump_.Turn([this](const std::vector<grpc::Slice>& slices) {
      if (awaited_.empty()) throw std::runtime_error("a reply came that was not asked for");
      const Slot slot = awaited_.front();
      awaited_.pop_front();
      for (const grpc::Slice& slice : slices) reader_.Take(slot, BytesOf(slice));
    });
    if (!open) throw std::runtime_error("the stream has broken");
  }

 private:
  static std::shared_ptr<grpc::Channel> Dial(const ReplyOptions& options) {
    grpc::ChannelArguments arguments;
    // A proxy in the environment would take the traffic off loopback.
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    // Otherwise requests are kept for a replay.
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    if (options.tls.empty())
      return grpc::CreateCustomChannel(options.address, grpc::InsecureChannelCredentials(),
                                       arguments);
    arguments.SetSslTargetNameOverride("bench");
    return grpc::CreateCustomChannel(
        options.address, grpc::SslCredentials({TlsFile(options, "certificate.pem")}), arguments);
  }

  Reader& reader_;
  grpc::GenericStub stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_ =
      stub_.PrepareCall(&context_, "/bench.Store/Read", &queue_);
  Pump<grpc::GenericClientAsyncReaderWriter> pump_{*stream_, queue_};
  std::deque<Slot> awaited_;
};

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) {
  return neap::bench::RunReplies<neap::bench::GrpcServer, neap::bench::GrpcClient>(argc, argv);
}
