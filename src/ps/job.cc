// The public classes of the parameter server (ps): Job, Table and Prefetch, which plait/ps.h
// documents. They hold only shared pointers, to the rank's JobCore and to a table's or a pull's
// state.
//
// JobCore's "call lock" guards all that state, and makes calls run one at a time. Its run() and
// with_client() use this worker's Client under that lock. Its serve(), barrier() and close() take
// the lock too; abort() does not, so that it can end a blocked call. The accessors read immutable
// or atomic fields.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/text.h"
#include "plait/ps.h"
#include "ps/checkpoint/checkpoint.h"
#include "ps/checkpoint/safetensors.h"
#include "ps/job_core.h"
#include "ps/row_chunk.h"

namespace plait::ps {
namespace {

Coroutine<Array> take_rows(Client& client, Transfer& pull) {
  const Buffer rows = co_await client.finish_pull(pull);
  const TableBatch& batch = pull.batches[0];
  const std::array<int64_t, 2> shape = {std::ssize(batch.keys->keys), batch.table->spec.shape.dim};
  co_return to_array(rows, shape);
}

Coroutine<Transfer> begin_pull(Client& client, const std::shared_ptr<TableState>& table,
                               std::span<const Key> keys, bool create) {
  return client.begin_pull({{table, client.split_batch(*table, keys), create}});
}

void require_gradients(const Table& table, std::span<const Key> keys,
                       std::span<const float> gradients) {
  if (gradients.size() == keys.size() * table.dim()) return;
  throw ArgumentError(str_format("push to {}: {} keys need {} gradient values, not {}",
                                 title_of(table.name()), keys.size(), keys.size() * table.dim(),
                                 gradients.size()));
}

// Runs a call that all workers must make with the same path. The first open worker performs it, as
// `lead(absolute path)`, and all get its reply or its error. Only that worker resolves the path, so
// that a wrong path fails on all workers alike. `detail` describes the other arguments, which must
// agree too.
Coroutine<Reply> run_on_path(Client& client, const char* call, const Path& path, std::string detail,
                             std::function<Coroutine<Reply>(Path)> lead) {
  TraceSpan span(client.trace(), "ps", call);
  if (span) span.set_detail(path.native());
  const Client::Lead on_resolved = [&] { return lead(resolve(path)); };
  co_return co_await client.run_jointly(str_format("{}({}{})", call, quote(path.native()), detail),
                                        on_resolved);
}

// Sums the partitions' squared norms of the tables.
Coroutine<Reply> measure(Client& client, const std::vector<uint64_t>& tables) {
  Writer arguments;
  arguments.put_list(tables);
  const std::vector<Reply> replies =
      co_await client.request_all({Command::measure}, arguments.bytes());
  std::vector<double> squares(tables.size());
  for (const Reply& reply : replies) {
    Reader body(reply.body);
    for (double& square : squares) square += body.get<double>();
  }
  const Bytes bytes = std::as_bytes(std::span(squares));
  co_return Reply{.body = {bytes.begin(), bytes.end()}};
}

}  // namespace

Prefetch::Prefetch(std::shared_ptr<JobCore> core, std::shared_ptr<Transfer> pull)
    : core_(std::move(core)), pull_(std::move(pull)) {}

Array Prefetch::wait() const {
  return core_->run("wait()", [&](Client& client) { return take_rows(client, *pull_); });
}

Gradients::Gradients(std::shared_ptr<JobCore> core, std::shared_ptr<Transfer> push)
    : core_(std::move(core)), push_(std::move(push)) {}

void Gradients::send(float scale) const {
  core_->run("push()", [&](Client& client) { return client.send(*push_, /*held=*/true, scale); });
}

Table::Table(std::shared_ptr<JobCore> core, std::shared_ptr<TableState> state)
    : core_(std::move(core)), state_(std::move(state)) {}

const std::string& Table::name() const { return state_->name; }
size_t Table::dim() const { return state_->spec.shape.dim; }
std::optional<int64_t> Table::rows() const { return state_->spec.shape.rows(); }
WeightType Table::weight_type() const { return state_->spec.shape.weight_type; }
double Table::lr() const { return state_->lr; }

size_t Table::size() const {
  return core_->run("size()", [&](Client& client) {
    return client.request_sum({.command = Command::size, .table = state_->id});
  });
}

// Without `create`, the servers add no row for a new key and do not count the pull.
Array Table::pull(std::span<const Key> keys, bool create) const {
  return core_->run("pull()", [&](Client& client) -> Coroutine<Array> {
    Transfer pull = co_await begin_pull(client, state_, keys, create);
    co_return co_await take_rows(client, pull);
  });
}

Prefetch Table::prefetch(std::span<const Key> keys, bool create) const {
  const auto begin = [&](Client& client) { return begin_pull(client, state_, keys, create); };
  return {core_, std::make_shared<Transfer>(core_->run("prefetch()", begin))};
}

void Table::push(std::span<const Key> keys, std::span<const float> gradients) const {
  require_gradients(*this, keys, gradients);
  core_->run("push()", [&](Client& client) -> Task {
    Transfer push = client.prepare_push(state_, keys, gradients.data());
    co_return co_await client.send(push, /*held=*/false);
  });
}

Gradients Table::prepare(std::span<const Key> keys, std::span<const float> gradients) const {
  require_gradients(*this, keys, gradients);
  return {core_, core_->with_client("prepare()", [&](Client& client) {
            return std::make_shared<Transfer>(client.prepare_push(state_, keys, gradients.data()));
          })};
}

void Table::discard() const {
  core_->run("discard()", [&](Client& client) {
    return client.tell_all({.command = Command::discard, .table = state_->id});
  });
}

void Table::scale_gradients(double factor) const {
  if (std::isnan(factor) || std::abs(factor) > std::numeric_limits<float>::max()) {
    throw ArgumentError(
        str_format("{}: gradients cannot be scaled by {}, which is no finite float32",
                   title_of(name()), factor));
  }
  const auto bits = std::bit_cast<uint64_t>(factor);
  core_->run("scale_gradients()", [&](Client& client) {
    return client.tell_all({.command = Command::scale, .table = state_->id, .value = bits});
  });
}

void Table::set_lr(double lr) const {
  core_->run("set_lr()", [&](Client& client) -> Task {
    co_await client.set_lr(*state_, lr);
    core_->tables.note_rate(name(), lr, client.steps());
    co_return {};
  });
}

size_t Table::evict(const Eviction& eviction) const {
  const std::optional<int64_t> max_age = eviction.max_age, min_count = eviction.min_count;
  const std::string call = str_format("evict({}{}{})", title_of(name()),
                                      max_age ? str_format(", max_age={}", *max_age) : "",
                                      min_count ? str_format(", min_count={}", *min_count) : "");
  const auto evict = [&](Client& client) {
    client.invalidate_prefetches();
    return client.run_jointly(call, [&]() -> Coroutine<Reply> {
      if (state_->spec.shape.dense()) throw ArgumentError(call + ": a dense table keeps its rows");
      if ((!max_age && !min_count) || max_age.value_or(0) < 0 || min_count.value_or(0) < 0) {
        throw ArgumentError(call + " needs max_age or min_count, of 0 or more");
      }
      const uint64_t count = min_count.value_or(0), age = max_age.value_or(INT64_MAX);
      const uint64_t removed =
          co_await client.request_sum({Command::evict, /*held=*/0, state_->id, count, age});
      co_return Reply{removed};
    });
  };
  return core_->run("evict()", evict).value;
}

void Table::export_safetensors(const Path& path, const Progress& progress) const {
  core_->run("export_safetensors", [&](Client& client) {
    return run_on_path(client, "export_safetensors", path, ", " + title_of(name()),
                       [&](const Path& file) {
                         return client.repeat_after_failover(
                             [&, file] { return export_table(client, *state_, file, progress); });
                       });
  });
}

void Table::import_safetensors(const Path& path, const Progress& progress) const {
  core_->run("import_safetensors", [&](Client& client) {
    client.invalidate_prefetches();
    return run_on_path(
        client, "import_safetensors", path, ", " + title_of(name()),
        [&](const Path& file) { return import_table(client, state_, file, progress); });
  });
}

Job::Job(const Group& group, const JobOptions& options) : core_(JobCore::join(group, options)) {}

bool Job::is_server() const { return core_->is_server; }
bool Job::is_worker() const { return core_->is_worker; }
bool Job::is_replacement() const { return core_->is_replacement; }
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
  const auto declare = [&](Client& client) -> Coroutine<std::shared_ptr<TableState>> {
    core_->tables.check_declaration(name, spec);
    std::shared_ptr<TableState> state = co_await client.declare(name, spec);
    core_->tables.add_declared(state);
    co_return state;
  };
  return {core_, core_->run("table()", declare)};
}

