// A request at its server, from its REQUEST event until its answer has been sent. The event's tag
// is its address.
//
// One that is answered within its batch is a plain Request, which only the owner thread sees. One
// that has to last longer becomes a Ticket, which any thread may answer by posting it to a Mailbox.
#ifndef NEAP_CORE_CALLS_REQUEST_H_
#define NEAP_CORE_CALLS_REQUEST_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/base/list.h"
#include "core/calls/envelope.h"

namespace neap::core::calls {

struct Caller;
class Server;

struct Answer {
  // Null if the arguments of neap_reply() are good. Any thread.
  static const char* MistakeIn(Segments payload, const neap_reply_options& options);

  Kind kind = Kind::kUnanswered;
  uint32_t send_flags = 0;
  uint64_t tag = 0;
  Segment header{};
  Segments payload;
};

struct Request {
  static Request& Of(const neap_event& event) {
    return *reinterpret_cast<Request*>(event.tag);  // NOLINT(performance-no-int-to-ptr)
  }

  // Fails if the reply is too large. The arguments have been checked.
  neap_status Compose(Segments payload, const neap_reply_options& options, Answer& answer) const;

  Server* server = nullptr;  // Null in a Ticket, which may outlive it.
  Caller* caller = nullptr;  // For the owner thread alone.
  uint64_t id = 0;
  Time deadline;
  uint32_t max_reply_size = 0;
  uint32_t room = 0;  // What is charged for its reply.
  uint16_t reply_port = 0;
  bool open = true;
  bool cancelled = false;
  Bulk bulk;
};

class Mailbox;

// The server and the application each hold a reference.
class Ticket : public Request {
 public:
  Ticket(const Request& request, std::shared_ptr<Mailbox> mailbox);

  // These three are for any thread that holds the application's reference. The last drops it.
  neap_status Post(const Answer& answer);
  bool abandoned() const { return abandoned_.load(std::memory_order_relaxed); }
  void Release();

  // The rest is for the server.
  void Abandon() { abandoned_.store(true, std::memory_order_relaxed); }
  // Makes the answer its own. Only a payload that is lent or handed over stays where it is.
  void Store(const Answer& answer);
  const Answer& answer() const { return answer_; }
  size_t stored_size() const { return bytes_.size() + segments_.size() * sizeof(Segment); }
  void Ref() { references_.fetch_add(1, std::memory_order_relaxed); }
  void Unref() {
    if (references_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
  }

  Hook<Ticket> hook{this};  // Among the open, the blocked or the unsent ones.

 private:
  friend class Mailbox;
  ~Ticket() = default;

  const std::shared_ptr<Mailbox> mailbox_;
  std::atomic<int> references_ = 1;
  std::atomic<bool> answered_;
  std::atomic<bool> abandoned_;
  Ticket* next_ = nullptr;
  Answer answer_;
  std::vector<std::byte> bytes_;
  std::vector<Segment> segments_;
};

// Tickets on their way back to the server. Posting takes a lock only to wake a server that sleeps,
// and the server takes it only to shut the mailbox.
class Mailbox {
 public:
  explicit Mailbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  bool Post(Ticket& ticket);  // Any thread. False once it is shut.

  bool has_mail() const { return IsTicket(top_.load(std::memory_order_relaxed)); }
  // Asks for a wake at the next post. False if there is mail already.
  bool Arm();
  // Visits what has been posted, oldest first. After the `last` time, nothing more can be.
  void Collect(bool last, const std::function<void(Ticket&)>& visit);

 private:
  // No ticket lies at these addresses.
  static constexpr uintptr_t kEmpty = 0;
  static constexpr uintptr_t kArmed = 1;
  static constexpr uintptr_t kShut = 2;
  static bool IsTicket(uintptr_t top) { return top > kShut; }

  std::atomic<uintptr_t> top_ = kEmpty;
  std::mutex mutex_;  // Guards `wake_`.
  std::function<void()> wake_;
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_REQUEST_H_
