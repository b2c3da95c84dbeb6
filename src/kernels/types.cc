// The names and sizes of the data types, and the names of the reduction operations and the
// compressions. Constant tables, and no other state.

#include "plait/types.h"

#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "base/text.h"
#include "plait/error.h"

namespace plait {
namespace {

struct TypeInfo {
  std::string_view name;
  size_t size_bytes;
};

// Each table is in the order of its enum.
constexpr auto kTypes = std::to_array<TypeInfo>({
    {"bool", 1},           {"int8", 1},
    {"uint8", 1},          {"int16", 2},
    {"uint16", 2},         {"int32", 4},
    {"uint32", 4},         {"int64", 8},
    {"uint64", 8},         {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"complex32", 4},
    {"complex64", 8},      {"complex128", 16},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"bits8", 1},
    {"bits16", 2},         {"bits32", 4},
});
constexpr auto kOpNames = std::to_array<std::string_view>(
    {"sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum"});
constexpr auto kCompressionNames = std::to_array<std::string_view>({"none", "bfloat16", "int8"});
static_assert(kTypes.size() == kDataTypeCount && kOpNames.size() == kReduceOpCount &&
              kCompressionNames.size() == kCompressionCount);

constexpr std::string_view kUnknown = "unknown";

[[noreturn, gnu::cold, gnu::noinline]] void throw_unknown_type(size_t value) {
  throw ArgumentError(str_format("no data type has the value {}", value));
}

template <typename Enum>
std::string_view name_in(std::span<const std::string_view> names, Enum value) {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? names[index] : kUnknown;
}

// `table` is in the order of `Enum`, and `name_of` gives an entry's name.
template <typename Enum, typename Table, typename NameOf = std::identity>
std::optional<Enum> find_name(const Table& table, std::string_view text, NameOf name_of = {}) {
  const auto found = std::ranges::find(table, text, name_of);
  if (found == table.end()) return std::nullopt;
  return static_cast<Enum>(found - table.begin());
}

}  // namespace

size_t size_bytes(DataType type) {
  const auto index = static_cast<size_t>(type);
  if (index >= kTypes.size()) throw_unknown_type(index);
  return kTypes[index].size_bytes;
}

std::string_view name(DataType type) {
  const auto index = static_cast<size_t>(type);
  return index < kTypes.size() ? kTypes[index].name : kUnknown;
}

std::string_view name(ReduceOp op) { return name_in(kOpNames, op); }

std::string_view name(Compression compression) { return name_in(kCompressionNames, compression); }

std::optional<DataType> parse_data_type(std::string_view text) {
  return find_name<DataType>(kTypes, text, &TypeInfo::name);
}

std::optional<ReduceOp> parse_reduce_op(std::string_view text) {
  return find_name<ReduceOp>(kOpNames, text);
}

std::optional<Compression> parse_compression(std::string_view text) {
  const auto found = find_name<Compression>(kCompressionNames, text);
  return found == Compression::none ? std::nullopt : found;
}

}  // namespace plait
