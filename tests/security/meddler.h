// A relay on loopback between a test's own nodes. It records what passes, and lets the test change
// it. It has no thread: call Step() between polls.
#ifndef NEAP_TESTS_SECURITY_MEDDLER_H_
#define NEAP_TESTS_SECURITY_MEDDLER_H_

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <string>

namespace neap::testing {

class Meddler {
 public:
  enum Direction : uint8_t { kToListener, kToDialler };

  // `server` is an address on 127.0.0.1.
  explicit Meddler(const std::string& server);
  Meddler(const Meddler&) = delete;
  Meddler& operator=(const Meddler&) = delete;
  ~Meddler();

  const std::string& address() const { return address_; }
  void Step();
  void CutAll();
  // Makes a link of its own to the server, and sends that.
  void Replay(const std::string& bytes);

  // Each gets the bytes of every read, and may change them.
  std::array<std::function<void(std::string&)>, 2> tamper;
  std::array<std::string, 2> recorded;  // As they came.

 private:
  struct Pair {
    std::array<int, 2> from;  // The socket that each direction is read from, or -1.
    std::array<std::string, 2> unsent;
  };

  int DialServer() const;
  bool Forward(Pair& pair, Direction direction);

  const uint16_t server_port_;
  const int listener_;
  std::string address_;
  std::list<Pair> pairs_;
};

}  // namespace neap::testing

#endif  // NEAP_TESTS_SECURITY_MEDDLER_H_
