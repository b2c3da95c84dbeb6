// ReadOnlyCheckpoint, which plait/ps_checkpoint.h documents: it keeps one version of a checkpoint
// in service, and prepares the next beside it.
//
// `version_lock_` guards the version in service. Pulls share it; a refresh holds it alone only to
// swap the version, and for each small portion of a merge. `refresh_mutex_` lets one refresh run at
// a time, and is taken first. Only a refresh changes tables, so it may read them without the other
// lock.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <shared_mutex>
#include <thread>

#include "base/buffer_pool.h"
#include "base/clock.h"
#include "base/event_count.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/wait.h"
#include "plait/mutex.h"
#include "plait/ps_checkpoint.h"
#include "ps/checkpoint/chain.h"
#include "ps/row_chunk.h"
#include "ps/serving/served_table.h"
#include "runtime/settings.h"

namespace plait::ps {
namespace {

// A readers-writer lock at which both sides queue. With std::shared_mutex alone, pulls that overlap
// would keep a refresh out for ever.
class FairSharedMutex {
 public:
  void lock() {
    const ScopedLock queued(turnstile_);
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }
  void lock_shared() {
    const ScopedLock queued(turnstile_);
    mutex_.lock_shared();
  }
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  Mutex turnstile_;
  std::shared_mutex mutex_;
};

struct ServedVersion {
  uint64_t id = 0;
  uint64_t steps = 0;
  std::shared_ptr<const State> state;
  std::map<std::string, ServedTable> tables;
};

Path absolute_with_links(const Path& path) {
  resolve(path);  // Throws ArgumentError if it is no usable path.
  return std::filesystem::absolute(path);
}

}  // namespace

class ReadOnlyCheckpoint::Core {
 public:
  Core(const Path& folder, const OpenOptions& options);
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core() { close(); }

  // A fork copies the locks of the `follower_` thread but not that thread, so the child must not
  // use this object.
  bool forked() const { return follower_pid_ != 0 && follower_pid_ != ::getpid(); }

  // Returns `body(version)`, during which the version does not change.
  template <typename Body>
  auto with_version(Body&& body) {
    require_own_process();
    const std::shared_lock held(version_lock_);
    require_open();
    return body(*version_);
  }
  const ServedTable& find(const ServedVersion& version, const std::string& name) const;
  Array pull(const ServedVersion& version, const TableKeys& request) const;
  bool refresh(const Progress& progress);
  void close();

 private:
  static constexpr size_t kMaxPooledBytes = 32 << 20;

  void require_open() const;
  void require_own_process() const;
  bool take_up_latest(const Progress& progress);
  std::shared_ptr<ServedVersion> read_version(const Manifest& latest, const ServedVersion* current,
                                              const Progress& progress) const;
  void merge_changes(ServedVersion& version);
  void follow(Seconds interval);

  FileSystem& files_ = FileSystem::real();
  const Path folder_;  // With its links, so that one may be pointed at a new checkpoint.
  const std::map<std::string, InitialRows> initial_rows_;
  const RowKernels& kernels_ = RowKernels::for_isa(Settings::from_environment().isa);
  const BufferPool buffers_{kMaxPooledBytes};

