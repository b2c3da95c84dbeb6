#pragma once

#include <cstddef>
#include <memory>

// Memory straight from mmap(). No locks: whoever holds an object guards it.

namespace plait {

inline constexpr size_t kHugePageBytes = 2 << 20;

size_t page_bytes();

// Calls munmap().
struct Unmap {
  size_t size_bytes;
  void operator()(std::byte* data) const;
};
// Owns the result of an mmap(). Its deleter holds the size.
using MappedMemory = std::unique_ptr<std::byte, Unmap>;

// Private, zeroed memory, which takes up RAM only where it is touched.
class Pages {
 public:
  Pages() = default;
  // All but the first `small_bytes` ask for huge pages.
  Pages(size_t size_bytes, size_t small_bytes);

  std::byte* data() const { return memory_.get(); }
  // Returns to the kernel the huge pages beyond the first `size_bytes`. They then read as zeros.
  void keep(size_t size_bytes);

 private:
  MappedMemory memory_;
};

}  // namespace plait