std::map<std::string, Table> Job::tables() const {
  const Manifest listed = core_->run("tables()", list_tables);
  return core_->with_client("tables()", [&](Client&) {
    std::map<std::string, Table> tables;
    for (const SavedTable& table : listed.tables) {
      tables.emplace(table.name, Table(core_, core_->tables.open(table)));
    }
    return tables;
  });
}

void Job::step() const {
  core_->run("step()", [](Client& client) { return client.step(); });
}

void Job::discard() const {
  core_->run("discard()", [](Client& client) {
    return client.tell_all({.command = Command::discard, .count = 1});
  });
}

std::vector<double> Job::gradient_norms(std::span<const Table> tables) const {
  std::vector<uint64_t> ids;
  std::string names;
  for (const Table& table : tables) {
    if (table.core_ != core_) {
      throw ArgumentError(
          str_format("gradient_norms: {} is of another job", title_of(table.name())));
    }
    ids.push_back(table.state_->id);
    names += (names.empty() ? "" : ", ") + quote(table.name());
  }
  const Reply squares = core_->run("gradient_norms()", [&](Client& client) {
    const Peers& peers = client.requests().peers();
    if (peers.policy().mode != Mode::sync || peers.map().workers.size() == 1) {
      return measure(client, ids);
    }
    return client.run_jointly(str_format("gradient_norms({})", names),
                              [&] { return measure(client, ids); });
  });
  Reader body(squares.body);
  std::vector<double> norms(tables.size());
  for (double& norm : norms) norm = std::sqrt(body.get<double>());
  return norms;
}

