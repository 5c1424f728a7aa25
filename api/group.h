// What stands behind neap_group: one set of listeners, and the nodes that share them.
//
// SO_REUSEPORT cannot do this, since a connection's next link comes from another port or address
// and would reach a sibling. Instead a thread of the group's accepts each peer, reads which
// connection it is for without consuming that, and passes it to a node before it becomes a link.
//
// Ownership: the application's handle and the members share it.
// Threading: any thread. Each Member belongs to the owner of its node.
#ifndef NEAP_API_GROUP_H_
#define NEAP_API_GROUP_H_

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/btree_map.h"
#include "core/engine/engine.h"
#include "deploy/profile.h"
#include "transports/event_loop.h"

namespace neap::api {

class Node;

class Group final : private core::Acceptor {
 public:
  class Member;
  struct Handle {
    bool inherited() const { return group->inherited(); }
    std::shared_ptr<Group> group;
  };

  static absl::StatusOr<std::shared_ptr<Group>> Open(const deploy::Settings& settings);
  ~Group();

  // In a child of fork(), only these two may be called, and not the destructor.
  bool inherited() const;
  void CloseInherited();

 private:
  // A newcomer that has not said yet which connection it is for.
  class Undecided final : private transports::Watcher {
   public:
    Undecided(Group& group, std::unique_ptr<core::Newcomer> newcomer, core::Time deadline)
        : group_(group), newcomer_(std::move(newcomer)), deadline_(deadline) {}
    Undecided(const Undecided&) = delete;
    Undecided& operator=(const Undecided&) = delete;
    ~Undecided() { Unwatch(); }

    bool Watch(std::list<Undecided>::iterator place);
    core::Time deadline() const { return deadline_; }

   private:
    void OnReady(uint32_t events) override;
    std::unique_ptr<core::Newcomer> Unwatch();

    Group& group_;
    std::unique_ptr<core::Newcomer> newcomer_;
    const core::Time deadline_;
    std::list<Undecided>::iterator place_;
  };

  struct Hint {
    Member* member = nullptr;  // It counts only while it is among `taking_`.
    // Unless 0, this connection has been sent back by a sibling. Until it is home, or its time is
    // up, others of that origin leave the hint alone.
    uint64_t awaited = 0;
    core::Time until;
  };

  Group();

  bool Accept(std::unique_ptr<core::Link> /*link*/, const core::Address& /*from*/) override {
    return false;
  }
  bool sorts() const override { return true; }
  void Sort(std::unique_ptr<core::Newcomer> newcomer) override;

  void Run();
  void PassOn(std::unique_ptr<core::Newcomer> newcomer, uint64_t dialler_id);
  Member* Choose(const core::Origin& origin, uint64_t dialler_id);
  Hint& HintFor(const core::Origin& origin);
  void Log(int level, const char* line);

  std::mutex mutex_;             // Guards the next five, and the members' inboxes.
  std::vector<Member*> taking_;  // Those that take new connections.
  size_t turn_ = 0;
  absl::btree_map<uint64_t, Member*> owners_;  // By the dialler's half of the id.
  // For diallers of the first release, which on shm and verbs name no connection before their
  // hello.
  std::map<std::string, Hint> by_origin_;
  std::vector<std::string> lines_;  // Warnings, for a member to log.

  // The rest is the thread's, once that runs.
  std::unique_ptr<Node> door_;
  std::vector<std::string> addresses_;
  uint64_t incarnation_ = 0;
  std::list<Undecided> undecided_;  // Oldest first.
  std::atomic<bool> stop_ = false;
  std::thread thread_;
};

class Group::Member final : public core::Siblings, private transports::Watcher {
 public:
  // The loop and the logger must outlive it.
  Member(std::shared_ptr<Group> group, transports::EventLoop& loop, core::Logger& logger)
      : group_(std::move(group)), loop_(loop), logger_(logger) {}
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  // From now on it gives the engine its share of the peers. Returns the group's addresses.
  absl::StatusOr<std::vector<std::string>> Listen(core::Engine& engine);
  // It still gets the links of the connections that it has.
  void TakeNoMore();
  Group& group() const { return *group_; }

  uint64_t incarnation() const override { return group_->incarnation_; }
  bool Claim(uint64_t dialler_id, const core::Origin& origin) override;
  void Release(uint64_t dialler_id) override;

 private:
  friend class Group;

  void OnReady(uint32_t events) override;
  void Ring() const;

  const std::shared_ptr<Group> group_;
  transports::EventLoop& loop_;
  core::Logger& logger_;
  core::Engine* engine_ = nullptr;
  transports::Descriptor bell_;  // Readable while the inbox has anything.
  std::deque<std::unique_ptr<core::Newcomer>> inbox_;
};

}  // namespace neap::api

#endif  // NEAP_API_GROUP_H_
