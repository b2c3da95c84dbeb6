#pragma once

#include <string_view>

#include "base/buffer_pool.h"
#include "base/wire.h"
#include "plait/controller.h"

// Encodes the values that users send between ranks, for the controller and for pipelines. An array
// is encoded as a header, its type and shape. Where its elements go is up to the caller, who may
// copy them or send them in place. No state.

namespace plait {

inline constexpr size_t kMaxSentTextBytes = size_t{1} << 30;
inline constexpr size_t kMaxSentArrayBytes = size_t{1} << 46;

// These throw ArgumentError for a text or array above its limit, and for an array with an unknown
// type or null data.
void require_sendable_text(std::string_view text);
void require_sendable_array(const Array& array);

// The get functions throw Error for a malformed message. An array that they return is only a
// header, with null data; see place_array().
void put_array_header(Writer& writer, const Array& array);
Array get_array_header(Reader& reader);
// A value starts with a tag for its type. put_value() makes the checks above.
void put_value(Writer& writer, const Value& value);
Value get_value(Reader& reader);

// A contiguous array with the type and shape of `header`, which lies in `memory` and keeps it
// alive. `memory` must be large enough; that is not checked.
Array place_array(const Array& header, const Buffer& memory);

}  // namespace plait
