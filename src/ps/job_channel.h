#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "ps/net/node.h"
#include "runtime/group_handle.h"

namespace plait::ps {

const Process& process_of(const Group& group, MemberIndex member);

// A Link between the members of `group`, on its runtime. `nodes` has each member's node.
std::shared_ptr<Link> make_link(const Group& group, uint64_t key, uint32_t generation,
                                const std::vector<NodeId>& nodes);
// The runtime of a Link from make_link().
Runtime& runtime_of(const Link& link);
// Names the node's roles in `plait status` and the trace. Needs the loop's lock.
void add_roles(Runtime& runtime, const ShardMap& map, NodeId node);

// Connects a process's Node to its real runtime: it supplies the shared memory, and ties the job's
// failure to that of its group. Any thread may call it. It has no state of its own that changes.
//
// A job that cannot outlive a death fails through its group, so that its errors name the same root
// causes as those of other groups. Any other job must ignore the ranks that it has left out, and
// leaves that to the Node.
class JobChannel final : public SharedMemory, private GroupCore::PacketHandler {
 public:
  // `group` has all of the job's servers and workers. It is empty on a replacement.
  JobChannel(std::optional<Group> group, NodeId self, const std::shared_ptr<const ShardMap>& map,
             const std::shared_ptr<Link>& link);
  ~JobChannel() override { close(); }

  Node& node() { return node_; }
  Trace* trace() const { return &runtime_->stack().trace(); }

  // Whether a thread that waits for this role has something to do. Only reads atomics.
  bool has_news(Role role) const { return node_.has_news(role) || (core_ && core_->failed()); }
  bool has_failed() const noexcept;
  void throw_if_failed() const;
  // Throws CancelledError if the program has closed the context. With a group, that fails the job.
  void require_open_context() const;
  // These fail the job on all ranks, unless it has failed before. give_up() is for a catch block,
  // and uses the exception that is being handled.
  [[noreturn]] void fail_and_throw(const Failure& failure);
  void abort() noexcept;
  void give_up() noexcept;
  // Leaves the job. No other thread may be using it.
  void close() noexcept;

  std::shared_ptr<void> allocate(size_t size_bytes) override;
  SharedBuffer locate(Bytes memory) override;
  std::optional<Buffer> map(NodeId owner, const SharedBuffer& shared, size_t size_bytes) override;

 private:
  void on_packet_bytes(MemberIndex member, Bytes bytes) override;
  void on_error() override;
  uint64_t steps_begun() const override { return 0; }
  void fail_noexcept(const std::function<Failure()>& failure) noexcept;

  const std::optional<Group> group_;
  const std::shared_ptr<Runtime> runtime_;  // The first. Later ones share its arena.
  GroupCore* const core_;                   // Of the group.
  const bool fails_group_;
  const std::shared_ptr<Link> first_link_;
  Node node_;
};

}  // namespace plait::ps
