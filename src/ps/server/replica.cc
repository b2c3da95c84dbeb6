// Chain replication of one partition on one server: ordering, passing on, repairing the chain and
// filling a new replica. All state belongs to the Server's thread, so there is no lock.

#include "ps/server/replica.h"

#include <algorithm>
#include <utility>

#include "cluster/messenger.h"
#include "ps/shared_batches.h"

namespace plait::ps {
namespace {

bool carries_rows(Command command) {
  return command == Command::push || command == Command::assign;
}

// These commands go to the next replica first, so that both replicas execute them at once. The
// others are executed here first: they may fail on one replica alone, or their reply lets the
// worker free memory that this replica still reads.
bool runs_in_parallel(Command command) {
  return !has_reply(command) || command == Command::pull || command == Command::step;
}

}  // namespace

Replica::Replica(const ReplicaContext& context, size_t partition, size_t place)
    : context_(context),
      partition_(partition),
      place_(place),
      is_complete_(!context.peers.map().is_replacement(context.network.self())),
      previous_(is_complete_ ? neighbour(-1) : kNoNode),
      requests_(context.peers.map().workers.size()),
      next_(is_complete_ ? neighbour(1) : kNoNode),
      downstream_(next_ == kNoNode ? Downstream::none : Downstream::complete) {
  if (is_complete_) reset_state();
}

void Replica::reset_state() {
  ShardContext shards = context_.shards;
  shards.partition = {partition_, context_.peers.map().partitions()};
  state_.emplace(static_cast<Output&>(*this), shards, context_.peers.map(), context_.buffers,
                 context_.trace);
}

NodeId Replica::neighbour(ptrdiff_t distance) const {
  const std::vector<NodeId>& chain = context_.peers.chain(partition_);
  const ptrdiff_t place =
      std::ranges::find(chain, context_.network.self()) - chain.begin() + distance;
  return place >= 0 && place < std::ssize(chain) ? chain[place] : kNoNode;
}

void Replica::send_to_worker(Header header, const Buffer& body) {
  header.to = Role::worker;
  header.partition = partition_;
  context_.network.send(context_.peers.map().workers[header.worker], header, body);
}

void Replica::receive(Message message) {
  const Header& header = message.header;
  Reader::require(header.worker < requests_.size());
  if (header.type == MessageType::request) {
    Reader::require(header.id != 0 && context_.peers.map().workers[header.worker] == message.from);
    requests_[header.worker].push_back(std::move(message));
  } else if (header.type == MessageType::follow) {
    successors_[message.from] = {header.request.value != 0, header.index};
  } else {
    from_previous_.push_back(std::move(message));
  }
}

void Replica::on_worker_lost(size_t worker, const Failure& cause) {
  requests_[worker].clear();
  lost_workers_.emplace(worker, cause);
}

bool Replica::advance() {
  update_neighbours();
  if (downstream_ == Downstream::unknown || is_stuck_) return false;
  const bool is_head = previous_ == kNoNode;
  const bool progressed = take_from_previous() || (is_head && take_requests());
  return fill() || progressed;
}

bool Replica::apply_deferred() {
  if (!state_ || !state_->has_deferred()) return false;
  state_->apply_deferred(context_.tuning.portion_bytes);
  return true;
}

// Acts on a change of the previous or the next replica. The entries that a lost previous replica
// has sent are executed first.
void Replica::update_neighbours() {
  if (const NodeId previous = neighbour(-1); previous != previous_ && from_previous_.empty()) {
    previous_ = previous;
    if (!is_complete_) state_.reset();
    Header follow{.type = MessageType::follow, .partition = partition_, .index = index_};
    follow.request.value = is_complete_ ? 1 : 0;
    if (previous != kNoNode) context_.network.send(previous, follow);
  }
  if (!is_complete_) return;
  const NodeId next = neighbour(1);
  if (next != next_) {
    next_ = next;
    fill_.reset();
    // Only the tail fills. So whatever follows a tail, or an incomplete replica, is incomplete.
    downstream_ = is_tail() || next == kNoNode ? Downstream::none : Downstream::unknown;
  }
  const auto successor = successors_.find(next);
  if (successor == successors_.end()) return;
  if (successor->second.is_complete) {
    resume_log(successor->second.index);
  } else {
    downstream_ = Downstream::filling;
  }
  successors_.erase(successor);
}

// Gives the next replica the entries after `index`, which the lost one in between has not passed
// on.
void Replica::resume_log(uint64_t index) {
  Reader::require(downstream_ == Downstream::unknown && index <= index_ &&
                  index_ - index <= log_.size());
  downstream_ = Downstream::complete;
  for (const KeptEntry& kept : log_) {
    if (kept.entry.header.index > index) forward(kept.entry);
  }
}

// The workers take turns. One whose replies or entries pile up has to wait.
bool Replica::take_requests() {
  const auto has_requests = [](const std::deque<Message>& queue) { return !queue.empty(); };
  if (!is_complete_) {
    if (std::ranges::none_of(requests_, has_requests)) return false;
    const Failure failure = context_.peers.no_copy_left("parameter server", partition_);
    context_.network.fail(failure);
    failure.raise();
  }
  bool progressed = !lost_workers_.empty();
  for (const auto& [worker, cause] : std::exchange(lost_workers_, {})) {
    const Request leave{.command = Command::leave, .value = worker};
    run({{.type = MessageType::entry,
          .partition = partition_,
          .index = index_ + 1,
          .request = leave},
         context_.buffers.copy(to_wire(cause).bytes())});
  }
  for (std::deque<Message>& queue : requests_) {
    if (queue.empty()) continue;
    const Message& request = queue.front();
    const bool passes_on = downstream_ == Downstream::complete || fill_;
    if (passes_on && !context_.network.has_room(next_)) break;
    if (is_tail() && !context_.network.has_room(request.from)) continue;
    StateMachine::Entry entry{request.header, request.body};
    entry.header.type = MessageType::entry;
    entry.header.index = index_ + 1;
    // The worker may have reused the memory of a push that it has sent before.
    const bool is_repeat = state_->is_repeat(entry.header);
    if (is_repeat && carries_rows(entry.header.request.command)) {
      entry.header.shared = {};
      entry.body = {};
    }
    if (!map_memory(entry)) continue;  // The worker has died, and its Loss will come.
    if (!is_repeat || has_reply(entry.header.request.command)) run(entry);
    context_.network.release(request);
    queue.pop_front();
    progressed = true;
  }
  return progressed;
}

bool Replica::take_from_previous() {
  // The workers do not wait for a replica that is being filled, so nothing else bounds its queue.
  if (from_previous_.empty() || (fill_ && !context_.network.has_room(next_))) return false;
  const Message message = std::move(from_previous_.front());
  from_previous_.pop_front();
  context_.network.release(message);
  const Header& header = message.header;
  if (header.type == MessageType::begin_fill || header.type == MessageType::end_fill) {
    restore(message);
    return true;
  }
  Reader::require(state_.has_value());
  if (!is_complete_) set_ignores_limits(true);
  if (header.type == MessageType::records) {
    Reader::require(!is_complete_ && header.request.value <= 2);
    state_->apply_all_deferred();
    const auto kind = static_cast<Records::Kind>(header.request.value);
    apply_records(state_->store(), {header.request.table, kind, message.body});
    return true;
  }
  Reader::require(header.index == index_ + 1);
  StateMachine::Entry entry{header, message.body};
  is_stuck_ = !map_memory(entry);
  if (!is_stuck_) run(entry);
  return true;
}

// Maps the worker's memory that the entry names. False if that is a push whose worker has died. A
// dead worker's pull is served like one from another host.
bool Replica::map_memory(StateMachine::Entry& entry) {
  const Header& header = entry.header;
  const NodeId worker = context_.peers.map().workers[header.worker];
  if (!header.shared) return true;
  if (header.request.command == Command::pull) {
    if (is_tail() && context_.peers.is_on_this_host(worker)) {
      entry.destination = context_.memory.map(worker, header.shared, header.shared_bytes);
    }
    return true;
  }
  const std::optional<Buffer> rows =
      borrow_push(context_.memory, worker, header, context_.network.self(), place_);
  if (rows) entry.body = *rows;
  return rows.has_value();
}

void Replica::run(const StateMachine::Entry& entry) {
  const Command command = entry.header.request.command;
  const bool is_repeat = state_->is_repeat(entry.header);
  index_ = entry.header.index;
  // A load replaces the tables, so the fill starts anew after it.
  if (command == Command::begin_load) fill_.reset();
  const auto pass_on = [&](const StateMachine::Entry& passed) {
    keep(passed, is_repeat);
    if (downstream_ == Downstream::complete || fill_) forward(passed);
  };
  if (runs_in_parallel(command)) pass_on(entry);
  if (const std::optional<Reply> failed = state_->execute(entry)) {
    StateMachine::Entry failed_entry{entry.header, context_.buffers.copy(to_wire(*failed).bytes())};
    failed_entry.header.type = MessageType::failed_entry;
    pass_on(failed_entry);
  } else if (!runs_in_parallel(command)) {
    pass_on(entry);
  }
  if (!fill_) return;
  for (const Records& records : fill_->take_refused()) send_records(records);
}

// The next replica reads a push in the worker's memory too, unless the job outlives the worker. One
// that is being filled gets a copy, since the worker does not wait for it before freeing that.
void Replica::forward(const StateMachine::Entry& entry) {
  const ShardMap& map = context_.peers.map();
  Header header = entry.header;
  ++header.copies;
  const bool is_lent = header.shared && carries_rows(header.request.command);
  const bool lends = is_lent && downstream_ == Downstream::complete && map.needs_all_workers() &&
                     map.share_host(next_, map.workers[header.worker]);
  if (is_lent && !lends) header.shared = {};
  const Buffer body = lends              ? Buffer()
                      : is_lent && fill_ ? context_.buffers.copy(entry.body.bytes())
                                         : entry.body;
  context_.network.send(next_, header, body);
}

// A worker's `covered` shows that the tail has had that request, and so all entries before it.
void Replica::keep(const StateMachine::Entry& entry, bool is_repeat) {
  if (context_.peers.policy().replicas <= 2) return;
  if (downstream_ != Downstream::complete) return log_.clear();
  const auto is_covered = [&](const KeptEntry& kept) {
    const Header& header = kept.entry.header;
    return !kept.is_repeat && header.worker == entry.header.worker && header.id != 0 &&
           header.id <= entry.header.covered;
  };
  log_.erase(log_.begin(), std::find_if(log_.rbegin(), log_.rend(), is_covered).base());
  log_.push_back({{entry.header, entry.body}, is_repeat});
}

// Sends the next portion of a fill. No snapshot is sent during a joint operation, since that relies
// on the checkpoint task and the order of rows of the present tail.
bool Replica::fill() {
  if (downstream_ != Downstream::filling || !context_.network.has_room(next_)) return false;
  if (fill_) {
    state_->apply_all_deferred();
    if (const std::optional<Records> records = fill_->next(context_.tuning.portion_bytes)) {
      send_records(*records);
      return true;
    }
  }
  if (state_->is_led()) return false;
  if (fill_) {
    fill_.reset();
    send_snapshot(MessageType::end_fill);
    downstream_ = Downstream::complete;
  } else {
    send_snapshot(MessageType::begin_fill);
    fill_.emplace(state_->store(), context_.buffers);
  }
  return true;
}

void Replica::send_snapshot(MessageType type) {
  Writer body;
  state_->write_snapshot(body);
  context_.network.send(next_, {.type = type, .partition = partition_, .index = index_},
                        context_.buffers.copy(body.bytes()));
}

void Replica::send_records(const Records& records) {
  const Request request{.table = records.table, .value = static_cast<uint64_t>(records.kind)};
  context_.network.send(next_,
                        {.type = MessageType::records, .partition = partition_, .request = request},
                        records.bytes);
}

void Replica::restore(const Message& snapshot) {
  Reader::require(!is_complete_);
  if (snapshot.header.type == MessageType::begin_fill) reset_state();
  Reader::require(state_.has_value());
  Reader body(snapshot.body.bytes());
  state_->restore(body);
  index_ = snapshot.header.index;
  is_complete_ = snapshot.header.type == MessageType::end_fill;
  set_ignores_limits(!is_complete_);
}

void Replica::set_ignores_limits(bool ignores) {
  for (const auto& [table, shard] : state_->store().shards) shard->ignores_limit = ignores;
}

}  // namespace plait::ps
