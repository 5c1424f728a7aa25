// The addresses at which a dialler looks for its Target, until one of them has answered. Names are
// resolved again for later rounds, since servers move and names may not exist yet.
//
// Ownership: the resolver must outlive it. Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_CANDIDATES_H_
#define NEAP_CORE_SESSION_CANDIDATES_H_

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/flow/env.h"
#include "core/session/target.h"

namespace neap::core {

class Resolver {
 public:
  // Another thread may fill it in. The rest is not to be read until `done` is set.
  struct Lookup {
    std::atomic<bool> done = false;
    std::vector<Address> addresses;  // Best first, and without ports.
    std::string trouble;             // Why there are none.
  };

  // Does not block.
  virtual std::shared_ptr<const Lookup> Start(const std::string& host) = 0;

 protected:
  ~Resolver() = default;
};

class Candidates {
 public:
  // Null if the budget is used up.
  static std::unique_ptr<Candidates> Create(Env& env, Resolver& resolver, const Target& target);
  Candidates(const Candidates&) = delete;
  Candidates& operator=(const Candidates&) = delete;
  ~Candidates();

  const std::string& text() const { return target_.text; }

  // The addresses for the next round of dialling, in order. There may be none for now.
  const std::vector<Address>& NextRound();
  // These two explain a round without any: when to look again if a name is being resolved, or
  // kNever, and why there is none.
  Time NextLook() const;
  std::string Trouble() const;

  // How long an address may take to answer. It grows with the rounds in which one has not, so that
  // a path which is merely slow gets its chance.
  Duration patience() const { return Doubled(env_.config.path_timeout, silent_rounds_); }
  void OnSilence() { silent_ = true; }

  // For an address at which there is a node that will never do. False if no other is left.
  bool Exclude(const Address& address);

 private:
  struct Name {
    std::shared_ptr<const Resolver::Lookup> pending;
    std::shared_ptr<const Resolver::Lookup> latest;
    Time asked;
  };

  Candidates(Env& env, Resolver& resolver, const Target& target)
      : env_(env), resolver_(resolver), target_(target), names_(target.entries.size()) {}

  void Refresh(const std::string& host, Name& name);
  void Add(const Address& address);

  Env& env_;
  Resolver& resolver_;
  Target target_;
  std::vector<Name> names_;  // One for each entry.
  std::vector<Address> round_;
  std::vector<Address> excluded_;
  size_t charge_ = 0;
  Time round_due_ = kNever;  // Since when the next round has waited for lookups.
  int silent_rounds_ = 0;
  bool silent_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_CANDIDATES_H_
