// Executes the entries of a partition's log, and answers the workers if this replica is the tail.
// All state belongs to the Server's thread, so there is no lock. protocol.h explains the commands.

#include "ps/server/state_machine.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace plait::ps {
namespace {

// These change nothing. Only the tail executes them, and a repeat is executed again.
bool only_reads(Command command) {
  using enum Command;
  return command == flush || command == workers || command == measure || command == find_changed ||
         command == size || command == read || command == list;
}

// The reply of a tail that did not begin the save. The leader then starts the save again.
Reply writer_is_lost() {
  return {.failure = {{Failure::Kind::peer, "the server that was writing the checkpoint is lost"}}};
}

// The keys of a pull's body, which follow its parts.
std::span<const Key> keys_in(const Buffer& body, std::span<const Part> parts) {
  size_t count = 0;
  for (const Part& part : parts) count += part.count;
  const size_t list_bytes = Part::list_bytes(parts.size());
  Reader::require(body.size_bytes() == list_bytes + count * sizeof(Key));
  return {body.slice(list_bytes, 0).as<const Key>(), count};
}

// How many keys the first table of `parts` has in them.
size_t leading_keys(std::span<const Part> parts) {
  size_t count = parts[0].count;
  for (size_t i = 1; i < parts.size() && parts[i].is_first == 0; ++i) count += parts[i].count;
  return count;
}

// Counts the keys that tables refuse, and words the failure of the first such table.
class Refusals {
 public:
  void add(const Shard& shard, size_t count) {
    if (count == 0 || (shard_ != nullptr && shard_ != &shard)) return;
    shard_ = &shard;
    count_ += count;
  }
  std::optional<Failure> failure(const char* verb) const {
    return shard_ != nullptr ? shard_->limit_failure(count_, verb) : std::nullopt;
  }

 private:
  const Shard* shard_ = nullptr;
  size_t count_ = 0;
};

}  // namespace

StateMachine::StateMachine(Output& output, const ShardContext& context, const ShardMap& map,
                           const BufferPool& buffers, Trace* trace)
    : output_(output),
      policy_(map.policy),
      worker_ranks_(map.worker_ranks),
      buffers_(buffers),
      trace_(trace),
      store_(context),
      workers_(map.workers.size()) {}

Header StateMachine::header_for(const Worker& worker, MessageType type, uint64_t id) const {
  return {.type = type,
          .worker = static_cast<uint32_t>(index_of(worker)),
          .attempt = worker.attempt,
          .id = id};
}

void StateMachine::send_reply(const Worker& worker, uint64_t id, const Reply& reply) {
  if (!output_.is_tail()) return;
  Header header = header_for(worker, MessageType::reply, id);
  header.request.value = reply.value;
  if (reply.body.empty() && !reply.failure && !reply.leads) {
    return output_.send_to_worker(header, {});
  }
  Writer body;
  reply.write(body);
  output_.send_to_worker(header, buffers_.copy(body.bytes()));
}

// For a request that must not be executed twice.
void StateMachine::reply(Worker& worker, uint64_t id, const Reply& reply) {
  if (policy_.replicas > 1) worker.replies[id] = reply;
  send_reply(worker, id, reply);
}

bool StateMachine::is_repeat(const Header& request) const {
  return request.id != 0 && request.id <= workers_[request.worker].last_id;
}

std::optional<Reply> StateMachine::execute(const Entry& entry) {
  const Header& header = entry.header;
  if (header.id == 0) {
    Reader::require(header.request.command == Command::leave);
    leave_out(header.request.value, entry.body.bytes());
    return std::nullopt;
  }
  Worker& worker = workers_[header.worker];
  if (worker.state == WorkerState::left_out) return std::nullopt;
  worker.attempt = std::max(worker.attempt, header.attempt);
  worker.replies.erase(worker.replies.begin(), worker.replies.lower_bound(header.oldest));
  if (is_repeat(header)) {
    repeat(worker, entry);
    return std::nullopt;
  }
  Reader::require(header.id == ++worker.last_id && worker.state == WorkerState::open);
  if (!note_leaders_request(header)) return std::nullopt;
  std::optional<Reply> result = execute_new(worker, entry);
  if (!result) return std::nullopt;
  reply(worker, header.id, *result);
  // The memory limit refuses the same rows on every replica.
  return result->failure && header.request.command >= Command::declare ? result : std::nullopt;
}

