// One end of a link's handshake: it takes the other end's messages, and says what to send. It does
// no I/O, and knows nothing of connections.
//
// If there are keys, each end proves between the two hellos that it holds one that the other knows.
// Until then, nothing that the other end says is handed on as a hello that could be accepted.
//
//   The dialler                                      The listener
//
//   kStart                                           kAwaitHello
//     | Greet()           ------- hello ------->       |      |
//     |--------------.                            keys |      | no keys, or a conflict
//     v keys         | no keys                         v      |
//   kAwaitChallenge  |    <----- challenge -----  kAwaitProofs |
//     |              |    ------- proofs ------>       |      |
//     v              |                                 v      v
//   kAwaitAnswer <---'                               kDeciding
//     |                   <------ hello --------       | Answer()
//     v                                                v
//   kDone                                            kDone
//
// A refusal is a hello too, and may come in place of the challenge.
//
// Ownership: the keys must outlive it. Threading: one thread at a time.
#ifndef NEAP_CORE_WIRE_HANDSHAKE_H_
#define NEAP_CORE_WIRE_HANDSHAKE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "core/base/random.h"
#include "core/wire/frames.h"
#include "core/wire/hello.h"
#include "core/wire/keyring.h"

namespace neap::core {

class Handshake {
 public:
  enum class Role : uint8_t { kDialler, kListener };
  enum class Step : uint8_t {
    kStart,
    kAwaitChallenge,
    kAwaitAnswer,
    kAwaitHello,
    kAwaitProofs,
    kDeciding,
    kDone
  };

  // This end, as it is at the time of a call.
  struct Self {
    const Keyring& keys;
    const Random& random;
    const Hello& hello;
    const Key* last_key = nullptr;  // At a dialler, the key that its previous link proved.
  };

  struct Message {
    HandshakeFrame frame;
    std::string payload;
  };
  // The other end cannot be believed. A listener answers with a refusal.
  struct Distrust {
    neap_status cause;  // NEAP_NOT_ALLOWED, or at a dialler also NEAP_INCOMPATIBLE.
    std::string reason;
  };
  struct Violation {
    const char* cause;
  };
  // A message is to be sent. A hello is the other end's, which the caller has yet to judge: it may
  // conflict with this end's, and an answer may be a refusal.
  using Result = std::variant<Message, Hello, Distrust, Violation>;

  explicit Handshake(Role role)
      : role_(role), step_(role == Role::kDialler ? Step::kStart : Step::kAwaitHello) {}

  Message Greet(const Self& self);
  Result Receive(const Message& message, const Self& self);
  // `self.hello` is the listener's acceptance or refusal.
  Message Answer(const Self& self);

  Role role() const { return role_; }
  Step step() const { return step_; }
  const Key* key() const { return key_; }  // The one that the other end has proven, or null.
  // At a listener that is deciding: whether this link may take over from one that proved
  // `previous`.
  bool MayResume(const Key* previous, const Keyring& keys) const;
  // About how much of the heap it holds now.
  size_t heap_bytes() const;

 private:
  // What the proofs cover. It exists only while keys are being proven.
  struct Exchange {
    std::string hello;                              // The dialler's, as it was sent.
    std::string challenge;                          // The listener's nonce, once there is one.
    std::array<const Key*, kMaxKeys + 1> proven{};  // By the dialler, in its order.
  };

  Result OnHello(const std::string& bytes, const Self& self);
  Result OnChallenge(const std::string& nonce, const Self& self);
  Result OnProofs(std::string_view proofs, const Self& self);
  Result OnAnswer(const std::string& bytes, std::string_view proof, const Self& self);

  std::unique_ptr<Exchange> exchange_;
  const Key* key_ = nullptr;
  const Role role_;
  Step step_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_HANDSHAKE_H_
