#include "ps/store.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "ps/chores.h"
#include "ps/manifest.h"

namespace plait::ps {
namespace {

Answer read_rows(const Shard& shard, size_t first, size_t count) {
  Reader::require(first + count <= shard.rows.size());
  const size_t dim = shard.spec().shape.dim;
  Answer answer{.body = std::vector<std::byte>(Piece::size_bytes(count, dim))};
  const Piece piece(Buffer(nullptr, answer.body), count);
  for (size_t i = 0; i < count; ++i) {
    Row& row = shard.rows.at(first + i);
    piece.keys[i] = row.key;
    std::copy_n(row.values(), dim, piece.values + i * dim);
  }
  return answer;
}

// A manifest without files.
Answer list(const Tables& tables) {
  Manifest manifest{.id = tables.checkpoint_id, .steps = tables.clock};
  for (const auto& [table, shard] : tables.shards) {
    manifest.tables.push_back({shard->name(), shard->spec().shape, shard->updates});
  }
  return {.body = manifest.encode()};
}

}  // namespace

Shard& Store::shard(uint64_t table) const {
  const auto found = shards.find(table);
  Reader::require(found != shards.end());
  return *found->second;
}

Answer Store::answer(const Request& request, Bytes arguments) {
  try {
    return execute(request, arguments);
  } catch (const std::exception& error) {
    return {.failure = Failure::from(error)};
  }
}

void Store::declare(uint64_t table, const std::string& name, const Spec& spec) {
  const auto found = shards.find(table);
  if (found == shards.end()) {
    shards.emplace(table, std::make_unique<Shard>(name, spec, workshop_));
    declared.insert(table);
    return;
  }
  Shard& shard = *found->second;
  if (shard.name() != name) {
    throw ArgumentError(
        concat(title_of(name), " has the same hash as ", title_of(shard.name()), "; rename it"));
  }
  if (declared.contains(table)) {
    if (shard.spec() == spec) return;
    throw MismatchError(concat(title_of(name), " is declared in two ways\n  first: ",
                               shard.spec().describe(), "\n  here: ", spec.describe()));
  }
  require_saved_shape(name, shard.spec().shape, spec.shape);
  shard.set_spec(spec);
  declared.insert(table);
}

Answer Store::execute(const Request& request, Bytes arguments) {
  Reader reader(arguments);
  switch (request.command) {
    case Command::declare: {
      const std::string name = reader.get_text();
      declare(request.table, name, reader.get<Spec>());
      return {};
    }
    case Command::size:
      return {shard(request.table).rows.size()};
    case Command::find_changed: {
      const std::span keys(reinterpret_cast<const Key*>(arguments.data()),
                           arguments.size() / sizeof(Key));
      Answer answer{.body = std::vector<std::byte>(keys.size())};
      shard(request.table)
          .find_changed(keys, request.value, reinterpret_cast<uint8_t*>(answer.body.data()));
      return answer;
    }
    case Command::evict:
      return {shard(request.table).evict(request.value, request.count, clock)};
    case Command::read:
      return read_rows(shard(request.table), request.value, request.count);
    case Command::list:
      return list(*this);
    case Command::begin_save:
    case Command::begin_load: {
      const std::string folder = reader.get_text();
      Manifest manifest = Manifest::decode(reader.get_list<std::byte>(), folder);
      loading_ = request.command == Command::begin_load;
      chore_ = loading_ ? begin_load(*this, workshop_, folder, manifest)
                        : begin_save(*this, workshop_.slice, folder, std::move(manifest));
      return {chore_->total_bytes()};
    }
    case Command::proceed:
      Reader::require(chore_ != nullptr);
      return chore_->proceed();
    case Command::commit:
      Reader::require(chore_ != nullptr);
      chore_->commit();
      committed_ = true;
      return {};
    default:
      throw Error("malformed message");
  }
}

bool Store::end_chore() {
  chore_.reset();
  return std::exchange(committed_, false) && loading_;
}

}  // namespace plait::ps
