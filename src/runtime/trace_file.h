#pragma once

#include <functional>
#include <string>

#include "base/fd.h"
#include "base/trace.h"

namespace plait {

// The file that a job's ranks add their timelines to, each when it closes. It is whole JSON after
// each of them.
class TraceFile {
 public:
  // How many events a rank keeps.
  static constexpr size_t kEvents = 200'000;

  // Throws ArgumentError if it cannot be written.
  explicit TraceFile(std::string path);

  // Replaces what an earlier job left. Warns if it fails.
  void add(Trace& trace, Rank rank, std::string_view process_name);

 private:
  // Adds what `events` returns for the offset at which it will stand. Says whether that worked.
  bool append(const std::function<std::string(uint64_t)>& events);

  const std::string path_;
  Fd file_;
  bool has_written_ = false;
};

}  // namespace plait
