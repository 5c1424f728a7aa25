// Who gets in. Between the two hellos, each end proves that it holds a key that the other knows.
// Until then nothing that the other end says can make, resume or end a connection that is up.
#include "absl/strings/str_cat.h"
#include "core/channel.h"
#include "core/connection.h"
#include "core/wire/proof.h"

namespace neap::core {
namespace {

// The heap's share of a challenge, beyond the hello in it.
constexpr size_t kChallengeCost = 64;

std::string NewNonce(const Random& random) {
  std::string nonce;
  while (nonce.size() < kNonceSize) {
    const uint64_t bits = random();
    nonce.append(reinterpret_cast<const char*>(&bits), sizeof bits);
  }
  return nonce;
}

}  // namespace

struct Channel::Challenge : SlabObject {
  Challenge(Memory& node_memory, std::string dialler_hello)
      : memory(node_memory), hello(std::move(dialler_hello)) {
    memory.budget().Charge(memory.link_account(), hello.size() + kChallengeCost);
  }
  ~Challenge() { memory.budget().Refund(memory.link_account(), hello.size() + kChallengeCost); }

  Memory& memory;
  const std::string hello;
  std::string nonce;                              // The listener's, once there is one.
  std::array<const Key*, kMaxKeys + 1> proven{};  // By the dialler, in its order.
};

void Channel::EndChallenge::operator()(Challenge* challenge) const { delete challenge; }

// False, with the link dropped, if there is no memory.
bool Channel::StartChallenge(const std::string& hello) {
  Memory& memory = context_.memory;
  std::unique_ptr<Challenge> challenge;
  // Twice the room, since making the object may take a unit of the same account.
  if (2 * (hello.size() + kChallengeCost) <= memory.budget().Room(memory.link_account())) {
    challenge = memory.New<Challenge>(memory, hello);
  }
  challenge_.reset(challenge.release());
  if (!challenge_) DropHandshakeForMemory();
  return challenge_ != nullptr;
}

// So that one role cannot take over another's connection, a new link must prove the key of the last
// one, unless that has been retired here. It may prove a better one as well.
bool Channel::MayResumeWith(const Key* key) const {
  return key == key_ || !context_.keys.Accepts(key) ||
         (challenge_ && std::ranges::count(challenge_->proven, key) != 0);
}

bool Channel::SendHello(Hello hello) {
  if (context_.keys.current().empty()) return SendHandshake(FrameType::kHello, Encode(hello));
  if (dialled_) {
    hello.nonce = NewNonce(context_.random);
    const std::string bytes = Encode(hello);
    return StartChallenge(bytes) && SendHandshake(FrameType::kHello, bytes);
  }
  if (key_ == nullptr) return SendHandshake(FrameType::kHello, Encode(Redacted(hello)));
  const std::string bytes = Encode(hello);
  const std::string proof =
      Prove(*key_, Prover::kListener, {challenge_->hello, challenge_->nonce, bytes});
  challenge_.reset();
  return SendHandshake(FrameType::kHello, proof + bytes, proof.size());
}

void Channel::OnHandshakeFrame(const FrameHeader& header, Segments payload) {
  std::string bytes(header.length, '\0');
  const Segment to{bytes.data(), bytes.size()};
  CopySegments({&to, 1}, 0, payload, 0, bytes.size());

  const bool challenged = challenge_ && !challenge_->nonce.empty();
  if (header.type == FrameType::kHello && (dialled_ || !challenged) &&
      header.size <= bytes.size()) {
    OnHello(bytes.substr(header.size), bytes.substr(0, header.size));
  } else if (header.type == FrameType::kChallenge && dialled_ && challenge_ && !challenged &&
             bytes.size() == kNonceSize) {
    OnChallenge(bytes);
  } else if (header.type == FrameType::kProof && !dialled_ && challenged &&
             bytes.size() <= (kMaxKeys + 1) * kProofSize) {
    OnProofs(bytes);
  } else {
    OnViolation("its handshake is out of order, or a part has the wrong length");
  }
}

void Channel::OnHello(const std::string& bytes, const std::string& proof) {
  const std::optional<Hello> theirs = DecodeHello(bytes);
  const bool keyed = !context_.keys.current().empty();
  if (!theirs) {
    OnViolation("its handshake cannot be decoded");
  } else if (dialled_) {
    if (CheckListener(*theirs, bytes, proof)) OnAnswer(*theirs);
  } else if (!FindConflict(*theirs, OurHello()).empty() || (!keyed && theirs->nonce.empty())) {
    Answer(*theirs);  // A conflict is refused before the keys are, since it explains more.
  } else if (!keyed) {
    RefuseKey("the dialler has a key, the listener none; set security.key_file on both");
  } else if (theirs->nonce.empty()) {
    RefuseKey("the listener asks for a key, the dialler has none; set security.key_file on both");
  } else if (StartChallenge(bytes)) {
    challenge_->nonce = NewNonce(context_.random);
    SendHandshake(FrameType::kChallenge, challenge_->nonce);
  }
}

void Channel::OnChallenge(const std::string& nonce) {
  challenge_->nonce = nonce;
  std::vector<const Key*> keys = context_.keys.current();
  // The listener may not have retired it yet.
  if (const Key* last = connection_->identity().key;
      last != nullptr && !context_.keys.Accepts(last)) {
    keys.push_back(last);
  }
  std::string proofs;
  for (const Key* key : keys) proofs += Prove(*key, Prover::kDialler, {challenge_->hello, nonce});
  SendHandshake(FrameType::kProof, proofs);
}

void Channel::OnProofs(std::string_view proofs) {
  for (size_t count = 0; proofs.size() >= kProofSize; proofs.remove_prefix(kProofSize)) {
    const auto& keys = context_.keys.current();
    const auto key = std::ranges::find_if(keys, [&](const Key* each) {
      return Proves(proofs.substr(0, kProofSize), *each, Prover::kDialler,
                    {challenge_->hello, challenge_->nonce});
    });
    if (key != keys.end()) challenge_->proven[count++] = *key;
  }
  key_ = challenge_->proven.front();  // So the dialler chooses its role.
  if (key_ == nullptr) {
    RefuseKey("the two ends have no key in common; compare their security.key_file");
  } else if (const std::optional<Hello> theirs = DecodeHello(challenge_->hello)) {
    Answer(*theirs);
  }
}

void Channel::RefuseKey(const std::string& reason) {
  context_.log.Warn(absl::StrCat("refusing ", address_.ToString(), ": ", reason));
  Refuse(Refusal::kNotAllowed, context_.stats.key_failures, reason);
}

// False, with the link dropped, unless the answer can be believed and is not about keys.
bool Channel::CheckListener(const Hello& theirs, const std::string& bytes,
                            const std::string& proof) {
  const bool keyed = !context_.keys.current().empty();
  if (!keyed && theirs.refusal != Refusal::kNotAllowed) return true;
  if (challenge_ && !challenge_->nonce.empty()) {
    for (const Key* key : context_.keys.current()) {
      if (Proves(proof, *key, Prover::kListener, {challenge_->hello, challenge_->nonce, bytes})) {
        key_ = key;
        challenge_.reset();
        return true;
      }
    }
  }

  std::string reason = FindConflict(OurHello(), theirs);
  const bool conflict = !reason.empty() || theirs.refusal == Refusal::kIncompatible;
  if (reason.empty()) reason = theirs.reason;
  if (reason.empty()) reason = "it has not proven that it holds a key; check the address";
  if (!conflict) context_.stats.key_failures.Add();
  if (connection_->identity().acceptor_id == 0) {
    connection_->End(conflict ? NEAP_INCOMPATIBLE : NEAP_NOT_ALLOWED, reason);
  } else if (trial_) {
    connection_->pathfinder()->OnStranger(*this, reason);
  } else {
    Drop(reason);
  }
  return false;
}

}  // namespace neap::core
