// The engine's graph of unfinished instructions: it adds nodes, hands out those that are ready,
// retires them, and records failures. Callers hold the scheduler's lock, which guards all of it. No
// body runs here.
//
// A `run` node goes to a worker thread, in batches of one stream. A `start` node is invoked by the
// thread that makes it ready. A "call" is the node of a call on a group, such as a collective.

#include "engine/dependency_graph.h"

#include <algorithm>
#include <new>
#include <unordered_map>

#include "base/text.h"

namespace plait::detail {
namespace {

constexpr size_t kReportLines = 16;
constexpr size_t kReportLinesPerStream = 4;

// A node keeps its list of dependants for reuse, unless that has grown beyond this.
constexpr size_t kKeptDependants = 64;

// How many allocations ahead a free node is prefetched, since another core usually retired it.
constexpr size_t kPrefetchedNodes = 4;

void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  // For the baseline instruction set, the builtin would only fetch the line to read.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// The `run` node of the same stream that may begin as soon as the body of `node` has succeeded, or
// null.
Node* successor(const Node& node) {
  Node* next = node.first_dependant.node;
  if (next == nullptr || node.skip) return nullptr;
  return next->blockers == 1 && next->stream == node.stream && !next->has_start ? next : nullptr;
}

// Makes a node a no-op after its submission has failed. It must stay in the graph, since Hazards
// may point to it.
void give_empty_body(Node& node) {
  node.skipped.reset();
  if (node.has_start) {
    node.start = [](const Done& done) { done(); };
  } else {
    node.run = [] {};
  }
}

std::string identify(const Node& node) {
  const std::string_view name = node.name.view();
  return str_format("instruction #{}{} on stream {}", node.serial,
                    name.empty() ? "" : " " + quote(name), quote(node.stream->name));
}

// `blocker` is an older node that `node` waits for because both use the same memory. `previous` is
// the node before `node` in its stream. Either may be null.
std::string describe_state(const Node& node, const Node* blocker, const Node* previous) {
  if (node.dispatched) return node.has_start ? "has started and not ended" : "is running";
  if (blocker != nullptr) return "waits for memory used by " + identify(*blocker);
  if (node.after_all) return "waits for all earlier instructions";
  if (node.stream->ordered && previous != nullptr) return "is queued behind " + identify(*previous);
  if ((node.stream->status & StreamState::kEntered) != 0) {
    return "waits for the thread that entered the stream";
  }
  return "waits for a thread";
}

}  // namespace

inline Node& DependencyGraph::append(const Label& name,
                                     const std::shared_ptr<StreamState>& stream) {
  Node& node = allocate();
  node.serial = ++last_serial_;
  node.stream = stream.get();
  node.after_all = false;
  node.blockers = 0;
  node.skip = false;
  node.dispatched = false;
  node.name = name;

  node.older = newest_;
  node.newer = nullptr;
  (newest_ == nullptr ? oldest_ : newest_->newer) = &node;
  newest_ = &node;

  if (stream->unfinished++ == 0) {
    stream->self = stream;
    stream->status.fetch_or(StreamState::kInUse);
  }
  if (stream->unfinished >= limits_.high_water) stream->full = true;
  return node;
}

void DependencyGraph::add(Instruction& instruction, const std::shared_ptr<StreamState>& stream,
                          bool after_all, const CallAccesses* accesses) {
  Node& node = append(instruction.name, stream);
  node.has_start = static_cast<bool>(instruction.start);
  node.after_all = after_all && node.older != nullptr;
  node.blockers = node.after_all ? 1 : 0;
  try {
    if (accesses != nullptr) {
      node.skip = all_poisoned_;
      node.reported = accesses->reported;
      hazards_.add(node, *accesses);
    } else if (!instruction.reads.view().empty() || !instruction.writes.view().empty()) {
      node.skip = all_poisoned_;
      hazards_.add(node, instruction.reads, instruction.writes);
    }
  } catch (const std::bad_alloc&) {
    give_empty_body(node);
    enqueue(node);
    throw;
  }
  node.run = std::move(instruction.run);
  node.start = std::move(instruction.start);
  node.skipped = std::move(instruction.skipped);
  enqueue(node);
}

inline void DependencyGraph::enqueue(Node& node) {
  if (node.stream->ordered) node.stream->queue.push_back(node);
  if (node.blockers == 0) make_ready(node);
}

void DependencyGraph::withdraw(std::span<Instruction> instructions, uint64_t last_serial) noexcept {
  Node* node = newest_;
  while (node != nullptr && node->serial > last_serial) node = node->older;
  for (size_t i = instructions.size(); i-- > 0; node = node->older) {
    instructions[i].run = std::move(node->run);
    instructions[i].start = std::move(node->start);
    instructions[i].skipped = std::move(node->skipped);
    give_empty_body(*node);
  }
}

void DependencyGraph::reserve() {
  if (free_.size() <= reserved_) add_free_node();
  ++reserved_;
}

Node& DependencyGraph::begin(const Label& name, const std::shared_ptr<StreamState>& stream,
                             const CallAccesses& accesses) {
  Node& node = append(name, stream);
  node.has_start = true;
  node.dispatched = true;
  node.reported = accesses.reported;
  try {
    hazards_.add(node, accesses);
  } catch (const std::bad_alloc&) {
    std::exception_ptr no_error;
    retire(node, no_error);
    update_stream(*stream);
    throw;
  }
  if (stream->ordered) {
    ++stream->holders;
    stream->status.fetch_and(~StreamState::kEntered);
  }
  return node;
}

size_t DependencyGraph::take_batch(std::span<Node*> batch) {
  StreamState& stream = runnable_.pop_front();
  stream.runnable = false;
  ++stream.holders;
  const size_t limit = std::min(batch.size(), stream.batch_limit);
  size_t size = 0;
  const auto take = [&](Node& node) {
    node.dispatched = true;
    batch[size++] = &node;
    prefetch_to_write(&node.run);
    if (node.first_dependant.node != nullptr) prefetch_to_write(node.first_dependant.node);
  };
  while (size < limit && !stream.queue.empty()) {
    const Node* node = stream.queue.front();
    const bool follows = size > 0 && node == successor(*batch[size - 1]);
    if (node->has_start || (node->blockers > 0 && !follows)) break;
    take(stream.queue.pop_front());
  }
  // A concurrent stream queues only ready nodes, so follow the edges to those that become ready
  // next.
  for (size_t i = 0; !stream.ordered && i < size && size < limit; ++i) {
    if (Node* node = successor(*batch[i])) take(*node);
  }
  update_stream(stream);
  return size;
}

void DependencyGraph::put_back(std::span<Node* const> nodes) {
  for (size_t i = nodes.size(); i-- > 0;) {
    Node& node = *nodes[i];
    node.dispatched = false;
    if (node.stream->ordered || node.blockers == 0) node.stream->queue.push_front(node);
  }
}

void DependencyGraph::retire(Node& node, std::exception_ptr& error) noexcept {
  const bool failed = error || node.skip;
  const bool failed_call = failed && node.is_call() && !node.skip;
  if (failed_call) {
    record_failed_call(node, error);
  } else if (failed) {
    std::exception_ptr no_cause;  // A skipped call fails only because it was skipped.
    record_failure(node, node.is_call() ? no_cause : error);
  }
  node.for_each_dependant([&](const Dependant& dependant) {
    if (failed && dependant.uses_result && !(failed_call && dependant.node->is_call())) {
      dependant.node->skip = true;
    }
    unblock(*dependant.node);
  });
  node.first_dependant = {};
  if (!node.more_dependants.empty()) {
    node.more_dependants.clear();
    if (node.more_dependants.capacity() > kKeptDependants) node.more_dependants.shrink_to_fit();
  }
  if (node.is_call()) node.reported.reset();
  unlink(node);
  --node.stream->unfinished;
  node.serial = 0;
  free_.push_back(&node);
}

void DependencyGraph::update_stream(StreamState& stream) {
  if (stream.full && stream.unfinished <= limits_.low_water) {
    stream.full = false;
    progressed_ = true;
  }
  if (stream.unfinished == 0) {
    stream.status.fetch_and(~StreamState::kInUse);
    const std::shared_ptr<StreamState> last_use = std::move(stream.self);
    return;
  }
  if (stream.runnable || stream.holders >= (stream.ordered ? 1 : limits_.width)) {
    callback_activity_ |= stream.overtakable && stream.holders != 0;
    return;
  }
  const Node* front = stream.queue.front();
  if (front == nullptr || front->blockers > 0 || (stream.status & StreamState::kEntered) != 0) {
    return;
  }
  if (front->has_start) {
    ++stream.holders;
    dispatch_start(stream.queue.pop_front());
  } else {
    stream.runnable = true;
    runnable_.push_back(stream);
  }
}

void DependencyGraph::abandon_all() {
  for (Node* node = oldest_; node != nullptr; node = node->newer) {
    node->skip = true;
    std::exception_ptr no_cause;
    record_failure(*node, no_cause);
    node->serial = 0;
    if (!node->dispatched) dispatch_start(*node);
    if (--node->stream->unfinished == 0) update_stream(*node->stream);
  }
  oldest_ = newest_ = nullptr;
  progressed_ = true;
}

bool DependencyGraph::check_ended(uint64_t serial) {
  if (oldest_ == nullptr || oldest_->serial > serial) return true;
  awaited_serial_ = std::min(awaited_serial_, serial);
  return false;
}

std::optional<DependencyGraph::FailureSummary> DependencyGraph::failure() const {
  const FailureSummary* first = failure_ ? &*failure_ : nullptr;
  size_t failed_count = failure_ ? failure_->failed_count : 0;
  for (const auto& [reported, call] : failed_calls_) {
    if (*reported) continue;
    ++failed_count;
    if (first == nullptr || !first->cause || call.serial < first->serial) first = &call;
  }
  if (first == nullptr) return std::nullopt;
  FailureSummary failure = *first;
  failure.failed_count = failed_count;
  failure.skipped_count = failure_ ? failure_->skipped_count : 0;
  return failure;
}

std::optional<DependencyGraph::FailureSummary> DependencyGraph::forget_failures() {
  if (failure_ || !failed_calls_.empty()) hazards_.forget_failures();
  all_poisoned_ = false;
  failed_calls_.clear();  // Their causes are Plait's own errors.
  return std::exchange(failure_, std::nullopt);
}

InstructionError DependencyGraph::FailureSummary::error() const {
  std::string text = description;
  text += cause ? " failed" : " was skipped, after an earlier failure or a shutdown";
  if (failed_count + skipped_count > 1) {
    text += str_format(" ({} failed and {} skipped in all)", failed_count, skipped_count);
  }
  if (cause) text += ": " + describe_cause(cause);
  return {text, name, cause};
}

std::string DependencyGraph::stall_report() const {
  struct Seen {
    const Node* last = nullptr;
    size_t count = 0;
  };
  std::unordered_map<const StreamState*, Seen> streams;
  std::unordered_map<const Node*, const Node*> blockers;
  std::string text;
  size_t lines = 0;
  size_t omitted = 0;
  for (const Node* node = oldest_; node != nullptr; node = node->newer) {
    node->for_each_dependant([&](const Dependant& later) { blockers.emplace(later.node, node); });
    Seen& seen = streams[node->stream];
    if (lines < kReportLines && seen.count < kReportLinesPerStream) {
      text += str_format("{}{} {}", lines++ == 0 ? "  " : "\n  ", identify(*node),
                         describe_state(*node, blockers[node], seen.last));
    } else {
      ++omitted;
    }
    seen = {node, seen.count + 1};
  }
  if (omitted > 0) text += str_format("\n  and {} more", omitted);
  return text;
}

void DependencyGraph::add_free_node() {
  if (free_.capacity() <= nodes_.size()) free_.reserve(2 * nodes_.size() + 1);
  free_.push_back(nodes_.emplace_back(std::make_unique<Node>()).get());
}

Node& DependencyGraph::allocate() {
  if (free_.size() <= reserved_) add_free_node();
  Node& node = *free_.back();
  free_.pop_back();
  if (free_.size() >= kPrefetchedNodes) {
    const Node* soon = free_[free_.size() - kPrefetchedNodes];
    prefetch_to_write(soon);
    prefetch_to_write(&soon->run);
  }
  return node;
}

// Takes the node out of the list of unfinished ones, and acts on a change of the oldest.
void DependencyGraph::unlink(Node& node) {
  (node.newer == nullptr ? newest_ : node.newer->older) = node.older;
  if (node.older != nullptr) {
    node.older->newer = node.newer;
    return;
  }
  oldest_ = node.newer;
  if (awaited_serial_ != UINT64_MAX && (oldest_ == nullptr || oldest_->serial > awaited_serial_)) {
    awaited_serial_ = UINT64_MAX;
    progressed_ = true;
  }
  if (oldest_ != nullptr && oldest_->after_all) {
    oldest_->after_all = false;
    unblock(*oldest_);
  }
}

void DependencyGraph::unblock(Node& node) {
  if (--node.blockers == 0 && !node.dispatched) make_ready(node);
}

void DependencyGraph::make_ready(Node& node) {
  StreamState& stream = *node.stream;
  if (!stream.ordered) {
    if (node.has_start) return dispatch_start(node);
    stream.queue.push_back(node);
  }
  update_stream(stream);
}

void DependencyGraph::dispatch_start(Node& node) {
  node.dispatched = true;
  ready_starts_.push_back(node);
}

// A null `error` means that the node was skipped. May swap `error` with the cause kept so far.
void DependencyGraph::record_failure(const Node& node, std::exception_ptr& error) {
  try {
    hazards_.note_failure(node);
  } catch (const std::bad_alloc&) {
    all_poisoned_ = true;
  }
  // Report a failure with a cause rather than a skip, and otherwise the older of the two.
  const bool reported =
      !failure_ || std::pair(!error, node.serial) < std::pair(!failure_->cause, failure_->serial);
  if (!failure_) failure_ = FailureSummary{};
  ++(error ? failure_->failed_count : failure_->skipped_count);
  if (!reported) return;
  failure_->serial = node.serial;
  failure_->name = node.name;
  std::swap(failure_->cause, error);
  try {
    failure_->description = identify(node);
  } catch (const std::bad_alloc&) {
    failure_->description = "an instruction";  // Fits a std::string's own buffer.
  }
}

void DependencyGraph::record_failed_call(const Node& node, std::exception_ptr& error) try {
  if (*node.reported) return;
  hazards_.note_failure(node);
  if (failed_calls_.size() == failed_calls_.capacity()) {
    std::erase_if(failed_calls_, [](const auto& call) { return call.first->load(); });
    failed_calls_.reserve(2 * failed_calls_.size());
  }
  failed_calls_.emplace_back(node.reported,
                             FailureSummary{node.serial, node.name, identify(node), nullptr});
  // The caller keeps no reference. ThreadSanitizer cannot see the count of an exception's
  // references, and would take its release by this thread for a race.
  std::swap(failed_calls_.back().second.cause, error);
} catch (const std::bad_alloc&) {
  all_poisoned_ = true;
  record_failure(node, error);
}

}  // namespace plait::detail
