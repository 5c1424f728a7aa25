#include "core/wire/handshake.h"

#include <algorithm>
#include <new>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/wire/proof.h"
#include "core/wire/tls_session.h"

namespace neap::core {
namespace {

constexpr Handshake::Violation kUndecodable{"its handshake cannot be decoded"};

std::string NewNonce(const Random& random) {
  std::string nonce;
  while (nonce.size() < kNonceSize) {
    const uint64_t bits = random();
    nonce.append(reinterpret_cast<const char*>(&bits), sizeof bits);
  }
  return nonce;
}

// Behind the nonce of a challenge, this says that TLS follows.
constexpr char kTlsFollows = 1;
// With TLS, a byte of these flags may follow the proofs.
constexpr uint8_t kLastIsRetired = 1;  // That key only shows whose connection it is.
constexpr uint8_t kCertificateKeepsRole = 2;
// A choice is this, or the number of one of the proofs.
constexpr char kChooseCertificates = '\xff';
// That is twice what the longest chain needs.
constexpr int kMaxTlsFrames = 8;

bool Offers(const Hello& hello) { return hello.encryption != Encryption::kOff; }
bool Insists(const Hello& hello) {
  return hello.encryption == Encryption::kRequired && !hello.local;
}

Handshake::Distrust NotAllowed(std::string reason) { return {NEAP_NOT_ALLOWED, std::move(reason)}; }

Handshake::Distrust OnlyOneEncrypts(bool dialler) {
  return NotAllowed(std::string(dialler ? "the dialler requires encryption, the listener"
                                        : "the listener requires encryption, the dialler") +
                    " does not offer it; set security.encryption on both");
}

// A dialler's keys, best first. Those of the connection's role lead, so that it stays in that role.
std::vector<const Key*> KeysToOffer(const Handshake::Self& self) {
  const Handshake::Purpose& purpose = self.purpose;
  if (!purpose.expected_name.empty()) return {};  // Only a certificate has a name.
  std::vector<const Key*> keys = self.keys.current();
  // On every link, or whoever holds another of its keys could take the listener's place.
  if (!purpose.role.empty())
    std::erase_if(keys, [&](const Key* key) { return key->name != purpose.role; });
  const Key* last = purpose.last_key;
  if (last == nullptr) return keys;
  std::vector<const Key*> ordered;
  for (const bool same_role : {true, false}) {
    for (const Key* key : keys) {
      if ((key->name == last->name) == same_role) ordered.push_back(key);
    }
  }
  // This end may have retired the last link's key before the listener has.
  if (!last->of_certificate() && !self.keys.Accepts(last)) ordered.push_back(last);
  return ordered;
}

bool OffersCertificate(const Handshake::Self& self) {
  const Handshake::Purpose& purpose = self.purpose;
  return Offers(self.hello) && self.keys.certified() &&
         (purpose.role.empty() || purpose.role == self.keys.set().tls->role());
}

uint8_t FlagsOfProofs(const std::vector<const Key*>& offered, const Handshake::Self& self) {
  const Key* last = self.purpose.last_key;
  const bool retired = !offered.empty() && !self.keys.Accepts(offered.back());
  const bool keeps_role = last != nullptr && self.keys.set().tls->role() == last->name;
  return (retired ? kLastIsRetired : 0) | (keeps_role ? kCertificateKeepsRole : 0);
}

// Which of the dialler's proofs counts. Each of `proven` is the key that one proves, or null. The
// dialler's order decides, except that a connection stays in its role.
size_t ChooseKey(std::span<const Key* const> proven, const Key* previous, bool last_is_doubtful) {
  size_t first = proven.size();
  for (size_t index = 0; index < proven.size(); ++index) {
    if (proven[index] == nullptr) continue;
    first = std::min(first, index);
    const bool doubtful =
        last_is_doubtful && proven[index] == previous && index + 1 == proven.size();
    if (previous != nullptr && proven[index]->name == previous->name && !doubtful) return index;
  }
  return first;
}

}  // namespace

struct Handshake::Exchange {
  // What the proofs and TLS cover.
  std::string hello;      // The dialler's, as it was sent.
  std::string challenge;  // Once there is one.
  std::string selection;  // With TLS: the proofs, and then the choice.
  // For each proof: at the dialler its key, and at the listener the key that it proves, or null.
  std::vector<const Key*> keys;
  bool proves_previous = false;  // The key of the connection's last link, even if that is retired.