  Mutex refresh_mutex_;
  std::atomic<std::thread::id> refresher_;  // Detects a call from a callback or signal handler.
  FairSharedMutex version_lock_;
  std::shared_ptr<ServedVersion> version_;
  std::atomic<bool> closed_{false};
  EventCount closing_;
  std::thread follower_;
  pid_t follower_pid_ = 0;
};

ReadOnlyCheckpoint::Core::Core(const Path& folder, const OpenOptions& options)
    : folder_(absolute_with_links(folder)), initial_rows_(options.initial_rows) {
  const Seconds interval = options.interval;
  if (!(interval > Seconds::zero() && interval <= std::chrono::hours(24))) {
    throw ArgumentError(str_format("interval is {}, but must be more than 0 and at most a day",
                                   plait::describe(interval)));
  }
  refresh(options.progress);
  for (const auto& [name, initial] : initial_rows_) find(*version_, name);
  if (!options.follow) return;
  follower_pid_ = ::getpid();
  follower_ = start_thread("plait-follow", [this, interval] { follow(interval); });
}

void ReadOnlyCheckpoint::Core::require_open() const {
  if (closed_)
    throw CancelledError(str_format("the checkpoint {} is closed", quote(folder_.native())));
}

void ReadOnlyCheckpoint::Core::require_own_process() const {
  if (!forked()) return;
  throw ArgumentError(
      str_format("a checkpoint that follows {} does not survive a fork; open it in this process",
                 quote(folder_.native())));
}

const ServedTable& ReadOnlyCheckpoint::Core::find(const ServedVersion& version,
                                                  const std::string& name) const {
  const auto found = version.tables.find(name);
  if (found != version.tables.end()) return found->second;
  throw ArgumentError(str_format("{} has no {}", quote(folder_.native()), title_of(name)));
}

Array ReadOnlyCheckpoint::Core::pull(const ServedVersion& version, const TableKeys& request) const {
  const ServedTable& table = find(version, request.table);
  const Buffer rows = buffers_.take(request.keys.size() * table.dim() * sizeof(float));
  table.pull(kernels_, request.keys, rows.as<float>());
  const std::array<int64_t, 2> shape = {std::ssize(request.keys),
                                        static_cast<int64_t>(table.dim())};
  return to_array(rows, shape);
}

bool ReadOnlyCheckpoint::Core::refresh(const Progress& progress) {
  require_own_process();
  if (refresher_.load() == std::this_thread::get_id()) {
    throw ArgumentError("a callback or signal handler cannot refresh during a refresh");
  }
  const ScopedLock held(refresh_mutex_);
  refresher_ = std::this_thread::get_id();
  const ScopeExit ends_refresh([this] { refresher_ = std::thread::id(); });
  return take_up_latest(progress);
}

bool ReadOnlyCheckpoint::Core::take_up_latest(const Progress& progress) {
  std::shared_ptr<ServedVersion> current;
  {
    const std::shared_lock held(version_lock_);
    require_open();
    current = version_;
  }
  if (current) merge_changes(*current);  // In case the last merge ran out of memory.
  const std::shared_ptr<ServedVersion> next =
      with_latest(files_, folder_, [&](const Manifest& latest) {
        return current && latest.id == current->id ? nullptr
                                                   : read_version(latest, current.get(), progress);
      });
  if (!next) return false;
  {
    const std::unique_lock held(version_lock_);
    require_open();
    version_ = next;
  }
  current.reset();
  merge_changes(*next);
  return true;
}

std::shared_ptr<ServedVersion> ReadOnlyCheckpoint::Core::read_version(
    const Manifest& latest, const ServedVersion* current, const Progress& progress) const {
  auto next = std::make_shared<ServedVersion>();
  next->id = latest.id;
  next->steps = latest.steps;
  // The state comes first, since the job's next delta removes its file.
  next->state = std::make_shared<const State>(read_state(files_, folder_, latest));
  const Manifest chain = read_chain(files_, folder_, latest, current != nullptr ? current->id : 0);
  const bool continues = current != nullptr && chain.previous_id == current->id;
  check_row_files(files_, folder_, chain);

  uint64_t done_bytes = 0, total_bytes = 0;
  for (const SavedTable& saved : chain.tables) total_bytes += row_file_bytes(saved);
  const ServedTable::OnRead on_read = [&](size_t size_bytes) {
    require_open();
    if (progress) progress(done_bytes += size_bytes, total_bytes);
  };
  const auto entry = [](const auto& map, const std::string& name) {
    const auto found = map.find(name);
    return found != map.end() ? &found->second : nullptr;
  };
  for (const SavedTable& saved : chain.tables) {
    next->tables.try_emplace(saved.name, files_, folder_, saved,
                             continues ? entry(current->tables, saved.name) : nullptr,
                             entry(initial_rows_, saved.name), on_read);
  }
  return next;
}

void ReadOnlyCheckpoint::Core::merge_changes(ServedVersion& version) {
  for (auto& [name, table] : version.tables) {
    while (table.has_changes() && !closed_) {
      std::unique_ptr<RowMap> merged;  // Freed after the lock is released.
      const std::unique_lock held(version_lock_);
      merged = table.merge_some();
    }
  }
}

void ReadOnlyCheckpoint::Core::follow(Seconds interval) {
  std::string last_warning;
  const SystemClock clock;
  for (Seconds pause = interval;;) {
    const Time wake_at = deadline_after(clock.now(), pause);
    if (wait_until(closing_, SpinPolicy::none(), [this] { return closed_.load(); }, wake_at))
      return;
    const Time start = clock.now();
    try {
      refresh(/*progress=*/nullptr);
      last_warning.clear();
      pause = interval;
    } catch (const std::exception&) {
      if (closed_) return;
      // A large damaged file would otherwise be read again and again, at the cost of the pulls.
      pause = std::max<Seconds>(interval, 4 * (clock.now() - start));
      try {
        std::string cause = describe_cause(std::current_exception());
        if (cause != last_warning) warn("the old version stays in service: " + cause);
        last_warning = std::move(cause);
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next attempt warns.
      }
    }
  }
}

void ReadOnlyCheckpoint::Core::close() {
  if (forked() || closed_.exchange(true)) return;
  closing_.notify();
  if (follower_.joinable()) follower_.join();
  std::shared_ptr<ServedVersion> last;  // Freed after the lock is released.
  const std::unique_lock held(version_lock_);
  last = std::move(version_);
}

ReadOnlyCheckpoint::ReadOnlyCheckpoint(const Path& folder, const OpenOptions& options)
    : core_(new Core(folder, options), [](Core* core) {
        if (!core->forked()) delete core;
      }) {}

std::vector<TableInfo> ReadOnlyCheckpoint::tables() const {
  return core_->with_version([](const ServedVersion& version) {
    std::vector<TableInfo> tables;
    tables.reserve(version.tables.size());
    for (const auto& [name, table] : version.tables) tables.push_back(table.info());
    return tables;
  });
}

TableInfo ReadOnlyCheckpoint::table(const std::string& name) const {
  return core_->with_version(
      [&](const ServedVersion& version) { return core_->find(version, name).info(); });
}

uint64_t ReadOnlyCheckpoint::steps() const {
  return core_->with_version([](const ServedVersion& version) { return version.steps; });
}

std::shared_ptr<const State> ReadOnlyCheckpoint::state() const {
  return core_->with_version([](const ServedVersion& version) { return version.state; });
}

Array ReadOnlyCheckpoint::pull(const std::string& table, std::span<const Key> keys) const {
  return core_->with_version(
      [&](const ServedVersion& version) { return core_->pull(version, {table, keys}); });
}

std::vector<Array> ReadOnlyCheckpoint::pull(const std::vector<TableKeys>& requests) const {
  return core_->with_version([&](const ServedVersion& version) {
    std::vector<Array> rows;
    rows.reserve(requests.size());
    for (const TableKeys& request : requests) rows.push_back(core_->pull(version, request));
    return rows;
  });
}

bool ReadOnlyCheckpoint::refresh(const Progress& progress) const {
  return core_->refresh(progress);
}
void ReadOnlyCheckpoint::close() const { core_->close(); }

}  // namespace plait::ps
