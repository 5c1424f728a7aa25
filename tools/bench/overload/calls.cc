// Whether a call costs more when there are many. Both nodes run on one thread, whose CPU time
// counts.
#include <algorithm>
#include <array>
#include <ctime>
#include <optional>
#include <vector>

#include "absl/strings/str_format.h"
#include "neap_calls.hpp"
#include "tools/bench/overload/cases.h"
#include "tools/bench/overload/party.h"
#include "tools/bench/overload/table.h"

namespace neap::bench {
namespace {

class CallingPair {
 public:
  explicit CallingPair(const std::string& transport)
      : profile_(Profile::Load({}, Settings(transport, {"memory.budget=2GiB"})).value()) {
    server_.Bind(kOpenPort, {.serves = true}).value();
    service_ = client_.Find(server_.Listen().value().front(), kOpenPort).value();
  }

  // The server gets them all, and keeps them.
  void Start(size_t count) {
    const std::string payload(64, 'c');
    while (calls_.size() < count)
      calls_.push_back(service_->Start(AsBytes(payload), {.max_reply_size = 64}).value());
    while (requests_.size() < count) Poll();
  }
  void AnswerAll() {
    for (const Message& request : requests_) {
      if (const Status status = Answer(*request); !status.ok()) throw Error(status);
    }
    Finish();
  }
  void CancelAll() {
    for (const CallId call : calls_) {
      if (const Status status = service_->Cancel(call); !status.ok()) throw Error(status);
    }
    Finish();
  }

 private:
  void Poll() {
    for (const Event& event : caller_.Poll({})) ended_ += event.type() == EventType::kReply ? 1 : 0;
    for (const Event& event : server_.Poll({})) {
      if (event.type() == EventType::kRequest) requests_.push_back(server_.Keep(event).value());
    }
  }
  // The server has heard of all once a later call comes back.
  void Finish() {
    while (ended_ < calls_.size()) Poll();
    requests_.clear();
    service_->Start(Bytes()).value();
    while (requests_.empty()) Poll();
    requests_.clear();
    while (ended_ == calls_.size()) Poll();
    ended_ = 0;
    calls_.clear();
  }

  const Profile profile_;
  Node server_ = Node::Open(profile_).value();
  Node caller_ = Node::Open(profile_).value();
  Client client_ = Client::Open(caller_).value();
  std::optional<Service> service_;
  std::vector<CallId> calls_;
  std::vector<Message> requests_;
  size_t ended_ = 0;
};

double CpuNanosOf(const auto& work) {
  const auto read = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) * 1e9 + static_cast<double>(time.tv_nsec);
  };
  const double start = read();
  work();
  return read() - start;
}

}  // namespace

void ManyCalls(const Trial& trial) {
  constexpr std::array<size_t, 2> kCounts = {10'000, 100'000};
  constexpr std::array kSteps = {"to start", "to answer", "to cancel"};
  CallingPair pair(trial.transport);
  std::array<std::array<std::vector<double>, kCounts.size()>, kSteps.size()> samples;
  for (size_t run = 0; run < trial.runs; ++run) {
    for (size_t index = 0; index < kCounts.size(); ++index) {
      const size_t count = kCounts.at(index);
      const auto time = [&](size_t step, const auto& work) {
        samples.at(step).at(index).push_back(CpuNanosOf(work) / static_cast<double>(count));
      };
      time(0, [&] { pair.Start(count); });
      time(1, [&] { pair.AnswerAll(); });
      pair.Start(count);
      time(2, [&] { pair.CancelAll(); });
    }
  }
  for (size_t step = 0; step < kSteps.size(); ++step) {
    auto& [few, many] = samples.at(step);
    for (std::vector<double>* each : {&few, &many}) std::ranges::sort(*each);
    const double ours = many[many.size() / 2];
    const double base = few[few.size() / 2];
    PrintFigure(
        trial,
        absl::StrFormat("CPU time %s one of 100,000 calls, over one of 10,000", kSteps.at(step)),
        ours / base, {Target::kAtMost, 1}, absl::StrFormat("%.0f and %.0f ns", ours, base));
  }
}

}  // namespace neap::bench
