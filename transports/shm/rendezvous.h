// How two processes on one host find and trust each other, and hand over a memfd. Any thread.
//
// A listener's socket has an abstract name made of its address, so it leaves no file behind, and is
// seen only in its own network namespace. No call here blocks, and every descriptor closes on exec.
#ifndef NEAP_TRANSPORTS_SHM_RENDEZVOUS_H_
#define NEAP_TRANSPORTS_SHM_RENDEZVOUS_H_

#include <sys/types.h>

#include <optional>
#include <span>

#include "core/base/address.h"
#include "transports/event_loop.h"
#include "transports/shm/layout.h"

namespace neap::transports::shm {

struct Binding {
  Descriptor socket;      // Bound, and not yet listening.
  Descriptor port_claim;  // Keeps a port that the system picked from being picked again.
  core::Address address;  // With its real port.
};

absl::StatusOr<Binding> Bind(const core::Address& address);
// Fails at once unless a node of this host listens there.
absl::StatusOr<Descriptor> Connect(const core::Address& address);

// The loopback address of the same family for a wildcard, and any other as it is.
core::Address Concrete(const core::Address& address);

// The other end must run as this process's effective user, as root, or as one of `allowed`.
absl::Status CheckUser(const Descriptor& socket, std::span<const uid_t> allowed);
// The process at the other end, or 0 if this one cannot see it.
pid_t ProcessOf(const Descriptor& socket);

// `memfd` is passed along if it is valid.
absl::Status SendSetup(const Descriptor& socket, const Setup& setup, const Descriptor& memfd,
                       uint64_t dialler_id = 0);
// As core::Newcomer::PeekDiallerId().
std::optional<uint64_t> PeekSetup(const Descriptor& socket);

enum class Arrival : uint8_t { kNothing, kSetup, kClosed, kMalformed, kNoDescriptors };
// Keeps at most one descriptor. A Setup of another version has only its magic and version checked.
Arrival ReceiveSetup(const Descriptor& socket, Setup& setup, Descriptor& memfd);

// The packets that follow the set-up. The first returns false if the socket takes none now.
bool SendOffer(const Descriptor& socket, BlockOffer offer, const Descriptor& memfd);
enum class Notice : uint8_t { kNothing, kBell, kOffer, kClosed };
// `memfd` stays invalid if this process is out of descriptors.
Notice ReceiveNotice(const Descriptor& socket, BlockOffer& offer, Descriptor& memfd);

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_RENDEZVOUS_H_
