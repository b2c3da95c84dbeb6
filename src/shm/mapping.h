#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>

#include "base/fd.h"
#include "base/pages.h"

// Memory files (memfd) and their mappings, from which all of Plait's shared memory is made. No
// locks: a Mapping's users synchronise their accesses to its bytes.

namespace plait {

// An anonymous file of zeros. It has no name in any file system, takes memory only where it is
// touched, and disappears with its last user, even if that one is killed.
Fd create_memory_file(const char* label, size_t size_bytes);
// `size_bytes` is the new total size.
void grow_memory_file(const Fd& file, uint64_t size_bytes);
struct stat memory_file_status(const Fd& file);

// A shared, writable mapping of part of a memory file.
class Mapping {
 public:
  // Whether a forked child inherits the mapping.
  enum class InChildren : uint8_t { absent, shared };

  Mapping() = default;
  // `offset` must be a multiple of the page size. Throws if the file is too short. The mapping
  // stays valid after `file` is closed.
  Mapping(const Fd& file, size_t size_bytes, uint64_t offset = 0,
          InChildren in_children = InChildren::absent);
  // Replaces the mapping with private zeros at the same address, which releases the file.
  void make_private() const;

  std::byte* data() const { return memory_.get(); }
  size_t size_bytes() const { return memory_.get_deleter().size_bytes; }

 private:
  MappedMemory memory_;
};

}  // namespace plait
