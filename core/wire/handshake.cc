#include "core/wire/handshake.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "core/wire/proof.h"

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

}  // namespace

Handshake::Message Handshake::Greet(const Self& self) {
  NEAP_ASSERT(step_ == Step::kStart);
  if (self.keys.empty()) {
    step_ = Step::kAwaitAnswer;
    return {{FrameType::kHello}, Encode(self.hello)};
  }
  Hello hello = self.hello;
  hello.nonce = NewNonce(self.random);
  exchange_ = std::make_unique<Exchange>(Exchange{.hello = Encode(hello)});
  step_ = Step::kAwaitChallenge;
  return {{FrameType::kHello}, exchange_->hello};
}

Handshake::Result Handshake::Receive(const Message& message, const Self& self) {
  const auto& [frame, payload] = message;
  if (frame.type == FrameType::kHello && frame.proof_size <= payload.size()) {
    const std::string bytes = payload.substr(frame.proof_size);
    if (step_ == Step::kAwaitHello) return OnHello(bytes, self);
    if (step_ == Step::kAwaitChallenge || step_ == Step::kAwaitAnswer) {
      return OnAnswer(bytes, payload.substr(0, frame.proof_size), self);
    }
  }
  if (frame.type == FrameType::kChallenge && step_ == Step::kAwaitChallenge &&
      payload.size() == kNonceSize) {
    return OnChallenge(payload, self);
  }
  if (frame.type == FrameType::kProof && step_ == Step::kAwaitProofs &&
      payload.size() <= (kMaxKeys + 1) * kProofSize) {
    return OnProofs(payload, self);
  }
  return Violation{"its handshake is out of order, or a part has the wrong length"};
}

Handshake::Result Handshake::OnHello(const std::string& bytes, const Self& self) {
  std::optional<Hello> theirs = DecodeHello(bytes);
  if (!theirs) return kUndecodable;
  step_ = Step::kDeciding;
  // A conflict is refused before the keys are, since it explains more.
  if (!FindConflict(*theirs, self.hello).empty()) return *std::move(theirs);
  if (self.keys.empty()) {
    if (theirs->nonce.empty()) return *std::move(theirs);
    return Distrust{NEAP_NOT_ALLOWED,
                    "the dialler has a key, the listener none; set security.key_file on both"};
  }
  if (theirs->nonce.empty()) {
    return Distrust{
        NEAP_NOT_ALLOWED,
        "the listener asks for a key, the dialler has none; set security.key_file on both"};
  }
  exchange_ = std::make_unique<Exchange>(Exchange{bytes, NewNonce(self.random)});
  step_ = Step::kAwaitProofs;
  return Message{{FrameType::kChallenge}, exchange_->challenge};
}

Handshake::Result Handshake::OnChallenge(const std::string& nonce, const Self& self) {
  exchange_->challenge = nonce;
  std::vector<const Key*> keys = self.keys.current();
  // This end may have retired the last link's key before the listener has.
  if (self.last_key != nullptr && !self.keys.Accepts(self.last_key)) keys.push_back(self.last_key);
  std::string proofs;
  for (const Key* key : keys) proofs += Prove(*key, Prover::kDialler, {exchange_->hello, nonce});
  step_ = Step::kAwaitAnswer;
  return Message{{FrameType::kProof}, proofs};
}

Handshake::Result Handshake::OnProofs(std::string_view proofs, const Self& self) {
  const std::vector<const Key*>& keys = self.keys.current();
  for (size_t count = 0; proofs.size() >= kProofSize; proofs.remove_prefix(kProofSize)) {
    const auto key = std::ranges::find_if(keys, [&](const Key* each) {
      return Proves(proofs.substr(0, kProofSize), *each, Prover::kDialler,
                    {exchange_->hello, exchange_->challenge});
    });
    if (key != keys.end()) exchange_->proven[count++] = *key;
  }
  // The dialler's order decides, so it chooses its role.
  key_ = exchange_->proven.front();
  step_ = Step::kDeciding;
  if (key_ == nullptr) {
    return Distrust{NEAP_NOT_ALLOWED,
                    "the two ends have no key in common; compare their security.key_file"};
  }
  return *DecodeHello(exchange_->hello);
}

Handshake::Message Handshake::Answer(const Self& self) {
  NEAP_ASSERT(step_ == Step::kDeciding);
  step_ = Step::kDone;
  const std::unique_ptr<Exchange> exchange = std::move(exchange_);
  if (key_ == nullptr) {
    return {{FrameType::kHello}, Encode(self.keys.empty() ? self.hello : Redacted(self.hello))};
  }
  const std::string bytes = Encode(self.hello);
  const std::string proof =
      Prove(*key_, Prover::kListener, {exchange->hello, exchange->challenge, bytes});
  return {{FrameType::kHello, static_cast<uint32_t>(proof.size())}, proof + bytes};
}

Handshake::Result Handshake::OnAnswer(const std::string& bytes, std::string_view proof,
                                      const Self& self) {
  std::optional<Hello> theirs = DecodeHello(bytes);
  if (!theirs) return kUndecodable;
  const bool challenged = std::exchange(step_, Step::kDone) == Step::kAwaitAnswer && exchange_;
  const std::unique_ptr<Exchange> exchange = std::move(exchange_);
  if (self.keys.empty() && theirs->refusal != Refusal::kNotAllowed) return *std::move(theirs);
  for (const Key* key : self.keys.current()) {
    if (challenged &&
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

// One role must not take over another's connection. So a new link has to prove the key of the last
// one, unless that has been retired here. It may prove a better one as well.
bool Handshake::MayResume(const Key* previous, const Keyring& keys) const {
  return previous == key_ || !keys.Accepts(previous) ||
         (exchange_ && std::ranges::count(exchange_->proven, previous) != 0);
}

size_t Handshake::heap_bytes() const {
  constexpr size_t kAllocatorOverhead = 64;
  return exchange_ ? sizeof(Exchange) + exchange_->hello.size() + kNonceSize + kAllocatorOverhead
                   : 0;
}

}  // namespace neap::core
