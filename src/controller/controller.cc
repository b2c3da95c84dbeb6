// The public Controller and Future: rank 0 submits named instructions to the workers, and waits for
// their results. Any thread may call them. Their state is in ControllerRpc, PendingRpc and `stop_`
// (the request that close() has sent). The functions here take the event loop's lock, which guards
// all three.

#include "plait/controller.h"

#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "runtime/group_handle.h"

namespace plait {
namespace {

constexpr Seconds kDestructorGrace{2};

// Blocks until `ready` holds for the request. Throws TimeoutError at the deadline, and PeerError or
// CancelledError if an awaited worker or this rank has closed its context.
void await(const Context& context, const PendingRpc& pending, bool (PendingRpc::*ready)() const,
           std::optional<Seconds> timeout) {
  const GroupHandle& world = GroupHandle::of(context.world());
  const Seconds limit = world.timeout_or_default(timeout);
  const auto is_ready = [&] { return (pending.*ready)(); };
  if (is_ready()) return;
  const ControllerRpc& rpc = world.runtime()->stack().controller_rpc();
  const auto report = [&] { return world.require_open_contexts(rpc.describe_wait(pending)); };
  const auto failure = BlockingWait(world.own_loop(), limit).until(is_ready, report);
  if (failure) failure->raise();
}

void check_workers(const std::vector<Rank>& ranks, int world_size) {
  if (ranks.empty()) throw ArgumentError("submit: ranks is empty");
  std::vector<bool> listed(world_size);
  for (const Rank rank : ranks) {
    if (rank <= ControllerRpc::kController || rank >= world_size) {
      throw ArgumentError(str_format("submit: ranks holds {}, but the workers are ranks 1 to {}",
                                     rank, world_size - 1));
    }
    if (listed[rank]) throw ArgumentError(str_format("submit: ranks holds rank {} twice", rank));
    listed[rank] = true;
  }
}

}  // namespace

Future::Future(Context context, std::shared_ptr<PendingRpc> pending)
    : context_(std::move(context)), pending_(std::move(pending)) {}

bool Future::done() const { return pending_->done(); }

const std::vector<Values>& Future::result(std::optional<Seconds> timeout) const {
  await(context_, *pending_, &PendingRpc::done, timeout);
  if (!pending_->has_error) return pending_->results;
  const Loop::Lock access(GroupHandle::of(context_.world()).own_loop());
  pending_->reported = true;
  std::rethrow_exception(pending_->error());
}

Controller::Controller(Context context) : context_(std::move(context)) {
  const Group& world = context_.world();
  if (world.rank() != ControllerRpc::kController) {
    throw ArgumentError(str_format("the controller is rank 0; rank {} is a worker", world.rank()));
  }
  if (world.size() == 1) throw ArgumentError("a controller needs workers, but the job has 1 rank");
  const Loop::Lock access(GroupHandle::of(world).own_loop());
  ProtocolStack& stack = GroupHandle::of(world).runtime()->stack();
  ControllerRpc& rpc = stack.controller_rpc();
  if (rpc.role() != ControllerRpc::Role::none) throw ArgumentError("a controller is already open");
  rpc.set_role(ControllerRpc::Role::controller);
  stack.add_role("controller");
}

Controller::~Controller() {
  try {
    close(kDestructorGrace);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the workers go on by themselves.
  }
}

Future Controller::submit(const std::string& name, const Values& arguments,
                          const std::optional<std::vector<Rank>>& ranks) {
  const GroupHandle& world = GroupHandle::of(context_.world());
  Loop& loop = world.own_loop();
  ControllerRpc& rpc = world.runtime()->stack().controller_rpc();
  const int world_size = context_.world().size();
  check_name_length("submit: name", name);
  std::vector<Rank> workers = ranks ? *ranks : rpc.all_workers();
  check_workers(workers, world_size);
  const bool to_all = std::ssize(workers) == world_size - 1;
  const RpcMessage message = RpcMessage::encode(
      to_all ? RpcMessage::Kind::run_on_all : RpcMessage::Kind::run, name, arguments);
  std::string title = "instruction " + quote(name);

  // While a worker's backlog is full, wait for room and try again.
  BlockingWait wait(loop, context_.world().timeout());
  const auto report = [&] {
    return world.require_open_contexts(rpc.describe_wait("submit", rpc.full(workers)));
  };
  while (true) {
    const uint64_t seen = rpc.room_epoch();
    std::shared_ptr<PendingRpc> pending = loop.locked([&]() -> std::shared_ptr<PendingRpc> {
      if (stop_) throw CancelledError("submit: the controller is closed");
      if (!rpc.full(workers).empty()) return nullptr;
      return rpc.issue(std::move(title), message, std::move(workers));
    });
    if (pending) return {context_, std::move(pending)};
    const auto failure = wait.until([&] { return rpc.room_epoch() != seen; }, report);
    if (failure) failure->raise();
  }
}

void Controller::close(std::optional<Seconds> timeout) {
  if (timeout) require_timeout(*timeout);
  Runtime& runtime = *GroupHandle::of(context_.world()).runtime();
  if (runtime.in_forked_child()) return;
  runtime.loop().locked([&] {
    if (stop_) return;
    ControllerRpc& rpc = runtime.stack().controller_rpc();
    stop_ = rpc.issue("close", RpcMessage::encode(RpcMessage::Kind::stop), rpc.all_workers());
    stop_->reported = true;
    rpc.set_role(ControllerRpc::Role::none);
  });
  try {
    await(context_, *stop_, &PendingRpc::all_answered, timeout);
  } catch (const PeerError&) {       // NOLINT(bugprone-empty-catch): a worker's context is closed.
  } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch): this context is closed.
  }
}

}  // namespace plait
