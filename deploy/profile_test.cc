#include "deploy/profile.h"

#include <filesystem>
#include <fstream>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "deploy/machine.h"
#include "deploy/reader.h"
#include "deploy/units.h"
#include "gtest/gtest.h"
#include "transports/kinds.h"

namespace neap::deploy {
namespace {

using core::kKiB;
using core::kMiB;
using core::kSecond;
using Lines = std::vector<std::string>;

// This binary is not the library, so the bundled plugins are not beside it.
absl::StatusOr<Settings> Load(const char* path, Lines settings = {}) {
  settings.insert(settings.begin(), "plugin_path=api/neap");
  return LoadProfile(path, settings);
}

std::string Save(const std::string& text) {
  std::string path = testing::TempDir() + "p.yaml";
  std::ofstream(path) << text;
  return path;
}

Settings Accept(const std::string& text, const Lines& settings = {}) {
  absl::StatusOr<Settings> result = Load(Save(text).c_str(), settings);
  EXPECT_TRUE(result.ok()) << text << "\n" << result.status();
  return result.value_or(Settings());
}

// Each of `expected` is a whole line of the error, in which "..." stands for any text.
void ExpectLines(const absl::Status& status, const Lines& expected) {
  EXPECT_EQ(core::CodeOf(status), NEAP_BAD_PROFILE) << expected.front();
  const Lines lines = absl::StrSplit(status.message(), '\n');
  ASSERT_EQ(lines.size(), expected.size()) << status.message();
  for (size_t i = 0; i < lines.size(); ++i) {
    std::string rest = lines[i];
    if (rest.starts_with(testing::TempDir())) rest.erase(0, testing::TempDir().size());
    const Lines parts = absl::StrSplit(expected[i], "...");
    bool matches = rest.starts_with(parts.front()) && rest.ends_with(parts.back());
    for (const std::string& part : parts) matches &= rest.find(part) != std::string::npos;
    EXPECT_TRUE(matches) << "     got: " << rest << "\nexpected: " << expected[i];
  }
}

void ExpectRefused(const std::string& text, const Lines& expected, const Lines& settings = {}) {
  ExpectLines(Load(Save(text).c_str(), settings).status(), expected);
}

auto Fields(const core::Config& c) {
  return std::tuple(c.name, c.cluster, c.budget, c.max_message_size, c.flow_window, c.peer_window,
                    c.max_flows, c.connect_timeout, c.link_timeout, c.peer_timeout, c.idle_probe,
                    c.path_timeout, c.failback_time, c.advertise, c.checksums, c.ports);
}

TEST(Units, ReadsWhatPeopleWrite) {
  const auto expect = [](Quantity quantity, uint64_t value, const Lines& spellings) {
    for (const std::string& text : spellings) {
      EXPECT_EQ(ParseQuantity(quantity, text).value_or(value + 1), value) << text;
    }
    EXPECT_EQ(FormatQuantity(quantity, value), spellings.front());
  };
  expect(Quantity::kBytes, 256 * kMiB,
         {"256MiB", "256 MiB", "256Mi", "256mib", "256M", "0.25GiB", ".25G", "268435456",
          "268_435_456", "0x10000000", "268435456.0", "+256MIB", " 256\u00a0MiB "});
  expect(Quantity::kBytes, 256'000'000, {"256MB", "256 MB", "256mb", "2.56e8", "2.56E+08"});
  expect(Quantity::kBytes, 1536 * kMiB, {"1536MiB", "1.5GiB"});
  expect(Quantity::kBytes, 107'374'182, {"107374182B", "0.1GiB"});
  expect(Quantity::kBytes, UINT64_MAX, {"18446744073709551615B"});
  expect(Quantity::kNanoseconds, kSecond.count() / 2, {"500ms", "500MS", "0.5 s", "500000\u00b5s"});
  expect(Quantity::kNanoseconds, 90 * kSecond.count(),
         {"90s", "1m30s", "1 min 30 sec", "1.5 minutes"});
  expect(Quantity::kNanoseconds, 0, {"0s", "0"});
  expect(Quantity::kCount, 1000, {"1000", "1_000", "1e3", "1000.0"});
  expect(Quantity::kFlag, 1, {"true", "True", "YES", "on"});
  expect(Quantity::kFlag, 0, {"false", "No", "OFF"});
}

TEST(Units, RefusesWhatIsWrongOrAmbiguous) {
  const auto expect = [](Quantity quantity, const std::string& cause, const Lines& spellings) {
    for (const std::string& text : spellings) {
      const std::string error(ParseQuantity(quantity, text).status().message());
      EXPECT_NE(error.find(cause), std::string::npos) << text << ": " << error;
    }
  };
  expect(Quantity::kBytes, "too large",
         {"18446744073709551616", "16777216TiB", "1e30", "0x10000000000000000",
          "340282366920938463463374607431768211457"});
  expect(Quantity::kBytes, "unknown unit", {"5 parsecs", "5s", "5Mbit", "50%"});
  expect(Quantity::kBytes, "comma", {"1,5GiB", "1,024"});
  expect(Quantity::kBytes, "negative", {"-1"});
  expect(Quantity::kBytes, "whole", {"1.5"});
  expect(Quantity::kBytes, "not one number", {"1 024", "1MiB2"});
  expect(Quantity::kCount, "octal", {"010"});
  expect(Quantity::kCount, "not a number", {"many", ".", ".inf", "4k", "0x", "1e"});
  expect(Quantity::kNanoseconds, "no unit", {"5", "1m30"});
  expect(Quantity::kNanoseconds, "too large", {"5000000h5000000h"});
  expect(Quantity::kFlag, "neither", {"maybe", "2"});
}

TEST(Profile, TheDefaultsAreTheCoresAndStayOnLoopback) {
  const Settings settings = Load(nullptr).value();
  EXPECT_EQ(Fields(settings.core), Fields(core::Config()));
  ASSERT_EQ(settings.listen.size(), 1U);
  EXPECT_EQ(settings.listen[0].ToString(), "127.0.0.1:18700");
  using transports::kShm, transports::kTcp, transports::kVerbs;
  EXPECT_EQ(settings.transports, std::vector({kShm, kVerbs, kTcp}));
  EXPECT_EQ(settings.shm, transports::ShmOptions());
  EXPECT_EQ(settings.verbs, transports::VerbsOptions());
  EXPECT_FALSE(settings.metrics_listen);
  EXPECT_NE(settings.pools, nullptr);
  EXPECT_EQ(Accept(settings.yaml).yaml, settings.yaml);
}

TEST(Profile, KeysAreReadAsSavedAndNeverShown) {
  const std::string secret = "a key with spaces, of over 32 characters";
  const auto key_file = [](const std::string& name, const std::string& text) {
    std::ofstream(testing::TempDir() + name) << text;
    return name;
  };
  const std::string good = key_file("cluster.2026.key", "\xef\xbb\xbf" + secret + " \r\n\r\n");
  const Settings settings = Accept("listen: 192.0.2.1:1\nsecurity: {key_file: " + good + "}");
  ASSERT_EQ(settings.core.keys.size(), 1);
  EXPECT_EQ(settings.core.keys[0].name, "cluster");
  EXPECT_EQ(settings.core.keys[0].secret, secret);
  EXPECT_EQ(settings.yaml.find("spaces"), std::string::npos);
  EXPECT_EQ(Accept(settings.yaml).core.keys.at(0).secret, secret);

  const std::vector<std::pair<std::string, std::string>> cases = {
      {"absent.key", "cannot be read"},
      {".", "cannot be read"},
      {key_file("short.key", "with spaces"), "fewer than 32"},
      {key_file("lines.key", secret + "\n" + secret), "not one line"},
      {key_file("long.key", std::string(5000, 'k')), "not one line"},
      {key_file("twin.key", secret), "are the same"},
  };
  for (const auto& [file, cause] : cases) {
    const absl::Status status =
        Load(Save("security:\n  key_file: [cluster.2026.key, " + file + "]").c_str()).status();
    ExpectLines(status, {"p.yaml:2: security.key_file: ..." + cause + "..."});
    EXPECT_EQ(status.message().find("spaces"), std::string::npos);
  }
}

TEST(Profile, InfoKeysAreNamedByTheirFiles) {
  std::ofstream(testing::TempDir() + "admin.2026.key") << std::string(32, 'k');
  EXPECT_EQ(Accept("security: {key_file: admin.2026.key, info_keys: admin}").core.info_keys,
            Lines{"admin"});
  ExpectRefused("security: {key_file: admin.2026.key, info_keys: root}",
                {"p.yaml:1: security.info_keys: there is no key \"root\"..."});
  ExpectRefused("security: {key_file: absent.key, info_keys: absent}",
                {"p.yaml:1: security.key_file: ...cannot be read..."});
}

TEST(Profile, OneExtendsAnother) {
  std::filesystem::create_directory(testing::TempDir() + "base");
  const auto save_base = [](const std::string& text) {
    std::ofstream(testing::TempDir() + "base/b.yaml") << text;
  };
  save_base(R"(name: base
transports: [shm, tcp]
plugin_path: here
timeouts: {link: 2s, peer: 3s}
memory: {budget: 1GiB}
ring: {plugin: nsge, fragment_size: 8KiB}
allocators: {pages: {unit_size: 64KiB}}
)");
  const std::string top = R"(extends: base/b.yaml
transports: tcp
timeouts: {peer: 4s}
memory:
ring: {plugin: contiguous}
allocators: {pages: {shrink: off}}
)";
  EXPECT_EQ(Accept(top).yaml, Accept(R"(name: base
transports: tcp
timeouts: {link: 2s, peer: 4s}
memory: {budget: 1GiB}
ring: {plugin: contiguous}
allocators: {pages: {unit_size: 64KiB, shrink: off}}
)")
                                  .yaml);

