#include "tools/bench/contenders.h"

#include <sys/socket.h>
#include <unistd.h>
#include <zmq.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <memory>
#include <sstream>
#include <thread>
#include <utility>

namespace neap::bench {
namespace {

using std::to_string;

// A line of numbers between commas or spaces.
std::vector<double> Numbers(std::string line) {
  std::replace(line.begin(), line.end(), ',', ' ');
  std::istringstream words(line);
  std::vector<double> numbers;
  for (double number = 0; words >> number;) numbers.push_back(number);
  return numbers;
}

std::string ModeOf(const Load& load) {
  if (load.pattern == Pattern::kRead) return "read";
  if (load.pattern == Pattern::kWrite) return "write";
  return load.stream() ? "stream" : "latency";
}

Sample Perf(const std::string& address, const Words& settings, const Load& load, uint64_t count) {
  Words command = {"perf",
                   address,
                   "--json",
                   "--mode=" + ModeOf(load),
                   "--size=" + to_string(load.size),
                   "--count=" + to_string(count),
                   "--warmup=" + to_string(WarmUp(count))};
  if (load.spin()) command.emplace_back("--spin");
  if (load.borrow()) command.emplace_back("--borrow");
  if (load.urgent_pings) command.emplace_back("--urgent-pings");
  Process client(NeapCommand(command, Settings(load.transport, settings)), load.cores.client);
  const std::string json = client.Read("msgs_per_s");
  const auto field = [&](const std::string& name) { return NumberAfter(json, '"' + name + "\":"); };
  if (field("delivered") != static_cast<double>(count)) throw std::runtime_error("short: " + json);
  // Lets it say goodbye, or a server that lasts would wait for it to come back.
  client.AwaitEnd();
  if (load.urgent_pings) {
    return {.per_second = field("msgs_per_s"),
            .urgent_p50_us = field("urgent_p50_us"),
            .urgent_p99_us = field("urgent_p99_us")};
  }
  if (load.stream()) return {field("msgs_per_s")};
  return {field("msgs_per_s"), field("p50_us"), field("p99_us"), field("p999_us")};
}

Sample UcxPerftest(const std::string& api, bool tuned, const Load& load, uint64_t count) {
  Words command = UcxEnvironment(load, tuned);
  uint16_t port = 0;
  close(Listen(port));
  command = command + Words{"stdbuf", "-oL", "ucx_perftest", "-p", to_string(port)};
  Process server(command + Words{"-c", to_string(load.cores.server)}, load.cores.server);
  server.Read("Waiting for connection");

  command = command + Words{"127.0.0.1",
                            "-c",
                            to_string(load.cores.client),
                            "-f",
                            "-v",
                            "-t",
                            api + (load.stream() ? "_bw" : "_lat"),
                            "-s",
                            to_string(load.size),
                            "-n",
                            to_string(count),
                            "-w",
                            to_string(WarmUp(count))};
  if (!load.spin()) command = command + Words{"-I", "-E", "sleep"};
  Process client(command, load.cores.client);
  client.Read("iterations,50.0_percentile_lat,");
  const std::vector<double> columns = Numbers(client.Read(to_string(count) + ","));
  client.AwaitEnd();
  // In a ping-pong it counts both messages.
  return load.stream() ? Sample{columns.at(7)} : Sample{columns.at(7) / 2, columns.at(1)};
}

// One end of a connection, in a process that ends with the run. Each call moves one message.
struct Pipe {
  std::function<void(const char* data, size_t size)> send;
  std::function<void(size_t size)> receive;
};

// The server answers each message of a ping-pong, and the last one of a stream.
void ServeRun(const Pipe& pipe, const Load& load, uint64_t count) {
  const std::string payload(load.size, 'x');
  for (const uint64_t messages : {WarmUp(count), count}) {
    for (uint64_t i = 0; i < messages; ++i) {
      pipe.receive(load.size);
      if (!load.stream()) pipe.send(payload.data(), load.size);
    }
    if (load.stream()) pipe.send(payload.data(), 1);
  }
  pause();
}

void DriveRun(const Pipe& pipe, const Load& load, uint64_t count) {
  const std::string payload(load.size, 'x');
  std::vector<double> trips(load.stream() ? 1 : count + 1);
  double seconds = 0;
  for (const uint64_t messages : {WarmUp(count), count}) {
    const Clock::time_point start = Clock::now();
    Clock::time_point last = start;
    for (uint64_t i = 0; i < messages; ++i) {
      pipe.send(payload.data(), load.size);
      if (load.stream()) continue;
      pipe.receive(load.size);
      const Clock::time_point now = Clock::now();
      trips[i] = std::chrono::duration<double>(now - std::exchange(last, now)).count();
    }
    if (load.stream()) pipe.receive(1);
    seconds = SecondsSince(start);
  }
  std::sort(trips.begin(), trips.end());
  const auto half = [&](size_t per_mille) { return trips[trips.size() * per_mille / 1000] * 5e5; };
  std::printf("%f %f %f %f\n", static_cast<double>(count) / seconds, half(500), half(990),
              half(999));
  std::fflush(stdout);
  pause();
}

// `open` makes the server's end when given port 0, and announces the port; else the client's.
Sample RunPair(const std::function<Pipe(uint16_t port)>& open, const Load& load, uint64_t count) {
  Process server(
      "a server", [&] { ServeRun(open(0), load, count); }, load.cores.server);
  const auto port = static_cast<uint16_t>(std::stoi(server.Read()));
  Process client(
      "a client", [&] { DriveRun(open(port), load, count); }, load.cores.client);
  const std::vector<double> figures = Numbers(client.Read());
  return {figures.at(0), figures.at(1), figures.at(2), figures.at(3)};
}

void Announce(const std::string& port) {
  std::puts(port.c_str());
  std::fflush(stdout);
}

Pipe OpenSocket(uint16_t port, size_t capacity, bool spin) {
  const int listener = port == 0 ? Listen(port) : -1;
  if (listener >= 0) Announce(to_string(port));
  const int fd = listener >= 0 ? Accept(listener) : Dial(port);
  const int flags = spin ? MSG_DONTWAIT : 0;
  const auto moved = [](ssize_t size) -> size_t {
    if (size == 0) throw std::runtime_error("the other end has closed");
    return size < 0 && errno == EAGAIN ? 0 : Check(size, "use the socket");
  };
  return {[=](const char* data, size_t size) {
            for (size_t at = 0; at < size;) at += moved(send(fd, data + at, size - at, flags));
          },
          [=, buffer = std::string(capacity, 0)](size_t size) mutable {
            for (size_t at = 0; at < size;) at += moved(recv(fd, &buffer[at], size - at, flags));
          }};
}

// The I/O thread shares its process's core, so the caller blocks: spinning would starve it.
Pipe OpenZeroMq(uint16_t port, const Load& load) {
  void* socket = zmq_socket(zmq_ctx_new(), ZMQ_PAIR);
  const int queue = std::max(static_cast<int>(4 * kMiB / load.size), 16);  // As Neap's window.
  for (const int option : {ZMQ_SNDHWM, ZMQ_RCVHWM}) {
    Check(zmq_setsockopt(socket, option, &queue, sizeof queue), "set ZeroMQ's high-water mark");
  }
  if (port == 0) {
    std::array<char, 64> address{};
    size_t size = address.size();
    Check(zmq_bind(socket, "tcp://127.0.0.1:*"), "bind");
    Check(zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, address.data(), &size), "read the port");
    Announce(std::string(address.data()).substr(sizeof "tcp://127.0.0.1"));
  } else {
    Check(zmq_connect(socket, ("tcp://127.0.0.1:" + to_string(port)).c_str()), "connect");
  }
  const auto message = std::make_shared<zmq_msg_t>();
  zmq_msg_init(message.get());
  return {[socket, send = load.borrow() ? zmq_send_const : zmq_send](
              const char* data, size_t size) { Check(send(socket, data, size, 0), "send"); },
          [=](size_t) { Check(zmq_msg_recv(message.get(), socket, 0), "receive"); }};
}

Contender Socket(const std::string& name, bool may_spin) {
  return {name, [=](const Load& load, uint64_t count) {
            const bool spin = may_spin && load.spin();
            return RunPair([&](uint16_t port) { return OpenSocket(port, load.size, spin); }, load,
                           count);
          }};
}

Contender NeapVariant(const std::string& name, void (*change)(Load&)) {
  return {name, [neap = Neap(), change](Load load, uint64_t count) {
            change(load);
            return neap.run(load, count);
          }};
}

}  // namespace

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

