#include "deploy/units.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "deploy/problems.h"

namespace neap::deploy {
namespace {

// Wide enough for a 64-bit number times a 64-bit unit.
using Wide = __uint128_t;
constexpr Wide kMax = std::numeric_limits<uint64_t>::max();

struct Unit {
  uint64_t scale;
  const char* name;       // As printed.
  const char* spellings;  // In lower case.
};

// As in coreutils, a lone letter is binary and "MB" is decimal.
constexpr auto kSizeUnits = std::to_array<Unit>({
    {1, "B", "b byte bytes"},
    {1'000, "kB", "kb"},
    {1'000'000, "MB", "mb"},
    {1'000'000'000, "GB", "gb"},
    {1'000'000'000'000, "TB", "tb"},
    {uint64_t{1} << 10, "KiB", "k ki kib"},
    {uint64_t{1} << 20, "MiB", "m mi mib"},
    {uint64_t{1} << 30, "GiB", "g gi gib"},
    {uint64_t{1} << 40, "TiB", "t ti tib"},
});

constexpr auto kTimeUnits = std::to_array<Unit>({
    {1, "ns", "ns nsec"},
    {1'000, "us", "us usec \u00b5s \u03bcs"},
    {1'000'000, "ms", "ms msec millisecond milliseconds"},
    {1'000'000'000, "s", "s sec secs second seconds"},
    {60'000'000'000, "m", "m min mins minute minutes"},
    {3'600'000'000'000, "h", "h hr hour hours"},
});

std::span<const Unit> UnitsOf(Quantity quantity) {
  if (quantity == Quantity::kBytes) return kSizeUnits;
  if (quantity == Quantity::kNanoseconds) return kTimeUnits;
  return {};
}

bool IsOneOf(absl::string_view word, const char* words) {
  const auto list = absl::StrSplit(words, ' ');
  return std::find(list.begin(), list.end(), word) != list.end();
}

absl::Status Refuse(const std::string& cause) { return absl::InvalidArgumentError(cause); }

// digits / divisor.
struct Decimal {
  Wide digits = 0;
  Wide divisor = 1;
};

// Moves the digits at the front of `rest` into `number`, and returns how many there were.
size_t TakeDigits(absl::string_view& rest, Wide& number) {
  size_t count = 0;
  for (; !rest.empty(); rest.remove_prefix(1)) {
    if (count > 0 && rest.front() == '_') continue;
    if (!absl::ascii_isdigit(rest.front())) break;
    number = std::min(number * 10 + (rest.front() - '0'), kMax + 1);
    ++count;
  }
  return count;
}

absl::StatusOr<Decimal> TakeDecimal(absl::string_view& rest) {
  constexpr size_t kMaxExponent = 19;
  Decimal number;
  const bool leading_zero = rest.size() > 1 && rest[0] == '0' && absl::ascii_isdigit(rest[1]);
  if (leading_zero) return Refuse("has a leading zero, which YAML may take for octal");
  const size_t whole_digits = TakeDigits(rest, number.digits);
  const size_t decimals = absl::ConsumePrefix(&rest, ".") ? TakeDigits(rest, number.digits) : 0;
  if (whole_digits + decimals == 0) return Refuse("is not a number");
  if (absl::StartsWith(rest, ",")) return Refuse("has a comma, which could mean two things");
  if (decimals > kMaxExponent) return Refuse("has too many decimals");
  for (size_t i = 0; i < decimals; ++i) number.divisor *= 10;

  if (absl::ConsumePrefix(&rest, "e")) {
    absl::ConsumePrefix(&rest, "+");
    Wide exponent = 0;
    if (TakeDigits(rest, exponent) == 0) return Refuse("is not a number");
    if (exponent > kMaxExponent) return Refuse("is too large");
    for (; exponent > 0 && number.digits <= kMax; --exponent) {
      number.divisor > 1 ? number.divisor /= 10 : number.digits *= 10;
    }
  }
  if (number.digits > kMax) return Refuse("is too large");
  return number;
}

// A number and its unit.
absl::StatusOr<Wide> TakeTerm(Quantity quantity, absl::string_view& rest) {
  const absl::StatusOr<Decimal> number = TakeDecimal(rest);
  if (!number.ok()) return number.status();
  const absl::string_view word = rest.substr(0, rest.find_first_of("0123456789"));
  rest.remove_prefix(word.size());

  uint64_t scale = 1;
  if (const absl::string_view name = absl::StripAsciiWhitespace(word); !name.empty()) {
    const auto units = UnitsOf(quantity);
    const auto unit = std::find_if(units.begin(), units.end(),
                                   [&](const Unit& u) { return IsOneOf(name, u.spellings); });
    if (unit == units.end()) {
      return Refuse(units.empty() ? "is not a number" : "has an unknown unit");
    }
    scale = unit->scale;
  } else if (quantity == Quantity::kNanoseconds && number->digits != 0) {
    return Refuse("has no unit");
  }
  // "0.1GiB" is rounded down, but half a byte is a mistake.
  if (scale == 1 && number->digits % number->divisor != 0) return Refuse("is not a whole number");
  return number->digits * scale / number->divisor;
}

absl::StatusOr<uint64_t> Parse(Quantity quantity, absl::string_view rest) {
  if (quantity == Quantity::kFlag) {
    if (IsOneOf(rest, "true yes y on 1")) return 1;
    if (IsOneOf(rest, "false no n off 0")) return 0;
    return Refuse("is neither true nor false");
  }
  if (absl::StartsWith(rest, "-")) return Refuse("is negative");
  absl::ConsumePrefix(&rest, "+");
  if (quantity != Quantity::kNanoseconds && absl::ConsumePrefix(&rest, "0x")) {
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(rest.begin(), rest.end(), value, 16);
    if (error == std::errc::result_out_of_range) return Refuse("is too large");
    if (error != std::errc() || end != rest.end()) return Refuse("is not a number");
    return value;
  }
  Wide sum = 0;
  do {  // A duration may have several terms, as in "1m30s".
    const absl::StatusOr<Wide> term = TakeTerm(quantity, rest);
    if (!term.ok()) return term.status();
    sum += *term;
    if (sum > kMax) return Refuse("is too large");
  } while (quantity == Quantity::kNanoseconds && !rest.empty());
  if (!rest.empty()) return Refuse("is not one number");
  return static_cast<uint64_t>(sum);
}

const char* ExampleOf(Quantity quantity) {
  if (quantity == Quantity::kBytes) return "a size such as 4096, 64KiB or 1.5GiB";
  if (quantity == Quantity::kNanoseconds) return "a duration such as 500ms, 2s or 1m30s";
  return quantity == Quantity::kFlag ? "true or false" : "a whole number such as 256";
}

// Text pasted from a web page has no-break spaces.
std::string Plain(const std::string& text) {
  return std::string(absl::StripAsciiWhitespace(
      absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"\u00a0", " "}, {"\u202f", " "}})));
}

}  // namespace

bool IsShare(const std::string& text) { return absl::StrContains(text, '%'); }

absl::StatusOr<uint64_t> ParseShare(const std::string& text, uint64_t whole) {
  const std::string plain = Plain(text);
  absl::string_view rest = absl::StripPrefix(plain, "+");
  const absl::StatusOr<Decimal> share = TakeDecimal(rest);
  if (share.ok() && absl::StripAsciiWhitespace(rest) == "%" && share->digits != 0 &&
      share->digits <= 100 * share->divisor) {
    return static_cast<uint64_t>(share->digits * whole / (100 * share->divisor)) / 1024 * 1024;
  }
  return Refuse(Quote(text) + " is not a share; write one above 0% and up to 100%, such as 25%");
}

absl::StatusOr<uint64_t> ParseQuantity(Quantity quantity, const std::string& text) {
  absl::StatusOr<uint64_t> value = Parse(quantity, Plain(text));
  if (value.ok()) return value;
  return Refuse(
      absl::StrCat(Quote(text), " ", value.status().message(), "; write ", ExampleOf(quantity)));
}

std::string FormatQuantity(Quantity quantity, uint64_t value) {
  if (quantity == Quantity::kFlag) return value != 0 ? "true" : "false";
  if (value == 0) return quantity == Quantity::kNanoseconds ? "0s" : "0";
  const Unit* best = nullptr;
  for (const Unit& unit : UnitsOf(quantity)) {
    if (value % unit.scale == 0 && (best == nullptr || unit.scale > best->scale)) best = &unit;
  }
  return best == nullptr ? absl::StrCat(value) : absl::StrCat(value / best->scale, best->name);
}

}  // namespace neap::deploy
