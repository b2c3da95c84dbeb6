// The fork-join thread pool: it chooses its size, starts helper threads on demand, and lends them
// to each parallel_for(). Threads::mutex_ guards starting and stopping threads. Calls take no lock
// once the threads run: an atomic count of calls keeps them apart from resize().

#include "plait/pool.h"

#include <algorithm>
#include <optional>
#include <thread>

#include "base/cores.h"
#include "base/fork_guard.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/wait.h"
#include "plait/mutex.h"
#include "pool/fork_join.h"

namespace plait {
namespace {

constexpr int kMaxThreads = 1 << 16;
constexpr size_t kFailuresInMessage = 8;

// The pool's size, counting the calling thread. With `threads` 0, this rank's share of the cores.
int choose_size(int threads, int ranks_on_host) {
  if (threads < 0 || threads > kMaxThreads) {
    throw ArgumentError(
        str_format("a pool's threads must be 0 to {}, not {}", kMaxThreads, threads));
  }
  if (threads > 0) return threads;
  const auto cores = static_cast<double>(allowed_cores().size());
  const double usable = std::min(cores, cpu_quota().value_or(cores));
  return std::max(1, static_cast<int>(usable) / ranks_on_host);
}

PoolOptions checked(PoolOptions options) {
  if (options.ranks_on_host < 1) {
    throw ArgumentError(
        str_format("ranks_on_host must be at least 1, not {}", options.ranks_on_host));
  }
  if (options.rank_on_host < 0 || options.rank_on_host >= options.ranks_on_host) {
    throw ArgumentError(str_format("rank_on_host must be 0 to {}, not {}",
                                   options.ranks_on_host - 1, options.rank_on_host));
  }
  return options;
}

std::string sort_and_describe(std::vector<TaskFailure>& failures) {
  std::ranges::sort(failures, {}, &TaskFailure::index);
  std::string text =
      str_format("{} task{} failed", failures.size(), failures.size() == 1 ? "" : "s");
  for (size_t i = 0; i < std::min(failures.size(), kFailuresInMessage); ++i) {
    text += str_format("\n  task {}: {}", failures[i].index, describe_cause(failures[i].cause));
  }
  if (failures.size() > kFailuresInMessage) {
    text += str_format("\n  and {} more", failures.size() - kFailuresInMessage);
  }
  return text;
}

}  // namespace

// The pool's helper threads. A forked child has none of them, so it makes a new Threads.
class Pool::Threads {
 public:
  Threads(const PoolOptions& options, int size)
      : options_(options), cores_(allowed_cores()), quota_(cpu_quota()) {
    prepare(size);
  }
  ~Threads() { stop(); }

  bool in_child() const { return fork_guard_.in_child(); }

  SpinPolicy spin_policy(int size) const {
    const double threads = static_cast<double>(size) * options_.ranks_on_host;
    const auto cores = static_cast<double>(cores_.size());
    if (quota_ && *quota_ < std::min(threads, cores)) return SpinPolicy::none();
    return threads > cores ? SpinPolicy::crowded() : SpinPolicy::dedicated();
  }

  void run(ForkJoin::Range range) {
    const bool resizing = calls_.fetch_add(1) >= kResizing;
    const ScopeExit end_call([this] { calls_.fetch_sub(1); });
    // A call that meets a resize runs on the calling thread alone.
    if (resizing)
      return ForkJoin(range, /*max_queues=*/1, helper_done_).run({}, SpinPolicy::none());
    ForkJoin fork_join(range, mailboxes_.size() + 1, helper_done_);
    fork_join.run(start_helpers(fork_join.queue_count() - 1), policy_);
  }

  void resize(int size, std::atomic<int>& published_size) {
    const ScopedLock lock(mutex_);
    uint32_t idle = 0;
    if (!calls_.compare_exchange_strong(idle, kResizing)) {
      throw Error("cannot resize or shut down a pool while a call is using its threads");
    }
    const ScopeExit end_resize([this] { calls_.fetch_sub(kResizing); });
    prepare(size);
    published_size.store(size, std::memory_order_relaxed);
  }

 private:
  static constexpr uint32_t kResizing = uint32_t{1} << 31;

  struct Helper {
    Mailbox mailbox{wakeup, /*open=*/true};
    EventCount wakeup;
    std::atomic<bool> stopping{false};
    std::thread thread;
  };