Words UcxEnvironment(const Load& load, bool tuned) {
  Words command = {"env", "UCX_NET_DEVICES=lo",
                   load.transport == "shm" ? "UCX_TLS=sm" : "UCX_TLS=tcp"};
  if (!tuned) return command;
  return command + Words{"UCX_RNDV_THRESH=inf", "UCX_TCP_TX_SEG_SIZE=256K",
                         "UCX_TCP_RX_SEG_SIZE=256K", "UCX_WARN_UNUSED_ENV_VARS=n"};
}

Words SetOptions(Words settings) {
  for (std::string& setting : settings) setting.insert(0, "--set=");
  return settings;
}

Words NeapCommand(const Words& command, const Words& settings) {
  return Words{"neap"} + command + SetOptions(settings);
}

std::string AddressOf(Process& server) {
  const std::string line = server.Read("listening on ");
  return line.substr(line.rfind(' ') + 1);
}

Contender Neap(const std::string& name, const Words& settings) {
  return {name, [=](const Load& load, uint64_t count) {
            const Words serve = load.spin() ? Words{"serve", "--spin"} : Words{"serve"};
            Process server(NeapCommand(serve, Settings(load.transport, settings)),
                           load.cores.server);
            return Perf(AddressOf(server), settings, load, count);
          }};
}

