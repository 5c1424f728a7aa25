#include "bindings/libfabric/endpoint.h"

#include <rdma/fi_cm.h>

#include <cstring>
#include <utility>

#include "bindings/libfabric/info.h"
#include "bindings/libfabric/settings.h"

namespace neap::fabric {
namespace {

// Callers pass one set of flags to both kinds of call, so those that mean nothing are let through.
constexpr uint64_t kUnsupportedFlags = FI_FENCE | FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

int RefuseFlags() {
  return Refuse(FI_EBADFLAGS, "there are no fences, triggers, multicasts or commits");
}

}  // namespace

int Endpoint::Open(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context) {
  return Guard([&] {
    if (const int error = CheckInfo(info)) return error;
    const std::optional<Address> name =
        SourceFor(FamilyOf(info->addr_format), Address::From(info->src_addr, info->src_addrlen),
                  Address::From(info->dest_addr, info->dest_addrlen));
    if (!name) return -FI_EADDRNOTAVAIL;
    *endpoint = new Endpoint(As<Domain>(domain), *info, *name, context);
    return 0;
  });
}

Endpoint::Endpoint(Domain& domain, const fi_info& info, const Address& name, void* context)
    : fid_ep{},
      domain_(domain),
      capabilities_(CapabilitiesFor(info.caps)),
      transmit_flags_(info.tx_attr->op_flags),
      receive_flags_(info.rx_attr->op_flags),

