// One TCP socket. It holds a buffer only while a frame is partly written or partly read.
// Owner thread only.
#ifndef NEAP_TRANSPORTS_TCP_TCP_LINK_H_
#define NEAP_TRANSPORTS_TCP_TCP_LINK_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/list.h"
#include "core/link/link.h"
#include "transports/event_loop.h"
#include "transports/kinds.h"
#include "transports/stream_decoder.h"
#include "transports/tcp/receive_window.h"

namespace neap::transports {

class TcpLink;

// What a node's TCP links share.
struct TcpContext {
  core::LinkMemory memory;
  EventLoop& loop;
  core::TransportStats& stats;
  std::unique_ptr<ReceiveWindow> window;
  StreamBuffers buffers{memory};

  // The link whose frames did not all fit the batch. No other is read until they have.
  TcpLink* unfinished = nullptr;
  Input input;
  // Readable links that found the batch or the window full, oldest first.
  core::List<TcpLink> waiting;
  // The link that was read last, and how many times in a row.
  TcpLink* latest = nullptr;
  uint32_t streak = 0;
};

class TcpLink final : public core::Link, private Watcher {
 public:
  TcpLink(TcpContext& context, Descriptor socket, bool connecting)
      : context_(context), socket_(std::move(socket)), connecting_(connecting) {}
  ~TcpLink() override { Close(); }

  absl::Status Start();

  core::TransportKind kind() const override { return kTcp; }
  core::LinkLimits limits() const override;
  core::Room room() const override;
  size_t Write(std::span<const core::OutFrame> frames) override;
  void KeepQueuesShort() override;
  bool IsSameUser() const override;
  void Close() override;

  // Reads the links that have been waiting, and then this one, as far as the pass has room.
  void Read();
  // Goes on with the shared input.
  void Decode();

 private:
  void OnReady(uint32_t events) override;
  void OnConnected();
  void Fail(int error);

  bool MayRead() const;
  void TakeTurn();
  bool ReadOnce(size_t window_limit);
  size_t Transmit(std::span<core::Segment> segments);
  void KeepRest(const core::OutFrame& frame, size_t written);
  void WriteRest();
  void AwaitRoom(bool wanted);
  void UseUpOldWindow(size_t read);
  void SetOption(int level, int option, int value);

  TcpContext& context_;
  Descriptor socket_;
  bool connecting_;
  bool awaiting_room_ = false;
  bool short_queues_ = false;
  int write_error_ = 0;
  uint32_t old_window_ = 0;  // What is left to read before the receive buffer may shrink.
  StreamDecoder decoder_{context_.buffers};
  core::Hook<TcpLink> turn_{this};

  // The rest of a frame that the socket took a part of.
  core::BodyRef rest_;
  uint32_t rest_offset_ = 0;
  uint32_t rest_size_ = 0;
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_TCP_TCP_LINK_H_
