#include "api/doctor.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <chrono>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "api/node.h"
#include "core/wire/tls_context.h"
#include "transports/kinds.h"
#include "transports/shm/shm_transport.h"
#include "transports/verbs/survey.h"
#include "transports/verbs/verbs_transport.h"

namespace neap::api {
namespace {

// Below this a server runs out of descriptors long before its budget.
constexpr rlim_t kFewDescriptors = 8192;
// The alert for certificates gives as much notice.
constexpr std::chrono::days kExpiryNotice{14};

class Doctor {
 public:
  Doctor(const deploy::Settings& settings, const core::Logger::Sink& say)
      : settings_(settings), say_(say) {}

  neap_status Run() {
    for (const std::string& line : settings_.plugins) Say(NEAP_LOG_INFO, "plugin ", line);
    CheckLimits();
    CheckKeys();
    CheckCertificate();
    if (std::ranges::count(settings_.transports, transports::kVerbs) != 0) {
      transports::SurveyRdma(settings_.listen, settings_.core.budget, settings_.verbs, say_);
    }
    if (std::ranges::count(settings_.transports, transports::kShm) != 0) {
      const absl::Status status = transports::CheckShmDial(settings_.shm);
      if (!status.ok()) Say(NEAP_LOG_WARNING, "shm for dialling: passed over: ", status.message());
    }
    for (const core::Address& address : settings_.listen) CheckAddress(address);
    if (!any_served_ && verdict_ == NEAP_OK) CondemnUnserved("every address");
    if (settings_.metrics_listen) {
      Judge("metrics on " + settings_.metrics_listen->ToString(),
            Metrics::Open(settings_.metrics_listen).status());
    }
    return verdict_;
  }

 private:
  template <typename... Parts>
  void Say(int level, const Parts&... parts) const {
    say_(level, absl::StrCat(parts...).c_str());
  }

  void Condemn(const std::string& subject, const absl::Status& status) {
    Say(NEAP_LOG_ERROR, subject, ": ", status.message());
    if (verdict_ == NEAP_OK) verdict_ = core::CodeOf(status);
  }

  void CheckLimits() const {
    const deploy::MemoryLimit memory = deploy::ReadMemoryLimit();
    const size_t budget = settings_.core.budget;
    Say(budget <= memory.bytes ? NEAP_LOG_INFO : NEAP_LOG_WARNING, memory.Judge(budget));
    if (!memory.doubt.empty()) Say(NEAP_LOG_INFO, "cgroup: ", memory.doubt);
    if (!settings_.heed_pressure) {
      Say(NEAP_LOG_INFO, "memory pressure: not watched, by memory.heed_pressure");
    } else if (const absl::StatusOr<PressureFiles> files = PressureFiles::Open(memory.cgroup);
               files.ok()) {
      Say(NEAP_LOG_INFO, "memory pressure: watched in ", files->path,
          files->trigger.valid() ? ""
                                 : ", but only while the node is busy; to wake an idle one, let "
                                   "the process write that file");
    } else {
      Say(NEAP_LOG_INFO, "memory pressure: not watched: ", files.status().message());
    }

    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const bool few = limit.rlim_cur < kFewDescriptors;
    Say(few ? NEAP_LOG_WARNING : NEAP_LOG_INFO, "descriptors: the limit is ", limit.rlim_cur,
        ", and a link over TCP or shared memory takes one",
        few ? "; for more peers, raise it with `ulimit -n` or LimitNOFILE=" : "");
  }

  void CheckPrivate(const char* what, const std::string& path) const {
    struct stat file {};
    const bool open = stat(path.c_str(), &file) == 0 && (file.st_mode & S_IRWXO) != 0;
    Say(open ? NEAP_LOG_WARNING : NEAP_LOG_INFO, what, path,
        open ? ": every user has access; run `chmod o=` on it" : ": private");
  }