// Notes a request of a joint operation's leader. False if that operation is over, which means that
// its leader has died.
bool StateMachine::note_leaders_request(const Header& header) {
  if (header.joint == 0) return true;
  if (header.joint < joint_) return false;
  if (std::exchange(joint_, header.joint) != header.joint) end_leading();
  led_by_ = header.worker;
  ++joint_progress_;
  return true;
}

// Returns the reply, unless the request has none, has had it, or gets it later.
std::optional<Reply> StateMachine::execute_new(Worker& worker, const Entry& entry) {
  const Header& header = entry.header;
  const Request& request = header.request;
  Reader body(entry.body.bytes());
  if (header.type == MessageType::failed_entry) return Reply::read(body);
  // Only the tail writes a checkpoint's files, but every replica reads them.
  const bool saves = request.command == Command::begin_save ||
                     (request.command == Command::proceed && !store_.has_task());
  if ((only_reads(request.command) || saves) && !output_.is_tail()) return std::nullopt;
  if (only_reads(request.command)) {
    send_reply(worker, header.id, read(worker, entry));
    return std::nullopt;
  }
  if (saves && request.command == Command::proceed) return writer_is_lost();
  switch (request.command) {
    case Command::pull:
      pull(worker, entry, /*is_repeat=*/false);
      break;
    case Command::push:
    case Command::assign:
      push(worker, entry);
      break;
    case Command::set_lr:
      if (policy_.mode == Mode::sync) {
        worker.rates[request.table] = std::bit_cast<double>(request.value);
      } else {
        store_.shard(request.table).set_lr(std::bit_cast<double>(request.value));
      }
      break;
    case Command::scale:
      if (const auto sum = worker.gradients.find(request.table); sum != worker.gradients.end()) {
        sum->second.scale(static_cast<float>(std::bit_cast<double>(request.value)));
      }
      break;
    case Command::discard:
      if (request.count != 0) worker.gradients.clear();
      worker.gradients.erase(request.table);
      break;
    case Command::leave:
      leave_out(request.value, /*cause=*/{});
      break;
    case Command::step:
      end_step(worker, header.id);
      break;
    case Command::close:
      acknowledge_steps(worker, worker.steps);
      remove(worker, WorkerState::closed);
      return Reply{.failure = worker.unreported};
    case Command::begin_joint:
      worker.joint_call = {header.id, {entry.body.as<const char>(), entry.body.size_bytes()}};
      begin_joint_operation_if_ready();
      break;
    case Command::end_joint:
      end_leading();
      barriers_ += request.value;
      if (leader_) release_followers(Reply::read(body));
      return Reply{};
    default:
      apply_all_deferred();
      return store_.execute(request, entry.body.bytes());
  }
  return std::nullopt;
}

void StateMachine::repeat(Worker& worker, const Entry& entry) {
  const Header& header = entry.header;
  const Command command = header.request.command;
  if (!output_.is_tail()) return;
  if (command == Command::pull) {
    pull(worker, entry, /*is_repeat=*/true);
  } else if (const auto kept = worker.replies.find(header.id); kept != worker.replies.end()) {
    send_reply(worker, header.id, kept->second);
  } else if (only_reads(command)) {
    send_reply(worker, header.id, read(worker, entry));
  } else if (command == Command::begin_save || command == Command::proceed) {
    send_reply(worker, header.id, writer_is_lost());
  } else if (command == Command::begin_joint && leader_) {
    output_.send_to_worker(header_for(worker, MessageType::started, header.id), {});
  }
}

Reply StateMachine::read(const Worker& worker, const Entry& entry) {
  const Request& request = entry.header.request;
  if (request.command == Command::flush) return {entry.header.copies + 1U};
  if (request.command == Command::workers) {
    std::vector<uint32_t> open;
    for (const Worker& each : workers_) {
      if (each.state == WorkerState::open) open.push_back(index_of(each));
    }
    Writer body;
    body.put_list(open);
    return {.body = {body.bytes().begin(), body.bytes().end()}};
  }
  if (request.command == Command::measure) return measure(worker, entry.body.bytes());
  apply_all_deferred();
  if (request.command == Command::find_changed) return find_changed(entry);
  return store_.execute(request, entry.body.bytes());
}

Reply StateMachine::find_changed(const Entry& entry) {
  const std::span<const Part> parts = Part::list_in(entry.body, entry.header.request.count);
  std::span<const Key> keys = keys_in(entry.body, parts);
  Reply result;
  for (const Part& part : parts) {
    const std::vector<std::byte> changed =
        store_.shard(part.table).find_changed(keys.first(part.count), entry.header.request.value);
    result.body.insert(result.body.end(), changed.begin(), changed.end());
    keys = keys.subspan(part.count);
  }
  return result;
}

