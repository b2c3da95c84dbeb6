#pragma once

#include <plait/context.h>
#include <sys/types.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "errors.h"

namespace plait::adapter {

// A context that a process group shares with the groups made from it. It closes when the last of
// them lets go, even if handles to their work live on.
class Job {
 public:
  // Waits for all ranks. If all have the context of one plait.init() open, it shares with that.
  static std::shared_ptr<Job> open(c10d::Store& store, Rank rank, int size, Milliseconds timeout);

  // Closes every job of the process. Must precede the interpreter's finalisation, during which a
  // callback that took the GIL would abort the process.
  static void close_all();

  explicit Job(Context context);
  ~Job() { close(); }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const Context& context() const { return context_; }
  bool in_forked_child() const;

 private:
  void close() const;

  Context context_;
  pid_t pid_;
};

}  // namespace plait::adapter
