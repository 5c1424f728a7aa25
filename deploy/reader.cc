#include "deploy/reader.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/address.h"
#include "deploy/machine.h"
#include "deploy/units.h"
#include "yaml-cpp/emitter.h"

namespace neap::deploy {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using schema::Key;
using Shape = Value::Shape;

const Key& KeyOf(const FieldDescriptor& field) { return field.options().GetExtension(schema::key); }

void ListSection(const Descriptor& section, const std::string& path,
                 std::vector<KeyDefinition>& keys) {
  for (int i = 0; i < section.field_count(); ++i) {
    const FieldDescriptor& field = *section.field(i);
    const std::string name = JoinKey(path, field.name());
    keys.push_back({name, &KeyOf(field)});
    if (KeyOf(field).type() == Key::SECTION) ListSection(*field.message_type(), name, keys);
    if (KeyOf(field).type() == Key::PORTS) {
      ListSection(*schema::PortLimits::descriptor(), JoinKey(name, "N"), keys);
    }
  }
}

std::optional<Quantity> QuantityOf(Key::Type type) {
  if (type == Key::COUNT) return Quantity::kCount;
  if (type == Key::SIZE) return Quantity::kBytes;
  if (type == Key::DURATION) return Quantity::kNanoseconds;
  if (type == Key::FLAG) return Quantity::kFlag;
  return std::nullopt;
}

Quantity QuantityOf(plugins::OptionType type) {
  if (type == plugins::OptionType::kBytes) return Quantity::kBytes;
  if (type == plugins::OptionType::kNanoseconds) return Quantity::kNanoseconds;
  return type == plugins::OptionType::kFlag ? Quantity::kFlag : Quantity::kCount;
}

// A limit from the schema, where a misspelling is our own bug.
uint64_t Limit(Quantity quantity, const std::string& text, uint64_t otherwise) {
  return text.empty() ? otherwise : ParseQuantity(quantity, text).value();
}

// A share of the wrong whole could get the process killed.
absl::StatusOr<uint64_t> ShareOfMemory(const std::string& text) {
  const MemoryLimit limit = ReadMemoryLimit();
  if (limit.doubt.empty()) return ParseShare(text, limit.bytes);
  return absl::InvalidArgumentError(Quote(text) + " is a share of an unknown limit, since Neap " +
                                    limit.doubt + "; allow that, or write a size");
}

Value DefaultOf(const Key& key) {
  Value list{.shape = Shape::kList};
  for (const std::string& text : key.default_()) {
    list.children.push_back({.shape = Shape::kScalar, .text = text});
  }
  if (list.children.empty()) return {};
  return list.children.size() == 1 ? list.children.front() : list;
}

// Fills the message and prints the effective profile in one walk over the schema.
class Reader {
 public:
  explicit Reader(Problems& problems) : problems_(problems) {}

  Reading Read(const Value& root) && {
    ReadSection(root, "", reading_.profile);
    reading_.yaml = absl::StrCat(out_.c_str(), "\n");
    return std::move(reading_);
  }

 private:
  void ReadSection(const Value& given, const std::string& path, Message& message) {
    const Descriptor& section = *message.GetDescriptor();
    const Value& map = ExpectMap(given, path, section.field(0)->name());
    std::vector<std::string> names;
    out_ << YAML::BeginMap;
    for (int i = 0; i < section.field_count(); ++i) {
      const FieldDescriptor& field = *section.field(i);
      const std::string name = JoinKey(path, field.name());
      const Value* value = map.Find(field.name());
      if (value != nullptr) reading_.places[name] = value->place;
      names.push_back(field.name());

      out_ << YAML::Key << field.name() << YAML::Value;
      const size_t problems_before = problems_.count();
      if (path.empty()) live_ = KeyOf(field).live();
      ReadField(value, name, field, message);
      if (problems_.count() > problems_before) reading_.refused.insert(name);
      if (!KeyOf(field).at_least().empty()) CheckOrder(path, field, message);
    }
    out_ << YAML::EndMap;
    RefuseOthers(map, path, names);
  }

  void ReadField(const Value* given, const std::string& name, const FieldDescriptor& field,
                 Message& message) {
    const Key& key = KeyOf(field);
    if (field.message_type() != nullptr) {
      const Value& value = given != nullptr ? *given : nothing_;
      if (key.type() == Key::PLUGIN) return ReadPlugin(value, name, key);
      if (key.type() == Key::PORTS) return ReadPorts(value, name);
      return ReadSection(value, name, *message.GetReflection()->MutableMessage(&message, &field));
    }
    const Value value = given != nullptr ? *given : DefaultOf(key);
    if (field.is_repeated()) return ReadList(value, name, field, message);
    const bool plain = value.shape == Shape::kNull || value.shape == Shape::kScalar;
    if (key.default_().empty() && plain && value.text.empty()) {
      out_ << YAML::Null;
    } else {
      Print(name, ReadItem(value, name, field, message).value_or(""), live_);
    }
  }

