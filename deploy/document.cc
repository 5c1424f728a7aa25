#include "deploy/document.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <sstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/base.h"
#include "yaml-cpp/emitterstyle.h"
#include "yaml-cpp/eventhandler.h"
#include "yaml-cpp/exceptions.h"
#include "yaml-cpp/parser.h"

namespace neap::deploy {
namespace {

using Shape = Value::Shape;

// Each is far beyond any real profile, and together they bound time, memory and stack.
constexpr size_t kMaxFileSize = core::kMiB;
constexpr size_t kMaxExpandedSize = 2 * core::kMiB;
constexpr size_t kMaxDepth = 32;
// Inside brackets, yaml-cpp makes tokens of all that follows before it reports anything.
constexpr ptrdiff_t kMaxPunctuation = 65536;
constexpr const char* kTooLarge =
    "with its aliases expanded, this is too large to be a profile; keep to 5,000 values";

// A tag, because text such as ${NAME} has always stood for itself.
constexpr const char* kEnvironmentTag = "!env";

// Stops the parser, which offers no other way.
struct Refusal {
  YAML::Mark mark;
  std::string text;
};

// Builds from events, since yaml-cpp's own tree hides duplicate keys and may hold cycles.
class TreeBuilder final : public YAML::EventHandler {
 public:
  TreeBuilder(Place source, Problems& problems)
      : file_(std::move(source.file)), setting_(std::move(source.setting)), problems_(problems) {}

  // Nothing if a value is missing, since what is left of it would be blamed too.
  std::optional<Value> TakeRoot() {
    if (incomplete_) return std::nullopt;
    return std::move(root_);
  }
  Place PlaceOf(const YAML::Mark& mark) const { return {mark.line + 1, setting_, file_}; }

  // The dotted key at which the parser stands.
  std::string CurrentKey() const {
    std::string key = setting_;
    for (const Open& open : open_) {
      if (open.key) key = JoinKey(key, open.key->text);
    }
    return key;
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // At a stray comma, yaml-cpp finds one empty document after another for ever.
    if (std::exchange(document_start_, mark.pos) == mark.pos) {
      throw YAML::ParserException(mark, "unexpected character");
    }
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Add(mark, anchor, {.place = PlaceOf(mark)});
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    const bool expands = tag == kEnvironmentTag;
    if (!expands) CheckTag(mark, tag);
    Add(mark, anchor,
        {.shape = Shape::kScalar,
         .place = PlaceOf(mark),
         .text = expands ? Expand(mark, text) : text});
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) {
      throw Refusal{mark, "this alias is inside its own anchor, which makes a cycle; remove it"};
    }
    Value copy = found->second;
    copy.place = PlaceOf(mark);
    for (const Value& child : copy.children) ChargeTree(mark, child, open_.size() + 1);
    Add(mark, YAML::NullAnchor, std::move(copy));
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    Start(mark, tag, anchor, Shape::kList);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    Start(mark, tag, anchor, Shape::kMap);
  }
  void OnSequenceEnd() override { End(); }
  void OnMapEnd() override { End(); }

 private:
  // A list or a map whose end has not come yet.
  struct Open {
    YAML::Mark mark;
    YAML::anchor_t anchor;
    Value value;
    std::optional<Value> key;   // Waiting for its value.
    std::vector<Value> merged;  // Entries that `<<` brought; the map's own come first.
  };

  void CheckTag(const YAML::Mark& mark, const std::string& tag) {
    if (tag.size() <= 1 || absl::StartsWith(tag, "tag:yaml.org,")) return;
    problems_.Add(PlaceOf(mark), CurrentKey(),
                  tag == kEnvironmentTag
                      ? "!env works on one value; put it before each that needs it"
                      : "the tag " + Quote(tag) + " means nothing here; write the value itself");
  }

  // Replaces each ${NAME}. What a variable holds is taken as it is, and never as YAML.
  std::string Expand(const YAML::Mark& mark, const std::string& text) {
    std::string result;
    size_t done = 0;
    for (size_t start = text.find("${"); start != std::string::npos || done == 0;
         start = text.find("${", done)) {
      const size_t end = text.find('}', start);
      if (end == std::string::npos) {
        throw Refusal{mark, R"(!env needs a ${NAME}, as in !env "[${POD_IP}]:18700")"};
      }
      const std::string name = text.substr(start + 2, end - start - 2);
      const char* value = secure_getenv(name.c_str());
      if (value == nullptr || *value == '\0') {
        incomplete_ = true;
        problems_.Add(PlaceOf(mark), CurrentKey(),
                      "the environment variable " + Quote(name) +
                          (value == nullptr ? " is not set" : " is empty") +
                          "; set it, or write the value itself");
      }
      absl::StrAppend(&result, text.substr(done, start - done), value != nullptr ? value : "");
      if (result.size() > kMaxExpandedSize) throw Refusal{mark, kTooLarge};
      done = end + 1;
    }
    return result + text.substr(done);
  }

