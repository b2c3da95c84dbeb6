// Opens the Plait context behind a process group, and lists the open ones so that all can be closed
// at exit. `open_contexts_mutex` guards that list, and is not held while a context closes.

#include "shared_context.h"

#include <plait/mutex.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <vector>

#include "interpreter.h"
#include "rendezvous.h"

namespace plait::adapter {
namespace {

Mutex open_contexts_mutex;
std::vector<std::weak_ptr<SharedContext>> open_contexts PLAIT_GUARDED_BY(open_contexts_mutex);

std::shared_ptr<SharedContext> listed(Context opened) {
  auto context = std::make_shared<SharedContext>(std::move(opened));
  const ScopedLock lock(open_contexts_mutex);
  std::erase_if(open_contexts,
                [](const std::weak_ptr<SharedContext>& other) { return other.expired(); });
  open_contexts.push_back(context);
  return context;
}

}  // namespace

// plait._core adds the open context to share with, if any. It also sets `call_site`, and replaces
// `check_interrupt` by one that works both for the adapter's calls and for its own.
ContextOptions context_options(Rank rank, int size) {
  ContextOptions options{.rank = rank, .size = size, .check_interrupt = check_signals};
  const pybind11::gil_scoped_acquire gil;
  pybind11::module_::import("plait._sharing")
      .attr("complete_options")(pybind11::capsule(&options, "plait.ContextOptions"));
  return options;
}

std::shared_ptr<SharedContext> SharedContext::open(c10d::Store& store, Rank rank, int size,
                                                   Milliseconds timeout) {
  const WithoutGil unlocked;
  ContextOptions options = context_options(rank, size);
  options.timeout = timeout;
  options.store = key_value_store(store);
  return listed(translating(timeout, [&] { return Context(options); }));
}

std::shared_ptr<SharedContext> SharedContext::within(const Group& group, Milliseconds timeout) {
  const WithoutGil unlocked;
  context_options(group.rank(), group.size());  // Lets plait._core check for this module's Ctrl-C.
  const GroupOptions options{.name = group.name() + " for PyTorch", .timeout = timeout};
  return listed(translating(timeout, [&] { return Context::within(group, options); }));
}

void SharedContext::close_all() {
  ScopedLock lock(open_contexts_mutex);
  const std::vector<std::weak_ptr<SharedContext>> contexts = open_contexts;
  lock.unlock();
  for (const std::weak_ptr<SharedContext>& weak : contexts) {
    if (const std::shared_ptr<SharedContext> context = weak.lock()) context->close();
  }
}

SharedContext::SharedContext(Context context) : context_(std::move(context)), pid_(getpid()) {}

bool SharedContext::in_forked_child() const { return getpid() != pid_; }

void SharedContext::close() const {
  if (in_forked_child()) return;
  const WithoutGil unlocked;
  context_.close();
}

}  // namespace plait::adapter
