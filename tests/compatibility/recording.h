// Reads the files in testdata/.
//
// A line that starts with "=" names a scene. One with ">" holds bytes from the dialler and one with
// "<" from the listener, in hexadecimal, and indented lines continue it. "@" and an offset before
// the bytes say that they were stored in a link's shared file.
#ifndef NEAP_TESTS_COMPATIBILITY_RECORDING_H_
#define NEAP_TESTS_COMPATIBILITY_RECORDING_H_

#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"

namespace neap::testing {

struct Recorded {
  std::string scene;
  bool from_dialler;
  std::string bytes;
  std::optional<int> offset;
};

inline std::vector<Recorded> ReadRecording(const std::string& name) {
  std::vector<Recorded> all;
  std::ifstream file("tests/compatibility/testdata/" + name);
  std::string scene;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("= ")) scene = line.substr(2);
    if (line.starts_with("> ") || line.starts_with("< ")) all.push_back({scene, line[0] == '>'});
    if (line.find_first_of("<> ") != 0) continue;
    if (line.find('@') == 2) all.back().offset = std::stoi(line.substr(3), nullptr, 16);
    all.back().bytes += absl::HexStringToBytes(line.substr(line.rfind(' ') + 1));
  }
  return all;
}

}  // namespace neap::testing

#endif  // NEAP_TESTS_COMPATIBILITY_RECORDING_H_
