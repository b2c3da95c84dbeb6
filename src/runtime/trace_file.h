#pragma once

#include <functional>
#include <string>

#include "base/fd.h"
#include "base/trace.h"

namespace plait {

// The PLAIT_TRACE file, to which each rank of a job appends its timeline when it closes, and on
// SIGTERM. The file is a complete JSON array after each append. One thread at a time uses an
// object, and flock() keeps the processes apart.
class TraceFile {
 public:
  // How many events a rank keeps.
  static constexpr size_t kEvents = 200'000;

  // Opens the file. Throws ArgumentError if it cannot be written.
  explicit TraceFile(std::string path);

  // Appends events of the rank. The job's first rank to do so replaces what an earlier job
  // left. Only warns if it cannot write.
  void add(const Trace::Layout& layout, Rank rank, std::string_view process_name);

 private:
  // Calls `events` with the file offset at which its result will stand, and appends that result,
  // which must be JSON objects that are each followed by ",\n". Says whether the write worked.
  bool append(const std::function<std::string(uint64_t)>& events);

  const std::string path_;
  Fd file_;
  bool has_written_ = false;
};

}  // namespace plait