  void CheckKeys() const {
    for (const std::string& path : settings_.key_files) CheckPrivate("key ", path);
    if (settings_.key_files.empty() && !settings_.core.certificates &&
        !std::ranges::all_of(settings_.listen, &core::Address::is_loopback)) {
      Say(NEAP_LOG_WARNING, "keys: anyone who reaches this node gets in; set security.key_file");
    }
    if (settings_.core.encryption == core::Encryption::kRequired) {
      Say(NEAP_LOG_INFO, "encryption: required on every link that crosses a network");
    } else if (settings_.core.encryption == core::Encryption::kPreferred) {
      Say(NEAP_LOG_INFO,
          "encryption: preferred, so a peer that does not offer it talks in the clear");
    }
  }

  void CheckCertificate() {
    if (!settings_.core.certificates) return;
    CheckPrivate("private key ", settings_.private_key_file);
    const auto tls = core::TlsContext::Create(settings_.core.certificates);
    if (!tls.ok()) return Condemn("certificate", tls.status());
    const std::string subject = "certificate for the role \"" + (*tls)->role() + "\"";
    if (const std::string fault = (*tls)->FindFault(); !fault.empty()) {
      return Condemn(subject, core::Fail(NEAP_NOT_ALLOWED,
                                         "peers with this security.ca_file would refuse it: " +
                                             fault + "; check the clock, and have it issued anew"));
    }
    using std::chrono::system_clock;
    const auto left = std::chrono::floor<std::chrono::days>(
        std::chrono::sys_seconds(std::chrono::seconds((*tls)->expiry())) -
        std::chrono::floor<std::chrono::seconds>(system_clock::now()));
    const bool soon = left < kExpiryNotice;
    Say(soon ? NEAP_LOG_WARNING : NEAP_LOG_INFO, subject,
        ": valid; the first of its chain and the authorities ",
        left.count() < 0 ? "has expired" : absl::StrCat("expires in ", left.count(), " days"),
        soon ? "; replace that one, and reload" : "");
  }

  // A node of its own for each transport, so that each gives its real reason. It is never polled,
  // and so lets nobody in.
  absl::Status TryToListen(core::TransportKind kind, const core::Address& address) const {
    deploy::Settings alone = settings_;
    alone.transports = {kind};
    alone.listen = {address};
    alone.metrics_listen.reset();
    const absl::StatusOr<std::unique_ptr<Node>> node = Node::Open(alone, {});
    return node.ok() ? (*node)->Listen() : node.status();
  }

  void Judge(const std::string& subject, const absl::Status& listening) {
    if (listening.ok()) {
      Say(NEAP_LOG_INFO, subject, ": can listen");
    } else if (core::CodeOf(listening) == NEAP_ADDRESS_IN_USE) {
      Say(NEAP_LOG_WARNING, subject,
          ": unless this server is running already: ", listening.message());
    } else {
      Condemn(subject, listening);
    }
  }

  void CheckAddress(const core::Address& address) {
    const bool has_tcp = std::ranges::count(settings_.transports, transports::kTcp) != 0;
    bool served = false;
    bool forbidden = false;
    for (const core::TransportKind kind : settings_.transports) {
      const std::string subject =
          absl::StrCat(transports::NameOf(kind), " on ", address.ToString());
      const absl::Status status = TryToListen(kind, address);
      if (core::CodeOf(status) == NEAP_NO_DEVICE) {
        forbidden = forbidden || core::IsForbidden(status);
        Say(core::IsForbidden(status) ? NEAP_LOG_WARNING : NEAP_LOG_INFO, subject,
            ": passed over: ",
            absl::StripSuffix(status.message(), has_tcp ? transports::kOrAddTcp : ""));
      } else {
        served = any_served_ = true;
        Judge(subject, status);
      }
    }
    if (!served && !forbidden) CondemnUnserved(address.ToString());
  }

  void CondemnUnserved(const std::string& subject) {
    Condemn(subject, core::Fail(NEAP_NO_DEVICE, neap_status_text(NEAP_NO_DEVICE)));
  }

  const deploy::Settings& settings_;
  const core::Logger::Sink& say_;
  neap_status verdict_ = NEAP_OK;
  bool any_served_ = false;
};

}  // namespace

neap_status Diagnose(const deploy::Settings& settings, const core::Logger::Sink& say) {
  return Doctor(settings, say).Run();
}

}  // namespace neap::api
