#pragma once

#include <plait/context.h>
#include <sys/types.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "errors.h"

namespace plait::adapter {

// The options of a context in this process, with the hooks into Python. It takes the GIL.
ContextOptions context_options(Rank rank, int size);

// The plait::Context that a process group shares with the groups made from it. It closes when the
// last of them releases it, even if handles to their work live on. Immutable; the Context itself is
// safe to use from any thread.
class SharedContext {
 public:
  // Waits for all ranks. If all have the same plait.init() context open, the new context shares
  // that one's threads and connections.
  static std::shared_ptr<SharedContext> open(c10d::Store& store, Rank rank, int size,
                                             Milliseconds timeout);

  // A context of the members of `group`, on its runtime. They all call it.
  static std::shared_ptr<SharedContext> within(const Group& group, Milliseconds timeout);

  // Closes every SharedContext of the process. Must precede the interpreter's finalisation, during
  // which a callback that took the GIL would abort the process.
  static void close_all();

  explicit SharedContext(Context context);
  ~SharedContext() { close(); }
  SharedContext(const SharedContext&) = delete;
  SharedContext& operator=(const SharedContext&) = delete;

  const Context& get() const { return context_; }
  bool in_forked_child() const;

 private:
  void close() const;

  Context context_;
  pid_t pid_;
};

}  // namespace plait::adapter
