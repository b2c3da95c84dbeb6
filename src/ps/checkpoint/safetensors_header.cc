// Reads and writes the JSON header of a safetensors file, with nlohmann/json. No shared state.

#include "ps/checkpoint/safetensors_header.h"

#include <algorithm>
#include <istream>
#include <nlohmann/json.hpp>
#include <set>
#include <streambuf>
#include <tuple>

#include "base/arithmetic.h"
#include "base/json.h"
#include "base/text.h"

namespace plait::ps {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int kMaxDepth = 34;                      // Of objects and arrays within each other.
// These bound the memory that reading a header takes.
constexpr size_t kMaxTensors = 1 << 16;
constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxDimensions = 64;
constexpr size_t kMaxTokenBytes = 4 << 20;

// A name from the file, short enough for a message.
std::string quote_briefly(std::string_view name) {
  const std::string_view start = shorten(name, 80);
  return quote(start) + (start.size() < name.size() ? "..." : "");
}

// Gives the JSON parser the header's text piece by piece. The parser keeps copies of all that it
// has read since the last string or number, so this throws if that grows beyond kMaxTokenBytes.
class HeaderText : public std::streambuf {
 public:
  HeaderText(const File& file, uint64_t begin, uint64_t end)
      : file_(file), next_(begin), end_(end), token_start_(begin) {}

  // The parser has read a string or a number.
  void end_token() { token_start_ = next_; }

 private:
  int_type underflow() override {
    if (next_ == end_) return traits_type::eof();
    if (next_ - token_start_ > kMaxTokenBytes) {
      throw Error(str_format("its header has a name, a value or a gap of more than {} MiB",
                             kMaxTokenBytes >> 20));
    }
    piece_.resize(std::min<uint64_t>(64 << 10, end_ - next_));
    file_.read(next_, std::as_writable_bytes(std::span(piece_)));
    next_ += piece_.size();
    std::ranges::replace(piece_, '\0', '\1');  // The parser would take a NUL for the end.
    setg(piece_.data(), piece_.data(), piece_.data() + piece_.size());
    return traits_type::to_int_type(piece_.front());
  }

  const File& file_;
  uint64_t next_;  // These three are offsets in the file.
  const uint64_t end_;
  uint64_t token_start_;
  std::string piece_;
};

// Collects the tensors from the events of Json::sax_parse(), and throws at the first fault. It
// builds no JSON tree, which could take gigabytes for a user's header. The handlers return true to
// let the parser go on.
class HeaderParser {
 public:
  HeaderParser(SafetensorsHeader& header, HeaderText& text) : header_(header), text_(text) {}

  bool start_object(size_t /*size*/) { return check(Type::object, +1); }
  bool start_array(size_t /*size*/) { return check(Type::array, +1); }
  bool end_object() { return --depth_ >= 0; }
  bool end_array() { return --depth_ >= 0; }
  bool null() { return check(Type::null); }
  bool boolean(bool /*value*/) { return check(Type::boolean); }
  bool binary(const Json::binary_t& /*value*/) { return check(Type::binary); }
  // Negative numbers come as integers, and those beyond 64 bits as floats.
  bool number_integer(int64_t /*value*/) { return check(Type::number_integer); }
  bool number_float(double /*value*/, const std::string& /*text*/) {
    return check(Type::number_float);
  }
  bool number_unsigned(uint64_t value) {
    if (field_ == "shape") append(tensor_->shape, value, kMaxDimensions);
    if (field_ == "data_offsets") append(tensor_->offsets, value, 2);
    return check(Type::number_unsigned);
  }
  bool string(const std::string& value) {
    if (field_ == "dtype") tensor_->type = shorten(value, 32);
    return check(Type::string);
  }
  bool key(const std::string& name) {
    text_.end_token();
    if (depth_ == 1) {
      if (name.size() > kMaxNameBytes) {
        throw Error(
            str_format("the name {} has more than {} bytes", quote_briefly(name), kMaxNameBytes));
      }
      if (header_.tensors.contains(name)) fail(": it lists " + quote_briefly(name) + " twice");
      name_ = name;
      tensor_ = name == "__metadata__" ? nullptr : &header_.tensors[name];
      if (header_.tensors.size() > kMaxTensors) {
        throw Error(str_format("it has more than {} tensors", kMaxTensors));
      }
      field_.clear();
      fields_.clear();
    } else if (depth_ == 2 && tensor_ != nullptr) {
      field_ = name == "dtype" || name == "shape" || name == "data_offsets" ? name : "";
      if (!field_.empty() && !fields_.insert(name).second) fail_in_field("appears twice");
    }
    return true;
  }
  bool parse_error(size_t bytes_read, const std::string& /*token*/,
                   const Json::exception& /*error*/) {
    fail(str_format(" at byte {}", bytes_read - 1));
  }

 private:
  using Type = Json::value_t;

