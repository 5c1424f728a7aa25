#ifndef NEAP_API_QUIET_THREAD_H_
#define NEAP_API_QUIET_THREAD_H_

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace neap::api {

// Starts a thread that takes none of the application's signals. It throws as std::thread does.
template <typename Work>
std::thread StartQuietThread(const char* name, Work work) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // The thread inherits this mask.
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  return std::thread([name, work = std::move(work)] {
    pthread_setname_np(pthread_self(), name);
    work();
  });
}

}  // namespace neap::api

#endif  // NEAP_API_QUIET_THREAD_H_
