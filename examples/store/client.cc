#include "examples/store/client.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <sstream>
#include <stdexcept>

namespace store {
namespace {

constexpr std::chrono::seconds kCloseTime{1};

}  // namespace

Client::Client(neap::Node node, const std::string& address)
    : node_(std::move(node)),
      address_(address),
      // Urgent, so that a request does not queue behind the pieces that the server is reading.
      port_(node_.Bind(0, {.max_message_size = kInlineSize, .urgent = true}).value()),
      peer_(node_.Connect(address).value()),
      worker_(node_, 1) {}

Client::~Client() { node_.Close(kCloseTime); }

uint64_t Client::Put(const File& source, const std::string& name, const Progress& progress) {
  const uint64_t total = source.Stat().st_size;
  Call({.kind = Kind::kCreate}, name);

  uint64_t sent = 0;
  for (size_t size = kPieceSize; size == kPieceSize;) {
    while (unanswered() == kWindow || replies_.contains(received_)) Receive();
    const std::span<std::byte> slot = Slot(sent);
    WhilePolling([&] { size = source.Read(slot); });
    if (size > kInlineSize) {
      Send({.kind = Kind::kWrite,
            .number = sent,
            .remote = Expose({.read = true}, slot.first(size))});
    } else if (size > 0) {
      Send({.kind = Kind::kWrite, .number = sent}, slot.first(size));
    }
    sent += size;
    progress(sent, total);
  }
  while (unanswered() > 0) Receive();
  EndTransfer();

  Send({.kind = Kind::kCommit, .number = sent});
  while (replies_.empty() && failure_.empty()) Poll();
  if (replies_.empty()) failure_ += "; the object may or may not have been stored";
  Receive();
  return sent;
}

uint64_t Client::Get(const std::string& name, const File& target, const Progress& progress) {
  const neap::Message opened = Call({.kind = Kind::kOpen}, name);
  const uint64_t total = Header::Of(*opened)->number;
  if (opened->size() == total) {
    WhilePolling([&] { target.Write(opened->payload()); });
    return total;
  }

  const auto piece = [&](uint64_t offset) {
    return Slot(offset).first(std::min<uint64_t>(kPieceSize, total - offset));
  };
  uint64_t asked = 0;
  for (uint64_t done = 0; done < total;) {
    for (; asked < total && unanswered() < kWindow; asked += kPieceSize) {
      Send({.kind = Kind::kRead, .number = asked, .remote = Expose({.write = true}, piece(asked))});
    }
    Receive();
    const neap::Segment bytes{piece(done).data(), piece(done).size()};
    WhilePolling([&] { target.Write({&bytes, 1}); });
    done += bytes.size;
    progress(done, total);
  }
  EndTransfer();
  return total;
}

std::map<std::string, uint64_t> Client::List() {
  std::map<std::string, uint64_t> sizes;
  neap::Message page = Call({.kind = Kind::kList, .number = 0});
  for (; page->size() > 0; page = Call({.kind = Kind::kList, .number = 1})) {
    std::istringstream lines(page->ToString());
    uint64_t size = 0;
    for (std::string name; lines >> size && lines.ignore() && std::getline(lines, name);) {
      sizes[name] = size;
    }
  }
  return sizes;
}

void Client::Delete(const std::string& name) { Call({.kind = Kind::kDelete}, name); }

std::span<std::byte> Client::Slot(uint64_t offset) const {
  return window_.bytes().subspan(offset % window_.bytes().size(), kPieceSize);
}

// One cookie opens the whole window for the whole transfer.
Remote Client::Expose(neap::Access access, std::span<std::byte> bytes) {
  if (!registered_) {
    // This only makes RDMA quicker, so it may fail.
    neap::Result<neap::Buffer> buffer = node_.Register(window_.bytes());
    if (buffer.ok()) registered_ = std::move(buffer).value();
  }
  while (!cookie_) {
    if (!failure_.empty()) throw std::runtime_error(failure_);
    neap::Result<neap::Cookie> cookie = node_.Expose(peer_, window_.bytes(), access);
    if (cookie.ok() || cookie.error().status().error_class() != NEAP_CLASS_RECONNECT) {
      cookie_ = cookie.value();
    } else {
      Poll();  // For the event that says why the connection ended.
    }
  }
  return {*cookie_, static_cast<uint32_t>(bytes.data() - window_.bytes().data()),
          static_cast<uint32_t>(bytes.size())};
}

// Waits out the pieces that a failure has left, and closes the window.
void Client::EndTransfer() {
  while (replies_.size() < unanswered() && failure_.empty()) Poll();
  replies_.clear();
  received_ = sent_;
  if (cookie_) static_cast<void>(node_.Revoke(peer_, *cookie_));  // It may be used up.
  cookie_.reset();
}

void Client::Send(Header request, neap::Bytes payload) {
  request.id = sent_++;
  while (failure_.empty()) {
    const neap::Status status =
        port_.Send(peer_, kClientPort, payload, {.header = request.bytes()});
    if (status.ok()) return;
    if (!status.would_block() && status.error_class() != NEAP_CLASS_RECONNECT) {
      throw std::runtime_error("cannot send to " + address_ + ": " + status.text());
    }
    Poll();  // Until there is room, or the event that says why the connection ended.
  }
  // The failure is thrown by Receive(), after the replies that came before it.
}

neap::Message Client::Receive() {
  while (!replies_.contains(received_) && failure_.empty()) Poll();
  if (!replies_.contains(received_)) throw std::runtime_error(failure_);
  neap::Message reply = std::move(replies_.extract(received_++).mapped());
  if (Header::Of(*reply)->kind == Kind::kOk) return reply;
  EndTransfer();
  throw std::runtime_error(address_ + ": " + reply->ToString());
}

neap::Message Client::Call(const Header& request, std::string_view payload) {
  if (payload.size() > kInlineSize) payload = payload.substr(0, kInlineSize);  // No name anyway.
  EndTransfer();
  Send(request, neap::AsBytes(payload));
  return Receive();
}

void Client::WhilePolling(const std::function<void()>& work) {
  std::exception_ptr error;
  worker_.Start(work, [&](std::exception_ptr thrown) { error = std::move(thrown); });
  while (worker_.jobs() > 0) Poll();
  if (error) std::rethrow_exception(error);
}

void Client::Poll() {
  const neap::Batch batch = node_.Poll(neap::kForever);
  if (!batch.status().ok()) failure_ = batch.status().text();
  for (const neap::Event& event : batch) {
    if (!failure_.empty()) break;
    if (event.type() == neap::EventType::kMessage) {
      neap::Result<neap::Message> kept = node_.Keep(event);
      if (!kept.ok()) {
        failure_ = kept.error().what();
      } else if (const std::optional<Header> header = Header::Of(*kept.value());
                 header && header->id - received_ < unanswered()) {
        replies_[header->id] = std::move(kept).value();
      } else {
        failure_ = address_ + " does not speak version " + std::to_string(kProtocolVersion) +
                   " of the store's protocol";
      }
      info_ = node_.Info(peer_).value_or(info_);
    } else if (event.type() == neap::EventType::kPeerDown) {
      failure_ = event.details();  // It starts with the address.
    } else if (event.type() == neap::EventType::kOutcome) {
      // Only failures are reported. If the connection is ending, kPeerDown follows and says more.
      if (event.cause().code() == NEAP_NO_SUCH_PORT) {
        failure_ = address_ + " is a Neap node, but not a store";
      } else if (event.cause().error_class() != NEAP_CLASS_RECONNECT) {
        failure_ = "cannot send to " + address_ + ": " + event.cause().text();
      }
    }
  }
  worker_.Collect();
}

}  // namespace store
