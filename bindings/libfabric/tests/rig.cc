#include "bindings/libfabric/tests/rig.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <stdexcept>

namespace neap::fabric::testing {
namespace {

std::vector<Side*>& Sides() {
  static std::vector<Side*> sides;
  return sides;
}

}  // namespace

void Must(ssize_t result) {
  if (result != 0) throw std::runtime_error(fi_strerror(static_cast<int>(-result)));
}

Info Hints() {
  Info hints(fi_allocinfo(), fi_freeinfo);
  hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_SOURCE | FI_RMA_EVENT;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->inject_size = 16 * kKiB;
  hints->fabric_attr->prov_name = strdup("neap");
  return hints;
}

Info Find(const fi_info* hints, const char* node, const char* service, uint64_t flags) {
  fi_info* info = nullptr;
  const int result = fi_getinfo(FI_VERSION(1, 17), node, service, flags, hints, &info);
  if (result != -FI_ENODATA) Must(result);
  return {info, fi_freeinfo};
}

Data Pattern(size_t size, uint64_t seed) {
  Data data(size);
  for (size_t at = 0; at < size; at += sizeof seed) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    const uint64_t word = seed ^ seed >> 33;
    std::memcpy(&data[at], &word, std::min(sizeof word, size - at));
  }
  return data;
}

void UseProfile(const std::string& yaml) {
  const char* transport = std::getenv("NEAP_TEST_TRANSPORT");
  const std::string path = ::testing::TempDir() + "/provider.yaml";
  std::ofstream(path) << "transports: " << (transport != nullptr ? transport : "tcp")
                      << "\nsecurity: {allow_anyone: true}\n"
                      << yaml;
  setenv("FI_NEAP_PROFILE", path.c_str(), /*replace=*/1);
}

Side::Side(const Options& options) : info(Hints()) {
  if (options.hints) options.hints(*info);
  info = Find(info.get());
  if (!info) throw std::runtime_error("the provider offers nothing");
  Must(fi_fabric(info->fabric_attr, &fabric, nullptr));
  Must(fi_domain(fabric, info.get(), &domain, nullptr));
  fi_av_attr vector_attributes{.type = FI_AV_TABLE};
  Must(fi_av_open(domain, &vector_attributes, &vector, nullptr));
  fi_cq_attr queue_attributes{.format = FI_CQ_FORMAT_TAGGED, .wait_obj = options.wait};
  Must(fi_cq_open(domain, &queue_attributes, &queue, nullptr));
  Must(fi_endpoint(domain, info.get(), &endpoint, nullptr));
  Must(fi_ep_bind(endpoint, &vector->fid, 0));
  Must(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV | options.queue_flags));
  if (options.before_enabling) options.before_enabling(*this);
  Must(fi_enable(endpoint));
  size_t size = sizeof name;
  Must(fi_getname(&endpoint->fid, &name, &size));
  Sides().push_back(this);
}

Side::~Side() {
  std::erase(Sides(), this);
  CloseEndpoint();
  EXPECT_TRUE(TryCloseVector());
  others_.insert(others_.begin(), {&fabric->fid, &domain->fid, &queue->fid});
  for (; !others_.empty(); others_.pop_back()) EXPECT_EQ(fi_close(others_.back()), 0);
}

fi_addr_t Side::Insert(const sockaddr_in& peer) const {
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  Must(fi_av_insert(vector, &peer, 1, &index, 0, nullptr) - 1);
  return index;
}

fid_mr* Side::Register(Data& data, uint64_t key, uint64_t access) {
  fid_mr* region = nullptr;
  Must(fi_mr_reg(domain, data.data(), data.size(), access, 0, key, 0, &region, nullptr));
  others_.push_back(&region->fid);
  return region;
}

fid_cntr* Side::OpenCounter() {
  fi_cntr_attr attributes{.wait_obj = FI_WAIT_FD};
  fid_cntr* counter = nullptr;
  Must(fi_cntr_open(domain, &attributes, &counter, nullptr));
  others_.push_back(&counter->fid);
  return counter;
}

void Side::Close(fid_mr* region) {
  std::erase(others_, &region->fid);
  Must(fi_close(&region->fid));
}

void Side::CloseEndpoint() {
  if (endpoint == nullptr) return;
  EXPECT_EQ(fi_close(&endpoint->fid), 0);
  endpoint = nullptr;
}

bool Side::TryCloseVector() {
  if (vector != nullptr && fi_close(&vector->fid) == 0) vector = nullptr;
  return vector == nullptr;
}

void Side::Poll() {
  for (;;) {
    Entry entry{};
    const ssize_t result = fi_cq_readfrom(queue, &entry, 1, &entry.source);
    if (result == -FI_EAGAIN) return;
    Must((result == -FI_EAVAIL ? fi_cq_readerr(queue, &entry, 0) : result) - 1);
    entries.push_back(entry);
  }
}

Entry Side::Next() {
  Until([&] { return !entries.empty(); });
  const Entry entry = entries.front();
  entries.pop_front();
  return entry;
}

void Until(const std::function<bool()>& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("it did not happen");
    for (Side* side : Sides()) {
      if (side->polled) side->Poll();
    }
  }
}

Pair::Pair(const Options& options) : a(options), b(options) {
  a.Insert(b.name);
  b.Insert(a.name);
}

// It sends a last message, and takes the completions of that out again.
void Pair::Settle() {
  static constexpr uint64_t kTag = ~uint64_t{1};
  const auto is_ours = [this](const Entry& entry) { return entry.op_context == this; };
  const fi_msg_tagged message{.tag = kTag, .context = this};
  Must(fi_trecvmsg(b.endpoint, &message, FI_COMPLETION));
  Must(fi_tsendmsg(a.endpoint, &message, FI_COMPLETION));
  for (Side* side : {&a, &b}) {
    Until([&] { return std::erase_if(side->entries, is_ours) != 0; });
  }
}

Child::Child(const std::function<void(Side&)>& act) {
  std::array<int, 2> sockets{};
  Must(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()));
  pid_ = fork();
  socket_ = sockets[pid_ == 0 ? 1 : 0];
  close(sockets[pid_ == 0 ? 0 : 1]);
  if (pid_ != 0) {
    Must(read(socket_, &name, sizeof name) - ssize_t{sizeof name});
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    Side side;
    Must(write(socket_, &side.name, sizeof name) - ssize_t{sizeof name});
    Must(read(socket_, &name, sizeof name) - ssize_t{sizeof name});
    side.Insert(name);
    if (act) act(side);
    for (;;) pause();
  } catch (const std::exception&) {
    _exit(1);
  }
}

void Child::Meet(const Side& side) const {
  Must(write(socket_, &side.name, sizeof name) - ssize_t{sizeof name});
}

void Child::Kill() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
  close(socket_);
}

}  // namespace neap::fabric::testing
