// Admits servers to a running parameter-server job: the members' thread, and the newcomer's wait.
// The event loop's lock guards a JobInfoMailbox.

#include "ps/replacements.h"

#include <algorithm>
#include <set>

#include "base/blocking_wait.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "base/thread.h"
#include "runtime/growth.h"
#include "runtime/newcomer.h"

namespace plait::ps {
namespace {

// A grown runtime carries one job, so these keys of its table mailbox are free.
constexpr uint64_t kJobInfoKey = 0;
constexpr uint64_t kLinkKey = 1;

// Collects the members' JobInfos.
class JobInfoMailbox final : public GroupMailbox {
 public:
  explicit JobInfoMailbox(const Roster& roster) : roster_(roster) {}

  void on_message(ProcessId sender, MessageKind /*kind*/, Reader& body) override {
    if (!info) info = JobInfo::read(body);
    Reader::require(std::ssize(info->nodes) == roster_.size());
    heard_.insert(sender);
    is_settled = missing().empty();
  }
  void on_departures(std::span<const Rank> /*ranks*/) override { is_settled = missing().empty(); }

  // The members are the first ranks. Until a JobInfo gives their number, all ranks before this one
  // count as members.
  std::vector<Rank> missing() const {
    std::vector<Rank> ranks = roster_.ranks();
    const size_t members = info ? size_t{info->members} : static_cast<size_t>(roster_.self().rank);
    ranks.resize(std::min(ranks.size(), members));
    std::erase_if(ranks, [&](Rank r) { return heard_.contains(r) || roster_.has_departed(r); });
    return ranks;
  }

  std::optional<JobInfo> info;
  std::atomic<bool> is_settled{false};

 private:
  const Roster& roster_;
  std::set<Rank> heard_;
};

JobInfo receive_job_info(const Group& world) {
  Runtime& runtime = *GroupHandle::of(world).runtime();
  KeyedMailbox& mailbox = runtime.stack().table_mailbox();
  JobInfoMailbox received(mailbox.messenger().roster());
  const ScopeExit unsubscribe([&] {
    const Loop::Lock access(runtime.loop());
    mailbox.unsubscribe(kJobInfoKey);
  });
  runtime.loop().locked([&] { mailbox.subscribe(kJobInfoKey, received); });
  const auto report = [&] {
    return WaitReport{
        .subject = "parameter server", .call = "init()", .missing = received.missing()};
  };
  BlockingWait wait(runtime.loop(), world.timeout());
  if (const auto failure = wait.until([&] { return received.is_settled.load(); }, report)) {
    failure->raise();
  }
  return runtime.loop().locked([&] {
    if (!received.info) throw PeerError("ps.init: the job has ended", {});
    return *received.info;
  });
}

}  // namespace

JobInfo JobInfo::read(Reader& reader) {
  return {reader.get_text(),      ShardMap::read(reader),    reader.get<uint32_t>(),
          reader.get<uint64_t>(), reader.get_list<NodeId>(), reader.get<uint32_t>()};
}

void JobInfo::write(Writer& writer) const {
  map.write(writer.put_text(options));
  writer.put(generation).put(round).put_list(nodes).put(members);
}

bool is_replacement(const Group& world) {
  return GroupHandle::of(world).context()->joined_as() == JoinPurpose::server;
}

JobInfo await_job_info(Group& world) {
  while (true) {
    JobInfo info = receive_job_info(world);
    if (info.nodes[world.rank()] != kNoNode) return info;
    world = world.rejoin();
  }
}

std::shared_ptr<Link> make_link(const Group& world, const JobInfo& info) {
  return make_link(world, kLinkKey, info.generation, info.nodes);
}

Replacements::Replacements(JobChannel& channel, Group group, JobInfo info)
    : channel_(channel),
      info_(std::move(info)),
      group_(std::move(group)),
      thread_(start_thread("plait-members", [this] { run(); })) {}

// Closing the group ends a round that is under way. The thread closes any later group.
Replacements::~Replacements() {
  stopping_ = true;
  stopped_.notify();
  GroupHandle::of(group()).close(/*with_context=*/false);
  thread_.join();
  GroupHandle::of(group()).close(/*with_context=*/false);
}

Group Replacements::group() const {
  const ScopedLock lock(mutex_);
  return group_;
}

// Without this thread the node could miss a newcomer, so the job ends here if the thread does.
void Replacements::run() {
  const auto is_over = [this] { return stopping_.load() || channel_.has_failed(); };
  try {
    while (!is_over()) {
      channel_.node().release_old_links();
      if (is_round_due()) {
        run_round();
      } else {
        wait_until(stopped_, SpinPolicy::none(), is_over, SystemClock().now() + kTick);
      }
    }
  } catch (const std::exception& error) {
    try {
      if (!is_over()) channel_.node().fail_here(Failure::from(error));
    } catch (const std::exception&) {
      channel_.give_up();
    }
  }
  GroupHandle::of(group()).close(/*with_context=*/false);
}

bool Replacements::is_round_due() {
  Node& node = channel_.node();
  if (node.requested_round() > info_.round) return true;
  const auto is_lost = [&](NodeId server) { return node.is_lost(server); };
  if (group().waiting() == 0 || std::ranges::none_of(info_.map.servers, is_lost)) return false;
  node.link()->send_round(info_.round + 1);
  return true;
}

// A shrink on some members pairs with a grow on the others. A member that is late is waited for,
// until the job has given it up.
void Replacements::run_round() {
  const Group old = group();
  const std::shared_ptr<Link> link = channel_.node().link();
  link->loop().locked([&] { GroupHandle::of(old).core().channel().set_shrinks_in_background(); });
  std::vector<NodeId> members;
  for (const ProcessId rank : old.members()) members.push_back(link->node_of(rank));
  std::optional<Group> next;
  for (bool is_first = true; !next; is_first = false) {
    std::vector<Rank> lost;
    for (Rank member = 0; member < old.size(); ++member) {
      if (channel_.node().is_lost(members[member])) lost.push_back(member);
    }
    const GroupOptions options{.timeout = kLongestForming};
    try {
      next = lost.empty() && is_first ? grow(old, options, JoinPurpose::server)
                                      : old.shrink(lost, options);
    } catch (const TimeoutError&) {
      if (stopping_.load() || channel_.has_failed()) return;
    }
  }
  ++info_.round;
  {
    const ScopedLock lock(mutex_);
    group_ = *next;  // `old` keeps the earlier one alive.
  }
  if (GroupHandle::of(*next).runtime() != GroupHandle::of(old).runtime()) {
    move_to(*next, std::move(members));
  }
}

// A grown world has the old group's members in their order, and then the newcomers.
void Replacements::move_to(const Group& world, std::vector<NodeId> members) {
  std::vector<uint64_t> hosts;
  hosts.reserve(world.size());
  for (Rank rank = 0; rank < world.size(); ++rank) hosts.push_back(process_of(world, rank).host_id);
  info_.members = members.size();
  info_.map = info_.map.grown(members, hosts);
  info_.nodes = std::move(members);
  ++info_.generation;
  channel_.node().move_to(make_link(world, info_), std::make_shared<const ShardMap>(info_.map));
  Runtime& runtime = *GroupHandle::of(world).runtime();
  const Writer body = to_wire(info_);
  runtime.loop().locked([&] {
    add_roles(runtime, info_.map, channel_.node().self());
    for (auto rank = static_cast<Rank>(info_.members); rank < world.size(); ++rank) {
      runtime.stack().table_mailbox().send(rank, Urgency::urgent, bytes_of(kJobInfoKey),
                                           body.bytes());
    }
  });
}

}  // namespace plait::ps