  // Ends the threads, and reserves room for a pool of `size`. If it throws, the old size stays.
  void prepare(int size) PLAIT_REQUIRES(mutex_) {
    stop();
    helpers_.reserve(size - 1);
    mailboxes_.resize(size - 1);
    policy_ = spin_policy(size);
  }

  // Returns the mailboxes of all started helpers: fewer than `wanted` if the system refuses a
  // thread.
  std::span<Mailbox* const> start_helpers(size_t wanted) {
    if (started_.load(std::memory_order_acquire) < wanted) {
      const ScopedLock lock(mutex_);
      try {
        while (helpers_.size() < wanted) start_helper();
      } catch (const Error& error) {
        if (!std::exchange(warned_, true)) warn(describe_cause(std::current_exception()));
      }
    }
    return {mailboxes_.data(), started_.load(std::memory_order_acquire)};
  }

  void start_helper() PLAIT_REQUIRES(mutex_) {
    // The first core of this rank's share is left to the caller.
    const size_t place = options_.rank_on_host * (mailboxes_.size() + 1) + helpers_.size() + 1;
    auto helper = std::make_unique<Helper>();
    helper->thread = start_thread("plait-pool", [this, self = helper.get(), place] {
      if (options_.pin) pin_to_core(cores_[place % cores_.size()]);
      help(*self);
    });
    mailboxes_[helpers_.size()] = &helper->mailbox;
    helpers_.push_back(std::move(helper));
    started_.store(helpers_.size(), std::memory_order_release);
  }

  void help(Helper& self) {
    const SpinPolicy policy = policy_;
    while (!self.stopping) {
      wait_until(self.wakeup, policy, [&] { return self.mailbox.has_offer() || self.stopping; });
      self.mailbox.serve(helper_done_);
    }
  }

  void stop() PLAIT_REQUIRES(mutex_) {
    for (const auto& helper : helpers_) {
      helper->stopping = true;
      helper->wakeup.notify();
    }
    for (const auto& helper : helpers_) helper->thread.join();
    helpers_.clear();
    started_.store(0, std::memory_order_relaxed);
  }

  const ForkGuard fork_guard_;
  const PoolOptions options_;
  const std::vector<int> cores_;
  const std::optional<double> quota_;

  // Calls in progress, plus kResizing while resize() changes the fields below.
  std::atomic<uint32_t> calls_{0};
  SpinPolicy policy_;
  std::vector<Mailbox*> mailboxes_;  // One for each possible helper.
  std::atomic<size_t> started_{0};   // Release: publishes that many of mailboxes_.

  Mutex mutex_;
  std::vector<std::unique_ptr<Helper>> helpers_ PLAIT_GUARDED_BY(mutex_);
  bool warned_ PLAIT_GUARDED_BY(mutex_) = false;

  alignas(kCacheLineBytes) EventCount helper_done_;
};

TaskError::TaskError(std::vector<TaskFailure> failures)
    : Error(sort_and_describe(failures)),
      failures_(std::make_shared<const std::vector<TaskFailure>>(std::move(failures))) {}

Pool::Pool(PoolOptions options)
    : options_(checked(options)), size_(choose_size(options.threads, options.ranks_on_host)) {}

Pool::~Pool() {
  // A forked child leaks its parent's Threads: the threads do not exist here, and the lock may be
  // held.
  const Threads* current = threads_.load();
  if (current != nullptr && !current->in_child()) delete current;
}

void Pool::run(std::span<const Task> tasks) {
  TaskFailures failures;
  parallel_for(tasks.size(), /*grain=*/1, [&](size_t begin, size_t end) {
    for (size_t index = begin; index < end; ++index) {
      try {
        tasks[index].body()();
      } catch (...) {
        failures.add(index);
      }
    }
  });
  failures.raise_if_any();
}

void Pool::resize(int threads) {
  own_threads().resize(choose_size(threads, options_.ranks_on_host), size_);
}

SpinPolicy Pool::spin_policy() { return own_threads().spin_policy(size()); }

void Pool::run_parallel(size_t count, size_t grain, void (*call)(void*, size_t, size_t),
                        void* body) {
  own_threads().run({count, grain, call, body});
}

Pool::Threads& Pool::own_threads() {
  Threads* current = threads_.load(std::memory_order_acquire);
  if (current != nullptr && !current->in_child()) return *current;
  auto fresh = std::make_unique<Threads>(options_, size());
  return threads_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

}  // namespace plait