  void Print(const std::string& name, const std::string& text, bool live) {
    out_ << text;
    if (!live) reading_.fixed[name].push_back(text);
  }

  // One value stands for a list of one.
  void ReadList(const Value& value, const std::string& name, const FieldDescriptor& field,
                Message& message) {
    std::span<const Value> items = value.children;
    if (value.shape == Shape::kScalar || value.shape == Shape::kMap) items = {&value, 1};
    if (items.empty() && !KeyOf(field).default_().empty()) {
      problems_.Add(value.place, name, "is empty; give at least one, or remove the key");
    }
    if (const Key& key = KeyOf(field); key.type() == Key::ADDRESS) {
      if (const uint64_t most = Limit(Quantity::kCount, key.max(), items.size());
          items.size() > most) {
        problems_.Add(items[most].place, name,
                      absl::StrCat("has ", items.size(), " addresses; list at most ", most));
      }
    }
    std::vector<std::string> texts;
    for (const Value& item : items) {
      const std::optional<std::string> text = ReadItem(item, name, field, message);
      if (!text) continue;
      const bool any_port = KeyOf(field).type() == Key::ADDRESS && text->ends_with(":0");
      if (!any_port && std::count(texts.begin(), texts.end(), *text) > 0) {
        problems_.Add(item.place, name, Quote(*text) + " is listed twice; keep only one");
      }
      texts.push_back(*text);
    }
    if (texts.size() == 1 && KeyOf(field).default_().size() == 1) {
      Print(name, texts.front(), live_);
      return;
    }
    out_ << YAML::Flow << YAML::BeginSeq;
    for (const std::string& text : texts) Print(name, text, live_);
    out_ << YAML::EndSeq;
  }

  // Sets the field, or adds to it, and returns the value's usual spelling.
  std::optional<std::string> ReadItem(const Value& value, const std::string& name,
                                      const FieldDescriptor& field, Message& message) {
    const Key& key = KeyOf(field);
    const auto& access = *message.GetReflection();
    if (const std::optional<Quantity> quantity = QuantityOf(key.type())) {
      const std::optional<uint64_t> number = ReadNumber(
          value, name, *quantity, Limit(*quantity, key.min(), 0),
          Limit(*quantity, key.max(), std::numeric_limits<uint64_t>::max()), key.share());
      if (!number) return std::nullopt;
      if (key.type() == Key::FLAG) {
        access.SetBool(&message, &field, *number != 0);
      } else {
        field.is_repeated() ? access.AddUInt64(&message, &field, *number)
                            : access.SetUInt64(&message, &field, *number);
      }
      return FormatQuantity(*quantity, *number);
    }

    if (!ExpectScalar(value, name)) return std::nullopt;
    const absl::StatusOr<std::string> text = ParseText(value, field);
    if (!text.ok()) {
      problems_.Add(value.place, name, std::string(text.status().message()));
      return std::nullopt;
    }
    if (key.type() == Key::CHOICE) {
      const auto* choice = field.enum_type()->FindValueByName(absl::AsciiStrToUpper(*text));
      field.is_repeated() ? access.AddEnum(&message, &field, choice)
                          : access.SetEnum(&message, &field, choice);
    } else {
      field.is_repeated() ? access.AddString(&message, &field, *text)
                          : access.SetString(&message, &field, *text);
    }
    return *text;
  }

  std::optional<uint64_t> ReadNumber(const Value& value, const std::string& name, Quantity quantity,
                                     uint64_t min, uint64_t max, bool share = false) {
    if (!ExpectScalar(value, name)) return std::nullopt;
    const absl::StatusOr<uint64_t> number = share && IsShare(value.text)
                                                ? ShareOfMemory(value.text)
                                                : ParseQuantity(quantity, value.text);
    if (number.ok() && *number >= min && *number <= max) return *number;
    std::string text(number.status().message());
    if (number.ok()) {
      text =
          absl::StrCat(Quote(value.text), " is out of range; use ", FormatQuantity(quantity, min),
                       min == max ? "" : " to " + FormatQuantity(quantity, max));
    }
    problems_.Add(value.place, name, text);
    return std::nullopt;
  }

