// Two ends shake hands with TLS, by keys or by certificates, while the fuzzer changes, drops and
// repeats their messages. It also spoils the files of certificates.
#include <fuzzer/FuzzedDataProvider.h>

#include <array>
#include <deque>

#include "core/wire/handshake.h"
#include "core/wire/tls_context.h"
#include "tests/security/authority.h"

namespace neap::core {
namespace {

const Certificates& Files() {
  static const Certificates kFiles = [] {
    const testing::Authority authority;
    const testing::Issued issued = authority.Issue({"node.example", "DNS:other.example"});
    return Certificates{issued.certificate, issued.private_key, authority.pem()};
  }();
  return kFiles;
}

void Spoil(FuzzedDataProvider& input, std::string& bytes) {
  const auto at = input.ConsumeIntegralInRange<size_t>(0, bytes.size());
  const auto cut = input.ConsumeIntegralInRange<size_t>(0, 3);
  bytes.replace(at, cut == 3 ? std::string::npos : cut, input.ConsumeRandomLengthString(24));
}

struct End {
  End(Handshake::Role role, bool keyed, Encryption encryption) : handshake(role) {
    static const auto kTls = TlsContext::Create(Files()).value();
    const std::vector<Key> own = {{"first", "one"}, {"second", "two"}};
    keys.Adopt({keys.Enter(keyed ? own : std::vector<Key>()), kTls, true, true});
    hello.encryption = encryption;
  }
  Handshake::Self self() { return {keys, random, hello, purpose, link_keys}; }

  void Take(const Handshake::Message& message, std::deque<Handshake::Message>& out) {
    if (over) return;
    Handshake::Result result = handshake.Receive(message, self());
    if (std::holds_alternative<std::monostate>(result)) result = handshake.TakeTurn(self());
    while (const auto next = handshake.NextOfFlight()) handshake.OnSent(out.emplace_back(*next));
    if (const auto* reply = std::get_if<Handshake::Message>(&result)) return out.push_back(*reply);
    over = !std::holds_alternative<std::monostate>(result);
    if (const auto* theirs = std::get_if<Hello>(&result);
        theirs != nullptr && handshake.key() != nullptr)
      believed = *theirs;
    if (const auto* distrust = std::get_if<Handshake::Distrust>(&result))
      NEAP_ASSERT(distrust->reason == Printable(distrust->reason, distrust->reason.size()));
    if (handshake.step() != Handshake::Step::kDeciding || !over) return;
    if (!believed) hello.refusal = Refusal::kNotAllowed;
    out.push_back(handshake.Answer(self()));
  }

  Keyring keys;
  Random random = [next = uint64_t{0}]() mutable { return ++next; };
  Hello hello{.cluster = "neap",
              .name = "name",
              .frame_size = kMinFrameSize,
              .fragment_size = kMinFrameSize,
              .max_flows = 1};
  Handshake::Purpose purpose;
  std::optional<LinkKeys> link_keys;
  Handshake handshake;
  std::optional<Hello> believed;
  bool over = false;
};

void ShakeHands(FuzzedDataProvider& input) {
  const bool keyed = input.ConsumeBool();
  const Encryption encryption =
      keyed && input.ConsumeBool() ? Encryption::kPreferred : Encryption::kRequired;
  std::array<End, 2> ends = {End(Handshake::Role::kDialler, keyed, encryption),
                             End(Handshake::Role::kListener, keyed, encryption)};
  std::array<std::deque<Handshake::Message>, 2> sent;
  sent[0].push_back(ends[0].handshake.Greet(ends[0].self()));
  bool meddled = false;
  for (size_t from = 0; !sent[0].empty() || !sent[1].empty(); from = 1 - from) {
    for (; !sent[from].empty(); sent[from].pop_front()) {
      Handshake::Message message = sent[from].front();
      const int choice = input.ConsumeIntegralInRange(0, 23) - 19;
      meddled |= choice >= 0;
      if (choice == 0) continue;
      if (choice == 1) ends[1 - from].Take(message, sent[1 - from]);
      if (choice == 2)
        message.frame = {FrameType{input.ConsumeIntegral<uint8_t>()},
                         input.ConsumeIntegral<uint8_t>()};
      if (choice > 2) Spoil(input, message.payload);
      ends[1 - from].Take(message, sent[1 - from]);
    }
  }

  NEAP_ASSERT(meddled || ends[0].believed);
  for (const End& end : ends) {
    if (!end.believed) continue;
    // Whatever was done on the way, what is believed is what was said, and it is encrypted.
    NEAP_ASSERT(end.link_keys && end.believed->name == "name" && end.believed->max_flows == 1);
    NEAP_ASSERT(end.handshake.key()->name == (keyed ? "first" : "node"));
  }
  if (!ends[0].believed) return;
  NEAP_ASSERT(ends[1].believed && ends[0].link_keys->out.secret == ends[1].link_keys->in.secret &&
              ends[0].link_keys->in.secret == ends[1].link_keys->out.secret &&
              ends[0].link_keys->in.secret != ends[0].link_keys->out.secret);
}

void ReadFiles(FuzzedDataProvider& input) {
  Certificates files = Files();
  Spoil(input, *input.PickValueInArray({&files.chain, &files.private_key, &files.authorities}));
  const auto context = TlsContext::Create(files);
  const std::string text = context.ok() ? (*context)->role() + (*context)->FindFault()
                                        : std::string(context.status().message());
  NEAP_ASSERT(!text.empty() && text == Printable(text, text.size()));
}

}  // namespace
}  // namespace neap::core

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  input.ConsumeIntegralInRange(0, 7) == 7 ? neap::core::ReadFiles(input)
                                          : neap::core::ShakeHands(input);
  return 0;
}
