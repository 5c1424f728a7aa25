// Stands between a channel and a link that may come to be encrypted. It passes the handshake
// through, and from Start() on seals all that is written and opens all that arrives. The channel
// sees a header only once its tag has been checked, and likewise a payload.
//
// The link below may take only some of the frames of a write. The others have been sealed by then,
// so they are kept as they are and count as taken.
//
// Ownership: it owns the link below. Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_SEALED_LINK_H_
#define NEAP_CORE_SESSION_SEALED_LINK_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "core/flow/env.h"
#include "core/flow/frame_builder.h"
#include "core/link/link.h"
#include "core/wire/seal.h"

namespace neap::core {

class SealedLink final : public Link, private LinkHandler {
 public:
  // The most that room() asks for. The last frame of a write may go beyond it.
  static constexpr size_t kMostPerWrite = kMaxFrameSize;

  // One write, sealed. It is left uninitialised, so that small writes touch little of it.
  struct Scratch {
    std::array<OutFrame, FrameBuilder::kMaxFrames> frames;
    std::array<Segment, FrameBuilder::kMaxFrames> segments;
    alignas(64) std::array<std::byte, kMostPerWrite + kMaxFrameSize +
                                          FrameBuilder::kMaxFrames * kSealedHeaderSize> bytes;
  };
  // What all the sealed links of a node share.
  struct Shared {
    explicit Shared(Env& node) : env(node), sealer(node.config.frames_per_key) {}

    Env& env;
    Sealer sealer;
    std::unique_ptr<Scratch> scratch;  // From the first Start() on.
  };

  SealedLink(Shared& shared, std::unique_ptr<Link> link);
  ~SealedLink() override { shared_.sealer.Forget(keys_); }

  // From the next frame on, in both directions.
  void Start(const LinkKeys& keys);

  TransportKind kind() const override { return link_->kind(); }
  LinkLimits limits() const override;
  Room room() const override;
  size_t Write(std::span<const OutFrame> frames) override;
  void LetGo(const Body& body) override { link_->LetGo(body); }
  void KeepQueuesShort() override { link_->KeepQueuesShort(); }
  bool IsSameUser() const override { return link_->IsSameUser(); }
  int PeerProcess() const override { return link_->PeerProcess(); }
  // A device would move the bytes in the clear.
  DirectAccess* direct() override { return sealed_ ? nullptr : link_->direct(); }
  void Close() override;

 private:
  void OnOpen() override { handler()->OnOpen(); }
  void OnWritable() override;
  void OnClosed(std::string_view cause) override { handler()->OnClosed(cause); }
  void OnViolation(std::string_view cause) override { handler()->OnViolation(cause); }
  void OnTruncated(std::string_view cause) override { handler()->OnTruncated(cause); }
  bool CanReceive() const override { return handler()->CanReceive(); }
  bool Insist() override { return handler()->Insist(); }
  std::byte* SealedHeaderSpace() override { return header_.data(); }
  bool OnHeader(const std::byte* bytes, FrameHeader& header) override;
  Body* Target(const FrameHeader& header) override { return handler()->Target(header); }
  void OnPayload(const FrameHeader& header, Segments payload) override;
  void OnPlaced(const FrameHeader& header) override;
  void OnDropped(const FrameHeader& header) override;
  void OnPart(const FrameHeader& header, size_t size) override { handler()->OnPart(header, size); }
  void OnMoved(uint64_t transfer, Moved result) override { handler()->OnMoved(transfer, result); }

  void List(size_t index, const std::byte* frame, size_t size);
  void KeepUnsent(std::span<const OutFrame> frames);
  void WriteUnsent();
  bool Open(Segments payload, size_t offset);
  void CloseForMemory();

  Shared& shared_;
  const std::unique_ptr<Link> link_;
  BodyRef unsent_;  // Sealed frames, each behind its size in 4 bytes.
  uint32_t unsent_offset_ = 0;
  bool sealed_ = false;
  LinkKeys keys_;
  SealedHeader header_{};  // Of the frame that is arriving.
};

static_assert(sizeof(SealedLink) <= 192, "every idle peer that is encrypted pays for one");

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_SEALED_LINK_H_