int Job::copies() const {
  const std::vector<Reply> replies =
      core_->run("copies()", [](Client& client) { return client.request_all({Command::flush}); });
  return static_cast<int>(std::ranges::min_element(replies, {}, &Reply::value)->value);
}

std::vector<int> Job::open_workers() const {
  const Reply reply = core_->run("open_workers()", [](Client& client) {
    return client.request_one(/*partition=*/0, {Command::workers});
  });
  return Reader(reply.body).get_list<int32_t>();
}

void Job::save(const Path& path, const SaveOptions& options) const {
  core_->run("save", [&](Client& client) {
    return run_on_path(
        client, "save", path, options.delta ? ", delta" : "", [&](const Path& folder) {
          return client.repeat_after_failover([&, folder] {
            return save_checkpoint(client, FileSystem::real(), folder, options, &core_->tables);
          });
        });
  });
}

void Job::load(const Path& path, const Progress& progress) const {
  load_with(path, {.progress = progress});
}

// checkpoint.h describes the three parts.
State Job::load_with(const Path& path, const LoadOptions& options) const {
  FileSystem& files = FileSystem::real();
  const auto find = [&](Path folder) -> Coroutine<Reply> {
    co_return Reply{find_state(files, folder)};
  };
  const uint64_t id =
      core_
          ->run("load", [&](Client& client) { return run_on_path(client, "load", path, "", find); })
          .value;

  LoadedState loaded;
  try {
    core_->with_client("load", [&](Client&) {
      loaded.read(files, path, id, options.strict || core_->tables.has_opened());
      if (loaded.latest) core_->tables.check_load(*loaded.latest, options.strict);
    });
    if (options.restore) options.restore(loaded.state);  // Without the lock: it may use the job.
  } catch (...) {
    loaded.error = std::current_exception();
  }

  const auto replace_tables = [&](Client& client) -> Task {
    client.invalidate_prefetches();
    const std::function<Coroutine<Reply>(Path)> load = [&](const Path& folder) {
      if (loaded.error) std::rethrow_exception(loaded.error);
      return load_checkpoint(client, files, folder, options.progress, id);
    };
    const std::string outcome = loaded.outcome();
    const Reply steps = co_await run_on_path(client, "load", path, outcome, load);
    const auto outdated = core_->tables.finish_load(std::move(loaded.latest), options.strict,
                                                    {client.steps(), steps.value});
    client.set_steps(steps.value);
    for (const auto& table : outdated) co_await client.set_lr(*table, table->lr);
    co_return {};
  };
  try {
    core_->run("load", replace_tables);
  } catch (const Error&) {
    if (loaded.error) std::rethrow_exception(loaded.error);
    throw;
  }
  return std::move(loaded.state);
}

}  // namespace plait::ps
