// The public classes, which hand everything to a Member.

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "plait/ps.h"
#include "ps/checkpoint.h"
#include "ps/member.h"
#include "ps/safetensors.h"

namespace plait::ps {
namespace {

Array take_rows(Client& client, Pull& pull) {
  const Buffer rows = client.finish_pull(pull);
  const std::array<int64_t, 2> shape = {std::ssize(pull.route->batch), pull.table->spec.shape.dim};
  Array array(rows.bytes().data(), DataType::float32, shape);
  array.set_owner(rows.owner());
  return array;
}

// A call that all workers make with a path. They compare it as given, and only the leader resolves
// it; so a wrong one fails on all.
uint64_t meet_at(Member& member, const char* call, const Path& path, const std::string& detail,
                 const std::function<uint64_t(Client&, const Path&)>& lead) {
  return member.work(call, [&](Client& client) {
    TraceSpan span(member.trace(), "ps", call);
    if (span) span.set_detail(path.native());
    return client.meet(concat(call, '(', quote(path.native()), detail, ')'),
                       [&] { return lead(client, resolve(path)); });
  });
}

}  // namespace

Prefetch::Prefetch(std::shared_ptr<Member> member, std::shared_ptr<Pull> pull)
    : member_(std::move(member)), pull_(std::move(pull)) {}

Array Prefetch::wait() const {
  return member_->work("wait()", [&](Client& client) { return take_rows(client, *pull_); });
}

Table::Table(std::shared_ptr<Member> member, std::shared_ptr<TableState> state)
    : member_(std::move(member)), state_(std::move(state)) {}

const std::string& Table::name() const { return state_->name; }
size_t Table::dim() const { return state_->spec.shape.dim; }
double Table::lr() const { return state_->lr; }

size_t Table::size() const {
  return member_->work("size()", [&](Client& client) {
    return client.ask_sum({.command = Command::size, .table = state_->id});
  });
}

Array Table::pull(std::span<const Key> keys, bool create) const {
  return member_->work("pull()", [&](Client& client) {
    const Loop::Waiter waiter(client.loop());  // So that no message wakes the loop's thread.
    Pull pull = client.begin_pull(state_, keys, create);
    return take_rows(client, pull);
  });
}

Prefetch Table::prefetch(std::span<const Key> keys, bool create) const {
  return {member_, member_->work("prefetch()", [&](Client& client) {
            return std::make_shared<Pull>(client.begin_pull(state_, keys, create));
          })};
}

void Table::push(std::span<const Key> keys, std::span<const float> gradients) const {
  if (gradients.size() != keys.size() * dim()) {
    throw ArgumentError(concat("push to ", title_of(name()), ": ", keys.size(), " keys need ",
                               keys.size() * dim(), " gradient values, not ", gradients.size()));
  }
  member_->work("push()", [&](Client& client) { client.push(*state_, keys, gradients.data()); });
}

void Table::set_lr(double lr) const {
  member_->work("set_lr()", [&](Client& client) { client.set_lr(*state_, lr); });
}

size_t Table::evict(const Eviction& eviction) const {
  const auto [max_age, min_count] = eviction;
  const std::string call =
      concat("evict(", title_of(name()), max_age ? concat(", max_age=", *max_age) : "",
             min_count ? concat(", min_count=", *min_count) : "", ')');
  return member_->work("evict()", [&](Client& client) {
    client.outdate_prefetches();
    return client.meet(call, [&] {
      if (state_->spec.shape.dense()) throw ArgumentError(call + ": a dense table keeps its rows");
      if ((!max_age && !min_count) || max_age.value_or(0) < 0 || min_count.value_or(0) < 0) {
        throw ArgumentError(call + " needs max_age or min_count, of 0 or more");
      }
      return client.ask_sum({.command = Command::evict,
                             .table = state_->id,
                             .count = static_cast<uint64_t>(min_count.value_or(0)),
                             .value = static_cast<uint64_t>(max_age.value_or(INT64_MAX))});
    });
  });
}

void Table::export_safetensors(const Path& path, const Progress& progress) const {
  meet_at(*member_, "export_safetensors", path, ", " + title_of(name()),
          [&](Client& client, const Path& file) {
            export_table(client, *state_, file, progress);
            return 0;
          });
}

void Table::import_safetensors(const Path& path, const Progress& progress) const {
  member_->work("import_safetensors", [](Client& client) { client.outdate_prefetches(); });
  meet_at(*member_, "import_safetensors", path, ", " + title_of(name()),
          [&](Client& client, const Path& file) {
            import_table(client, *state_, file, progress);
            return 0;
          });
}

Job::Job(const Group& group, const JobOptions& options) : member_(Member::join(group, options)) {}

bool Job::is_server() const { return member_->is_server; }
bool Job::is_worker() const { return member_->is_worker; }
int Job::index() const { return member_->index; }
int Job::num_hosts() const { return member_->roles.hosts; }
const std::vector<Rank>& Job::server_ranks() const { return member_->roles.servers; }
const std::vector<Rank>& Job::worker_ranks() const { return member_->roles.workers; }
const std::vector<std::string>& Job::addresses() const { return member_->addresses; }
const std::vector<int>& Job::pids() const { return member_->pids; }
const std::optional<Group>& Job::server_group() const { return member_->server_group; }
const std::optional<Group>& Job::worker_group() const { return member_->worker_group; }
uint64_t Job::steps() const { return member_->steps(); }
Seconds Job::timeout() const { return member_->timeout(); }
void Job::set_timeout(Seconds timeout) const { member_->set_timeout(timeout); }

void Job::serve() const { member_->serve(); }
void Job::barrier() const { member_->barrier(); }
void Job::close() const { member_->close(); }
void Job::abort() const { member_->abort(); }

Table Job::table(const std::string& name, const TableOptions& options) const {
  const Spec spec = Spec::from(name, options);
  return {member_,
          member_->work("table()", [&](Client& client) { return client.declare(name, spec); })};
}

void Job::step() const {
  member_->work("step()", [](Client& client) { client.step(); });
}

void Job::save(const Path& path, const SaveOptions& options) const {
  meet_at(*member_, "save", path, options.delta ? ", delta" : "",
          [&](Client& client, const Path& folder) {
            save_checkpoint(client, folder, options);
            return 0;
          });
}

void Job::load(const Path& path, const Progress& progress) const {
  const uint64_t steps =
      meet_at(*member_, "load", path, "", [&](Client& client, const Path& folder) {
        return load_checkpoint(client, folder, progress);
      });
  member_->work("load", [&](Client& client) {
    client.set_steps(steps);
    client.outdate_prefetches();
  });
}

}  // namespace plait::ps
