#include "plait/pool.h"

#include <algorithm>
#include <optional>
#include <thread>

#include "base/cores.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/wait.h"
#include "plait/mutex.h"
#include "pool/fork_join.h"

namespace plait {
namespace {

constexpr int kMaxThreads = 1 << 16;
constexpr size_t kFailuresInMessage = 8;

int choose_size(int threads, int ranks_on_host) {
  if (threads < 0 || threads > kMaxThreads) {
    throw ArgumentError(concat("a pool's threads must be 0 to ", kMaxThreads, ", not ", threads));
  }
  if (threads > 0) return threads;
  const auto cores = static_cast<double>(allowed_cores().size());
  return std::max(1,
                  static_cast<int>(std::min(cores, cpu_quota().value_or(cores))) / ranks_on_host);
}

PoolOptions checked(PoolOptions options) {
  if (options.ranks_on_host < 1) {
    throw ArgumentError(concat("ranks_on_host must be at least 1, not ", options.ranks_on_host));
  }
  if (options.rank_on_host < 0 || options.rank_on_host >= options.ranks_on_host) {
    throw ArgumentError(concat("rank_on_host must be 0 to ", options.ranks_on_host - 1, ", not ",
                               options.rank_on_host));
  }
  return options;
}

std::string sort_and_describe(std::vector<TaskFailure>& failures) {
  std::ranges::sort(failures, {}, &TaskFailure::index);
  std::string text = concat(failures.size(), failures.size() == 1 ? " task" : " tasks", " failed");
  for (size_t i = 0; i < std::min(failures.size(), kFailuresInMessage); ++i) {
    text += concat("\n  task ", failures[i].index, ": ", describe_cause(failures[i].cause));
  }
  if (failures.size() > kFailuresInMessage) {
    text += concat("\n  and ", failures.size() - kFailuresInMessage, " more");
  }
  return text;
}

}  // namespace

// The pool's threads in one process.
class Pool::Crew {
 public:
  Crew(const PoolOptions& options, int size)
      : options_(options), cores_(allowed_cores()), quota_(cpu_quota()) {
    prepare(size);
  }
  ~Crew() { stop(); }

  bool in_child() const { return fork_guard_.in_child(); }

  SpinPolicy spin_policy(int size) const {
    const double threads = static_cast<double>(size) * options_.ranks_on_host;
    const auto cores = static_cast<double>(cores_.size());
    if (quota_ && *quota_ < std::min(threads, cores)) return SpinPolicy::none();
    return threads > cores ? SpinPolicy::crowded() : SpinPolicy::dedicated();
  }

  void run(ForkJoin::Range range) {
    const Call call(calls_);
    if (call.during_resize()) return ForkJoin(range, 1, seat_left_).run({}, SpinPolicy::none());
    ForkJoin loop(range, mailboxes_.size() + 1, seat_left_);
    loop.run(start_helpers(loop.seat_count() - 1), policy_);
  }

  void resize(int size, std::atomic<int>& published_size) {
    const ScopedLock lock(mutex_);
    uint32_t idle = 0;
    if (!calls_.compare_exchange_strong(idle, kResizing)) {
      throw Error("cannot resize or shut down a pool while a call is using its threads");
    }
    try {
      prepare(size);
    } catch (const std::bad_alloc&) {
      calls_.fetch_sub(kResizing);
      throw;
    }
    published_size.store(size, std::memory_order_relaxed);
    calls_.fetch_sub(kResizing);
  }

 private:
  static constexpr uint32_t kResizing = uint32_t{1} << 31;

  struct Helper {
    Mailbox mailbox{bell, true};
    Bell bell;
    std::atomic<bool> stopping{false};
    std::thread thread;
  };

  // Counts a call in progress.
  class Call {
   public:
    explicit Call(std::atomic<uint32_t>& calls) : calls_(calls), before_(calls.fetch_add(1)) {}
    ~Call() { calls_.fetch_sub(1); }
    bool during_resize() const { return before_ >= kResizing; }

   private:
    std::atomic<uint32_t>& calls_;
    uint32_t before_;
  };

  // Ends the threads, and makes room for those of that size. If it throws, the old size stays.
  void prepare(int size) PLAIT_REQUIRES(mutex_) {
    stop();
    helpers_.reserve(size - 1);
    mailboxes_.resize(size - 1);
    policy_ = spin_policy(size);
  }

  // Returns all that have been started. Fewer than `wanted` if the system refuses a thread.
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
      wait_until(self.bell, policy, [&] { return self.mailbox.has_offer() || self.stopping; });
      self.mailbox.serve(seat_left_);
    }
  }

  void stop() PLAIT_REQUIRES(mutex_) {
    for (const auto& helper : helpers_) {
      helper->stopping = true;
      helper->bell.ring();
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

  alignas(kCacheLineBytes) Bell seat_left_;
};

TaskError::TaskError(std::vector<TaskFailure> failures)
    : Error(sort_and_describe(failures)),
      failures_(std::make_shared<const std::vector<TaskFailure>>(std::move(failures))) {}

Pool::Pool(PoolOptions options)
    : options_(checked(options)), size_(choose_size(options.threads, options.ranks_on_host)) {}

Pool::~Pool() {
  // A parent's crew is left as it is: its threads do not exist here, and its locks may be held.
  const Crew* crew = crew_.load();
  if (crew != nullptr && !crew->in_child()) delete crew;
}

void Pool::run(std::span<const Task> tasks) {
  TaskFailures failures;
  parallel_for(tasks.size(), 1, [&](size_t begin, size_t end) {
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
  crew().resize(choose_size(threads, options_.ranks_on_host), size_);
}

SpinPolicy Pool::spin_policy() { return crew().spin_policy(size()); }

void Pool::share(size_t count, size_t grain, void (*call)(void*, size_t, size_t), void* body) {
  crew().run({count, grain, call, body});
}

Pool::Crew& Pool::crew() {
  Crew* crew = crew_.load(std::memory_order_acquire);
  if (crew != nullptr && !crew->in_child()) return *crew;
  auto fresh = std::make_unique<Crew>(options_, size());
  return crew_.compare_exchange_strong(crew, fresh.get()) ? *fresh.release() : *crew;
}

}  // namespace plait