  static absl::StatusOr<std::string> ParseText(const Value& value, const FieldDescriptor& field) {
    const Key& key = KeyOf(field);
    const auto refuse = [&](const std::string& cause) {
      return absl::InvalidArgumentError(Quote(value.text) + cause);
    };
    const std::string word(absl::StripAsciiWhitespace(value.text));
    if (key.type() == Key::ADDRESS) {
      const absl::StatusOr<core::Address> address = core::Address::Parse(word);
      if (!address.ok() && absl::StrContains(word, "${")) {
        return refuse(" is not an address; to fill in the variable, write !env before the value");
      }
      if (!address.ok()) return address.status();
      if (key.dialled() && address->is_wildcard()) {
        return refuse(" is a wildcard, which peers cannot dial; name an interface's address");
      }
      return address->ToString();
    }
    if (key.type() == Key::CHOICE) {
      std::vector<std::string> choices;
      for (int i = 0; i < field.enum_type()->value_count(); ++i) {
        choices.push_back(absl::AsciiStrToLower(field.enum_type()->value(i)->name()));
        if (absl::EqualsIgnoreCase(word, choices.back())) return choices.back();
      }
      if (absl::EqualsIgnoreCase(word, "rdma")) return refuse(" is called verbs; write that");
      return refuse(absl::StrCat(" is not one of [", absl::StrJoin(choices, ", "), "]; choose ",
                                 field.is_repeated() ? "any, in brackets" : "one"));
    }
    if (key.type() == Key::PATH) {
      // A setting comes from a command line, where paths start at the working directory.
      std::error_code error;
      const auto path = std::filesystem::absolute(
          std::filesystem::path(value.place.file).parent_path() / value.text, error);
      if (error || absl::StrContains(value.text, '\0')) return refuse(" is not a usable path");
      return path.string();
    }
    if (value.text != core::Printable(value.text, Limit(Quantity::kCount, key.max(), 0))) {
      return refuse(" is not a name; use at most " + key.max() + " printable ASCII characters");
    }
    return value.text;
  }

  void CheckOrder(const std::string& path, const FieldDescriptor& upper, const Message& message) {
    const FieldDescriptor& lower =
        *message.GetDescriptor()->FindFieldByName(KeyOf(upper).at_least());
    const std::string upper_name = JoinKey(path, upper.name());
    const std::string lower_name = JoinKey(path, lower.name());
    if (reading_.refused.contains(upper_name) || reading_.refused.contains(lower_name)) return;
    const uint64_t high = message.GetReflection()->GetUInt64(message, &upper);
    const uint64_t low = message.GetReflection()->GetUInt64(message, &lower);
    if (high >= low) return;

    const Quantity quantity = QuantityOf(KeyOf(upper).type()).value_or(Quantity::kCount);
    const std::string& blamed = reading_.places.contains(upper_name) ? upper_name : lower_name;
    problems_.Add(reading_.places[blamed], blamed,
                  absl::StrCat(lower_name, " (", FormatQuantity(quantity, low), ") is above ",
                               upper_name, " (", FormatQuantity(quantity, high),
                               "); lower the first or raise the second"));
  }

  // They are printed in the order of their numbers, however those were spelled.
  void ReadPorts(const Value& given, const std::string& path) {
    std::map<uint64_t, const Value*> ports;
    for (const Value& entry : ExpectMap(given, path, "4000").children) {
      const std::string name = JoinKey(path, entry.key);
      const uint64_t number = ParseQuantity(Quantity::kCount, entry.key).value_or(0);
      if (number == 0 || number > std::numeric_limits<uint16_t>::max()) {
        problems_.Add(entry.place, name,
                      Quote(entry.key) +
                          " is not a port's number; use a plain one from 1 to 65535, with the "
                          "limits under it, as in \"4000: {queue_limit: 64MiB}\"");
      } else if (const auto [first, added] = ports.emplace(number, &entry); !added) {
        problems_.Add(entry.place, name,
                      "is the same port as " + Quote(first->second->key) + "; keep only one");
      }
    }
    if (ports.empty()) out_ << YAML::Flow;
    out_ << YAML::BeginMap;
    for (const auto& [number, entry] : ports) {
      out_ << YAML::Key << std::to_string(number) << YAML::Value;
      ReadSection(*entry, JoinKey(path, entry->key), (*reading_.profile.mutable_ports())[number]);
    }
    out_ << YAML::EndMap;
  }

  void ReadPlugin(const Value& given, const std::string& path, const Key& key) {
    const Value& map = ExpectMap(given, path, "plugin");
    Value name = DefaultOf(key);
    name.place = map.place;
    if (const Value* named = map.Find("plugin")) name = *named;

    const auto role = static_cast<plugins::Role>(key.role());
    plugins::Choice& choice = reading_.plugins[role];
    choice.plugin = LoadPlugin(name, JoinKey(path, "plugin"), role);
    out_ << YAML::BeginMap << YAML::Key << "plugin" << YAML::Value;
    Print(JoinKey(path, "plugin"), name.text, /*live=*/false);
    if (choice.plugin != nullptr && !ReadOptions(map, path, choice)) choice.plugin = nullptr;
    out_ << YAML::EndMap;
  }

