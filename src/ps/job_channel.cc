// Makes the Links of a real parameter-server job, and gives the job its shared memory and its
// failure. The group's state is guarded by the event loop's lock, which the methods take
// themselves.

#include "ps/job_channel.h"

#include "base/text.h"

namespace plait::ps {
namespace {

// A Link's owner is the handle of its group.
GroupHandle& handle_of(const Link& link) { return *static_cast<GroupHandle*>(link.owner().get()); }

}  // namespace

const Process& process_of(const Group& group, MemberIndex member) {
  return GroupHandle::of(group).channel().messenger().roster()[group.members()[member]];
}

std::shared_ptr<Link> make_link(const Group& group, uint64_t key, uint32_t generation,
                                const std::vector<NodeId>& nodes) {
  GroupHandle& handle = GroupHandle::of(group);
  KeyedMailbox& mailbox = handle.runtime()->stack().table_mailbox();
  Link::Options options{key, generation, {}, handle.shared_from_this()};
  options.nodes.assign(mailbox.messenger().roster().size(), kNoNode);
  for (size_t i = 0; i < nodes.size(); ++i) options.nodes[group.members()[i]] = nodes[i];
  return std::make_shared<Link>(mailbox, std::move(options));
}

Runtime& runtime_of(const Link& link) { return *handle_of(link).runtime(); }

void add_roles(Runtime& runtime, const ShardMap& map, NodeId node) {
  if (const auto index = map.server_index(node)) {
    runtime.stack().add_role(str_format("server {}", *index));
  }
  if (const auto index = map.worker_index(node)) {
    runtime.stack().add_role(str_format("worker {}", *index));
  }
}

JobChannel::JobChannel(std::optional<Group> group, NodeId self,
                       const std::shared_ptr<const ShardMap>& map,
                       const std::shared_ptr<Link>& link)
    : group_(std::move(group)),
      runtime_(handle_of(*link).runtime()),
      core_(group_ ? &GroupHandle::of(*group_).core() : nullptr),
      fails_group_(map->policy.replicas == 1 && map->needs_all_workers()),
      first_link_(link),
      node_(
          self, map, link,
          !fails_group_ ? nullptr : std::function<void(const Failure&)>([this](const Failure& why) {
            runtime_->loop().locked_noexcept([&] { core_->channel().fail(why); });
          })) {
  if (core_ == nullptr) return;
  runtime_->loop().locked([this] {
    on_error();  // A member may have gone already.
    core_->set_packet_handler(this);
  });
}

void JobChannel::on_packet_bytes(MemberIndex /*member*/, Bytes /*bytes*/) {
  Reader::require(false);
}

// A member may leave the group and stay in the runtime. The roster then shows no departure, so this
// passes the group's departures on to the Link.
void JobChannel::on_error() {
  const Channel& channel = core_->channel();
  if (channel.has_failed()) return;
  for (const MemberIndex member : channel.gone()) {
    first_link_->lose(channel.members()[member], *channel.departure(member));
  }
}

void JobChannel::close() noexcept {
  if (core_ != nullptr) {
    {
      const Loop::Lock access(runtime_->loop());
      core_->set_packet_handler(nullptr);
    }
    runtime_->close(core_->shared_from_this());
  }
  node_.stop();
}

bool JobChannel::has_failed() const noexcept {
  return runtime_->loop().failed() || node_.failure() != nullptr || (core_ && core_->failed());
}

void JobChannel::throw_if_failed() const {
  runtime_->loop().raise_if_failed();
  if (const Failure* const failure = node_.failure()) failure->raise();
  if (core_ && core_->failed()) std::rethrow_exception(core_->error());
}

void JobChannel::require_open_context() const { handle_of(*first_link_).context()->require_open(); }

void JobChannel::fail_and_throw(const Failure& failure) {
  node_.fail(failure);
  throw_if_failed();
  failure.raise();
}

// If there is no memory for the Failure, this rank gives up its group, which the others see.
void JobChannel::fail_noexcept(const std::function<Failure()>& failure) noexcept {
  try {
    node_.fail(failure());
  } catch (const std::exception&) {
    if (core_ != nullptr) core_->give_up();
  }
}

void JobChannel::abort() noexcept {
  fail_noexcept(
      [] { return Failure{Failure::Kind::cancelled, "the parameter-server job was aborted"}; });
}

void JobChannel::give_up() noexcept {
  if (fails_group_) return core_->give_up();
  fail_noexcept(
      [] { return Failure::ending(std::current_exception(), "a parameter-server call"); });
}

std::shared_ptr<void> JobChannel::allocate(size_t size_bytes) {
  return runtime_->allocate(size_bytes);
}

SharedBuffer JobChannel::locate(Bytes memory) { return runtime_->locate(memory); }

std::optional<Buffer> JobChannel::map(NodeId owner, const SharedBuffer& shared, size_t size_bytes) {
  const std::shared_ptr<Link> link = node_.link();
  const std::optional<ProcessId> rank = link->rank_of(owner);
  if (!rank) return std::nullopt;
  Reader::require(link->roster().is_local(*rank));
  const std::shared_ptr<Mapping> mapping = runtime_of(*link).map(link->roster()[*rank], shared);
  if (!mapping) return std::nullopt;
  Reader::require(size_bytes <= mapping->size_bytes() &&
                  shared.offset <= mapping->size_bytes() - size_bytes);
  return Buffer(mapping, {mapping->data() + shared.offset, size_bytes});
}

}  // namespace plait::ps
