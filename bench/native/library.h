#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace plait::bench {

enum class Op : uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
  barrier,
  send_recv,
  subgroup,
};

enum class Type : uint8_t { float32, bfloat16 };

inline constexpr int kRoot = 0;

// Reductions are sums. all_reduce, reduce and broadcast work in place, on `input`.
struct Call {
  Op op = Op::barrier;
  Type type = Type::float32;
  bool keyed = false;
  void* input = nullptr;
  void* output = nullptr;
  size_t count = 0;  // Of one rank's part, where the operation has parts.
};

// The calls that the benchmark makes. plait_library.cc and mpi_library.cc each implement them.
class Library {
 public:
  virtual ~Library() = default;

  virtual int size() const = 0;
  virtual void barrier() = 0;
  virtual void collective(const Call& call) = 0;
  virtual void send(const Call& call, int peer) = 0;     // From `input`.
  virtual void receive(const Call& call, int peer) = 0;  // Into `output`.
  // A new group of all ranks, which lives as long as the result.
  virtual std::shared_ptr<void> form_subgroup() = 0;
  // Memory from the library's own allocator, on which its calls may be faster.
  virtual std::shared_ptr<void> allocate_shared(size_t size_bytes) = 0;
};

// The variable in which the library's launcher gives this process's rank.
extern const char* const kRankVariable;

std::unique_ptr<Library> start_library();

}  // namespace plait::bench
