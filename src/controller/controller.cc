// The public Controller and Future: rank 0 submits named instructions to the workers, and waits for
// their results. Any thread may call them. Their state is in ControllerRpc, PendingRpc and `stop_`
// (the request that close() has sent). The functions here take the event loop's lock, which guards
// all three.

#include "plait/controller.h"

#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "controller/replacement.h"
#include "runtime/controller_world.h"

namespace plait {
namespace {

constexpr Seconds kDestructorGrace{2};
constexpr size_t kMaxReasonBytes = 2048;

// Blocks until `ready` holds for the request. Throws TimeoutError at the deadline, and PeerError or
// CancelledError if an awaited worker or this rank has closed its context. A request from before a
// replacement has all its answers, so a wait is always in the current world.
void await(const Context& context, const PendingRpc& pending, bool (PendingRpc::*ready)() const,
           std::optional<Seconds> timeout) {
  const auto held = GroupHandle::hold(context.world());
  const GroupHandle& world = *held;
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

// Sends the instruction to all of `workers`, or to none if one of them is gone. Null while a
// backlog is full. Needs the loop's lock.
std::shared_ptr<PendingRpc> issue_to_all_or_none(const GroupHandle& world, const std::string& title,
                                                 const RpcMessage& message,
                                                 const std::vector<Rank>& workers) {
  ControllerRpc& rpc = world.runtime()->stack().controller_rpc();
  if (const std::vector<Rank> dead = dead_among(world, workers); !dead.empty()) {
    return rpc.refuse(
        title, {Failure::Kind::peer,
                describe_dead(world, dead) + "; the instruction was sent to no worker", dead});
  }
  return rpc.full(workers).empty() ? rpc.issue(title, message, workers) : nullptr;
}

}  // namespace

Future::Future(Context context, std::shared_ptr<PendingRpc> pending)
    : context_(std::move(context)), pending_(std::move(pending)) {}

bool Future::done() const { return pending_->done(); }

bool Future::sent() const { return pending_->sent; }

const std::vector<Values>& Future::result(std::optional<Seconds> timeout) const {
  await(context_, *pending_, &PendingRpc::done, timeout);
  if (!pending_->has_error) return pending_->results;
  const auto world = GroupHandle::hold(context_.world());
  const Loop::Lock access(world->own_loop());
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
  GroupHandle::original(context_.world()).runtime()->require_own_process();
  const int world_size = context_.world().size();
  check_name_length("submit: name", name);
  const std::vector<Rank> workers = ranks ? *ranks : worker_ranks(context_.world());
  check_workers(workers, world_size);
  const bool to_all = std::ssize(workers) == world_size - 1;
  const RpcMessage message = RpcMessage::encode(
      to_all ? RpcMessage::Kind::run_on_all : RpcMessage::Kind::run, name, arguments);
  const std::string title = "instruction " + quote(name);

  while (true) {
    const auto world = GroupHandle::hold(context_.world());
    BlockingWait wait(world->own_loop(), world->core().timeout());
    auto pending = issue_when_possible(*world, wait, "submit", workers, [&] {
      if (stop_) throw CancelledError("submit: the controller is closed");
      return issue_to_all_or_none(*world, title, message, workers);
    });
    if (pending) return {context_, std::move(pending)};
  }
}

std::vector<Rank> Controller::dead_workers() const {
  const auto world = GroupHandle::hold(context_.world());
  const Loop::Lock access(world->own_loop());
  return dead_among(*world, worker_ranks(context_.world()));
}

std::vector<Rank> Controller::replace(const ReplaceOptions& options) {
  return replace_workers(context_.world(), options, [this] { return stop_ != nullptr; });
}

void Controller::close(std::optional<Seconds> timeout) { stop(/*failure=*/{}, timeout); }

void Controller::fail(const std::string& reason, std::optional<Seconds> timeout) {
  stop(str_format("failed: {}", shorten(reason, kMaxReasonBytes)), timeout);
}

void Controller::stop(const std::string& failure, std::optional<Seconds> timeout) {
  if (timeout) require_timeout(*timeout);
  if (GroupHandle::original(context_.world()).runtime()->in_forked_child()) return;
  std::shared_ptr<PendingRpc> request;
  while (!request) {
    const auto world = GroupHandle::hold(context_.world());
    ControllerRpc& rpc = world->runtime()->stack().controller_rpc();
    BlockingWait wait(world->own_loop(), world->timeout_or_default(timeout));
    request = issue_when_possible(*world, wait, "close", /*workers=*/{}, [&] {
      if (stop_) return stop_;
      stop_ = rpc.issue("close", RpcMessage::encode(RpcMessage::Kind::stop, failure),
                        rpc.all_workers());
      stop_->reported = true;
      rpc.set_role(ControllerRpc::Role::none);
      return stop_;
    });
  }
  try {
    await(context_, *request, &PendingRpc::all_answered, timeout);
  } catch (const PeerError&) {       // NOLINT(bugprone-empty-catch): a worker's context is closed.
  } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch): this context is closed.
  }
}

}  // namespace plait