// The tail sends the rows. The other replicas only count the pull, and a repeat is not counted. If
// a memory limit refuses keys, a reply with the failure follows the rows, also those of a repeat.
void StateMachine::pull(Worker& worker, const Entry& entry, bool is_repeat) {
  const TraceSpan span(trace_, "ps", "serve pull");
  const std::span<const Part> parts = Part::list_in(entry.body, entry.header.request.count);
  std::span<const Key> keys = keys_in(entry.body, parts);
  const auto kept = worker.replies.find(entry.header.id);
  const bool was_refused = kept != worker.replies.end();
  Refusals refusals;
  size_t offset = 0;  // Of the next message's rows, in the destination.
  for (size_t first = 0, end = 0; first < parts.size(); first = end) {
    size_t size_bytes = 0;
    do {
      size_bytes += parts[end].weights_bytes(store_.shard(parts[end].table).spec().shape.dim);
      ++end;
    } while (parts[end - 1].ends_message == 0 && end < parts.size());
    Buffer rows;
    if (entry.destination) {
      Reader::require(offset + size_bytes <= entry.destination->size_bytes());
      rows = entry.destination->slice(std::exchange(offset, offset + size_bytes), size_bytes);
    } else if (output_.is_tail()) {
      rows = buffers_.take(size_bytes);
    }

    for (size_t i = first, written = 0; i < end; ++i) {
      Shard& shard = store_.shard(parts[i].table);
      const bool create = parts[i].create != 0 && !is_repeat;
      if ((i == 0 || parts[i].is_first != 0) && (create || output_.is_tail())) {
        shard.apply_deferred_for(keys.first(leading_keys(parts.subspan(i))));
      }
      const std::span<const Key> own = keys.first(parts[i].count);
      keys = keys.subspan(own.size());
      if (output_.is_tail()) {
        float* const weights = rows.slice(written, 0).as<float>();
        refusals.add(shard, shard.pull(own, weights, create, store_.steps));
        written += parts[i].weights_bytes(shard.spec().shape.dim);
      } else if (create) {
        refusals.add(shard, shard.count_pulls(own, store_.steps));
      }
    }

    if (!output_.is_tail()) continue;
    const bool is_reply = end == parts.size() && !was_refused && !refusals.failure("stored");
    Header header =
        header_for(worker, is_reply ? MessageType::last_rows : MessageType::rows, entry.header.id);
    header.request = {.count = end - first, .value = first};
    output_.send_to_worker(header, entry.destination ? Buffer() : rows);
  }
  if (was_refused) {
    send_reply(worker, entry.header.id, kept->second);
  } else if (const std::optional<Failure> failure = refusals.failure("stored")) {
    reply(worker, entry.header.id, {.failure = failure});
  }
}

// For a push or an assign. Gradients wait for the step in sync mode, or if they are held.
void StateMachine::push(Worker& worker, const Entry& entry) {
  const TraceSpan span(trace_, "ps", "serve push");
  const Request& request = entry.header.request;
  const bool assigns = request.command == Command::assign;
  if (assigns) apply_all_deferred();
  Refusals refusals;
  size_t offset = Part::list_bytes(request.count);
  for (const Part& part : Part::list_in(entry.body, request.count)) {
    Shard& shard = store_.shard(part.table);
    const size_t dim = shard.spec().shape.dim;
    Reader::require(offset + part.chunk_bytes(dim) <= entry.body.size_bytes());
    RowChunk chunk(entry.body.slice(offset, part.chunk_bytes(dim)), part.count);
    chunk.read_only = policy_.replicas > 1;
    offset += part.chunk_bytes(dim);
    if (assigns) {
      refusals.add(shard, shard.assign(chunk.keys, chunk.values, store_.steps));
    } else if (policy_.mode == Mode::sync || request.held != 0) {
      GradientSum& sum =
          worker.gradients.try_emplace(part.table, dim, store_.context.kernels, buffers_)
              .first->second;
      if (part.is_first != 0) sum.begin_push();
      sum.add(std::move(chunk));
    } else {
      if (part.is_first != 0) worker.update = shard.begin_update(/*gradient_scale=*/1);
      refusals.add(shard, shard.push(chunk.keys, chunk.values, worker.update, store_.steps));
    }
  }
  if (assigns) {
    reply(worker, entry.header.id, {.failure = refusals.failure("imported")});
  } else if (!worker.unreported) {
    worker.unreported = refusals.failure("trained");
  }
}

}  // namespace plait::ps
