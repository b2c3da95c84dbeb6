#pragma once

#include <cstdint>
#include <ostream>

namespace plait {

// Makes this process run short of memory or of threads at a chosen moment.
struct Shortage {
  enum class Resource : uint8_t {
    memory,   // operator new and mmap.
    threads,  // pthread_create.
  };

  Resource resource;
  bool lasting;      // All later requests fail as well.
  uint64_t nth = 1;  // The request that fails, counted over all threads from begin().

  void begin() const;
  // Returns whether a request has failed since begin().
  static bool end();
};

std::ostream& operator<<(std::ostream& stream, const Shortage& shortage);

}  // namespace plait