Contender CopyingNeap() {
  return NeapVariant("Neap, copying", [](Load& load) { load.lend = false; });
}

Contender PingingNeap() {
  return NeapVariant("with pings", [](Load& load) { load.urgent_pings = true; });
}

Contender StreamingNeap() {
  return NeapVariant("stream", [](Load& load) { load.pattern = Pattern::kStream; });
}

Contender NeapBeside(const std::string& name, int idle_peers) {
  struct Scene {
    Scene(const Load& load, int peers)
        : server(NeapCommand({"serve"}, Settings(load.transport, {"memory.budget=1GiB"})),
                 load.cores.server),
          address(AddressOf(server)),
          crowd(NeapPeer(load.transport), address, peers) {}

    Process server;
    std::string address;
    Crowd crowd;
  };
  return {name,
          [idle_peers, scene = std::shared_ptr<Scene>()](const Load& load, uint64_t count) mutable {
            if (!scene) scene = std::make_shared<Scene>(load, idle_peers);
            const Sample sample = Perf(scene->address, {}, load, count);
            scene->crowd.Ask("pending");  // Throws if an idle peer has been lost.
            return sample;
          }};
}

Contender Ucx() { return {"UCX", std::bind_front(UcxPerftest, "ucp_am", false)}; }
Contender TunedUcx() { return {"tuned UCX", std::bind_front(UcxPerftest, "ucp_am", true)}; }
Contender TunedUcxTags() { return {"tuned UCX, tags", std::bind_front(UcxPerftest, "tag", true)}; }

Contender ZeroMq() {
  return {"ZeroMQ", [](const Load& load, uint64_t count) {
            return RunPair([&](uint16_t port) { return OpenZeroMq(port, load); }, load, count);
          }};
}

Contender BareSocket() { return Socket("bare socket", true); }
Contender BlockingSocket() { return Socket("bare blocking socket", false); }

Contender CacheLine() {
  return {"bare cache line", [](const Load& load, uint64_t count) {
            const double micros = CacheLineMicros(load.cores, count);
            return Sample{5e5 / micros, micros};
          }};
}

Contender Perftest(const std::string& program) {
  return {program, [=](const Load& load, uint64_t count) {
            const std::string size = to_string(load.size);
            Words command = {"stdbuf", "-oL", program,         "-R", "-F", "-s",
                             size,     "-n",  to_string(count)};
            if (load.stream()) command.emplace_back("--noPeak");
            // As many under way as Neap has. The default of 128 overruns soft-RoCE.
            if (load.large()) command.push_back("--tx-depth=" + to_string(16 * kMiB / load.size));
            Process server(command, load.cores.server);
            server.Read("Waiting for client");
            Sleep(0.3);  // It says so before it listens.
            Process client(command + Words{Host(load.transport)}, load.cores.client);
            client.Read("#bytes");
            const std::vector<double> columns = Numbers(client.Read(to_string(count)));
            client.AwaitEnd();
            // Its message rate has too few digits for large ones.
            if (load.large()) return Sample{columns.at(3) * kMiB / static_cast<double>(load.size)};
            if (load.stream()) return Sample{columns.at(4) * 1e6};
            return Sample{5e5 / columns.at(5), columns.at(4), columns.at(7), columns.at(8)};
          }};
}

double CacheLineMicros(Cores cores, uint64_t trips) {
  constexpr uint64_t kLap = 100;  // Trips between readings of the clock.
  std::vector<double> laps(trips / kLap + 1);
  // A line for each direction, as a transport has.
  alignas(128) std::atomic<uint64_t> ping = 0;
  alignas(128) std::atomic<uint64_t> pong = 0;
  std::thread echo([&, last = laps.size() * kLap] {
    Pin(cores.server);
    for (uint64_t trip = 1; trip <= last; ++trip) {
      while (ping.load(std::memory_order_acquire) != trip) continue;
      pong.store(trip, std::memory_order_release);
    }
  });
  std::thread([&] {
    Pin(cores.client);
    uint64_t trip = 0;
    for (double& lap : laps) {
      const Clock::time_point start = Clock::now();
      do {
        ping.store(++trip, std::memory_order_release);
        while (pong.load(std::memory_order_acquire) != trip) continue;
      } while (trip % kLap != 0);
      lap = SecondsSince(start);
    }
  }).join();
  echo.join();
  std::sort(laps.begin(), laps.end());
  return laps[laps.size() / 2] * 5e5 / kLap;
}

}  // namespace neap::bench
