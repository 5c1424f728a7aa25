// `neap info`: a running node's report, as it comes or as tables.
#include <unistd.h>

#include <cstdio>
#include <stdexcept>
#include <vector>

#include "tools/neap/cli.h"
#include "tools/neap/commands.h"
#include "tools/neap/port_zero.h"
#include "yaml-cpp/yaml.h"

namespace neap::cli {
namespace {

using Row = std::vector<std::string>;

std::string TextOf(const YAML::Node& node) {
  auto text = node.as<std::string>("");
  // It comes from another machine, and goes to a terminal.
  std::ranges::replace_if(
      text, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return text.empty() ? "-" : text;
}

std::string SizeText(const YAML::Node& node) {
  const auto bytes = node.as<uint64_t>();
  if (bytes < (10 << 10)) return std::to_string(bytes) + " B";
  return bytes < (10 << 20) ? std::to_string(bytes >> 10) + " KiB"
                            : std::to_string(bytes >> 20) + " MiB";
}

// A node of an earlier release lacks the field, and 0 means that nothing waits.
std::string WaitText(const YAML::Node& node) {
  const auto millis = node.as<uint64_t>(0);
  if (millis == 0) return "-";
  return millis < 10'000 ? std::to_string(millis) + " ms" : std::to_string(millis / 1000) + " s";
}

std::string CellText(const YAML::Node& item, const std::string& key) {
  const YAML::Node value = item[key];
  if (!value || (key == "peer_limit_bytes" && value.as<uint64_t>() == 0)) return "-";
  return key.ends_with("_bytes") ? SizeText(value) : TextOf(value);
}

// The first row is the heading.
void PrintTable(const std::vector<Row>& rows) {
  if (rows.size() == 1) return;
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t index = 0; index < row.size(); ++index) {
      widths[index] = std::max(widths[index], row[index].size());
    }
  }
  std::puts("");
  for (const Row& row : rows) {
    for (size_t index = 0; index + 1 < row.size(); ++index) {
      std::printf("%-*s  ", static_cast<int>(widths[index]), row[index].c_str());
    }
    std::puts(row.back().c_str());
  }
}

// A column for each key, headed by its name. Those of sizes end in "_bytes".
void PrintList(const YAML::Node& list, const Row& keys) {
  std::vector<Row> rows(1);
  for (const std::string& key : keys) rows[0].push_back(key.substr(0, key.rfind("_bytes")));
  for (const YAML::Node& item : list) {
    Row& row = rows.emplace_back();
    for (const std::string& key : keys) row.push_back(CellText(item, key));
  }
  PrintTable(rows);
}

void PrintFlows(const YAML::Node& peers) {
  std::vector<Row> rows = {{"from", "to", "bytes", "waited", "state"}};
  for (const YAML::Node& peer : peers) {
    for (const YAML::Node& flow : peer["flows"]) {
      const bool out = TextOf(flow["direction"]) == "out";
      const std::string here = "this node";
      const std::string there = "peer " + TextOf(peer["peer"]);
      std::string state = TextOf(flow["state"]);
      if (state != "moving") {
        state += " by that port, until " + (out ? there : here) + " releases messages";
      } else if (!peer["linked"].as<bool>()) {
        state = "waiting for a link";
      }
      rows.push_back({out ? here : there, (out ? there : here) + " port " + TextOf(flow["port"]),
                      SizeText(flow["bytes"]), WaitText(flow["held_ms"]), state});
    }
  }
  PrintTable(rows);
}

void PrintTables(const std::string& title, const YAML::Node& report) {
  std::printf("%s holds %s of %s. Sending has %s, links %s, and buffers %s.\n", title.c_str(),
              SizeText(report["memory_bytes"]).c_str(), SizeText(report["budget_bytes"]).c_str(),
              SizeText(report["sending_bytes"]).c_str(), SizeText(report["links_bytes"]).c_str(),
              SizeText(report["buffers_bytes"]).c_str());
  for (const auto& [key, what] : {std::pair("oldest_blocked_send_ms", "blocked send"),
                                  std::pair("oldest_held_flow_ms", "flow that it holds back")}) {
    if (const std::string wait = WaitText(report[key]); wait != "-") {
      std::printf("The oldest %s has waited %s.\n", what, wait.c_str());
    }
  }
  PrintList(report["pools"], {"pool", "in_use_bytes", "cached_bytes", "posted_bytes", "hot_bytes"});
  PrintList(report["ports"], {"port", "state", "held_bytes", "reserve_bytes", "limit_bytes",
                              "peer_limit_bytes", "waiting_flows"});
  PrintList(report["peers"], {"peer", "address", "pid", "name", "key", "transport", "linked",
                              "encrypted", "reconnects", "held_bytes", "blocked_sends", "asker"});
  PrintFlows(report["peers"]);
  for (const std::string kind : {"port", "peer"}) {
    const size_t others = report[kind + "_count"].as<size_t>() - report[kind + "s"].size();
    if (others != 0) std::printf("\n%zu more %ss hold no more than these.\n", others, kind.c_str());
  }
}

}  // namespace

int Info(const Profile& profile, const InfoOptions& options) {
  PortZero node(profile, options.address, /*max_answer=*/0);
  const bool repeats = options.watch_seconds > 0;
  bool answered = false;
  for (bool going = node.Connect(); going;
       going = repeats && node.Sleep(Seconds(options.watch_seconds))) {
    const std::optional<std::string> report = node.Ask(AsBytes(NEAP_INFO_HEADER), {});
    if (!report) break;
    if (report->empty()) {
      throw Error(NEAP_NOT_ALLOWED,
                  node.Describe() +
                      " gives no report; ask as its own user on its own machine, over "
                      "shm or tcp, or with a key that it lists in security.info_keys");
    }
    answered = true;
    if (options.json) {
      std::puts(report->c_str());
    } else {
      if (repeats) std::fputs(isatty(STDOUT_FILENO) != 0 ? "\033[H\033[J" : "\n", stdout);
      PrintTables(node.Describe(), YAML::Load(*report));  // JSON is YAML.
    }
    if (std::fflush(stdout) != 0) break;
  }
  node.Close();
  if (!answered) throw std::runtime_error("interrupted");
  return kExitSuccess;
}

}  // namespace neap::cli
