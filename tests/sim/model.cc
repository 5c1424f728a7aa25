#include "tests/sim/model.h"

#include <cstring>

namespace neap::sim {
namespace {

std::string Name(uint64_t number) { return "message " + std::to_string(number); }

}  // namespace

uint64_t Model::NumberOf(const neap_event& message) {
  uint64_t number = UINT64_MAX;
  if (message.header_size >= sizeof number) std::memcpy(&number, message.header, sizeof number);
  return number;
}

std::string Model::Payload(uint64_t number, size_t size) {
  std::string text(size + sizeof number, '\0');
  uint64_t word = number * 0x9e3779b97f4a7c15;
  for (size_t offset = 0; offset < size; offset += sizeof word) {
    word += 0x0123456789abcdef;
    std::memcpy(&text[offset], &word, sizeof word);
  }
  text.resize(size);
  return text;
}

std::string Model::Header(uint64_t number, size_t size) {
  std::string text = Payload(~number, size);
  std::memcpy(text.data(), &number, sizeof number);
  return text;
}

void Model::Violate(const std::string& what) { result_.Violate(what); }

void Model::OnSend(const Letter& letter, neap_status status) {
  if (status == NEAP_OK) {
    if (down_.contains(letter.from)) Violate("a send was accepted after its peer went down");
    open_.insert(letters_.size());
    letters_.push_back(letter);
  } else if (status == NEAP_FLOW_FULL || status == NEAP_PEER_FULL || status == NEAP_BUDGET_FULL) {
    ++result_.reached["sends that would block"];
    blocked_.emplace(letter.from, letter.port, letter.remote_port);
  }
}

void Model::OnEvent(int life, const neap_event& event) {
  const std::string_view header(static_cast<const char*>(event.header), event.header_size);
  for (const uint64_t word : std::initializer_list<uint64_t>{
           static_cast<uint64_t>(life), event.type, event.outcome,
           static_cast<uint64_t>(event.cause), event.peer, event.tag, event.port, event.remote_port,
           event.payload_size, std::hash<std::string_view>()(header)}) {
    result_.trace = (result_.trace ^ word) * 0x100000001b3;
  }
  const End end{life, event.peer};
  if (down_.contains(end)) Violate("an event came after its peer went down");
  switch (event.type) {
    case NEAP_EVENT_MESSAGE:
      OnMessage(end, event);
      break;
    case NEAP_EVENT_OUTCOME:
      OnOutcome(end, event);
      break;
    case NEAP_EVENT_WRITABLE:
      blocked_.erase({end, event.port, event.remote_port});
      break;
    case NEAP_EVENT_PEER_UP:
      if (!up_.insert(end).second) Violate("a peer came up twice");
      break;
    case NEAP_EVENT_PEER_DOWN:
      down_.insert(end);
      if (event.cause == NEAP_PEER_RESTARTED) ++result_.reached["restarts noticed"];
      if (std::strstr(static_cast<const char*>(event.header), "given this connection up") !=
          nullptr) {
        ++result_.reached["connections that one side had forgotten"];
      }
      OnClose(end);
      for (const uint64_t number : open_) {
        const Letter& letter = letters_[number];
        if (letter.from == end && letter.reported && letter.outcome == 0) {
          Violate(Name(number) + " had no outcome when its peer went down");
        }
      }
      break;
    default:
      break;
  }
}

void Model::CheckBytes(const neap_event& message) {
  const uint64_t number = NumberOf(message);
  if (number >= letters_.size()) {
    Violate("a message arrived that was never sent");
    return;
  }
  const Letter& letter = letters_[number];
  std::string payload;
  for (uint32_t index = 0; index < message.segment_count; ++index) {
    payload.append(static_cast<const char*>(message.payload[index].data),
                   message.payload[index].size);
  }
  const std::string header(static_cast<const char*>(message.header), message.header_size);
  if (message.payload_size != letter.size || payload != Payload(number, letter.size) ||
      header != Header(number, letter.header_size) || message.port != letter.remote_port ||
      message.remote_port != letter.port) {
    Violate(Name(number) + " is not as it was sent");
  }
}

void Model::OnMessage(End end, const neap_event& event) {
  CheckBytes(event);
  const uint64_t number = NumberOf(event);
  if (number >= letters_.size()) return;
  Letter& letter = letters_[number];
  if (!up_.contains(end)) Violate(Name(number) + " came before its peer was up");
  if (letter.bare) Violate(Name(number) + " arrived although it was not attached");
  if (letter.received) Violate(Name(number) + " arrived twice");
  if (letter.outcome == NEAP_FAILED) Violate(Name(number) + " arrived although it had failed");
  if (partners_.emplace(letter.from, end).first->second != end) {
    Violate(Name(number) + " arrived on another connection");
  }
  uint64_t& latest = latest_[{letter.from, letter.port, letter.remote_port}];
  if (number < latest) Violate(Name(number) + " arrived after a later one");
  latest = number;
  letter.received = true;
  if (!letter.reported || letter.outcome != 0) open_.erase(number);
}

void Model::OnOutcome(End end, const neap_event& event) {
  if (event.tag >= letters_.size() || letters_[event.tag].from != end) {
    Violate("an outcome came for a message that was not accepted");
    return;
  }
  Letter& letter = letters_[event.tag];
  const bool delivered = event.outcome == NEAP_DELIVERED;
  if (letter.outcome != 0) Violate(Name(event.tag) + " had two outcomes");
  if (delivered == (event.cause != NEAP_OK)) Violate(Name(event.tag) + " has the wrong cause");
  if (delivered && !letter.reported) Violate(Name(event.tag) + " was reported unasked");
  if (event.outcome == NEAP_FAILED && letter.received) {
    Violate(Name(event.tag) + " failed although it had arrived");
  }
  if (healthy_ && !delivered) {
    Violate(Name(event.tag) + " was lost without any fault, cause " + std::to_string(event.cause));
  }
  letter.outcome = event.outcome;
  ++result_.reached[delivered ? "delivered" : event.outcome == NEAP_FAILED ? "failed" : "unknown"];
  if (event.cause == NEAP_BAD_COOKIE) ++result_.reached["bad cookies"];
  if (!delivered || letter.received || letter.bare) open_.erase(event.tag);
}

void Model::OnClose(End end) {
  std::erase_if(blocked_, [&](const auto& entry) { return std::get<End>(entry) == end; });
}

void Model::OnQueueDropped(uint16_t host) {
  for (const uint64_t number : open_) {
    Letter& letter = letters_[number];
    letter.excused |= letter.to_host == host || letter.to_host == 0;
  }
}

void Model::OnCrash(int life, uint16_t host) {
  OnQueueDropped(host);
  std::erase_if(blocked_, [&](const auto& entry) { return std::get<End>(entry).life == life; });
  std::erase_if(open_, [&](uint64_t number) {
    return letters_[number].from.life == life && letters_[number].outcome == 0;
  });
}

std::string Model::Outstanding() const {
  if (!blocked_.empty()) return "a send that would have blocked got no writable event";
  for (const uint64_t number : open_) {
    const Letter& letter = letters_[number];
    if (letter.reported && letter.outcome == 0) return Name(number) + " has no outcome";
    if (!letter.excused) return Name(number) + " has neither arrived nor failed";
  }
  return {};
}

}  // namespace neap::sim
