#include "simulator/tables_member.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "simulator/tables_reference.h"

namespace plait::sim::tables {
namespace {

using namespace std::chrono_literals;

// As BlockingClient has them with a timeout of 2 s.
constexpr Duration kProbePeriod = 250ms;
constexpr Seconds kLongestSilence{1};
// No batch of a script is larger. The rest of an allocation is never used.
constexpr size_t kPoisonedBytes = 4096;

}  // namespace

std::optional<ps::Event> Member::TracedNetwork::receive() {
  std::optional<ps::Event> event = network_.receive();
  if (!event) return event;
  Timeline& timeline = member_.environment_.job.timeline();
  if (const auto* const message = std::get_if<ps::Message>(&*event)) {
    const ps::Header& header = message->header;
    timeline.note(member_.rank_.rank(), "takes (node, type, partition, worker, id, command, index)",
                  {static_cast<uint64_t>(Rank{message->from}), static_cast<uint64_t>(header.type),
                   header.partition, header.worker, header.id,
                   static_cast<uint64_t>(header.request.command), header.index});
  } else if (const auto* const loss = std::get_if<ps::Loss>(&*event)) {
    timeline.note(member_.rank_.rank(), "takes a loss (node, proven)",
                  {static_cast<uint64_t>(Rank{loss->node}), loss->proven ? 1U : 0U});
  }
  return event;
}

void Member::TracedNetwork::send(ps::NodeId to, const ps::Header& header, const Buffer& body) {
  using enum ps::MessageType;
  Counts& counts = member_.environment_.counts;
  if (header.type == request && header.id == header.oldest && header.attempt != 0) {
    ++counts["requests after a failover"];
  }
  if (header.type == entry || header.type == failed_entry) {
    uint64_t& latest = passed_on_[header.partition];
    if (header.index <= latest) ++counts["entries of resumed logs"];
    latest = std::max(latest, header.index);
    if (header.type == failed_entry) ++counts["failed entries"];
    if (header.shared && header.request.command == ps::Command::push) ++counts["pushes lent on"];
  }
  if (header.type == begin_fill) member_.environment_.on_moment(Moment::fill, member_);
  if (header.type == begin_fill) ++counts["fills begun"];
  if (header.type == end_fill) ++counts["fills ended"];
  if (header.type == records && body.size_bytes() != 0 &&
      header.request.value == static_cast<uint64_t>(ps::Records::Kind::absent)) {
    ++counts["keys refused during a fill"];
  }
  network_.send(to, header, body);
}

void Member::TracedNetwork::send_now(ps::NodeId to, const ps::Header& header, Bytes body) {
  network_.send_now(to, header, body);
}

void Member::TracedNetwork::forget(const ps::Loss& loss) {
  if (!loss.proven) member_.given_up_.insert(loss.node);
  network_.forget(loss);
}

bool Member::TracedNetwork::has_room(ps::NodeId to) const {
  const bool has = network_.has_room(to);
  if (!has) ++member_.environment_.counts["waits for room"];
  return has;
}

Member::Member(Environment& environment, SimRank& rank, ps::NodeId node)
    : environment_(environment), rank_(rank), id_(node), files_(environment.disk, [this] {
        if (is_alive()) environment_.on_moment(Moment::disk_call, *this);
        return is_alive();
      }) {
  rank.spawn(wait_for_end());
  rank.set_after_programs([this] { take_turn(); });
}

Member::~Member() {
  rank_.set_after_programs(nullptr);
  state_ = State::done;
}

// Keeps the rank from counting as finished until its process has ended.
SimRank::Program Member::wait_for_end() {
  co_await Until([] { return false; });
  co_return true;
}

// Freed memory is overwritten, so that a server that still reads it computes wrong rows.
std::shared_ptr<void> Member::allocate(size_t size_bytes) {
  const size_t used_bytes = std::min(size_bytes, kPoisonedBytes);
  return {rank_.process().memory().allocate(used_bytes, /*shared=*/true),
          [used_bytes](void* data) { std::memset(data, 0xff, used_bytes); }};
}

SharedBuffer Member::locate(Bytes memory) {
  const SharedBuffer shared = rank_.process().memory().locate(memory.data(), memory.size());
  if (!shared) throw std::logic_error("a batch is larger than kPoisonedBytes");
  return shared;
}

std::optional<Buffer> Member::map(ps::NodeId owner, const SharedBuffer& shared, size_t size_bytes) {
  const std::optional<ProcessId> rank = node_->link()->rank_of(owner);
  if (!rank || environment_.job[*rank].process().ended()) {
    ++environment_.counts["mappings of a dead worker"];
    return std::nullopt;
  }
  if (environment_.job[*rank].process().host() != rank_.process().host()) {
    throw std::logic_error("a server maps memory of another host");
  }
  return Buffer(nullptr, {Memory::map(shared), size_bytes});
}

void Member::tell(const Generation& generation) {
  told_ = generation;
  rank_.process().wake();
}

void Member::dismiss() {
  state_ = State::failed;
  rank_.exit();
}

void Member::give_up() {
  gives_up_ = true;
  rank_.process().wake();
}

void Member::enter(const Generation& generation) {
  const Script& script = environment_.script;
  ps::Link::Options options = script.link;
  options.key = options.generation = generation.number;
  options.nodes = generation.nodes;
  const auto link = std::make_shared<ps::Link>(rank_.stack().table_mailbox(), options);
  environment_.job.timeline().note(rank_.rank(), "enters (generation, node)",
                                   {generation.number, static_cast<uint64_t>(Rank{id_})});
  generation_ = generation.number;
  wake_on_message_.emplace(*link);
  if (node_) return node_->move_to(link, generation.map);

  state_ = State::running;
  node_.emplace(id_, generation.map, link);
  ps::SharedMemory& memory = *this;
  if (generation.map->server_index(id_)) {
    server_.emplace(server_network_.emplace(*this, node_->network(ps::Role::server)), memory,
                    generation.map, ps::ShardContext{single_thread(), row_kernels(), {}, files_},
                    ps::Server::Options{.tuning = script.server_tuning});
  }
  if (const std::optional<size_t> worker = generation.map->worker_index(id_)) {
    client_.emplace(worker_network_.emplace(*this, node_->network(ps::Role::worker)), memory,
                    generation.map, row_kernels(), nullptr, script.client_tuning);
    program_.emplace(run_script(environment_, *this, *client_, files_, *worker));
  }
}

// The roles and the move to a new generation stand for threads, so they take turns at random.
void Member::take_turn() {
  if (!is_alive()) return;
  bool progressed = false;
  bool has_thrown = false;
  try {
    if (told_) enter(*std::exchange(told_, std::nullopt));
    if (!node_) return;
    if (gives_up_ && server_ && !server_->is_done()) server_->leave("out of memory");
    if (generation_ != 0) node_->release_old_links();
    for (int turns = 1 + environment_.random.below(environment_.script.turns);
         turns > 0 && is_alive(); --turns) {
      const bool skips = server_ && program_ && environment_.random.one_in(3);
      const bool skips_server = skips && environment_.random.one_in(2);
      progressed = skips;
      if (program_ && skips == skips_server) progressed |= run_worker();
      if (server_ && !skips_server && !server_->is_done() && is_alive())
        progressed |= server_->poll();
      if (!progressed || node_->failure() != nullptr) break;
    }
  } catch (const Error& error) {
    has_thrown = true;
    node_->fail_here(Failure::from(error));  // Unless it has failed already.
  }
  if (!is_alive()) return;
  const bool serves = server_ && !server_->is_done();
  if (node_->failure() != nullptr && (program_ || serves || has_thrown)) {
    environment_.on_failure(*this, *node_->failure());
    return end(State::failed);
  }
  if (!program_ && !serves) return end(State::done);
  if (progressed || (program_ && !is_computing && node_->has_news(ps::Role::worker)) ||
      (serves && node_->has_news(ps::Role::server))) {
    rank_.process().wake();
  }
  environment_.on_turn(*this);
}

bool Member::run_worker() {
  ps::Requests& requests = client_->requests();
  const uint64_t failovers = requests.failovers();
  if (!is_computing) client_->poll();
  const bool progressed = program_->poll();
  if (program_->done()) {
    program_->result();
    program_.reset();
    client_.reset();  // Its shared memory is freed.
    return true;
  }
  if (progressed || is_computing || requests.failovers() != failovers) {
    next_probe_ = rank_.now() + kProbePeriod;
  } else if (rank_.now() >= next_probe_ && environment_.script.policy.replicas > 1) {
    next_probe_ = rank_.now() + kProbePeriod;
    requests.probe(client_->awaited().partition, rank_.now(), kLongestSilence);
    if (requests.failovers() == failovers) return false;
    ++environment_.counts["silent servers left out"];
    return true;
  }
  return progressed;
}

void Member::end(State state) {
  environment_.job.timeline().note(rank_.rank(), state == State::done ? "is done" : "has failed");
  state_ = state;
  program_.reset();
  client_.reset();
  wake_on_message_.reset();
  node_->stop();
  rank_.exit();
}

}  // namespace plait::sim::tables
