// What every call from libfabric passes through.
#ifndef NEAP_BINDINGS_LIBFABRIC_BOUNDARY_H_
#define NEAP_BINDINGS_LIBFABRIC_BOUNDARY_H_

#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>

#include <exception>
#include <new>
#include <string>
#include <system_error>

namespace neap::fabric {

// Libfabric keeps the settings of the log and the parameters in it.
extern fi_provider provider;

inline void Log(fi_log_level level, const char* line) {
  if (fi_log_enabled(&provider, level, FI_LOG_EP_CTRL) != 0)
    fi_log(&provider, level, FI_LOG_EP_CTRL, "neap", 0, "%s\n", line);
}

// Libfabric's calls return only a number, so the cause and the fix go to its log.
inline int Refuse(int error, const std::string& why) {
  Log(FI_LOG_WARN, why.c_str());
  return -error;
}

// Runs `body`, and turns an exception into a negative error number.
template <typename Body>
auto Guard(Body&& body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return -FI_ENOMEM;
  } catch (const std::system_error& error) {
    Log(FI_LOG_WARN, error.what());
    return -error.code().value();
  } catch (const std::exception& error) {
    Log(FI_LOG_WARN, error.what());
    return -FI_EOTHER;
  }
}

// Fills any place in a table of calls. Libfabric calls through those without a check.
struct Unsupported {
  template <typename Result, typename... Arguments>
  using Call = Result (*)(Arguments...);

  template <typename Result, typename... Arguments>
  constexpr operator Call<Result, Arguments...>() const {  // NOLINT(google-explicit-constructor)
    return [](Arguments...) -> Result { return -FI_ENOSYS; };
  }
};
inline constexpr Unsupported kUnsupported;

// Each object derives from its `Handle`, the struct that the application holds.
template <typename Object>
Object& As(typename Object::Handle* handle) {
  return *static_cast<Object*>(handle);
}
template <typename Object>
Object& As(fid* handle) {
  return As<Object>(reinterpret_cast<Object::Handle*>(handle));
}

constexpr fi_ops BasicCalls(decltype(fi_ops::close) close,
                            decltype(fi_ops::bind) bind = kUnsupported,
                            decltype(fi_ops::control) control = kUnsupported) {
  return {sizeof(fi_ops), close, bind, control, kUnsupported, nullptr, kUnsupported};
}

// No object of the provider has events, so there is nothing to remember.
inline int BindEventQueue(fid* /*object*/, fid* queue, uint64_t flags) {
  if (queue == nullptr || queue->fclass != FI_CLASS_EQ) return -FI_EINVAL;
  return flags == 0 ? 0 : -FI_EBADFLAGS;
}

// An object cannot be closed while another holds a Use of it.
template <typename Object>
class Use {
 public:
  Use() = default;
  explicit Use(Object& object) { Reset(&object); }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() { Reset(); }

  void Reset(Object* object = nullptr) {
    if (object != nullptr) ++object->users;
    if (object_ != nullptr) --object_->users;
    object_ = object;
  }

  explicit operator bool() const { return object_ != nullptr; }
  Object* get() const { return object_; }
  Object* operator->() const { return object_; }
  Object& operator*() const { return *object_; }

 private:
  Object* object_ = nullptr;
};

template <typename Object>
int CloseUnused(fid* handle) {
  auto& object = As<Object>(handle);
  if (object.users != 0) return -FI_EBUSY;
  delete &object;
  return 0;
}

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_BOUNDARY_H_