  bool uses_tls() const { return challenge.size() > kNonceSize; }
  const Key* chosen = nullptr;  // Null for certificates.
  std::unique_ptr<TlsSession> tls;
  std::string input;
  std::string output;
  int tls_frames = 0;  // That have come.
};

Handshake::Handshake(Role role)
    : role_(role), step_(role == Role::kDialler ? Step::kStart : Step::kAwaitHello) {}

Handshake::~Handshake() = default;

Handshake::Message Handshake::Greet(const Self& self) {
  NEAP_ASSERT(step_ == Step::kStart);
  if (!self.keys.guarded()) {
    step_ = Step::kAwaitAnswer;
    return {{FrameType::kHello}, Encode(self.hello)};
  }
  Hello hello = self.hello;
  hello.nonce = NewNonce(self.random);
  hello.certificate = OffersCertificate(self);
  exchange_ = std::make_unique<Exchange>(Exchange{.hello = Encode(hello)});
  step_ = Step::kAwaitChallenge;
  return {{FrameType::kHello}, exchange_->hello};
}

Handshake::Result Handshake::Receive(const Message& message, const Self& self) {
  const auto& [frame, payload] = message;
  if (frame.type == FrameType::kHello && frame.proof_size <= payload.size()) {
    const std::string bytes = payload.substr(frame.proof_size);
    if (step_ == Step::kAwaitHello) return OnHello(bytes, self);
    if (role_ == Role::kDialler && step_ != Step::kStart && step_ != Step::kDone) {
      return OnAnswer(bytes, payload.substr(0, frame.proof_size), self);
    }
  }
  if (frame.type == FrameType::kChallenge && step_ == Step::kAwaitChallenge &&
      (payload.size() == kNonceSize ||
       (payload.size() == kNonceSize + 1 && payload.back() == kTlsFollows && Offers(self.hello)))) {
    return OnChallenge(payload, self);
  }
  if (frame.type == FrameType::kProof && step_ == Step::kAwaitProofs &&
      payload.size() <= (kMaxKeys + 1) * kProofSize + (exchange_->uses_tls() ? 1 : 0)) {
    return OnProofs(payload, self);
  }
  if (frame.type == FrameType::kChoice && step_ == Step::kAwaitChoice && payload.size() == 1)
    return OnChoice(payload.front(), self);
  if (frame.type == FrameType::kTls && !payload.empty()) {
    // A link that waits for its first turn is outside of the share of TLS, and owes only its first
    // message.
    if (step_ == Step::kInTls && ++exchange_->tls_frames <= kMaxTlsFrames &&
        (exchange_->tls || exchange_->input.size() + payload.size() <= kMaxHelloSize)) {
      exchange_->input += payload;
      return {};
    }
    // Sealed frames may come right behind it, so this cannot wait for a turn.
    if (step_ == Step::kAwaitAnswer && in_tls()) return OnTlsAnswer(payload, self);
  }
  return Violation{"its handshake is out of order, or a part has the wrong length"};
}

Handshake::Result Handshake::OnHello(const std::string& bytes, const Self& self) {
  std::optional<Hello> theirs = DecodeHello(bytes);
  if (!theirs) return kUndecodable;
  step_ = Step::kDeciding;
  // A conflict is refused before the keys are, since it explains more.
  if (!FindConflict(*theirs, self.hello).empty()) return *std::move(theirs);
  const bool tls = Offers(*theirs) && Offers(self.hello);
  if (!tls && (Insists(*theirs) || Insists(self.hello))) return OnlyOneEncrypts(Insists(*theirs));
  if (tls && theirs->local != self.hello.local) {
    return NotAllowed("the link is in shared memory at one end only; remove whatever relays it");
  }
  if (!self.keys.guarded()) {
    if (theirs->nonce.empty()) return *std::move(theirs);
    return NotAllowed("the dialler has a key, the listener none; set security.key_file on both");
  }
  if (theirs->nonce.empty()) {
    return NotAllowed(
        "the listener asks for a key, the dialler has none; set security.key_file on both");
  }
  exchange_ = std::make_unique<Exchange>(Exchange{bytes, NewNonce(self.random)});
  if (tls) exchange_->challenge += kTlsFollows;
  step_ = Step::kAwaitProofs;
  return Message{{FrameType::kChallenge}, exchange_->challenge};
}

Handshake::Result Handshake::OnChallenge(const std::string& challenge, const Self& self) {
  Exchange& exchange = *exchange_;
  exchange.challenge = challenge;
  if (!exchange.uses_tls() && Insists(self.hello)) {
    step_ = Step::kDone;
    return OnlyOneEncrypts(/*dialler=*/true);
  }
  exchange.keys = KeysToOffer(self);
  std::string proofs;
  for (const Key* key : exchange.keys)
    proofs += Prove(*key, Prover::kDialler, {exchange.hello, challenge});
  if (exchange.uses_tls()) {
    if (const uint8_t flags = FlagsOfProofs(exchange.keys, self))
      proofs += static_cast<char>(flags);
    exchange.selection = proofs;
  }
  step_ = exchange.uses_tls() ? Step::kAwaitChoice : Step::kAwaitAnswer;
  return Message{{FrameType::kProof}, proofs};
}

Handshake::Result Handshake::OnProofs(const std::string& proofs, const Self& self) {
  Exchange& exchange = *exchange_;
  const std::vector<const Key*>& keys = self.keys.current();
  Hello theirs = *DecodeHello(exchange.hello);
  const Key* previous = self.purpose.key_of ? self.purpose.key_of(theirs) : nullptr;
  for (std::string_view rest = proofs; rest.size() >= kProofSize; rest.remove_prefix(kProofSize)) {
    const auto is_proven = [&](const Key* each) {
      return Proves(rest.substr(0, kProofSize), *each, Prover::kDialler,
                    {exchange.hello, exchange.challenge});
    };
    const auto key = std::ranges::find_if(keys, is_proven);
    exchange.keys.push_back(key != keys.end() ? *key : nullptr);
    exchange.proves_previous |=
        previous != nullptr && !previous->of_certificate() && is_proven(previous);
  }
  const bool has_flags = exchange.uses_tls() && proofs.size() % kProofSize != 0;
  const auto flags = static_cast<uint8_t>(has_flags ? proofs.back() : 0);
  const auto usable = std::span(exchange.keys)
                          .first(Less(exchange.keys.size(), (flags & kLastIsRetired) != 0 ? 1 : 0));
  // Without TLS a dialler cannot say that it has retired the previous key, which then comes last.
  const size_t index = ChooseKey(usable, previous, /*last_is_doubtful=*/!exchange.uses_tls());
  const Key* key = index < usable.size() ? usable[index] : nullptr;
  const bool certificates = exchange.uses_tls() && theirs.certificate && self.keys.certified();
  step_ = Step::kDeciding;
  if (key == nullptr && !certificates) {
    return NotAllowed(
        theirs.certificate || self.keys.certified()
            ? "the two ends have no key in common, and do not both offer a certificate; compare "
              "their `security`"
            : "the two ends have no key in common; compare their security.key_file");
  }
  if (!exchange.uses_tls()) {
    key_ = key;
    return theirs;
  }
  if (certificates && previous != nullptr && key != nullptr &&
      (previous->of_certificate() ||
       (key->name != previous->name && (flags & kCertificateKeepsRole) != 0))) {
    key = nullptr;
  }
  const std::string choice(1, key != nullptr ? static_cast<char>(index) : kChooseCertificates);
  exchange.chosen = key;
  exchange.selection = proofs + choice;
  step_ = Step::kInTls;
  return Message{{FrameType::kChoice}, choice};
}

Handshake::Result Handshake::OnChoice(char choice, const Self& self) {
  Exchange& exchange = *exchange_;
  const auto index = static_cast<uint8_t>(choice);
  if (choice == kChooseCertificates ? !OffersCertificate(self) : index >= exchange.keys.size())
    return Violation{"it chooses what was not offered"};
  if (choice != kChooseCertificates) {
    exchange.chosen = exchange.keys[index];
    if (!self.keys.Accepts(exchange.chosen)) {
      step_ = Step::kDone;
      return NotAllowed("the two ends have no key in common; compare their security.key_file");
    }
  }
  exchange.selection += choice;
  step_ = Step::kInTls;
  return {};
}

bool Handshake::in_tls() const { return exchange_ && exchange_->tls; }

bool Handshake::wants_turn() const {
  return step_ == Step::kInTls &&
         (!exchange_->input.empty() || (role_ == Role::kDialler && !exchange_->tls));
}

Handshake::Result Handshake::TakeTurn(const Self& self) {
  if (!wants_turn()) return {};
  Exchange& exchange = *exchange_;
  if (!exchange.tls) {
    TlsSession::Terms terms{
        .client = role_ == Role::kDialler,
        .binding = BindingOf(exchange.hello, exchange.challenge, exchange.selection)};
    if (exchange.chosen != nullptr) terms.shared_key = SharedKeyOf(*exchange.chosen, terms.binding);
    if (terms.binding.empty() || (exchange.chosen != nullptr && terms.shared_key.empty()))
      throw std::bad_alloc();
    exchange.tls = std::make_unique<TlsSession>(*self.keys.set().tls, std::move(terms));
  }
  const TlsSession::Progress progress =
      exchange.tls->Advance(std::exchange(exchange.input, {}), exchange.output);
  if (progress == TlsSession::Progress::kUnfinished) return {};
  step_ = role_ == Role::kDialler ? Step::kDone : Step::kDeciding;
  if (progress == TlsSession::Progress::kFailed) return NotAllowed(exchange.tls->failure());
  return OnTlsFinished(self);
}

Handshake::Result Handshake::OnTlsFinished(const Self& self) {
  const Exchange& exchange = *exchange_;
  const Key* key = exchange.chosen;
  if (key == nullptr) {
    const std::string role = exchange.tls->PeerRole();
    if (role.empty())
      return NotAllowed("a certificate's name gives no role; issue it with one common name");
    key = self.keys.RoleOfCertificate(role);
  }
  if (role_ == Role::kListener) {
    key_ = key;
    return *DecodeHello(exchange.hello);
  }
  const std::string expected(self.purpose.expected_name);
  if (!expected.empty() && !exchange.tls->PeerHasName(expected)) {
    return NotAllowed("the listener's certificate, for the role \"" + key->name +
                      "\", lacks the name \"" + expected + "\"; check the address");
  }
  // Or the holder of any certificate could take the listener's place.
  const Key* last = self.purpose.last_key;
  if (last != nullptr && last->of_certificate() && self.keys.Accepts(last) &&
      key->name != last->name) {
    return NotAllowed("the listener had the role \"" + last->name + "\", and now has \"" +
                      key->name + "\"; check the address");
  }
  key_ = key;
  step_ = Step::kAwaitAnswer;
  return {};
}

std::optional<Handshake::Message> Handshake::NextOfFlight() const {
  if ((step_ != Step::kInTls && step_ != Step::kAwaitAnswer) || !exchange_ ||
      exchange_->output.empty()) {
    return std::nullopt;
  }
  return Message{{FrameType::kTls}, exchange_->output.substr(0, kMinFrameSize)};
}

void Handshake::OnSent(const Message& of_flight) {
  exchange_->output.erase(0, of_flight.payload.size());
}

Handshake::Message Handshake::Answer(const Self& self) {
  NEAP_ASSERT(step_ == Step::kDeciding);
  step_ = Step::kDone;
  const std::unique_ptr<Exchange> exchange = std::move(exchange_);
  if (key_ == nullptr) {
    return {{FrameType::kHello}, Encode(self.keys.guarded() ? Redacted(self.hello) : self.hello)};
  }
  const std::string bytes = Encode(self.hello);
  if (exchange->tls) {
    std::string record = exchange->tls->Protect(bytes);
    self.link_keys = exchange->tls->ExportKeys();
    if (record.empty() || !self.link_keys) throw std::bad_alloc();
    return {{FrameType::kTls}, std::move(record)};
  }
  const std::string proof =
      Prove(*key_, Prover::kListener, {exchange->hello, exchange->challenge, bytes});
  return {{FrameType::kHello, static_cast<uint32_t>(proof.size())}, proof + bytes};
}

Handshake::Result Handshake::OnAnswer(const std::string& bytes, std::string_view proof,
                                      const Self& self) {
  std::optional<Hello> theirs = DecodeHello(bytes);
  if (!theirs) return kUndecodable;
  const bool challenged = std::exchange(step_, Step::kDone) == Step::kAwaitAnswer && exchange_ &&
                          !exchange_->uses_tls();
  const std::unique_ptr<Exchange> exchange = std::move(exchange_);
  key_ = nullptr;
  if (!self.keys.guarded() && theirs->refusal != Refusal::kNotAllowed) return *std::move(theirs);
  for (size_t index = 0; challenged && index < exchange->keys.size(); ++index) {
    const Key* key = exchange->keys[index];
    if (self.keys.Accepts(key) &&
        Proves(proof, *key, Prover::kListener, {exchange->hello, exchange->challenge, bytes})) {
      key_ = key;
      return *std::move(theirs);
    }
  }

  std::string reason = FindConflict(self.hello, *theirs);
  const bool conflict = !reason.empty() || theirs->refusal == Refusal::kIncompatible;
  if (reason.empty()) reason = theirs->reason;
  if (reason.empty()) reason = "it has not proven that it holds a key; check the address";
  return Distrust{conflict ? NEAP_INCOMPATIBLE : NEAP_NOT_ALLOWED, reason};
}

Handshake::Result Handshake::OnTlsAnswer(std::string_view record, const Self& self) {
  step_ = Step::kDone;
  const std::unique_ptr<Exchange> exchange = std::move(exchange_);
  const std::optional<std::string> bytes = exchange->tls->Unprotect(record);
  if (!bytes) return Violation{"its answer is not authentic"};
  std::optional<Hello> theirs = DecodeHello(*bytes);
  if (!theirs) return kUndecodable;
  self.link_keys = exchange->tls->ExportKeys();
  if (!self.link_keys) throw std::bad_alloc();
  return *std::move(theirs);
}

// One role must not take over another's connection. So a new link has to prove the key of the last
// one, and may prove a better one as well. Once that key is retired here, another of its role will
// do, or any if the role has none left. A certificate has to give the same role.
bool Handshake::MayResume(const Key* previous, const Keyring& keys) const {
  if (previous == key_) return true;
  const bool retired = !keys.Accepts(previous);
  if (previous == nullptr || key_ == nullptr) return retired;
  if (retired && std::ranges::count(keys.current(), previous->name, &Key::name) == 0) return true;
  if (previous->name == key_->name &&
      (retired || previous->of_certificate() || key_->of_certificate()))
    return true;
  return exchange_ && exchange_->proves_previous;
}

size_t Handshake::heap_bytes() const {
  constexpr size_t kAllocatorOverhead = 128;
  if (!exchange_) return 0;
  const Exchange& exchange = *exchange_;
  // A long chain takes several times its size once it is parsed.
  const size_t tls = TlsSession::kHeapBytes + Less(exchange.tls_frames, 2) * 4 * kMinFrameSize;
  return sizeof exchange + exchange.hello.size() + exchange.selection.size() +
         exchange.input.capacity() + kAllocatorOverhead + (exchange.tls ? tls : 0);
}

}  // namespace neap::core
