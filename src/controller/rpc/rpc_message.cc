// Lays out a controller's request or a worker's response in one block of memory, with aligned
// arrays that the receiver uses in place. A filled message is immutable, so there is no lock.

#include "controller/rpc/rpc_message.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/arithmetic.h"
#include "base/text.h"
#include "kernels/strided.h"

namespace plait {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMaxRpcBytes = kMaxSentArrayBytes;

size_t aligned(size_t offset) { return round_up(offset, kAlignment); }

}  // namespace

bool RpcMessage::Contents::is_response() const {
  switch (kind) {
    case Kind::run:
    case Kind::run_on_all:
    case Kind::sync:
    case Kind::stop:
    case Kind::ping:
    case Kind::prepare:
    case Kind::commit:
    case Kind::cancel:
      return false;
    case Kind::result:
    case Kind::error:
      return true;
  }
  throw Error("malformed message");
}

RpcMessage::RpcMessage(size_t size_bytes) {
  void* const memory =
      size_bytes > kMaxRpcBytes ? nullptr : std::aligned_alloc(kAlignment, aligned(size_bytes));
  if (memory == nullptr) throw Error(str_format("no memory for a message of {} bytes", size_bytes));
  block_ = {std::shared_ptr<void>(memory, std::free),
            {static_cast<std::byte*>(memory), size_bytes}};
}

RpcMessage RpcMessage::encode(Kind kind, std::string_view text, const Values& values) {
  Writer head;
  head.put(kind).put_text(text).put(static_cast<uint64_t>(values.size()));
  for (const Value& value : values) put_value(head, value);
  size_t size = head.bytes().size();
  for (const Value& value : values) {
    const auto* array = std::get_if<Array>(&value);
    // The sum stops growing beyond the limit, so that it cannot overflow.
    if (array != nullptr && size <= kMaxRpcBytes) size = aligned(size) + array->size_bytes();
  }

  RpcMessage message(size);
  std::byte* const start = message.bytes().data();
  size_t offset = std::ranges::copy(head.bytes(), start).out - start;
  for (const Value& value : values) {
    const auto* array = std::get_if<Array>(&value);
    if (array == nullptr) continue;
    std::memset(start + offset, 0, aligned(offset) - offset);
    if (array->count() != 0) pack(*array, start + aligned(offset));
    offset = aligned(offset) + array->size_bytes();
  }
  return message;
}

RpcMessage::Contents RpcMessage::decode() const {
  Reader head(bytes());
  Contents contents{head.get<Kind>(), head.get_text(), {}};
  Values& values = contents.values;
  for (auto count = head.get<uint64_t>(); count > 0; --count) values.push_back(get_value(head));

  const size_t size = block_.size_bytes();
  size_t offset = size - head.rest().size();
  for (Value& value : values) {
    auto* array = std::get_if<Array>(&value);
    if (array == nullptr) continue;
    offset = aligned(offset);
    Reader::require(offset <= size &&
                    array->count() <= (size - offset) / size_bytes(array->type()));
    *array = place_array(*array, block_.slice(offset, array->size_bytes()));
    offset += array->size_bytes();
  }
  return contents;
}

}  // namespace plait