  [[noreturn]] static void fail(const std::string& detail) {
    throw Error("its header is malformed" + detail);
  }
  [[noreturn]] void fail_in_field(std::string_view fault) const {
    fail(str_format(": {} of {} {}", quote(field_), quote_briefly(name_), fault));
  }

  void append(std::vector<uint64_t>& numbers, uint64_t number, size_t most) const {
    if (numbers.size() == most) fail_in_field(str_format("has more than {} numbers", most));
    numbers.push_back(number);
  }

  // Throws unless a value of this type may stand here. `levels` is 1 for an object or an array,
  // which nests one level deeper.
  bool check(Type type, int levels = 0) {
    if (levels == 0 && type != Type::null && type != Type::boolean) text_.end_token();
    if (depth_ == 0) {
      if (type != Type::object) fail(": it is not a JSON object");
    } else if (depth_ == 1 && tensor_ != nullptr) {
      if (type != Type::object) fail(": " + quote_briefly(name_) + " is not a JSON object");
    } else if (field_ == "dtype") {
      if (type != Type::string) fail_in_field("is not a string");
    } else if (!field_.empty() && type != (depth_ == 2 ? Type::array : Type::number_unsigned)) {
      fail_in_field("is not a list of whole numbers from 0 to 2^64 - 1");
    }
    depth_ += levels;
    if (depth_ > kMaxDepth) fail(": it is nested too deeply");
    return true;
  }

  SafetensorsHeader& header_;
  HeaderText& text_;
  int depth_ = 0;     // 1 inside the header, and 2 inside one of its entries.
  std::string name_;  // Of the current entry.
  SafetensorsHeader::Tensor* tensor_ = nullptr;  // Null in the metadata, which is skipped.
  std::string field_;  // The tensor's current field. Empty for an unknown one, which is skipped.
  std::set<std::string> fields_;  // Its known fields so far.
};

// Each tensor must have two offsets. Empty tensors may lie anywhere.
void refuse_overlaps(const SafetensorsHeader& header) {
  std::vector<std::tuple<uint64_t, uint64_t, std::string_view>> ranges;
  for (const auto& [name, tensor] : header.tensors) {
    const uint64_t begin = tensor.offsets[0], end = tensor.offsets[1];
    if (begin > end)
      throw Error("it is damaged: " + quote_briefly(name) + " ends before it starts");
    if (begin < end) ranges.emplace_back(begin, end, name);
  }
  std::ranges::sort(ranges);
  for (size_t i = 1; i < ranges.size(); ++i) {
    const auto& [previous_begin, previous_end, previous_name] = ranges[i - 1];
    const auto& [begin, end, name] = ranges[i];
    if (begin >= previous_end) continue;
    throw Error(str_format("it is damaged: {} and {} overlap", quote_briefly(previous_name),
                           quote_briefly(name)));
  }
}

}  // namespace

SafetensorsHeader SafetensorsHeader::read(const File& file) {
  const uint64_t size_bytes = file.size_bytes();
  uint64_t length = 0;
  if (size_bytes >= sizeof(length)) file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length == 0 || length > std::min(kMaxHeaderBytes, size_bytes - sizeof(length))) {
    throw Error("it is not a safetensors file, or is cut short");
  }
  SafetensorsHeader header{.data_offset = sizeof(length) + length};
  HeaderText text(file, sizeof(length), header.data_offset);
  HeaderParser parser(header, text);
  std::istream stream(&text);
  Json::sax_parse(stream, &parser);
  for (const auto& [name, tensor] : header.tensors) {
    if (tensor.offsets.size() != 2) throw Error(quote_briefly(name) + " has no data_offsets");
    header.data_bytes = std::max({header.data_bytes, tensor.offsets[0], tensor.offsets[1]});
  }
  refuse_overlaps(header);
  if (header.data_bytes == size_bytes - header.data_offset) return header;
  throw Error(str_format("it is damaged: its header lists {} bytes of data, and it has {}",
                         header.data_bytes, size_bytes - header.data_offset));
}

uint64_t SafetensorsHeader::write(const File& file, const std::string& table, uint64_t rows,
                                  uint64_t dim) {
  const uint64_t keys_end = rows * sizeof(int64_t);
  const uint64_t end = keys_end + rows * dim * sizeof(float);
  // Not a Json object, whose destructor could abort the process when memory is short.
  std::string text =
      str_format(R"({{"__metadata__":{{"table":{0}}},)"
                 R"("keys":{{"dtype":"I64","shape":[{1}],"data_offsets":[0,{3}]}},)"
                 R"("weights":{{"dtype":"F32","shape":[{1},{2}],"data_offsets":[{3},{4}]}}}})",
                 json_string(table), rows, dim, keys_end, end);
  text.resize(round_up(text.size(), 8), ' ');  // So that the data is aligned.
  file.write(0, bytes_of(uint64_t{text.size()}));
  file.write(sizeof(uint64_t), std::as_bytes(std::span(text)));
  return sizeof(uint64_t) + text.size();
}

}  // namespace plait::ps
