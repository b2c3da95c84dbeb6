// The public classes of the parameter server (ps): Job, Table and Prefetch, which plait/ps.h
// documents. They hold only shared pointers, to the rank's JobCore and to a table's or a pull's
// state.
//
// JobCore's "call lock" guards all that state, and makes calls run one at a time. Its with_client()
// runs a function on this worker's Client under that lock. Its serve(), barrier() and close() take
// the lock too; abort() does not, so that it can end a blocked call. The accessors read immutable
// or atomic fields.

#include <array>
#include <utility>

#include "base/text.h"
#include "plait/ps.h"
#include "ps/checkpoint/checkpoint.h"
#include "ps/checkpoint/safetensors.h"
#include "ps/job_core.h"

namespace plait::ps {
namespace {

// Waits for a pull, and returns its rows as an Array that keeps their memory alive.
Array take_rows(Client& client, Pull& pull) {
  const Buffer rows = client.finish_pull(pull);
  const std::array<int64_t, 2> shape = {std::ssize(pull.batch->keys), pull.table->spec.shape.dim};
  Array array(rows.bytes().data(), DataType::float32, shape);
  array.set_owner(rows.owner());
  return array;
}

// Runs a call that all workers must make with the same path. The first worker that has not closed
// performs it, as `lead(client, absolute path)`, and all get its result or its error. Only that
// worker resolves the path, so that a wrong path fails on all workers alike. `detail` describes the
// other arguments, which must agree too. A `lead` without a result returns 0.
uint64_t run_jointly(JobCore& core, const char* call, const Path& path, const std::string& detail,
                     const std::function<uint64_t(Client&, const Path&)>& lead) {
  return core.with_client(call, [&](Client& client) {
    TraceSpan span(client.channel().trace(), "ps", call);
    if (span) span.set_detail(path.native());
    return client.run_jointly(str_format("{}({}{})", call, quote(path.native()), detail),
                              [&] { return lead(client, resolve(path)); });
  });
}

}  // namespace

Prefetch::Prefetch(std::shared_ptr<JobCore> core, std::shared_ptr<Pull> pull)
    : core_(std::move(core)), pull_(std::move(pull)) {}

Array Prefetch::wait() const {
  return core_->with_client("wait()", [&](Client& client) { return take_rows(client, *pull_); });
}

Table::Table(std::shared_ptr<JobCore> core, std::shared_ptr<TableState> state)
    : core_(std::move(core)), state_(std::move(state)) {}

const std::string& Table::name() const { return state_->name; }
size_t Table::dim() const { return state_->spec.shape.dim; }
std::optional<int64_t> Table::rows() const { return state_->spec.shape.rows(); }
WeightType Table::weight_type() const { return state_->spec.shape.weight_type; }
double Table::lr() const { return state_->lr; }

size_t Table::size() const {
  return core_->with_client("size()", [&](Client& client) {
    return client.request_sum({.command = Command::size, .table = state_->id});
  });
}

// Without `create`, the servers add no row for a new key and do not count the pull.
Array Table::pull(std::span<const Key> keys, bool create) const {
  return core_->with_client("pull()", [&](Client& client) {
    // Announce before sending that this thread will run the event loop until the rows are here. The
    // replies then need not wake the loop's own thread.
    const Loop::Waiter waiter(client.channel().loop());
    Pull pull = client.begin_pull(state_, keys, create);
    return take_rows(client, pull);
  });
}

Prefetch Table::prefetch(std::span<const Key> keys, bool create) const {
  return {core_, core_->with_client("prefetch()", [&](Client& client) {
            return std::make_shared<Pull>(client.begin_pull(state_, keys, create));
          })};
}

void Table::push(std::span<const Key> keys, std::span<const float> gradients) const {
  if (gradients.size() != keys.size() * dim()) {
    throw ArgumentError(str_format("push to {}: {} keys need {} gradient values, not {}",
                                   title_of(name()), keys.size(), keys.size() * dim(),
                                   gradients.size()));
  }
  core_->with_client("push()",
                     [&](Client& client) { client.push(*state_, keys, gradients.data()); });
}

void Table::set_lr(double lr) const {
  core_->with_client("set_lr()", [&](Client& client) {
    client.set_lr(*state_, lr);
    core_->tables.note_rate(name(), lr, client.steps());
  });
}

size_t Table::evict(const Eviction& eviction) const {
  const auto [max_age, min_count] = eviction;
  const std::string call = str_format("evict({}{}{})", title_of(name()),
                                      max_age ? str_format(", max_age={}", *max_age) : "",
                                      min_count ? str_format(", min_count={}", *min_count) : "");
  return core_->with_client("evict()", [&](Client& client) {
    client.invalidate_prefetches();
    return client.run_jointly(call, [&] {
      if (state_->spec.shape.dense()) throw ArgumentError(call + ": a dense table keeps its rows");
      if ((!max_age && !min_count) || max_age.value_or(0) < 0 || min_count.value_or(0) < 0) {
        throw ArgumentError(call + " needs max_age or min_count, of 0 or more");
      }
      const uint64_t count = min_count.value_or(0), age = max_age.value_or(INT64_MAX);
      return client.request_sum({Command::evict, /*create=*/0, state_->id, count, age});
    });
  });
}

void Table::export_safetensors(const Path& path, const Progress& progress) const {
  run_jointly(*core_, "export_safetensors", path, ", " + title_of(name()),
              [&](Client& client, const Path& file) {
                export_table(client, *state_, file, progress);
                return 0;
              });
}

void Table::import_safetensors(const Path& path, const Progress& progress) const {
  core_->with_client("import_safetensors", [](Client& client) { client.invalidate_prefetches(); });
  run_jointly(*core_, "import_safetensors", path, ", " + title_of(name()),
              [&](Client& client, const Path& file) {
                import_table(client, *state_, file, progress);
                return 0;
              });
}

Job::Job(const Group& group, const JobOptions& options) : core_(JobCore::join(group, options)) {}

bool Job::is_server() const { return core_->is_server; }
bool Job::is_worker() const { return core_->is_worker; }
int Job::index() const { return core_->index; }
int Job::num_hosts() const { return core_->roles.hosts; }
const std::vector<Rank>& Job::server_ranks() const { return core_->roles.servers; }
const std::vector<Rank>& Job::worker_ranks() const { return core_->roles.workers; }
const std::vector<std::string>& Job::addresses() const { return core_->addresses; }
const std::vector<int>& Job::pids() const { return core_->pids; }
const std::optional<Group>& Job::server_group() const { return core_->server_group; }
const std::optional<Group>& Job::worker_group() const { return core_->worker_group; }
uint64_t Job::steps() const { return core_->steps(); }
Seconds Job::timeout() const { return core_->timeout(); }
void Job::set_timeout(Seconds timeout) const { core_->set_timeout(timeout); }

void Job::serve() const { core_->serve(); }
void Job::barrier() const { core_->barrier(); }
void Job::close() const { core_->close(); }
void Job::abort() const { core_->abort(); }

Table Job::table(const std::string& name, const TableOptions& options) const {
  const TableSpec spec = TableSpec::from(name, options);
  return {core_, core_->with_client("table()", [&](Client& client) {
            core_->tables.check_declaration(name, spec);
            std::shared_ptr<TableState> state = client.declare(name, spec);
            core_->tables.add_declared(state);
            return state;
          })};
}

std::map<std::string, Table> Job::tables() const {
  return core_->with_client("tables()", [&](Client& client) {
    std::map<std::string, Table> tables;
    const Manifest listed = list_tables(client);
    for (const SavedTable& table : listed.tables) {
      tables.emplace(table.name, Table(core_, core_->tables.open(table)));
    }
    return tables;
  });
}

void Job::step() const {
  core_->with_client("step()", [](Client& client) { client.step(); });
}

void Job::save(const Path& path, const SaveOptions& options) const {
  run_jointly(*core_, "save", path, options.delta ? ", delta" : "",
              [&](Client& client, const Path& folder) {
                save_checkpoint(client, FileSystem::real(), folder, options, &core_->tables);
                return 0;
              });
}

State Job::load(const Path& path, const Progress& progress) const {
  return load_with(path, {.progress = progress});
}

// checkpoint.h describes the three parts.
State Job::load_with(const Path& path, const LoadOptions& options) const {
  FileSystem& files = FileSystem::real();
  const uint64_t id = run_jointly(*core_, "load", path, "", [&](Client&, const Path& folder) {
    return find_state(files, folder);
  });
  LoadedState loaded;
  try {
    core_->with_client("load", [&](Client&) {
      loaded.read(files, path, id, options.strict || core_->tables.has_opened());
      if (loaded.head) core_->tables.check_load(*loaded.head, options.strict);
    });
    if (options.restore) options.restore(loaded.state);  // Without the lock: it may use the job.
  } catch (...) {
    loaded.error = std::current_exception();
  }
  uint64_t steps = 0;
  try {
    steps = run_jointly(*core_, "load", path, loaded.outcome(),
                        [&](Client& client, const Path& folder) {
                          if (loaded.error) std::rethrow_exception(loaded.error);
                          return load_checkpoint(client, files, folder, options.progress, id);
                        });
  } catch (const Error&) {
    if (loaded.error) std::rethrow_exception(loaded.error);
    throw;
  }
  // Every worker does this, not only the one that led the load. The call lock was released in
  // between, so another thread's call may still see the old step count and prefetched rows.
  core_->with_client("load", [&](Client& client) {
    for (const auto& table : core_->tables.finish_load(std::move(loaded.head), options.strict,
                                                       {client.steps(), steps})) {
      client.set_lr(*table, table->lr);
    }
    client.set_steps(steps);
    client.invalidate_prefetches();
  });
  return std::move(loaded.state);
}

}  // namespace plait::ps