  save_base("security: {key_file: absent.key}\nnmae: n");
  ExpectLines(Load(Save("extends: base/b.yaml\nclustre: c").c_str()).status(),
              {"base/b.yaml:1: security.key_file: .../base/absent.key cannot be read...",
               "base/b.yaml:2: nmae: unknown key...", "p.yaml:2: clustre: unknown key..."});
  save_base("\nextends: ../p.yaml");
  ExpectLines(Load(Save("extends: base/b.yaml").c_str()).status(),
              {"base/b.yaml:2: extends: ...cycle..."});
  ExpectLines(Load(Save("extends: b.yaml").c_str()).status(),
              {"p.yaml:1: extends: there is no file..."});
  ExpectLines(Load(Save("extends: [a, b]").c_str()).status(), {"p.yaml:1: extends: expected..."});
  ExpectLines(Load(Save("extend: a").c_str()).status(), {R"(p.yaml:1: ...mean "extends"?)"});
  ExpectRefused("memory: {extends: a}",
                {"p.yaml:1: memory.extends: ...only at the top level of a file",
                 "--set extends: ...only at the top level of a file"},
                {"extends=a"});
}

TEST(Profile, OptionsForTheDefaultPluginGoOnlyIfAnotherIsNamed) {
  std::ofstream(testing::TempDir() + "tuned.yaml")
      << "ring: {fragment_size: 8KiB}\nallocators: {pages: {unit_size: 64KiB}}";
  const std::string plugins = "ring: {plugin: contiguous}\nallocators: {pages: {plugin: hns-dca";
  EXPECT_EQ(Accept("extends: tuned.yaml\n" + plugins + "}}").yaml,
            Accept(plugins + ", unit_size: 64KiB}}").yaml);
}

TEST(Profile, AReloadNamesEveryKeyThatNeedsARestart) {
  const Settings running = Accept("version: 1");
  EXPECT_TRUE(CheckReload(running, Accept(R"(memory: {budget: 1GiB}
limits: {message_size: 1MiB}
timeouts: {peer: 1m}
security: {allow_anyone: true}
allocators: {pages: {idle_time: 1s, min_size: 1MiB}, chunks: {shrink: off}, records: {hysteresis: 0}}
)"))
                  .ok());
  const absl::Status status = CheckReload(running, Accept(R"(name: n
transports: [tcp, verbs, shm]
allocators: {pages: {unit_size: 64KiB}}
verbs: {min_receives: 5}
)"));
  EXPECT_EQ(core::CodeOf(status), NEAP_NEEDS_RESTART);
  EXPECT_NE(
      status.message().find("allocators.pages.unit_size, name, transports, verbs.min_receives;"),
      std::string::npos)
      << status;
}

TEST(Profile, ListeningBeyondLoopbackTakesAKeyOrAnOutrightWish) {
  for (const char* listen : {"0.0.0.0:1", "[127.0.0.1:1, 192.0.2.1:1]", "'[::]:1'"}) {
    const std::string text = std::string("name: n\nlisten: ") + listen;
    ExpectLines(Load(Save(text).c_str()).status(),
                {"p.yaml:2: listen: ...security.key_file...security.allow_anyone..."});
    Accept(text, {"security.allow_anyone=true"});
  }
}

TEST(Profile, EveryKeyTakesEffectAndSurvivesPrinting) {
  const Settings first = Accept(R"(
name: "null"
cluster: "a: #b"
listen: [127.0.0.2:1, "[::1]:2"]
advertise: 127.0.0.4:3
transports: [tcp, verbs]
checksums: false
memory: {budget: 1GiB}
limits: {message_size: 1MiB, flow_window: 2MiB, peer_window: 3MiB, flows_per_peer: 4}
timeouts: {connect: 5s, link: 6s, peer: 7s, idle_probe: 8s, path: 9s, failback: 10s}
allocators: {pages: {unit_size: 64KiB, shrink: off}}
ring: {plugin: contiguous}
shm: {ring_size: 2MiB, allowed_users: [1000, 65534]}
verbs: {min_receives: 10, max_receives: 11, sends_in_flight: 12, ack_timeout: 1s, traffic_class: 13}
metrics: {listen: 127.0.0.3:9}
)");
  for (const Settings& settings : {first, Accept(first.yaml)}) {
    EXPECT_EQ(Fields(settings.core),
              Fields({"null",       "a: #b",     {core::Address::Parse("127.0.0.4:3").value()},
                      {},           {},          core::Encryption::kOff,
                      {},           1024 * kMiB, kMiB,
                      2 * kMiB,     3 * kMiB,    4,
                      {},           5 * kSecond, 6 * kSecond,
                      7 * kSecond,  8 * kSecond, 9 * kSecond,
                      10 * kSecond, false}));
    EXPECT_EQ(settings.listen.at(1).ToString(), "[::1]:2");
    using transports::kTcp, transports::kVerbs;
    EXPECT_EQ(settings.transports, std::vector({kTcp, kVerbs}));
    EXPECT_EQ(settings.shm, (transports::ShmOptions{2 * core::kMiB, {1000, 65534}}));
    EXPECT_EQ(settings.verbs, (transports::VerbsOptions{10, 11, 12, kSecond, 13}));
    EXPECT_EQ(settings.metrics_listen.value().ToString(), "127.0.0.3:9");
    EXPECT_EQ(settings.yaml, first.yaml);
  }
  for (const char* part : {"unit_size: 64KiB", "shrink: false", "plugin: contiguous"}) {
    EXPECT_NE(first.yaml.find(part), std::string::npos) << part;
  }
}

TEST(Profile, AFileAsPeopleSaveItEqualsACleanOne) {
  const std::string clean = "transports: [tcp]\nlimits:\n  flows_per_peer: 8\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : clean) utf16 += {c, '\0'};
  const std::string expected = Accept(clean).yaml;
  EXPECT_NE(expected, Accept("{}").yaml);
  for (const std::string& text : Lines{
           "\xef\xbb\xbf" + clean,
           utf16,
           "transports:\u00a0[tcp]\nlimits:\n\u00a0\u00a0flows_per_peer:\u00a08",
           "%YAML 1.2\n---\n" + clean + "...\n",
           "---\n" + clean + "---\n",
           "transports: [tcp]\r\nlimits:\r\n  flows_per_peer: 8\r\n",
           "# old Mac\rtransports: [tcp]\rlimits:\r  flows_per_peer: 8",
           "transports:\t[tcp]\t# why\n\t\nlimits:\t\n\t# note\n  flows_per_peer: '8' \nring:",
           R"({"transports": ["TCP"], "limits": {"flows_per_peer": "8"}})",
           "transports: Tcp\nlimits: {flows_per_peer: !!int 8}\nring: {plugin: NSGE}",
           "x-n: &n 8\ntransports:\n- tcp\nlimits: {flows_per_peer: *n}",
           "x-a: &a {flows_per_peer: 9}\ntransports: tcp\nlimits: {<<: *a, flows_per_peer: 8}",
           "x-a: &a {flows_per_peer: 8}\ntransports: tcp\nlimits: {<<: [*a, {flows_per_peer: 9}]}",
       }) {
    EXPECT_EQ(Accept(text).yaml, expected) << text;
  }
}

TEST(Profile, ReportsEveryErrorInTheOrderOfTheFile) {
  ExpectRefused(R"(timeouts:
  link: 20s
  connect: 5
memroy:
  budget: 1GiB
budget: 1GiB
limits:
  message_size: 2GiB
  message_size: 1MiB
  flow_window:
  zebra: 1
transports: [tcp, udp, TCP]
listen: localhost:1
ring: nsge
version: 2
memory.budget: 1GiB
name: [a]
)",
                {
                    "p.yaml:2: timeouts.link: timeouts.link (20s) is above timeouts.peer (15s)...",
                    "p.yaml:3: timeouts.connect: \"5\" has no unit; write a duration such as...",
                    "p.yaml:4: memroy: unknown key; did you mean \"memory\"?",
                    "p.yaml:6: budget: unknown key; did you mean \"memory.budget\"?",
                    "p.yaml:8: limits.message_size: \"2GiB\" is out of range; use 1KiB to 1GiB",
                    "p.yaml:9: limits.message_size: duplicate key, first set on line 8...",
                    "p.yaml:10: limits.flow_window: has no value...",
                    "p.yaml:11: limits.zebra: unknown key; the keys here are message_size, ...",
                    "p.yaml:12: transports: \"udp\" is not one of [shm, verbs, tcp]...",
                    "p.yaml:12: transports: \"tcp\" is listed twice...",
                    "p.yaml:13: listen: \"localhost:1\" is not an address...",
                    "p.yaml:14: ring: expected keys such as \"plugin: ...",
                    "p.yaml:15: version: \"2\" is out of range; use 1",
                    "p.yaml:16: memory.budget: unknown key; in a file, nest keys...",
                    "p.yaml:17: name: expected a plain value...",
                    "--set checksums: \"perhaps\" is neither true nor false...",
                },
                {"checksums=perhaps"});
}

TEST(Profile, RefusesBrokenYaml) {
  ExpectRefused("memory:\n\tbudget: 1GiB\nlimits:\n  \tflow_window: 1MiB",
                {"p.yaml:2: budget: a tab indents...", "p.yaml:4: flow_window: a tab indents..."});
  ExpectRefused("name: a\nmemory: {budget: 1GiB\n", {"p.yaml:...not valid YAML..."});
  ExpectRefused("name: a\ncluster: \"b\nchecksums: off\n", {"p.yaml:...close the quote..."});
  ExpectRefused("name: a\nlisten: [::1]:5\n", {"p.yaml:2: ...quote..."});
  ExpectRefused("name: *nowhere", {"p.yaml:1: name: not valid YAML...anchor..."});
  ExpectRefused("name: !ref HOST", {"p.yaml:1: name: the tag \"!ref\" means nothing here..."});
  ExpectRefused("name: a\n---\nname: b", {"p.yaml:3: a second YAML document..."});
  ExpectRefused("name: a\nmemory: &m\n  <<: *m", {"p.yaml:3: memory.<<: ...cycle..."});
  ExpectRefused("memory: {<<: 5}", {"p.yaml:1: memory.<<: only maps can be merged..."});
  ExpectRefused("name: " + std::string(100'000, '['), {"p.yaml:...nested too deeply..."});
  ExpectRefused(", name: a", {"p.yaml:1: ...not valid YAML..."});
  ExpectRefused("just words", {"p.yaml:1: this is not a profile..."});
  ExpectRefused("```yaml\nname: a\n```", {"p.yaml:1: ...remove the Markdown fences"});
  ExpectRefused({"a: 1\n\0\0", 7}, {"p.yaml:2: this is not text..."});

  std::string bomb = "x-0: &a0 [x, x]\n";
  for (int i = 1; i < 10; ++i) {
    const Lines aliases(10, "*a" + std::to_string(i - 1));
    bomb += absl::StrCat("x-", i, ": &a", i, " [", absl::StrJoin(aliases, ","), "]\n");
  }
  ExpectRefused(bomb, {"p.yaml:...with its aliases expanded, this is too large..."});
}

TEST(Profile, RefusesWhatIsNoFile) {
  ExpectRefused("", {"p.yaml:1: the profile is empty..."});
  ExpectRefused("# only this\n", {"p.yaml:1: the profile is empty..."});
  ExpectLines(Load("absent.yaml").status(), {"absent.yaml: cannot read...No such file..."});
  ExpectLines(Load("deploy").status(), {"deploy: cannot read...Is a directory..."});
  ExpectLines(Load("/dev/zero").status(), {"/dev/zero: over 1MiB..."});
}

TEST(Profile, PluginsJudgeTheirOwnOptions) {
  ExpectRefused("name: a\nring: {plugin: absent}", {"p.yaml:2: ring.plugin: ...no absent.so..."});
  ExpectRefused("ring: {plugin: hns-dca}", {"p.yaml:1: ring.plugin: ...role..."});
  ExpectRefused("allocators:\n  pages:\n    unit_size: 1B\n    unitsize: 4KiB",
                {"p.yaml:3: allocators.pages.unit_size: \"1B\" is out of range...",
                 "p.yaml:4: allocators.pages.unitsize: unknown key; did you mean \"unit_size\"?"});
  ExpectRefused("allocators:\n  pages:\n    unit_size: 5000",
                {"p.yaml:3: allocators.pages.unit_size: ...multiple of the page size..."});
  ExpectRefused("allocators:\n  pages: {min_size: 8MiB, max_size: 4MiB}",
                {"p.yaml:2: allocators.pages.m..._size..."});
}

TEST(Profile, ThePluginPathStartsAtTheFile) {
  const std::string directory = testing::TempDir() + "lib";
  std::filesystem::create_directory_symlink(std::filesystem::absolute("api/neap"), directory);
  const absl::StatusOr<Settings> settings = LoadProfile(Save("plugin_path: lib").c_str(), {});
  ASSERT_TRUE(settings.ok()) << settings.status();
  EXPECT_NE(settings->yaml.find("plugin_path: [" + directory + "]"), std::string::npos);
}

TEST(Profile, TheBudgetHasToCoverTheReserves) {
  ExpectRefused("nmae: a\nmemory:\n  budget: 8MiB",
                {"p.yaml:1: nmae: ...", "p.yaml:3: memory.budget: ..."});
  ExpectRefused("limits:\n  message_size: 1GiB", {"p.yaml:2: memory.budget: ..."});
  ExpectRefused("{}", {"--set memory.budget: ..."}, {"memory.budget=0"});
  ExpectRefused("memory: {budget: 512}", {"p.yaml:1: memory.budget: a budget of 512 bytes ..."});
  EXPECT_EQ(Accept("memory: {budget: 64MiB}").core.budget, 64 * kMiB);
}

TEST(Profile, TheBudgetHasToHaveRoomForARegionOfChunks) {
  ExpectRefused("allocators: {chunks: {region_size: 256MiB}}",
                {"p.yaml:1: memory.budget: a budget of 262144 KiB has no room for a region..."});
  Accept("allocators: {chunks: {region_size: 128MiB}}");
}

TEST(Profile, SaysWhatRdmaIsCalled) {
  ExpectRefused("transports: [RDMA, tcp]", {"p.yaml:1: transports: \"RDMA\" is called verbs..."});
}

TEST(Profile, AnEmptyValueTakesAnAddressAway) {
  const std::string text = "metrics: {listen: 127.0.0.1:1}";
  EXPECT_TRUE(Accept(text).metrics_listen);
  EXPECT_FALSE(Accept(text, {"metrics.listen=\"\""}).metrics_listen);
}

TEST(Profile, SettingsReplaceValuesInOrder) {
  const Settings settings =
      Accept("memory: {budget: nonsense}\nlimits: {flows_per_peer: 8}\nmetrics: {listen: x}",
             {"memory.budget=1GiB", "memory.budget=2GiB", "limits={message_size: 1MiB}",
              "listen=[::1]:0", "name=a=b", "metrics.listen="});
  EXPECT_EQ(settings.core.budget, 2048 * kMiB);
  EXPECT_EQ(settings.core.max_flows, core::Config().max_flows);
  EXPECT_EQ(settings.listen.at(0).ToString(), "[::1]:0");
  EXPECT_EQ(settings.core.name, "a=b");
  EXPECT_FALSE(settings.metrics_listen);

  const auto expect = [](const std::string& setting, const std::string& error) {
    ExpectRefused("name: a", {error}, {setting});
  };
  expect("memory.budget", "--set memory.budget: write KEY=VALUE...");
  expect("=1", "--set \"=1\": write KEY=VALUE...");
  expect("memory..budget=1", "--set memory..budget: write KEY=VALUE...");
  expect("memory.budgit=1", "--set memory.budgit: unknown key; did you mean \"budget\"?");
  expect("limits={flows_per_peer: 0}", "--set limits: limits.flows_per_peer: \"0\" is out of...");
  expect("name.first=b", "--set name.first: the key above it already holds a value...");
  expect("transports=[tcp", "--set transports: not valid YAML...");
  expect("transports=[]", "--set transports: is empty...");
  expect("name=" + std::string(64, 'n'), "--set name: ...at most 63 printable...");
}

TEST(Profile, TheBudgetMayBeAShareOfWhatTheProcessMayUse) {
  const size_t whole = ReadMemoryLimit().bytes / kKiB;
  for (const std::string quarter : {"25%", "25 %", "'25.0%'", "+25%", "2.5e1%", "25\u00a0%"}) {
    EXPECT_EQ(Accept("memory:\n  budget: " + quarter).core.budget, whole / 4 * kKiB) << quarter;
  }
  EXPECT_EQ(Accept("memory: {budget: 12.5%}").core.budget, whole / 8 * kKiB);
  const Settings all = Accept("name: a", {"memory.budget=100%"});
  EXPECT_EQ(all.core.budget, whole * kKiB);
  EXPECT_EQ(ParseShare("1%", 1000 * kMiB).value(), 10 * kMiB);
  for (const std::string bad : {"0%", "101%", "-5%", "25%%", "'%25'", "25MiB%", "12,5%", "x%"}) {
    ExpectRefused("name: a", {"--set memory.budget: ...is not a share...such as 25%"},
                  {"memory.budget=" + bad});
  }
  ExpectRefused("name: a", {"--set memory.budget: ...does not cover the reserves..."},
                {"memory.budget=0.0001%"});
  ExpectRefused("name: a", {"--set limits.flow_window: ...has an unknown unit..."},
                {"limits.flow_window=1%"});
}

TEST(Profile, TheShippedOnesLoadAndStayOnLoopback) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator("deploy/profiles")) {
    const absl::StatusOr<Settings> settings = Load(file.path().c_str());
    ASSERT_TRUE(settings.ok()) << settings.status();
    for (const core::Address& address : settings->listen) EXPECT_TRUE(address.is_loopback());
    EXPECT_TRUE(settings->metrics_listen.value_or(settings->listen[0]).is_loopback());
    ++count;
  }
  EXPECT_EQ(count, 5);
}

TEST(Profile, TheStorageOneFailsOverWellWithinASecond) {
  const absl::StatusOr<Settings> settings = Load("deploy/profiles/storage-server.yaml");
  ASSERT_TRUE(settings.ok()) << settings.status();
  // core/session/failover_test.cc shows that delivery resumes after 9/8 of it.
  EXPECT_LT(settings->core.path_timeout * 9 / 8, core::kSecond / 2);
}

TEST(Profile, OnlyAFewAddressesThatCanBeDialledAreAdvertised) {
  ExpectRefused("advertise:\n- 0.0.0.0:1\n- 192.0.2.1:0\n- '[::]:0'",
                {"p.yaml:2: advertise: ...wildcard...", "p.yaml:4: advertise: ...wildcard..."});
  std::string text = "advertise:";
  for (size_t port = 1; port <= core::kMaxAdvertised; ++port) {
    absl::StrAppend(&text, "\n- 192.0.2.1:", port);
  }
  EXPECT_EQ(Accept(text).core.advertise.size(), core::kMaxAdvertised);
  ExpectRefused(text + "\n- 192.0.2.2:1",
                {"p.yaml:10: advertise: has 9 addresses; list at most 8"});
}

using Ports = std::map<uint16_t, core::PortLimits>;

TEST(Profile, PortsHaveLimitsByNumberThatSurviveTheDump) {
  const Settings settings = Accept(
      "ports:\n  65535: {peer_limit: 1 MiB}\n  \"4000\":\n    queue_limit: 8MiB\n"
      "    peer_limit: 2M\n  0x10:\n",
      {"ports.4000.queue_limit=64MiB", "ports.1.queue_limit=3MiB"});
  EXPECT_EQ(
      settings.core.ports,
      (Ports{{1, {3 * kMiB, 0}}, {16, {}}, {4000, {64 * kMiB, 2 * kMiB}}, {65535, {0, kMiB}}}));
  const Settings again = Accept(settings.yaml);
  EXPECT_EQ(again.core.ports, settings.core.ports);
  EXPECT_EQ(again.yaml, settings.yaml);

  const Settings plain = Accept("version: 1");
  EXPECT_TRUE(CheckReload(plain, settings).ok());
  EXPECT_TRUE(CheckReload(settings, plain).ok());
}

TEST(Profile, APortsLimitsMergeWithThoseOfABase) {
  std::ofstream(testing::TempDir() + "ports.yaml")
      << "ports: {1: {queue_limit: 1MiB, peer_limit: 1MiB}, 2: {queue_limit: 2MiB}}";
  EXPECT_EQ(Accept("extends: ports.yaml\nports: {1: {peer_limit: \"\"}, 2: {peer_limit: 1MiB}}")
                .core.ports,
            (Ports{{1, {kMiB, 0}}, {2, {2 * kMiB, kMiB}}}));
}

TEST(Profile, AWrongPortOrLimitIsExplained) {
  ExpectRefused(
      "ports:\n  0: {}\n  65536: {}\n  queue_limit: 1MiB\n  16: {peer_limit: 0}\n  0x10: {}\n"
      "  17: 64MiB\n  18: {queue_limt: 1MiB}\n  04000: {}",
      {R"(p.yaml:2: ports.0: "0" is not a port's number; ...1 to 65535...)",
       R"(p.yaml:3: ports.65536: "65536" is not a port's number; ...)",
       R"(p.yaml:4: ports.queue_limit: ...as in "4000: {queue_limit: 64MiB}")",
       R"(p.yaml:5: ports.16.peer_limit: "0" is out of range; use 1KiB to 64TiB)",
       R"(p.yaml:6: ports.0x10: is the same port as "16"; keep only one)",
       R"(p.yaml:7: ports.17: expected keys such as "queue_limit: ...but found "64MiB")",
       R"(p.yaml:8: ports.18.queue_limt: unknown key; did you mean "queue_limit"?)",
       R"(p.yaml:9: ports.04000: "04000" is not a port's number; ...)"});
  ExpectRefused("ports: [4000]", {R"(p.yaml:1: ports: expected keys such as "4000: ...a list)"});
}

TEST(Profile, TheManualListsExactlyTheSchemasKeys) {
  std::string table;
  for (const auto& [name, key] : ListKeys()) {
    if (key->type() == schema::Key::SECTION || key->type() == schema::Key::PORTS) continue;
    std::string value = absl::StrJoin(key->default_(), ", ");
    if (key->default__size() > 1) value = absl::StrCat("[", value, "]");
    std::string range = key->min().empty() ? "up" : key->min();
    range = key->max().empty() ? "" : absl::StrCat(range, " to ", key->max());
    if (key->min() == key->max()) range = key->min();
    if (key->type() == schema::Key::NAME) range += " characters";
    if (!key->at_least().empty()) range += ", and at least `" + key->at_least() + "`";
    absl::StrAppend(&table, "| `", name, key->type() == schema::Key::PLUGIN ? ".plugin" : "",
                    "` | ", value.empty() ? "none" : "`" + value + "`", " | ", range, " | ",
                    key->help(), " |\n");
  }
  std::ifstream manual("docs/profiles.md");
  std::string listed;
  for (std::string line; std::getline(manual, line);) {
    if (line.starts_with("| `")) listed += line + "\n";
  }
  EXPECT_TRUE(listed == table) << "The table in docs/profiles.md should be:\n" << table;
}

TEST(Environment, FillsInOnlyWhatIsTagged) {
  setenv("NEAP_POD", "web-0", 1);
  setenv("NEAP_POD_IP", "::1", 1);
  setenv("NEAP_YAML", "[a, ${NEAP_POD}]: #", 1);
  const Settings settings = Accept(
      "name: !env ${NEAP_POD}.${NEAP_POD}\n"
      "cluster: ${NEAP_POD}\n"
      "listen: [!env '[${NEAP_POD_IP}]:7']\n");
  EXPECT_EQ(settings.core.name, "web-0.web-0");
  EXPECT_EQ(settings.core.cluster, "${NEAP_POD}");
  EXPECT_EQ(settings.listen, std::vector{core::Address::Parse("[::1]:7").value()});
  EXPECT_EQ(Accept("version: 1", {"name=!env ${NEAP_YAML}"}).core.name, "[a, ${NEAP_POD}]: #");
}

TEST(Environment, MistakesAreRefusedWithTheirFix) {
  ExpectRefused("name: !env ${NEAP_UNSET}\nlisten: !env ${NEAP_UNSET_TOO}:7",
                {"p.yaml:1: name: the environment variable \"NEAP_UNSET\" is not set...",
                 "p.yaml:2: listen: the environment variable \"NEAP_UNSET_TOO\" is not set..."});
  setenv("NEAP_EMPTY", "", 1);
  ExpectRefused("listen: !env ${NEAP_EMPTY}:7",
                {"p.yaml:1: listen: ...\"NEAP_EMPTY\" is empty..."});
  ExpectRefused("version: 1", {"--set listen: ...names no interface..."},
                {"listen=[fe80::1%absent0]:7"});
  ExpectRefused("name: !env HOST", {"p.yaml:1: name: !env needs a ${NAME}..."});
  ExpectRefused("name: !env ${HOST", {"p.yaml:1: name: !env needs a ${NAME}..."});
  ExpectRefused("transports: !env [tcp]", {"p.yaml:1: transports: !env works on one value..."});
  ExpectRefused("listen: ${POD_IP}:7", {"p.yaml:1: listen: ...write !env before the value"});
}

TEST(Limits, OfSizeAndNestingAreThoseOfTheManual) {
  const auto nested = [](size_t depth) {
    return "x-deep: " + std::string(depth - 1, '[') + "1" + std::string(depth - 1, ']');
  };
  Accept(nested(32));
  ExpectRefused(nested(33), {"p.yaml:...use at most 32 levels"});
  std::string values = "x-many: [1";
  for (int count = 1; count < 5000; ++count) values += ",1";
  Accept(values + "]");
  ExpectRefused("name: " + std::string(kMiB, 'a'), {"p.yaml: over 1MiB is too large..."});
  ExpectRefused("version: 1", {"--set name: over 1MiB is too large..."},
                {"name=" + std::string(kMiB, 'a')});
}

}  // namespace
}  // namespace neap::deploy