      name_(name) {
  static fi_ops basic = BasicCalls(Close, Bind, Control);
  static fi_ops_ep calls = {
      .size = sizeof calls,
      .cancel = Cancel,
      .getopt = GetOption,
      .setopt = SetOption,
      .tx_ctx = kUnsupported,
      .rx_ctx = kUnsupported,
      .rx_size_left = kUnsupported,
      .tx_size_left = kUnsupported,
  };
  static fi_ops_cm naming = {
      .size = sizeof naming,
      .setname = SetName,
      .getname = GetName,
      .getpeer = kUnsupported,
      .connect = kUnsupported,
      .listen = kUnsupported,
      .accept = kUnsupported,
      .reject = kUnsupported,
      .shutdown = kUnsupported,
      .join = kUnsupported,
  };
  fid = {FI_CLASS_EP, context, &basic};
  ops = &calls;
  cm = &naming;
  SetDataCalls(*this);
}

ssize_t Endpoint::Transmit(fi_addr_t destination, Transmission&& transmission, Flags origin) {
  return domain_->Enter([&](Lock&) {
    uint64_t& flags = transmission.flags;
    if (!enabled_) return Refuse(FI_EOPBADSTATE, "call fi_enable() first");
    if (origin == Flags::kPlusDefaults) flags |= transmit_flags_;
    if (origin != Flags::kSilent) flags = reporter_.WithCompletion(flags, FI_TRANSMIT);
    if ((flags & kUnsupportedFlags) != 0) return RefuseFlags();
    if (transmission.header.kind == Kind::kRead) flags &= ~(FI_INJECT | FI_REMOTE_CQ_DATA);
    if ((flags & FI_INJECT) != 0 && transmission.buffers.size() > kMaxInline)
      return Refuse(FI_EMSGSIZE, "that is too much to inject; see inject_size");
    if ((flags & FI_REMOTE_CQ_DATA) != 0) {
      transmission.header.flags |= kHasData;
    } else {
      transmission.header.data = 0;
    }
    const Address* address = reporter_.vector()->Find(destination);
    if (address == nullptr)
      return Refuse(FI_EINVAL, "the destination is not in the address vector");
    return messenger_->Submit(*address, transmission);
  });
}

ssize_t Endpoint::Post(fi_addr_t source, Receive&& receive, Flags origin) {
  return domain_->Enter([&](Lock&) {
    if (!enabled_) return Refuse(FI_EOPBADSTATE, "call fi_enable() first");
    if (origin == Flags::kPlusDefaults) receive.flags |= receive_flags_;
    receive.flags = reporter_.WithCompletion(receive.flags, FI_RECV);
    if (receive.has(kUnsupportedFlags)) return RefuseFlags();
    if (receive.has(FI_TAGGED)) {
      if (receive.has(FI_DISCARD) && receive.has(FI_PEEK) == receive.has(FI_CLAIM))
        return Refuse(FI_EBADFLAGS, "FI_DISCARD goes with either FI_PEEK or FI_CLAIM");
    } else if (receive.has(FI_PEEK | FI_CLAIM | FI_DISCARD)) {
      return Refuse(FI_EBADFLAGS, "only a tagged receive can peek, claim or discard");
    } else if (receive.has(FI_MULTI_RECV)) {
      if (receive.buffers.parts().size() > 1)
        return Refuse(FI_EINVAL, "FI_MULTI_RECV takes a single buffer");
      receive.multi = std::make_shared<MultiBuffer>(MultiBuffer{min_multi_receive_});
    }
    const bool claims = receive.has(FI_CLAIM) && !receive.has(FI_PEEK);
    if ((capabilities_ & FI_DIRECTED_RECV) != 0 && source != FI_ADDR_UNSPEC && !claims) {
      const Address* address = reporter_.vector()->Find(source);
      if (address == nullptr) return Refuse(FI_EINVAL, "the source is not in the address vector");
      receive.from = *address;
    }
    return messenger_->Post(std::move(receive));
  });
}

int Endpoint::Listen() {
  if (messenger_) return 0;
  int error = 0;
  std::optional<Carrier> carrier = OpenCarrier(name_, error);
  if (!carrier) return error;
  messenger_.emplace(std::move(*carrier), name_, *domain_, reporter_,
                     capabilities_ & (FI_REMOTE_READ | FI_REMOTE_WRITE));
  // Peers that know the name may dial before it is enabled, and would time out without polls.
  domain_->Add(*messenger_);
  return 0;
}

int Endpoint::Enable() {
  if (reporter_.vector() == nullptr) return Refuse(FI_ENOAV, "bind an address vector first");
  if (!reporter_.is_bound_for(FI_TRANSMIT) && !reporter_.is_bound_for(FI_RECV) &&
      (capabilities_ & (FI_SEND | FI_RECV | FI_READ | FI_WRITE)) != 0)
    return Refuse(FI_ENOCQ, "bind a completion queue or a counter first");
  if (const int error = Listen()) return error;
  reporter_.Attach(*messenger_);
  enabled_ = true;
  return 0;
}

int Endpoint::Close(struct fid* handle) {
  auto& endpoint = As<Endpoint>(handle);
  endpoint.domain_->Enter([&](Lock& lock) {
    if (!endpoint.messenger_) return 0;

    endpoint.reporter_.Unbind(*endpoint.messenger_);
    Guard([&] {
      endpoint.messenger_->Close(lock);
      return 0;
    });
    // Not before now, since another thread that closes a region has to find its transfers.
    endpoint.domain_->Remove(*endpoint.messenger_);
    endpoint.messenger_.reset();
    return 0;
  });
  delete &endpoint;
  return 0;
}

int Endpoint::Bind(struct fid* handle, struct fid* other, uint64_t flags) {
  auto& endpoint = As<Endpoint>(handle);
  return endpoint.domain_->Enter([&](Lock&) {
    if (other == nullptr) return -FI_EINVAL;
    if (endpoint.enabled_) return Refuse(FI_EOPBADSTATE, "bind before fi_enable()");
    const auto bind = [&](auto& object, auto argument) {
      return object.domain.get() == endpoint.domain_.get()
                 ? endpoint.reporter_.Bind(object, argument)
                 : Refuse(FI_EDOMAIN, "open it from the endpoint's own domain");
    };
    switch (other->fclass) {
      case FI_CLASS_CQ:
        return bind(As<CompletionQueue>(other), flags);
      case FI_CLASS_CNTR:
        return bind(As<Counter>(other), flags);
      case FI_CLASS_AV:
        return bind(As<AddressVector>(other), (endpoint.capabilities_ & FI_SOURCE) != 0);
      default:
        return BindEventQueue(handle, other, 0);
    }
  });
}

int Endpoint::Control(struct fid* handle, int command, void* argument) {
  auto& endpoint = As<Endpoint>(handle);
  return endpoint.domain_->Enter([&](Lock&) {
    if (command == FI_ENABLE) return endpoint.Enable();
    if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
    return endpoint.AccessFlags(command == FI_SETOPSFLAG, static_cast<uint64_t*>(argument));
  });
}

int Endpoint::AccessFlags(bool set, uint64_t* flags) {
  const uint64_t direction = flags != nullptr ? *flags & (FI_TRANSMIT | FI_RECV) : 0;
  if (direction != FI_TRANSMIT && direction != FI_RECV)
    return Refuse(FI_EINVAL, "the flags need either FI_TRANSMIT or FI_RECV");
  uint64_t& defaults = direction == FI_TRANSMIT ? transmit_flags_ : receive_flags_;
  if (!set) {
    *flags = defaults;
  } else if ((*flags & kUnsupportedFlags) != 0) {
    return RefuseFlags();
  } else {
    defaults = *flags & ~direction;
  }
  return 0;
}

// It is no error if the operation is under way or over, since it is then reported as usual.
ssize_t Endpoint::Cancel(struct fid* handle, void* context) {
  auto& endpoint = As<Endpoint>(handle);
  return endpoint.domain_->Enter([&](Lock&) {
    if (endpoint.messenger_ && context != nullptr) endpoint.messenger_->Cancel(context);
    return 0;
  });
}

int Endpoint::GetOption(struct fid* handle, int level, int name, void* value, size_t* size) {
  auto& endpoint = As<Endpoint>(handle);
  return endpoint.domain_->Enter([&](Lock&) {
    if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
    if (std::exchange(*size, sizeof(size_t)) < sizeof(size_t)) return -FI_ETOOSMALL;
    std::memcpy(value, &endpoint.min_multi_receive_, sizeof(size_t));
    return 0;
  });
}

int Endpoint::SetOption(struct fid* handle, int level, int name, const void* value, size_t size) {
  auto& endpoint = As<Endpoint>(handle);
  return endpoint.domain_->Enter([&](Lock&) {
    if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
    if (size != sizeof(size_t)) return Refuse(FI_EINVAL, "FI_OPT_MIN_MULTI_RECV is a size_t");
    std::memcpy(&endpoint.min_multi_receive_, value, sizeof(size_t));
    return 0;
  });
}

int Endpoint::GetName(struct fid* handle, void* address, size_t* size) {
  auto& endpoint = As<Endpoint>(handle);
  return endpoint.domain_->Enter([&](Lock&) {
    if (const int error = endpoint.Listen()) return error;
    const size_t room = *size;
    endpoint.name_.CopyTo(address, size);
    return room < *size ? -FI_ETOOSMALL : 0;
  });
}

int Endpoint::SetName(struct fid* handle, void* address, size_t size) {
  auto& endpoint = As<Endpoint>(handle);
  return endpoint.domain_->Enter([&](Lock&) {
    if (endpoint.messenger_)
      return Refuse(FI_EOPBADSTATE, "set the name before fi_getname() and fi_enable()");
    const std::optional<Address> wanted = Address::From(address, size);
    const std::optional<Address> name = wanted ? SourceFor(wanted->family(), wanted, {}) : wanted;
    if (!name) return Refuse(FI_EINVAL, "a name is a sockaddr_in or a sockaddr_in6");
    endpoint.name_ = *name;
    return 0;
  });
}

}  // namespace neap::fabric
