#include "deploy/inheritance.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/match.h"
#include "deploy/reader.h"

namespace neap::deploy {
namespace {

constexpr size_t kMaxBases = 8;

// One plugin's options mean nothing to another. A base that names none has the default's.
bool ChangesPlugin(const std::string& section, const Value& base, const Value& top) {
  const Value* wanted = top.Find("plugin");
  if (wanted == nullptr) return false;
  for (const auto& [name, key] : ListKeys()) {
    if (name != section || key->type() != schema::Key::PLUGIN) continue;
    const Value* named = base.Find("plugin");
    return !absl::EqualsIgnoreCase(wanted->text, named != nullptr ? named->text : key->default_(0));
  }
  return false;
}

// Sections merge. Any other value, a list too, replaces the one below it.
void LayOver(const std::string& key, Value& base, Value top) {
  const bool is_map = base.shape == Value::Shape::kMap;
  if (is_map && top.shape == Value::Shape::kNull) return;  // All its keys are commented out.
  if (!is_map || top.shape != Value::Shape::kMap || ChangesPlugin(key, base, top)) {
    base = std::move(top);
    return;
  }
  base.place = top.place;
  for (Value& entry : top.children) {
    const auto below = std::ranges::find(base.children, entry.key, &Value::key);
    if (below == base.children.end()) {
      base.children.push_back(std::move(entry));
    } else {
      LayOver(JoinKey(key, below->key), *below, std::move(entry));
    }
  }
}

// `above` holds the files that extend this one.
std::optional<Value> ReadLayer(const std::filesystem::path& path,
                               std::vector<std::filesystem::path>& above, Problems& problems) {
  std::optional<Value> top = ReadDocument(path, problems);
  const Value* found = top ? top->Find("extends") : nullptr;
  if (!top || found == nullptr) return top;
  const Value extends = *found;
  std::erase_if(top->children, [](const Value& entry) { return entry.key == "extends"; });

  const auto refuse = [&](const std::string& text) {
    problems.Add(extends.place, "extends", text);
    return std::nullopt;
  };
  if (extends.text.empty() || absl::StrContains(extends.text, '\0')) {
    return refuse("expected the path of one other profile");
  }
  const std::filesystem::path base_path = path.parent_path() / extends.text;
  std::error_code error;
  if (!std::filesystem::is_regular_file(base_path, error)) {
    return refuse("there is no file " + Quote(base_path) + "; a path starts at this profile");
  }
  above.push_back(path);
  for (const std::filesystem::path& other : above) {
    if (std::filesystem::equivalent(other, base_path, error)) {
      return refuse(Quote(extends.text) + " leads back here, which makes a cycle; remove one");
    }
  }
  if (above.size() > kMaxBases) return refuse("more than 8 profiles lie below; merge some");
  std::optional<Value> base = ReadLayer(base_path, above, problems);
  if (base) LayOver("", *base, *std::move(top));
  return base;
}

}  // namespace

std::optional<Value> ReadWithBases(const std::string& path, Problems& problems) {
  std::vector<std::filesystem::path> above;
  return ReadLayer(path, above, problems);
}

}  // namespace neap::deploy
