#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "plait/error.h"
#include "plait/export.h"
#include "plait/instruction.h"
#include "plait/pool.h"
#include "plait/types.h"

namespace plait {

struct EngineOptions {
  // Once a stream has `high_water` unfinished instructions, its submitters wait until it has
  // `low_water`. Other streams are not affected.
  size_t high_water = 1024;
  size_t low_water = 512;
  // A wait that lasts this long prints a stall report, once.
  Seconds stall_warning{60};
  // Called about every 50 ms by a thread that waits in the engine. What it throws ends the wait.
  std::function<void()> check_interrupt{};
};

enum class StreamOrder {
  // In the order of submission, each instruction after the one before has ended.
  ordered,
  // By reads and writes alone, with as many `run` bodies at once as the pool has threads.
  concurrent,
};

// An instruction failed. Of all that failed since the last such error, this is the one that was
// submitted first.
class PLAIT_API InstructionError : public Error {
 public:
  InstructionError(const std::string& message, Label instruction, std::exception_ptr cause,
                   std::vector<Rank> ranks = {})
      : Error(message, std::move(ranks)), instruction_(instruction), cause_(std::move(cause)) {}

  std::string_view instruction() const { return instruction_.view(); }
  // What the body threw or passed to Done. Null if it failed on another rank, which ranks() names.
  const std::exception_ptr& cause() const { return cause_; }

 private:
  Label instruction_;
  std::exception_ptr cause_;
};

// Runs instructions in the background. The results are the same as if they ran one by one in the
// order of submission. All methods may be called from any thread.
//
// A failure skips the instructions that read or write what the failed one writes, and in turn those
// that depend on the skipped ones, until wait() has thrown the failure. All others run, also later
// ones on the same stream.
//
// Threads start with the first `run` body. At most as many run bodies at once as the pool has
// threads, not counting those that have been in one body for a millisecond or two. So a body that
// blocks delays other streams by no more than that. In a forked child an engine can only be
// destroyed; submit and wait throw.
class PLAIT_API Engine {
 public:
  // Borrows `pool`. The engine's number of threads is the pool's size at this moment.
  explicit Engine(Pool& pool, EngineOptions options = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Calls shutdown(), but ignores interrupts.
  ~Engine();

  Stream make_stream(std::string name, StreamOrder order = StreamOrder::ordered);

  // Returns at once, unless the stream is at its high water mark and the caller is outside any
  // instruction. If it throws, nothing was submitted; after shutdown() it throws CancelledError.
  void submit(Instruction instruction);
  // Submits all of `instructions` and moves from them, or throws and leaves them untouched. Once
  // their streams have room they are submitted together, however many they are.
  void submit(std::span<Instruction> instructions);
  // Submits an instruction that also waits until all earlier ones, on all streams, have ended.
  void submit_after_all(Instruction instruction);
  // Submits a copy between arrays of one type and count. They may be strided, and may overlap.
  void copy(const Array& to, const Array& from, Stream stream = {});

  // Waits until all instructions that were submitted before this call have ended, then throws
  // InstructionError if any has failed. A TimeoutError, which holds a stall report, or an
  // interrupt changes nothing. Not for use inside an instruction, which would wait for itself.
  void wait(Seconds timeout = Seconds::max());

  // The oldest unfinished instructions and what each waits for, one a line. Empty if none.
  std::string stall_report() const;

  // Runs what can run without a further Done call or leave(), skips the rest and ends the threads.
  // Inside an instruction it returns at once, and the shutdown completes in the background. May be
  // called again.
  void shutdown();

 private:
  friend class detail::Scheduler;

  std::shared_ptr<detail::Scheduler> scheduler_;  // Shared with threads, streams and Done tokens.
  Stream own_stream_;
};

}  // namespace plait
