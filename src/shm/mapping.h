#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/fd.h"
#include "base/pages.h"

namespace plait {

// An anonymous file of zeros. It has no name in any file system, takes memory only where it is
// touched, and is gone with its last user, however that one ends.
Fd create_memory_file(const char* label, size_t size_bytes);
void grow_memory_file(const Fd& file, uint64_t size_bytes);

// A shared, writable mapping of part of a memory file.
class Mapping {
 public:
  enum class InChildren : uint8_t { absent, shared };

  Mapping() = default;
  // Throws if the file is too short.
  Mapping(const Fd& file, size_t size_bytes, uint64_t offset = 0,
          InChildren in_children = InChildren::absent);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_bytes_(other.size_bytes_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_bytes_, other.size_bytes_);
    return *this;
  }
  ~Mapping();

  // Puts private zeros in its place.
  void make_private() const;

  std::byte* data() const { return data_; }
  size_t size_bytes() const { return size_bytes_; }

 private:
  std::byte* data_ = nullptr;
  size_t size_bytes_ = 0;
};

}  // namespace plait
