// What the benchmarks share: child processes, what the kernel says of them, and tables.
//
// Failures are exceptions. Every wait is bounded, and every child ends with its parent.
#ifndef NEAP_TOOLS_BENCH_HARNESS_H_
#define NEAP_TOOLS_BENCH_HARNESS_H_

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

namespace neap::bench {

using Clock = std::chrono::steady_clock;
using Words = std::vector<std::string>;

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr int kAnyCore = -1;

// Returns the result of a system call, or throws if it is negative.
ssize_t Check(ssize_t result, const char* what);

double SecondsSince(Clock::time_point start);
void Sleep(double seconds);
void Await(const std::string& what, const std::function<bool()>& condition);
void Pin(int core);  // The calling thread.

double Median(std::vector<double> values);  // Of one or more.

// The number that follows `label` in `text`.
double NumberAfter(const std::string& text, const std::string& label);
std::string ReadFile(const std::string& path);

// Blocking TCP sockets on loopback. The caller closes them.
int Listen(uint16_t& port);
int Accept(int listener);
int Dial(uint16_t port);

// Where Neap listens: a free port on loopback, or for verbs on the guest's own device.
std::string Host(const std::string& transport);
Words Settings(const std::string& transport, const Words& more = {});

// A child whose standard input and output are lines of text. Destroying it kills it.
class Process {
 public:
  explicit Process(const Words& command, int core = kAnyCore);
  Process(std::string name, const std::function<void()>& body, int core = kAnyCore);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void Tell(const std::string& line) const;
  // The next line that contains `text`.
  std::string Read(const std::string& text = "");
  std::string Ask(const std::string& line);
  double Number(const std::string& question) { return std::stod(Ask(question)); }
  bool Ended() const;
  void AwaitEnd() const;
  void CheckAlive() const;
  // Sends SIGTERM, and gives it a few seconds to end. What it has written can still be read.
  void Terminate() const;

  double Bytes(const std::string& field) const;  // VmRSS and the like.
  double CpuSeconds() const;
  int Descriptors() const;

 private:
  std::string name_;
  pid_t pid_ = -1;
  int socket_ = -1;
  std::string unread_;
};

// Clients of one server, in several processes that run a program made from peer.h.
class Crowd {
 public:
  // Each peer connects and sends one small message.
  Crowd(const Words& program, const std::string& address, int peers);

  // Asks every process, and adds up the answers.
  double Ask(const std::string& question);

 private:
  std::deque<Process> processes_;
};

// The command for a neap_peer with these settings.
Words NeapPeer(const std::string& transport, const Words& settings = {});

// One line of a Markdown table each.
void PrintHeading(const Words& cells);
void PrintCells(const Words& cells);
inline std::string Verdict(bool met) { return met ? "met" : "**missed**"; }

// Each benchmark is a list of these.
struct Row {
  std::string name;  // Those that start with "verbs" run in the guest.
  // Prints its lines. Adds to `failures` for a peer that it had to do without.
  std::function<void(const std::string& name, Words& failures)> run;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_HARNESS_H_
