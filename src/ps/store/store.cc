// Executes the commands that a parameter server answers from its own tables: declaring, counting,
// evicting and reading rows, and driving a checkpoint task. Only the server's thread calls this, so
// there is no lock.

#include "ps/store/store.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait::ps {
namespace {

// Replies with the keys and weights of `count` rows, from row number `first` on.
Reply read_rows(const Shard& shard, size_t first, size_t count) {
  Reader::require(first + count <= shard.rows.size());
  const size_t dim = shard.spec().shape.dim;
  Reply reply{.body = std::vector<std::byte>(RowChunk::size_bytes(count, dim))};
  const RowChunk chunk(Buffer(nullptr, reply.body), count);
  for (size_t i = 0; i < count; ++i) {
    Row& row = shard.rows.at(first + i);
    chunk.keys[i] = row.key;
    shard.read_weights(row, chunk.values + i * dim);
  }
  return reply;
}

// Describes the tables as a manifest without files.
Reply list(const TableSet& tables) {
  Manifest manifest{.id = tables.checkpoint_id, .steps = tables.steps};
  for (const auto& [table, shard] : tables.shards) {
    manifest.tables.push_back({shard->name(), shard->spec(), shard->lr(), shard->updates});
  }
  return {tables.checkpoint_id, manifest.encode()};
}

}  // namespace

Shard& Store::shard(uint64_t table) const {
  const auto found = shards.find(table);
  Reader::require(found != shards.end());
  return *found->second;
}

// Creates a table, or checks the declaration against the one that was declared or loaded before.
// `table` is the hash of `name`.
void Store::declare(uint64_t table, const std::string& name, const TableSpec& spec) {
  if (!shards.contains(table)) shards.emplace(table, std::make_unique<Shard>(name, spec, context));
  Shard& shard = *shards.at(table);
  if (shard.name() != name) {
    throw ArgumentError(str_format("{} has the same hash as {}; rename it", title_of(name),
                                   title_of(shard.name())));
  }
  if (!shard.declared) {
    require_saved_shape(name, shard.spec().shape, spec.shape);
    shard.set_spec(spec);
    shard.declared = true;
  } else if (shard.spec() != spec) {
    throw MismatchError(str_format("{} is declared in two ways\n  first: {}\n  here: {}",
                                   title_of(name), shard.spec().describe(), spec.describe()));
  }
}

// What `request.value` and `request.count` mean depends on the command; see ps/protocol.h.
Reply Store::execute(const Request& request, Bytes arguments) try {
  Reader reader(arguments);
  switch (request.command) {
    case Command::declare: {
      const std::string name = reader.get_text();
      declare(request.table, name, reader.get<TableSpec>());
      return {};
    }
    case Command::size:
      return {shard(request.table).rows.size()};
    case Command::evict:
      return {shard(request.table).evict(request.value, request.count, steps)};
    case Command::read:
      return read_rows(shard(request.table), request.value, request.count);
    case Command::list:
      return list(*this);
    case Command::begin_save:
    case Command::begin_load: {
      const std::string folder = reader.get_text();
      const Manifest manifest = Manifest::decode(reader.get_list<std::byte>(), folder);
      const auto make_task =
          request.command == Command::begin_load ? make_load_task : make_save_task;
      task_ = make_task(*this, context, folder, manifest);
      return {task_->total_bytes()};
    }
    case Command::proceed:
      Reader::require(task_ != nullptr);
      return task_->proceed();
    case Command::commit:
      Reader::require(task_ != nullptr);
      tables_replaced_ = task_->commit();
      return {};
    case Command::commit_save:
      mark_saved(request.value);
      return {};
    default:
      throw Error("malformed message");
  }
} catch (const std::exception& error) {
  return {.failure = Failure::from(error)};
}

bool Store::end_task() {
  task_.reset();
  return std::exchange(tables_replaced_, false);
}

}  // namespace plait::ps