  // Leaves in `name` the spelling under which the plugin was found.
  std::shared_ptr<const plugins::Plugin> LoadPlugin(Value& name, const std::string& key,
                                                    plugins::Role role) {
    if (!ExpectScalar(name, key)) return nullptr;
    const auto& path = reading_.profile.plugin_path();
    const std::vector<std::string> directories(path.begin(), path.end());
    auto plugin = plugins::Plugin::Load(name.text, role, directories);
    if (const std::string lower = absl::AsciiStrToLower(name.text);
        !plugin.ok() && lower != name.text) {
      if (auto second = plugins::Plugin::Load(lower, role, directories); second.ok()) {
        name.text = lower;
        return *std::move(second);
      }
    }
    if (plugin.ok()) return *std::move(plugin);
    problems_.Add(name.place, key, std::string(plugin.status().message()));
    return nullptr;
  }

  bool ReadOptions(const Value& map, const std::string& path, plugins::Choice& choice) {
    const size_t problems_before = problems_.count();
    std::vector<std::string> names = {"plugin"};
    for (const plugins::OptionSpec& option : choice.plugin->options()) {
      const Quantity quantity = QuantityOf(option.type);
      uint64_t number = option.default_value;
      if (const Value* value = map.Find(option.name)) {
        number = ReadNumber(*value, JoinKey(path, option.name), quantity, option.min, option.max)
                     .value_or(number);
      }
      choice.options[option.name] = number;
      names.push_back(option.name);
      out_ << YAML::Key << option.name << YAML::Value;
      Print(JoinKey(path, option.name), FormatQuantity(quantity, number), option.live);
    }
    // Rules between options would be judged on values that the user never meant.
    if (problems_.count() == problems_before) {
      for (const plugins::OptionError& error : choice.plugin->Check(choice.options)) {
        const Value* value = map.Find(error.option);
        problems_.Add((value != nullptr ? *value : map).place, JoinKey(path, error.option),
                      error.text);
      }
    }
    RefuseOthers(map, path, names);
    return problems_.count() == problems_before;
  }

  void RefuseOthers(const Value& map, const std::string& path,
                    const std::vector<std::string>& names) {
    for (const Value& entry : map.children) {
      if (std::count(names.begin(), names.end(), entry.key) > 0) continue;
      if (path.empty() && entry.key.starts_with("x-")) continue;  // A home for anchors.
      problems_.Add(entry.place, JoinKey(path, entry.key), "unknown key; " + Advice(entry, names));
    }
  }

  static std::string Advice(const Value& entry, const std::vector<std::string>& names) {
    if (absl::StrContains(entry.key, '.')) return "in a file, nest keys instead of joining them";
    if (entry.key == "extends") return "it works only at the top level of a file";
    std::string nearest = Nearest(entry.key, names);
    if (nearest.empty()) {  // Perhaps it is in the wrong section.
      std::vector<std::string> all = {"extends"};
      for (const KeyDefinition& key : ListKeys()) all.push_back(key.name);
      nearest = Nearest(entry.key, all);
    }
    if (nearest.empty()) return "the keys here are " + absl::StrJoin(names, ", ");
    return "did you mean " + Quote(nearest) + "?";
  }

  // A section whose keys are all commented out is null, and that is fine.
  const Value& ExpectMap(const Value& value, const std::string& name, const std::string& example) {
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): the document outlives the reader.
    if (value.shape == Shape::kMap || value.shape == Shape::kNull) return value;
    problems_.Add(value.place, name,
                  absl::StrCat("expected keys such as \"", example, ": ...\", but found ",
                               value.shape == Shape::kList ? "a list" : Quote(value.text)));
    return nothing_;
  }

  bool ExpectScalar(const Value& value, const std::string& name) {
    if (value.shape == Shape::kScalar && !value.text.empty()) return true;
    const bool nested = value.shape == Shape::kList || value.shape == Shape::kMap;
    problems_.Add(value.place, name,
                  nested ? "expected a plain value, not a list or more keys"
                         : "has no value; give one, or remove it");
    return false;
  }

  const Value nothing_;
  Problems& problems_;
  Reading reading_;
  YAML::Emitter out_;
  bool live_ = false;  // Of the section that is being read.
};

}  // namespace

std::vector<KeyDefinition> ListKeys() {
  std::vector<KeyDefinition> keys;
  ListSection(*schema::Profile::descriptor(), "", keys);
  return keys;
}

Reading ReadProfile(const Value& root, Problems& problems) { return Reader(problems).Read(root); }

}  // namespace neap::deploy
