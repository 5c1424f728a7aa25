// What fi_getinfo() offers, and the objects that move no data.
#include <arpa/inet.h>
#include <rdma/fi_atomic.h>

#include <array>
#include <cstring>

#include "bindings/libfabric/tests/rig.h"

namespace neap::fabric::testing {
namespace {

using Objects = ProviderTest;

std::string Print(const Side& side, const void* address) {
  std::array<char, 128> text{};
  size_t size = text.size();
  return fi_av_straddr(side.vector, address, text.data(), &size);
}

std::string Print(const Side& side, fi_addr_t index) {
  sockaddr_in6 address{};
  size_t size = sizeof address;
  return fi_av_lookup(side.vector, index, &address, &size) == 0 ? Print(side, &address) : "";
}

TEST_F(Objects, NothingIsOfferedThatDoesNotWork) {
  const std::vector<std::function<void(fi_info&)>> demands = {
      [](fi_info& hints) { hints.caps |= FI_ATOMIC; },
      [](fi_info& hints) { hints.caps |= FI_FENCE; },
      [](fi_info& hints) { hints.caps |= FI_HMEM; },
      [](fi_info& hints) { hints.ep_attr->type = FI_EP_MSG; },
      [](fi_info& hints) { hints.ep_attr->type = FI_EP_DGRAM; },
      [](fi_info& hints) { hints.ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT; },
      [](fi_info& hints) { hints.addr_format = FI_ADDR_STR; },
      [](fi_info& hints) { hints.tx_attr->msg_order = FI_ORDER_WAW; },
      [](fi_info& hints) { hints.rx_attr->comp_order = FI_ORDER_STRICT; },
      [](fi_info& hints) { hints.tx_attr->inject_size = kMiB; },
      [](fi_info& hints) { hints.tx_attr->op_flags = FI_COMMIT_COMPLETE; },
      [](fi_info& hints) { hints.domain_attr->name = strdup("another"); },
  };
  ASSERT_TRUE(Find(Hints().get()));
  for (size_t i = 0; i < demands.size(); ++i) {
    const Info hints = Hints();
    demands[i](*hints);
    EXPECT_FALSE(Find(hints.get())) << i;
  }
}

TEST_F(Objects, AnOfferHasOnlyThePrimaryCapabilitiesAskedForAndServesAsHints) {
  const Info hints = Hints();
  hints->caps = FI_TAGGED | FI_SEND;
  hints->mode = FI_CONTEXT;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR;
  const Info info = Find(hints.get());
  ASSERT_TRUE(info);
  EXPECT_EQ(info->next, nullptr);
  EXPECT_EQ(info->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
  EXPECT_EQ(info->mode, 0);
  EXPECT_EQ(info->domain_attr->mr_mode, 0);
  EXPECT_TRUE(Find(info.get()));
}

TEST_F(Objects, NodeAndServiceNameEitherEnd) {
  const Side side;
  const Info hints = Hints();
  EXPECT_EQ(Print(side, Find(hints.get(), "127.0.0.1", "4711")->dest_addr),
            "fi_sockaddr_in://127.0.0.1:4711");
  EXPECT_EQ(Print(side, Find(hints.get(), "127.0.0.2", "4711", FI_SOURCE)->src_addr),
            "fi_sockaddr_in://127.0.0.2:4711");
  const Info six = Find(hints.get(), "fi_sockaddr_in6://[::1]:4711", nullptr, FI_SOURCE);
  EXPECT_EQ(six->addr_format, FI_SOCKADDR_IN6);
  EXPECT_EQ(Print(side, six->src_addr), "fi_sockaddr_in6://[::1]:4711");

  // A wildcard would be of no use to a peer.
  const Info any = Find(hints.get(), nullptr, "4711", FI_SOURCE);
  sockaddr_in expected = side.name;
  expected.sin_port = htons(4711);
  EXPECT_EQ(Print(side, any->src_addr), Print(side, &expected));
}

TEST_F(Objects, AnAddressVectorFillsItsLowestGap) {
  const Side side;
  std::array<fi_addr_t, 4> indexes{};
  ASSERT_EQ(fi_av_insertsym(side.vector, "127.0.0.255", 2, "5000", 2, indexes.data(), 0, nullptr),
            4);
  EXPECT_EQ(indexes, (std::array<fi_addr_t, 4>{0, 1, 2, 3}));
  EXPECT_EQ(Print(side, 1), "fi_sockaddr_in://127.0.0.255:5001");
  EXPECT_EQ(Print(side, 2), "fi_sockaddr_in://127.0.1.0:5000");

  ASSERT_EQ(fi_av_remove(side.vector, &indexes[1], 2, 0), 0);
  EXPECT_EQ(Print(side, 1), "");
  EXPECT_EQ(fi_av_remove(side.vector, &indexes[1], 1, 0), -FI_EINVAL);
  EXPECT_EQ(fi_inject(side.endpoint, "", 0, 1), -FI_EINVAL);

  const std::array<sockaddr_in, 2> names = {sockaddr_in{.sin_family = AF_INET}, side.name};
  std::array<int, 2> errors{-1, -1};
  EXPECT_EQ(fi_av_insert(side.vector, names.data(), 2, indexes.data(), FI_SYNC_ERR, errors.data()),
            1);
  EXPECT_EQ(indexes[0], FI_ADDR_NOTAVAIL);
  EXPECT_EQ(indexes[1], 1);
  EXPECT_EQ(errors, (std::array{FI_EADDRNOTAVAIL, 0}));
}

TEST_F(Objects, AShortBufferGetsWhatFitsAndTheSizeThatIsNeeded) {
  const Side side;
  std::array<char, 8> text{};
  size_t size = 4;
  EXPECT_EQ(fi_getname(&side.endpoint->fid, text.data(), &size), -FI_ETOOSMALL);
  EXPECT_EQ(size, sizeof(sockaddr_in));
  size = text.size();
  EXPECT_STREQ(fi_av_straddr(side.vector, &side.name, text.data(), &size), "fi_sock");
  EXPECT_EQ(size, Print(side, &side.name).size() + 1);
}

TEST_F(Objects, WhatIsInUseCannotBeClosed) {
  const Side side;
  for (fid* object : {&side.queue->fid, &side.vector->fid, &side.domain->fid, &side.fabric->fid})
    EXPECT_EQ(fi_close(object), -FI_EBUSY);
}

TEST_F(Objects, CallsOutOfOrderOrOutOfRangeAreRefused) {
  const Side side;
  side.Insert(side.name);
  fid_ep* endpoint = nullptr;
  Must(fi_endpoint(side.domain, side.info.get(), &endpoint, nullptr));
  EXPECT_EQ(fi_enable(endpoint), -FI_ENOAV);
  Must(fi_ep_bind(endpoint, &side.vector->fid, 0));
  EXPECT_EQ(fi_enable(endpoint), -FI_ENOCQ);
  EXPECT_EQ(fi_inject(endpoint, "", 0, 0), -FI_EOPBADSTATE);
  EXPECT_EQ(fi_recv(endpoint, nullptr, 0, nullptr, 0, nullptr), -FI_EOPBADSTATE);
  Must(fi_ep_bind(endpoint, &side.queue->fid, FI_TRANSMIT | FI_RECV));
  sockaddr_in taken = side.name;
  Must(fi_setname(&endpoint->fid, &taken, sizeof taken));
  EXPECT_EQ(fi_enable(endpoint), -FI_EADDRINUSE);
  Must(fi_close(&endpoint->fid));

  const Data data(side.info->tx_attr->inject_size + 1);
  EXPECT_EQ(fi_inject(side.endpoint, data.data(), data.size(), 0), -FI_EMSGSIZE);
  const std::vector<iovec> parts(side.info->tx_attr->iov_limit + 1);
  EXPECT_EQ(fi_sendv(side.endpoint, parts.data(), nullptr, parts.size(), 0, nullptr), -FI_EINVAL);
  const fi_msg message{};
  EXPECT_EQ(fi_sendmsg(side.endpoint, &message, FI_FENCE), -FI_EBADFLAGS);
  size_t count = 0;
  EXPECT_EQ(fi_atomicvalid(side.endpoint, FI_INT32, FI_SUM, &count), -FI_ENOSYS);
  EXPECT_EQ(fi_cq_sread(side.queue, nullptr, 0, nullptr, 0), -FI_EINVAL);
}

TEST_F(Objects, ABadProfileFailsTheEndpoint) {
  const Side side;
  for (const char* yaml : {"memroy: {budget: 1GiB}", "memory: {budget: 4MiB}"}) {
    UseProfile(yaml);
    fid_ep* endpoint = nullptr;
    Must(fi_endpoint(side.domain, side.info.get(), &endpoint, nullptr));
    size_t size = 0;
    const int result = fi_getname(&endpoint->fid, nullptr, &size);
    EXPECT_TRUE(result == -FI_EINVAL || result == -FI_ENOMEM) << yaml << ": " << result;
    Must(fi_close(&endpoint->fid));
  }
}

TEST_F(Objects, AnEventQueueReturnsWhatIsWrittenToIt) {
  const Side side;
  fi_eq_attr attributes{.flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
  fid_eq* queue = nullptr;
  Must(fi_eq_open(side.fabric, &attributes, &queue, nullptr));
  fi_eq_entry entry{.data = 7};
  uint32_t type = 0;
  EXPECT_EQ(fi_eq_sread(queue, &type, &entry, sizeof entry, 1, 0), -FI_EAGAIN);
  EXPECT_EQ(fi_eq_write(queue, FI_MR_COMPLETE, &entry, sizeof entry, 0), sizeof entry);
  for (const uint64_t flags : {uint64_t{FI_PEEK}, uint64_t{0}}) {
    entry = {};
    EXPECT_EQ(fi_eq_read(queue, &type, &entry, sizeof entry, flags), sizeof entry);
    EXPECT_EQ(entry.data, 7);
    EXPECT_EQ(type, FI_MR_COMPLETE);
  }
  EXPECT_EQ(fi_eq_read(queue, &type, &entry, sizeof entry, 0), -FI_EAGAIN);
  Must(fi_close(&queue->fid));
}

}  // namespace
}  // namespace neap::fabric::testing
