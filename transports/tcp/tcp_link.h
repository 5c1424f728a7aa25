// One TCP socket. It holds a buffer only while a frame is partly written or partly read.
// Owner thread only.
#ifndef NEAP_TRANSPORTS_TCP_TCP_LINK_H_
#define NEAP_TRANSPORTS_TCP_TCP_LINK_H_

#include <array>
#include <climits>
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
struct TcpContext {  // NOLINT(*-member-init)
  TcpContext(core::LinkMemory link_memory, EventLoop& event_loop,
             std::unique_ptr<ReceiveWindow> receive_window)
      : memory(link_memory),
        loop(event_loop),
        stats(memory.stats().transports[kTcp]),
        window(std::move(receive_window)) {}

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

  // What is read while catching up, when the window is full of messages that the batch shows.
  // Those in here are copied at once, unless the pass ends in the middle of them. It is left
  // uninitialised, so that a node which never needs it never touches it.
  std::array<std::byte, 32 * core::kKiB> spill;
  core::Segment spilt{};
  bool spill_in_use = false;

  // For one write. It would be too much for the small stack of a thread that only sends.
  std::array<core::Segment, IOV_MAX> gathered;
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
  void ExpectSeals() override { decoder_.ExpectSeals(); }
  void LetGo(const core::Body& body) override;
  void KeepQueuesShort() override;
  bool IsSameUser() const override;
  void Close() override;

  // Reads the links that have been waiting, and then this one, as far as the pass has room.
  void Read();
  // Goes on with the shared input.
  void Decode();
  // Gives a turn to the links that are waiting, as far as the core lets them insist.
  static void CatchUp(TcpContext& context);

 private:
  void OnReady(uint32_t events) override;
  void OnConnected();
  void Fail(int error);

  bool MayRead() const;
  void TakeTurn();
  void TakeLateTurn(size_t size);
  size_t ReadOnce(size_t limit, bool spill);
  void SizeFragments();
  size_t Transmit(std::span<core::Segment> segments);
  void KeepRest(const core::OutFrame& frame, size_t written);
  void CopyRest(core::Segments from, size_t offset);
  void WriteRest();
  void AwaitRoom(bool wanted);
  void UseUpOldWindow(size_t read);
  void SetOption(int level, int option, int value);

  TcpContext& context_;
  Descriptor socket_;
  bool connecting_;
  bool awaiting_room_ = false;
  bool short_queues_ = false;
  uint8_t fragment_pages_ = 1;  // As many as its path takes a moment for.
  int write_error_ = 0;
  uint32_t old_window_ = 0;  // What is left to read before the receive buffer may shrink.
  StreamDecoder decoder_{context_.buffers};
  core::Hook<TcpLink> turn_{this};

  // The rest of a frame that the socket took a part of.
  core::BodyRef rest_;
  uint32_t rest_offset_ = 0;
  uint32_t rest_size_ = 0;
};

static_assert(sizeof(TcpLink) <= 192, "every idle peer pays for one");

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_TCP_TCP_LINK_H_
