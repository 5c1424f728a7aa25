#include "tools/bench/harness.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>
#include <thread>

namespace neap::bench {
namespace {

constexpr double kPatienceSeconds = 60;
constexpr double kFarewellSeconds = 5;

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int NoDelay(ssize_t socket) {
  const int on = 1;
  const auto fd = static_cast<int>(socket);
  Check(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "set TCP_NODELAY");
  return fd;
}

int NewSocket() { return NoDelay(Check(socket(AF_INET, SOCK_STREAM, 0), "open a socket")); }

std::string Join(const Words& words, const std::string& separator) {
  std::string text;
  for (const std::string& word : words) text.append(word).append(separator);
  return text.substr(0, text.size() - separator.size());
}

void Execute(Words command) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  Check(execvp(arguments[0], arguments.data()), "run it");
}

}  // namespace

ssize_t Check(ssize_t result, const char* what) {
  if (result >= 0) return result;
  throw std::system_error(errno, std::generic_category(), std::string("cannot ") + what);
}

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void Sleep(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

void Await(const std::string& what, const std::function<bool()>& condition) {
  for (const Clock::time_point start = Clock::now(); !condition(); Sleep(0.01)) {
    if (SecondsSince(start) > kPatienceSeconds) throw std::runtime_error("gave up on " + what);
  }
}

void Pin(int core) {
  if (core == kAnyCore) return;
  cpu_set_t cores{};
  CPU_SET(core, &cores);
  Check(sched_setaffinity(0, sizeof cores, &cores), "pin to a core");
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double NumberAfter(const std::string& text, const std::string& label) {
  const size_t at = text.find(label);
  if (at == std::string::npos) throw std::runtime_error("no " + label + " in: " + text);
  return std::stod(text.substr(at + label.size()));
}

std::string ReadFile(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

int Listen(uint16_t& port) {
  const int fd = NewSocket();
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof address;
  Check(bind(fd, reinterpret_cast<sockaddr*>(&address), size), "bind");
  Check(listen(fd, SOMAXCONN), "listen");
  Check(getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size), "read the port");
  port = ntohs(address.sin_port);
  return fd;
}

int Accept(int listener) { return NoDelay(Check(accept(listener, nullptr, nullptr), "accept")); }

int Dial(uint16_t port) {
  const int fd = NewSocket();
  const sockaddr_in address = Loopback(port);
  Check(connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
  return fd;
}

std::string Host(const std::string& transport) {
  return transport == "verbs" ? "192.0.2.1" : "127.0.0.1";
}

Words Settings(const std::string& transport, const Words& more) {
  Words settings = {"transports=[" + transport + "]", "listen=" + Host(transport) + ":0"};
  // The guest's address is not loopback, though nothing else can reach it.
  if (transport == "verbs") settings.emplace_back("security.allow_anyone=true");
  settings.insert(settings.end(), more.begin(), more.end());
  return settings;
}

Process::Process(const Words& command, int core)
    : Process(
          Join(command, " "), [&] { Execute(command); }, core) {}

Process::Process(std::string name, const std::function<void()>& body, int core)
    : name_(std::move(name)) {
  std::array<int, 2> ends{};
  Check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "open a socket pair");
  std::fflush(stdout);
  pid_ = static_cast<pid_t>(Check(fork(), "fork"));
  if (pid_ != 0) {
    socket_ = ends[0];
    close(ends[1]);
    return;
  }
  try {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDIN_FILENO);
    dup2(ends[1], STDOUT_FILENO);
    Pin(core);
    body();
    std::fflush(stdout);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", name_.c_str(), error.what());
  }
  _exit(0);
}

Process::~Process() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  close(socket_);
}

void Process::Tell(const std::string& line) const {
  if (send(socket_, (line + "\n").data(), line.size() + 1, MSG_NOSIGNAL) < 0) {
    throw std::runtime_error(name_ + " has ended");
  }
}

std::string Process::Read(const std::string& text) {
  for (const Clock::time_point start = Clock::now(); SecondsSince(start) < kPatienceSeconds;) {
    if (const size_t end = unread_.find('\n'); end != std::string::npos) {
      std::string line = unread_.substr(0, end);
      unread_.erase(0, end + 1);
      if (line.find(text) != std::string::npos) return line;
    } else if (pollfd wait{.fd = socket_, .events = POLLIN}; poll(&wait, 1, 1000) == 1) {
      std::array<char, 4096> buffer;
      const ssize_t size = read(socket_, buffer.data(), buffer.size());
      if (size <= 0) throw std::runtime_error(name_ + " ended without an answer");
      unread_.append(buffer.data(), size);
    }
  }
  throw std::runtime_error(name_ + " did not answer in time");
}

std::string Process::Ask(const std::string& line) {
  Tell(line);
  return Read();
}

bool Process::Ended() const {
  siginfo_t info{};
  return waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

void Process::AwaitEnd() const {
  Await("the end of " + name_, [&] { return Ended(); });
}

void Process::CheckAlive() const {
  if (Ended()) throw std::runtime_error(name_ + " has ended");
}

void Process::Terminate() const {
  kill(pid_, SIGTERM);
  const Clock::time_point start = Clock::now();
  while (!Ended() && SecondsSince(start) < kFarewellSeconds) Sleep(0.002);
}

double Process::Bytes(const std::string& field) const {
  return NumberAfter(ReadFile("/proc/" + std::to_string(pid_) + "/status"), field + ":") * kKiB;
}

double Process::CpuSeconds() const {
  clockid_t clock{};
  timespec time{};
  errno = clock_getcpuclockid(pid_, &clock);
  Check(errno != 0 ? -1 : clock_gettime(clock, &time), "read a process's CPU time");
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

int Process::Descriptors() const {
  const std::filesystem::directory_iterator all("/proc/" + std::to_string(pid_) + "/fd");
  return static_cast<int>(std::distance(all, {}));
}

Crowd::Crowd(const Words& program, const std::string& address, int peers) {
  // One share at a time, each of which fits a listener's backlog.
  const int share = std::clamp(peers / 4, 1, 1250);
  for (int left = peers; left > 0; left -= share) {
    Process& client = processes_.emplace_back(program);
    client.Ask("connect " + address + " " + std::to_string(std::min(left, share)));
    client.Ask("send 1 64 64");
    Await("the clients' first messages", [&] { return client.Number("pending") == 0; });
  }
}

double Crowd::Ask(const std::string& question) {
  for (const Process& client : processes_) client.Tell(question);
  double sum = 0;
  for (Process& client : processes_) sum += std::stod(client.Read());
  return sum;
}

Words NeapPeer(const std::string& transport, const Words& settings) {
  Words command = Settings(transport, settings);
  command.insert(command.begin(), "neap_peer");
  return command;
}

void PrintHeading(const Words& cells) {
  PrintCells(cells);
  std::printf("|%s|\n", Join(Words(cells.size(), "---"), "|").c_str());
}

void PrintCells(const Words& cells) {
  std::printf("| %s |\n", Join(cells, " | ").c_str());
  std::fflush(stdout);
}

}  // namespace neap::bench
