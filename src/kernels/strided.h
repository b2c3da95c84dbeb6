#pragma once

#include "plait/array.h"

// Copies of, and overlap tests on, arrays with arbitrary strides. No state.

namespace plait {

// Copy between an array's elements, in row-major order, and size_bytes() adjacent bytes that do
// not overlap them. The gaps between elements are neither read nor written.
void pack(const Array& from, void* to);
void unpack(const void* from, const Array& to);

// Whether two elements of `array`, or one of `a` and one of `b`, share a byte. Both tests are
// exact: interleaved columns of one matrix do not overlap. They take constant time on contiguous
// arrays, and a few steps for each dimension on slices and transposes of a contiguous array. Only
// irregular strides need a longer search.
bool overlaps_itself(const Array& array);
bool overlap(const Array& a, const Array& b);

}  // namespace plait
