#pragma once

#include <atomic>
#include <memory>

#include "plait/instruction.h"

namespace plait::detail {

// Becomes true once a call's error has reached the program by other means than a wait of the
// engine, such as Work::wait().
using ReportedFlag = std::shared_ptr<const std::atomic<bool>>;

// The memory that a call on a group (a collective, a send or a receive) touches. The call gives
// this to the engine in place of an instruction's reads and writes. A plain value.
//
// Calls and other instructions wait for each other whenever their accesses conflict. Between two
// calls a needless wait could be a deadlock among ranks, so the fields below limit which conflicts
// count there.
struct CallAccesses {
  MemoryRanges reads = {};
  MemoryRanges writes = {};
  // Strided arrays, each from its lowest byte to its highest, including gaps that the call does not
  // touch. These ranges never make one call wait for another.
  MemoryRanges strided_reads = {};
  MemoryRanges strided_writes = {};
  // Whether later calls wait for this one if they conflict. False for sends, receives and keyed
  // calls (collectives that are paired by CallOptions::key), which may be matched in any order.
  bool holds_up_calls = false;
  // If the call fails, the instructions that use its output are skipped, unless they are calls
  // themselves or are submitted after this flag is set. Must not be null.
  ReportedFlag reported = nullptr;
};

}  // namespace plait::detail