  void Charge(const YAML::Mark& mark, const Value& value, size_t depth) {
    if (depth > kMaxDepth) {
      throw Refusal{mark, "this is nested too deeply to be a profile; use at most 32 levels"};
    }
    size_ += sizeof value + value.key.size() + value.text.size() + setting_.size() + file_.size();
    if (size_ > kMaxExpandedSize) throw Refusal{mark, kTooLarge};
  }

  void ChargeTree(const YAML::Mark& mark, const Value& value, size_t depth) {
    Charge(mark, value, depth);
    for (const Value& child : value.children) ChargeTree(mark, child, depth + 1);
  }

  void Start(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor, Shape shape) {
    CheckTag(mark, tag);
    Value value{.shape = shape, .place = PlaceOf(mark)};
    Charge(mark, value, open_.size());
    open_.push_back({mark, anchor, std::move(value)});
  }

  void End() {
    Open done = std::move(open_.back());
    open_.pop_back();
    for (Value& entry : done.merged) {
      if (done.value.Find(entry.key) == nullptr) done.value.children.push_back(std::move(entry));
    }
    Add(done.mark, done.anchor, std::move(done.value));
  }

  void Add(const YAML::Mark& mark, YAML::anchor_t anchor, Value value) {
    Charge(mark, value, open_.size());
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      if (value.shape == Shape::kNull) return;
      if (root_.shape != Shape::kNull) {
        throw Refusal{mark, "a second YAML document starts here; a profile is just one"};
      }
      root_ = std::move(value);
    } else if (Open& parent = open_.back(); parent.value.shape == Shape::kList) {
      parent.value.children.push_back(std::move(value));
    } else if (parent.key) {
      value.key = parent.key->text;
      value.place = parent.key->place;
      AddEntry(parent, std::move(value));
      parent.key.reset();
    } else if (value.shape == Shape::kScalar) {
      parent.key = std::move(value);
    } else {
      throw Refusal{mark, "a key has to be a word; quote a value that starts with [ or {"};
    }
  }

  void AddEntry(Open& map, Value entry) {
    if (entry.key == "<<") {
      if (entry.shape != Shape::kList) return Merge(map, entry);
      for (Value& source : entry.children) Merge(map, source);
    } else if (const Value* first = map.value.Find(entry.key)) {
      problems_.Add(
          entry.place, CurrentKey(),
          absl::StrCat("duplicate key, first set on line ", first->place.line, "; keep only one"));
    } else {
      map.value.children.push_back(std::move(entry));
    }
  }

  void Merge(Open& map, Value& source) {
    if (source.shape != Shape::kMap) {
      return problems_.Add(source.place, CurrentKey(), "only maps can be merged, as in <<: *base");
    }
    for (Value& entry : source.children) map.merged.push_back(std::move(entry));
  }

  const std::string file_;
  const std::string setting_;
  Problems& problems_;
  Value root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Value> anchors_;
  size_t size_ = 0;
  int document_start_ = -1;
  bool incomplete_ = false;
};

std::string SyntaxAdvice(const std::string& text, const YAML::Exception& error) {
  if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) return "close the quote that is still open";
  const std::vector<absl::string_view> lines = absl::StrSplit(text, '\n');
  const auto index = static_cast<size_t>(error.mark.line);
  const std::string line(index < lines.size() ? absl::StripAsciiWhitespace(lines[index]) : "");
  if (absl::StrContains(line, "]:")) return "quote an IPv6 address, as in \"[::1]:18700\"";
  if (line.starts_with("```")) return "remove the Markdown fences";
  return "check the indentation, brackets and quotes up to " + Quote(line);
}

