#include "tools/bench/overload/pinger.h"

#include <algorithm>
#include <array>

namespace neap::bench {

void Pinger::SendIfDue() {
  if (accepted_ || Clock::now() < due_) return;
  if (!asked_) asked_ = Clock::now();
  const std::array<std::byte, 64> request{};
  accepted_ = port_.Send(peer_, remote_port_, Bytes(request)).ok();
}

void Pinger::See(const Event& event) {
  if (event.type() != EventType::kMessage || event.port() != port_.number() || !asked_) return;
  trips_.push_back(SecondsSince(*asked_));
  asked_.reset();
  accepted_ = false;
  due_ = Clock::now() + Duration(pause_(random_));
}

double Pinger::P99Seconds() const {
  std::vector<double> trips = trips_;
  std::ranges::sort(trips);
  return std::max(trips.empty() ? 0 : trips[trips.size() * 99 / 100],
                  asked_ ? SecondsSince(*asked_) : 0);
}

}  // namespace neap::bench
