#include "simulator/job.h"

#include <algorithm>
#include <utility>

namespace plait::sim {
namespace {

std::string address_of_rank(Rank rank, int incarnation) {
  return str_format("rank{}.{}", rank, incarnation);
}

StackOptions stack_options(const JobOptions& job, std::vector<std::string>& warnings) {
  constexpr size_t kNeverFull = size_t{1} << 30;  // A full stream would block the only thread.
  StackOptions options;
  options.warnings = {job.warn_after,
                      [&warnings](std::string_view text) { warnings.emplace_back(text); }};
  options.tuning = job.tuning;
  options.threads = 1;
  options.engine.high_water = kNeverFull;
  options.may_spin = false;
  return options;
}

SimRank::Program await_world(SimRank& rank) {
  const std::shared_ptr<PendingGroup>& forming = rank.joining();
  co_await formed(*forming);
  if (forming->failure) forming->failure->raise();
  co_return true;
}

}  // namespace

Tuning tiny_tuning() {
  Tuning tuning;
  tuning.slot_bytes = 512;
  tuning.fan_in = 2;
  tuning.pair_bytes = 256;
  tuning.one_step_bytes = 256;
  tuning.move_bytes = 256;
  tuning.peer_read_bytes = 256;
  tuning.direct_bytes = 256;
  tuning.streaming_bytes = 8192;
  tuning.inline_payload_bytes = 256;
  tuning.segment_bytes = 1024;
  tuning.relay_bytes = 192;
  tuning.fragment_bytes = 128;
  tuning.stream_window_bytes = 256;
  tuning.max_stream_window_bytes = 2048;
  tuning.path_bytes_per_second = 4e6;
  tuning.cached_keys = 3;
  return tuning;
}

std::vector<uint64_t> hosts_of_sizes(const std::vector<int>& sizes) {
  std::vector<uint64_t> hosts;
  for (size_t host = 0; host < sizes.size(); ++host) hosts.insert(hosts.end(), sizes[host], host);
  return hosts;
}

SimRank::SimRank(Job& job, Process self, const std::string& leader_address, Seconds timeout,
                 int trace_id)
    : self_(std::move(self)),
      transport_(job.network().start(trace_id, self_.host_id, self_.address)),
      stack_(loop(), transport_, self_.rank, stack_options(job.options(), warnings_)) {
  process().set_after_serve([this] { run_programs(); });
  const Loop::Lock access(loop());
  joining_ = stack_.join(self_, leader_address, timeout);
}

SimRank::~SimRank() {
  exit();
  programs_.clear();
}

void SimRank::spawn(Program program) {
  programs_.push_back(std::move(program));
  process().wake();
}

void SimRank::run_programs() {
  loop().raise_if_failed();  // The loop stores an exception that escapes a protocol.
  for (bool progressed = true; std::exchange(progressed, false);) {
    for (auto program = programs_.begin(); program != programs_.end() && !over();) {
      progressed |= program->poll();
      if (!program->done()) {
        ++program;
        continue;
      }
      Program returned = std::move(*program);
      program = programs_.erase(program);
      returned.result();
    }
  }
  if (after_programs_) after_programs_();
  if (exit_by_ != kNever) end_once_flushed();
}

std::shared_ptr<PendingGroup> SimRank::subgroup(GroupCore& parent,
                                                const std::vector<Rank>& members) {
  const Loop::Lock access(loop());
  const Channel& channel = parent.channel();
  return stack_.form({channel.id(), "", channel.ranks_of(members)}, parent.timeout(),
                     parent.services());
}

std::shared_ptr<PendingGroup> SimRank::shrink(GroupCore& group, const std::vector<Rank>& exclude) {
  const Loop::Lock access(loop());
  return stack_.shrink(group, exclude, group.channel().name(), group.timeout());
}

void SimRank::close(GroupCore& group) {
  const Loop::Lock access(loop());
  stack_.close(group);
}

void SimRank::exit() {
  constexpr Duration kGrace = std::chrono::seconds(2);
  if (exit_by_ != kNever) return;
  exit_by_ = now() + kGrace;
  process().timeline().at(exit_by_, [this] { process().wake(); });
  process().wake();
  const Loop::Lock access(loop());
  stack_.leave();
}

void SimRank::end_once_flushed() {
  if (!(stack_.messenger().failure_detector().may_exit() && transport_.flushed()) &&
      now() < exit_by_)
    return;
  const Loop::Lock access(loop());
  transport_.close();
  process().end();
}

Job::Job(JobOptions options)
    : options_(std::move(options)),
      timeline_(options_.seed),
      network_(timeline_, options_.network) {}

// All close first, so that no rank's goodbye goes to a rank that is already destroyed.
Job::~Job() {
  for (SimRank& rank : ranks_) rank.transport().close();
}

Process Job::describe(Rank rank) {
  Process process;
  process.rank = rank;
  process.pid = 1000 + described_++;
  process.host_id = options_.hosts.at(rank);
  process.host_name = str_format("host{}", process.host_id);
  process.world_size = size();
  process.address = address_of_rank(rank, incarnations_[rank]++);
  process.core_mask = {1};
  return process;
}

std::string Job::address_to_apply_to(Rank rank) const {
  const std::vector<uint64_t>& hosts = options_.hosts;
  const auto gateway = static_cast<Rank>(std::ranges::find(hosts, hosts.at(rank)) - hosts.begin());
  return address_of_rank(options_.gateways && gateway != rank ? gateway : 0, 0);
}

SimRank& Job::start(Process process) {
  const std::string leader = address_to_apply_to(process.rank);
  const Rank number = process.rank;
  SimRank& rank = ranks_.emplace_back(*this, std::move(process), leader, options_.timeout, number);
  by_rank_.try_emplace(rank.rank(), &rank);
  return rank;
}

void Job::form_world() {
  for (Rank rank = 0; rank < size(); ++rank) {
    SimRank& started = start(describe(rank));
    started.spawn(await_world(started));
  }
  if (!run()) throw Error("the simulated world does not form");
}

bool Job::run(Duration limit) {
  size_t finished = 0;  // The leading ranks that have finished, so that an event costs one check.
  return timeline_.run_until(
      [&] {
        while (finished < ranks_.size() && ranks_[finished].finished()) ++finished;
        return finished == ranks_.size();
      },
      limit);
}

void Job::isolate(const std::vector<Rank>& ranks, Cut cut) {
  const auto inside = [&](const SimRank& rank) {
    return std::ranges::find(ranks, rank.rank()) != ranks.end();
  };
  for (SimRank& a : ranks_) {
    if (!inside(a)) continue;
    for (SimRank& b : ranks_) {
      if (!inside(b)) network_.cut(a.transport(), b.transport(), cut);
    }
  }
}

}  // namespace plait::sim
