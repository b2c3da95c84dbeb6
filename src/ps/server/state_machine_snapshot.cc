// Writes and restores all of a partition's state except its rows, for a replica that is being
// filled. All state belongs to the Server's thread, so there is no lock.

#include <algorithm>

#include "ps/server/state_machine.h"

namespace plait::ps {
namespace {

// Lists in a snapshot may have more than 2^32 elements.
template <typename Range, typename Write>
void write_each(Writer& writer, const Range& range, Write write) {
  writer.put<uint64_t>(std::ranges::size(range));
  for (const auto& each : range) write(each);
}

template <typename Read>
void read_each(Reader& reader, Read read) {
  for (auto count = reader.get<uint64_t>(); count > 0; --count) read();
}

// An optional value as a list of none or one.
template <typename Value>
std::span<const Value> span_of(const std::optional<Value>& value) {
  return value ? std::span(&*value, 1) : std::span<const Value>();
}

void write_tables(Writer& writer, const TableSet& tables) {
  writer.put(tables.steps).put(tables.checkpoint_id);
  write_each(writer, tables.shards, [&](const auto& entry) {
    const Shard& shard = *entry.second;
    writer.put_text(shard.name()).put(shard.spec()).put(shard.lr()).put(shard.updates);
    writer.put<uint8_t>(shard.declared ? 1 : 0);
    write_each(writer, shard.deleted, [&](Key key) { writer.put(key); });
  });
}

void restore_tables(Reader& reader, Store& store) {
  store.steps = reader.get<uint64_t>();
  store.checkpoint_id = reader.get<uint64_t>();
  read_each(reader, [&] {
    const std::string name = reader.get_text();
    const auto spec = reader.get<TableSpec>();
    const uint64_t id = hash_text(name);
    if (!store.shards.contains(id)) {
      store.shards.emplace(id, std::make_unique<Shard>(name, spec, store.context));
    }
    Shard& shard = store.shard(id);
    shard.set_spec(spec);
    shard.set_lr(reader.get<double>());
    shard.updates = reader.get<uint64_t>();
    shard.declared = reader.get<uint8_t>() != 0;
    shard.deleted.clear();
    read_each(reader, [&] { shard.deleted.push_back(reader.get<Key>()); });
  });
}

}  // namespace

void StateMachine::write_snapshot(Writer& writer) {
  apply_all_deferred();
  write_tables(writer, store_);
  writer.put(completed_steps_).put(barriers_).put(joint_);
  write_each(writer, span_of(leader_), [&](uint32_t leader) { writer.put(leader); });
  for (const Worker& worker : workers_) {
    writer.put(worker.state).put(worker.last_id).put(worker.attempt).put(worker.steps);
    writer.put(worker.update);
    write_each(writer, worker.open_steps, [&](uint64_t id) { writer.put(id); });
    write_each(writer, worker.rates,
               [&](const auto& rate) { writer.put(rate.first).put(rate.second); });
    write_each(writer, worker.gradients, [&](const auto& entry) {
      const size_t dim = store_.shard(entry.first).spec().shape.dim;
      writer.put(entry.first).put(static_cast<uint8_t>(entry.second.may_repeat()));
      write_each(writer, entry.second.chunks(), [&](const RowChunk& chunk) {
        writer.put_list(std::vector(chunk.keys.begin(), chunk.keys.end()));
        writer.put_list(std::vector(chunk.values, chunk.values + chunk.keys.size() * dim));
      });
    });
    write_each(writer, span_of(worker.joint_call),
               [&](const JointCall& call) { writer.put(call.id).put_text(call.description); });
    write_each(writer, span_of(worker.unreported),
               [&](const Failure& failure) { failure.write(writer); });
    write_each(writer, worker.replies,
               [&](const auto& kept) { kept.second.write(writer.put(kept.first)); });
  }
}

void StateMachine::restore(Reader& reader) {
  apply_all_deferred();
  restore_tables(reader, store_);
  completed_steps_ = reader.get<uint64_t>();
  barriers_ = reader.get<uint64_t>();
  joint_ = reader.get<uint64_t>();
  leader_.reset();
  read_each(reader, [&] { leader_ = reader.get<uint32_t>(); });
  for (Worker& worker : workers_) {
    worker = {reader.get<WorkerState>(), reader.get<uint64_t>(), reader.get<uint32_t>(),
              reader.get<uint64_t>(), reader.get<UpdateParams>()};
    read_each(reader, [&] { worker.open_steps.push_back(reader.get<uint64_t>()); });
    read_each(reader, [&] {
      const auto table = reader.get<uint64_t>();
      worker.rates[table] = reader.get<double>();
    });
    read_each(reader, [&] {
      const auto table = reader.get<uint64_t>();
      const bool may_repeat = reader.get<uint8_t>() != 0;
      const size_t dim = store_.shard(table).spec().shape.dim;
      GradientSum& sum =
          worker.gradients.try_emplace(table, dim, store_.context.kernels, buffers_).first->second;
      read_each(reader, [&] {
        const std::vector<Key> keys = reader.get_list<Key>();
        const std::vector<float> values = reader.get_list<float>();
        Reader::require(values.size() == keys.size() * dim);
        RowChunk chunk(buffers_.take(RowChunk::size_bytes(keys.size(), dim)), keys.size());
        std::ranges::copy(keys, chunk.keys.begin());
        std::ranges::copy(values, chunk.values);
        sum.add(std::move(chunk));
      });
      if (may_repeat) sum.begin_push();  // The snapshot may fall between the parts of a push.
    });
    read_each(reader, [&] { worker.joint_call = {reader.get<uint64_t>(), reader.get_text()}; });
    read_each(reader, [&] { worker.unreported = Failure::read(reader); });
    read_each(reader, [&] {
      const auto id = reader.get<uint64_t>();
      worker.replies[id] = Reply::read(reader);
    });
  }
}

}  // namespace plait::ps