// `source` is the file that the text is, or the setting whose value it is.
std::optional<Value> Parse(const std::string& text, const Place& source, Problems& problems) {
  const auto is_punctuation = [](char letter) { return absl::StrContains("[]{},:&*!?", letter); };
  if (std::ranges::count_if(text, is_punctuation) > kMaxPunctuation) {
    problems.Add(source, "",
                 "this is nested too deeply, or has too many values, to be a profile; keep to 32 "
                 "levels and 5,000 values");
    return std::nullopt;
  }
  TreeBuilder builder(source, problems);
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
    return builder.TakeRoot();
  } catch (const Refusal& refusal) {
    problems.Add(builder.PlaceOf(refusal.mark), builder.CurrentKey(), refusal.text);
  } catch (const YAML::Exception& error) {
    problems.Add(builder.PlaceOf(error.mark), builder.CurrentKey(),
                 absl::StrCat("not valid YAML (", core::Printable(error.msg, 80), "); ",
                              SyntaxAdvice(text, error)));
  }
  return std::nullopt;
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const auto unreadable = [] {
    return absl::InvalidArgumentError("cannot read the profile: " + core::ErrnoText(errno) +
                                      "; give the path of a readable YAML file");
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  if (file == nullptr) return unreadable();
  std::string text(kMaxFileSize + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (std::ferror(file.get()) != 0) return unreadable();
  if (text.size() > kMaxFileSize) {
    return absl::InvalidArgumentError("over 1MiB is too large for a profile; check the path");
  }
  return text;
}

// Evens out line ends and spaces, and refuses the characters that yaml-cpp would misread.
std::optional<std::string> Tidy(absl::string_view text, Place place, Problems& problems) {
  if (absl::StartsWith(text, "\xff\xfe") || absl::StartsWith(text, "\xfe\xff")) {
    return std::string(text);  // UTF-16, which yaml-cpp decodes.
  }
  absl::ConsumePrefix(&text, "\xef\xbb\xbf");
  absl::ConsumeSuffix(&text, "\x1a");  // The end of a file on DOS.
  // Text pasted from a web page has no-break spaces.
  const std::string unix_text =
      absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\u00a0", " "}});

  const size_t problems_before = problems.count();
  std::string tidy;
  for (const absl::string_view line : absl::StrSplit(unix_text, '\n')) {
    ++place.line;
    if (absl::StrContains(line, '\0')) {
      problems.Add(place, "", "this is not text; save the profile as UTF-8");
      break;
    }
    const absl::string_view content = absl::StripLeadingAsciiWhitespace(line);
    const bool blank = content.empty() || content.front() == '#';
    if (!blank && absl::StrContains(line.substr(0, line.size() - content.size()), '\t')) {
      problems.Add(place, std::string(content.substr(0, content.find(':'))),
                   "a tab indents this line, which YAML forbids; use spaces");
    }
    absl::StrAppend(&tidy, blank ? "" : absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  if (problems.count() > problems_before) return std::nullopt;
  // yaml-cpp notices an unclosed quote only if the text ends in mid-line.
  absl::StripTrailingAsciiWhitespace(&tidy);
  return tidy;
}

}  // namespace

const Value* Value::Find(const std::string& name) const {
  const auto found = std::find_if(children.begin(), children.end(),
                                  [&](const Value& child) { return child.key == name; });
  return found == children.end() ? nullptr : &*found;
}

std::optional<Value> ReadDocument(const std::string& path, Problems& problems) {
  const absl::StatusOr<std::string> text = ReadFile(path);
  if (!text.ok()) {
    problems.Add({.file = path}, "", std::string(text.status().message()));
    return std::nullopt;
  }
  const std::optional<std::string> tidy = Tidy(*text, {.file = path}, problems);
  std::optional<Value> root = tidy ? Parse(*tidy, {.file = path}, problems) : std::nullopt;
  if (root && root->shape == Shape::kNull) {
    // More likely a failed copy than a wish for the defaults.
    problems.Add({.line = 1, .file = path}, "",
                 "the profile is empty; for the defaults, write \"version: 1\"");
  } else if (root && root->shape != Shape::kMap) {
    problems.Add(root->place, "", "this is not a profile; expected lines of \"key: value\"");
    return std::nullopt;
  }
  return root;
}

void ApplySetting(const std::string& setting, Value& root, Problems& problems) {
  const size_t equals = setting.find('=');
  const std::string key(absl::StripAsciiWhitespace(setting.substr(0, equals)));
  const std::vector<std::string> names = absl::StrSplit(key, '.');
  const Place place{.setting = key.empty() ? Quote(setting) : key};
  if (equals == std::string::npos || names.size() > kMaxDepth ||
      std::count(names.begin(), names.end(), "") > 0) {
    return problems.Add(place, "", "write KEY=VALUE, as in memory.budget=64MiB");
  }

  if (setting.size() > kMaxFileSize) {
    return problems.Add(place, "", "over 1MiB is too large for a setting; shorten it");
  }

  // YAML would take a bare IPv6 address for a list, and a shell has removed its quotes.
  const std::string text = setting.substr(equals + 1);
  const size_t bracket = text.rfind("]:");
  const bool is_address = text.starts_with('[') && bracket != std::string::npos &&
                          text.find_first_not_of("0123456789", bracket + 2) == std::string::npos;
  std::optional<Value> value = is_address ? Value{.shape = Shape::kScalar, .text = text}
                                          : Parse(text, {.setting = key}, problems);
  if (!value) return;

  Value* target = &root;
  for (const std::string& name : names) {
    if (target->shape == Shape::kNull) target->shape = Shape::kMap;
    if (target->shape != Shape::kMap) {
      return problems.Add(place, "", "the key above it already holds a value, and not more keys");
    }
    const Value* child = target->Find(name);
    target = child != nullptr ? &target->children[child - target->children.data()]
                              : &target->children.emplace_back(Value{.place = place, .key = name});
  }
  value->place = place;
  value->key = names.back();
  *target = *std::move(value);
}

}  // namespace neap::deploy
