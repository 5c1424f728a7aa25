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
// If both ends offer encryption, the challenge says so, and the proofs only select what TLS will
// prove: one of the keys, or certificates. TLS then takes the place of the listener's proof.
//
//   kAwaitChoice          <------ choice -------     | from kAwaitProofs
//     v                                                v
//   kInTls                <-------- TLS ------->     kInTls
//     v                                                v
//   kAwaitAnswer          <--- hello, in TLS ---     kDeciding
//
// A refusal is a hello too, and may come in place of any of the listener's messages.
//
// Ownership: the keys must outlive it. Threading: one thread at a time.
#ifndef NEAP_CORE_WIRE_HANDSHAKE_H_
#define NEAP_CORE_WIRE_HANDSHAKE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "core/base/random.h"
#include "core/wire/frames.h"
#include "core/wire/hello.h"
#include "core/wire/keyring.h"
#include "core/wire/seal.h"

namespace neap::core {

class Handshake {
 public:
  enum class Role : uint8_t { kDialler, kListener };
  enum class Step : uint8_t {
    kStart,
    kAwaitChallenge,
    kAwaitChoice,
    kAwaitAnswer,
    kAwaitHello,
    kAwaitProofs,
    kInTls,
    kDeciding,
    kDone
  };

  // What this end knows of the connection that the link is for.
  struct Purpose {
    // At a dialler: the key that its previous link proved, the only role that it offers, and the
    // name that the listener's certificate must have. Each may be empty.
    const Key* last_key = nullptr;
    std::string_view role;
    std::string_view expected_name;
    // At a listener: the key of the connection that a hello claims to resume, or null.
    std::function<const Key*(const Hello&)> key_of;
  };
  // This end, as it is at the time of a call.
  struct Self {
    const Keyring& keys;
    const Random& random;
    const Hello& hello;
    const Purpose& purpose;
    // The call that completes TLS puts here the keys for the frames that follow the answer.
    std::optional<LinkKeys>& link_keys;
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
  // conflict with this end's, and an answer may be a refusal. With neither, see wants_turn() and
  // NextOfFlight().
  using Result = std::variant<std::monostate, Message, Hello, Distrust, Violation>;

  explicit Handshake(Role role);
  ~Handshake();

  Message Greet(const Self& self);
  Result Receive(const Message& message, const Self& self);
  // `self.hello` is the listener's acceptance or refusal.
  Message Answer(const Self& self);

  // A step of TLS takes up to a millisecond, so Receive() leaves it to a call of its own.
  bool wants_turn() const;
  Result TakeTurn(const Self& self);
  // What TLS has to say may be several messages, which a link need not take at once.
  std::optional<Message> NextOfFlight() const;
  void OnSent(const Message& of_flight);

  Role role() const { return role_; }
  Step step() const { return step_; }
  const Key* key() const { return key_; }  // What the other end has proven, or null.
  bool in_tls() const;                     // It has a session, which it gives up with the answer.
  // At a listener that is deciding: whether this link may take over from one that proved
  // `previous`.
  bool MayResume(const Key* previous, const Keyring& keys) const;
  // About how much of the heap it holds now.
  size_t heap_bytes() const;

 private:
  struct Exchange;

  Result OnHello(const std::string& bytes, const Self& self);
  Result OnChallenge(const std::string& challenge, const Self& self);
  Result OnProofs(const std::string& proofs, const Self& self);
  Result OnChoice(char choice, const Self& self);
  Result OnTlsFinished(const Self& self);
  Result OnAnswer(const std::string& bytes, std::string_view proof, const Self& self);
  Result OnTlsAnswer(std::string_view record, const Self& self);

  std::unique_ptr<Exchange> exchange_;  // Only while something is being proven.
  const Key* key_ = nullptr;
  const Role role_;
  Step step_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_HANDSHAKE_H_
