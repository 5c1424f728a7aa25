// How a link gets its memory: the dialler offers a memfd, and the acceptor answers.
#include "absl/strings/str_cat.h"
#include "transports/shm/rendezvous.h"
#include "transports/shm/shm_link.h"

namespace neap::transports::shm {
namespace {

constexpr const char* kNoMemory = "no memory for a link's rings; raise memory.budget";
constexpr const char* kNoDescriptors = "out of file descriptors; raise the limit (ulimit -n)";

}  // namespace

absl::Status ShmLink::Start() {
  if (side_ == kDialler) {
    if (absl::Status status = Offer(); !status.ok()) return status;
  }
  return context_.loop.Add(socket_.get(), EPOLLIN, *this);
}

absl::Status ShmLink::Offer() {
  const core::LinkMemory memory = context_.memory;
  Descriptor memfd;
  absl::StatusOr<SharedFile> file =
      SharedFile::Create(context_.ring_size, memory.factory(), memory.clock(), memfd);
  if (!file.ok()) return file.status();
  const Setup offer = file->setup();
  duplex_ = Duplex::Create(memory, context_.pool, *std::move(file), side_);
  if (duplex_) return SendSetup(socket_, offer, memfd);
  memory.stats().links_dropped_for_memory.Add();
  return core::Fail(NEAP_NO_MEMORY, kNoMemory);
}

void ShmLink::OnSetup() {
  Setup setup;
  Descriptor memfd;
  switch (ReceiveSetup(socket_, setup, memfd)) {
    case Arrival::kNothing:
      return;
    case Arrival::kClosed:
      return handler()->OnClosed(
          "closed by the other end during the set-up; see its shm.allowed_users and memory.budget");
    case Arrival::kMalformed:
      return handler()->OnViolation("it does not start with Neap's shared-memory set-up");
    case Arrival::kNoDescriptors:
      context_.memory.stats().descriptor_shortages.Add();
      context_.logger.Warn(absl::StrCat("cannot let a peer in: ", kNoDescriptors));
      return handler()->OnClosed(kNoDescriptors);
    case Arrival::kSetup:
      break;
  }
  if (setup.version != kLayoutVersion) {
    // So that the dialler, too, can name both versions.
    if (side_ == kAcceptor) SendSetup(socket_, {}, Descriptor()).IgnoreError();
    handler()->OnViolation(absl::StrCat("it has version ", setup.version,
                                        " of the shared-memory layout, and this node version ",
                                        kLayoutVersion, "; upgrade the older, or allow tcp"));
  } else if (side_ == kAcceptor) {
    OnOffer(setup, memfd);
  } else {
    OnAnswer(setup);
  }
}

void ShmLink::OnOffer(const Setup& offer, const Descriptor& memfd) {
  absl::StatusOr<SharedFile> file = SharedFile::Open(memfd, offer);
  if (core::CodeOf(file.status()) == NEAP_INVALID_ARGUMENT) {
    return handler()->OnViolation(std::string(file.status().message()));
  }
  if (file.ok()) duplex_ = Duplex::Create(context_.memory, context_.pool, *std::move(file), side_);
  if (!duplex_) {
    context_.memory.stats().links_dropped_for_memory.Add();
    return handler()->OnClosed(kNoMemory);
  }
  const Setup answer{.ring_size = std::min<uint32_t>(offer.ring_size, context_.ring_size)};
  if (const absl::Status status = SendSetup(socket_, answer, Descriptor()); !status.ok()) {
    return handler()->OnClosed(std::string(status.message()));
  }
  duplex_->Start(answer.ring_size);
  open_ = true;
  Unpark();
}

void ShmLink::OnAnswer(const Setup& answer) {
  if (!IsRingSize(answer.ring_size) || answer.ring_size > context_.ring_size) {
    return handler()->OnViolation("it answers with a ring size that was not offered");
  }
  duplex_->Start(answer.ring_size);
  open_ = true;
  Unpark();
  handler()->OnOpen();
}

}  // namespace neap::transports::shm
