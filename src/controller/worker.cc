// The public Worker: takes the controller's requests one by one, runs the instruction that each
// names, and responds with its result or error. A Worker is for one thread and has no lock. The
// requests and responses are queued in ControllerRpc, under the event loop's lock.

#include <map>
#include <numeric>
#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "engine/scheduler.h"
#include "plait/controller.h"
#include "runtime/group_handle.h"

namespace plait {
namespace {

constexpr size_t kMaxErrorBytes = 1 << 20;
constexpr size_t kNamesInMessage = 32;
constexpr Duration kFlushGrace = std::chrono::seconds(2);

Group form_workers(const Group& world) {
  if (world.rank() == ControllerRpc::kController) {
    throw ArgumentError("rank 0 is the controller, and cannot be a worker");
  }
  std::vector<Rank> ranks(world.size() - 1);
  std::iota(ranks.begin(), ranks.end(), ControllerRpc::kController + 1);
  return world.subgroup(ranks, {.name = "workers"});
}

WaitReport awaiting_controller(const char* detail) {
  return {.subject = "serve", .missing = {ControllerRpc::kController}, .detail = detail};
}

RpcMessage error_response(std::string_view instruction, std::string_view text) {
  return RpcMessage::encode(RpcMessage::Kind::error, shorten(text, kMaxErrorBytes),
                            {std::string(instruction)});
}

}  // namespace

// The instructions' functions, by name. Each is held by a shared pointer, so that it may replace
// itself through define() while it runs.
struct Worker::Bodies : std::map<std::string, std::shared_ptr<Body>> {};

// One call of serve().
class Worker::Session {
 public:
  explicit Session(const Worker& worker)
      : worker_(worker),
        runtime_(*GroupHandle::of(worker.group_).runtime()),
        rpc_(runtime_.stack().controller_rpc()) {
    runtime_.require_own_process();
    const Loop::Lock access(runtime_.loop());
    if (rpc_.role() != ControllerRpc::Role::none)
      throw ArgumentError("this rank is already serving");
    rpc_.set_role(ControllerRpc::Role::worker);
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (runtime_.in_forked_child()) return;
    runtime_.loop().locked_noexcept([this] { rpc_.set_role(ControllerRpc::Role::none); });
  }

  void serve() {
    while (const std::optional<RpcMessage::Contents> request = next_request()) {
      try {
        answer(execute(*request));
      } catch (...) {
        // An interrupt ends serve(). The controller still gets a response, if that can be sent
        // within kFlushGrace.
        runtime_.require_own_process();
        answer(
            error_response(request->text, "the worker was interrupted in " + quote(request->text)));
        Loop::Waiter(runtime_.loop())
            .wait([&] { return rpc_.flushed(); }, runtime_.loop().now() + kFlushGrace);
        throw;
      }
      if (request->kind == RpcMessage::Kind::run_on_all) check_collectives_match();
      if (request->kind == RpcMessage::Kind::stop) return flush();
    }
  }

 private:
  // Blocks for the next request. Nothing once the controller has left on purpose; throws if it was
  // lost.
  std::optional<RpcMessage::Contents> next_request() {
    if (!rpc_.has_request_or_end()) {
      const GroupHandle& world = GroupHandle::of(worker_.context_.world());
      const auto report = [&] {
        return world.require_open_contexts(awaiting_controller(" to give an instruction"));
      };
      try {
        // No deadline: a worker may idle for ever.
        std::ignore = BlockingWait(runtime_.loop(), Seconds::max(), PendingOperation::Kind::idle)
                          .until([&] { return rpc_.has_request_or_end(); }, report);
      } catch (const PeerError&) {
        return std::nullopt;  // The controller has closed its context, but stays in the job.
      }
    }
    return runtime_.loop().locked([this] {
      std::optional<RpcMessage::Contents> request = rpc_.take_request();
      const std::optional<ControllerRpc::Ending>& ending = rpc_.ending();
      if (!request && ending && !ending->intended) ending->failure.raise();
      return request;
    });
  }

  RpcMessage execute(const RpcMessage::Contents& request) {
    if (request.kind == RpcMessage::Kind::stop) return RpcMessage::encode(RpcMessage::Kind::result);
    if (request.kind == RpcMessage::Kind::sync) return sync();
    const std::string& name = request.text;
    const auto found = worker_.bodies_->find(name);
    if (found == worker_.bodies_->end()) return error_response(name, describe_unknown(name));
    const std::shared_ptr<Body> body = found->second;
    const TraceSpan span(&runtime_.stack().trace(), "controller", name);
    try {
      return RpcMessage::encode(RpcMessage::Kind::result, {}, (*body)(request.values));
    } catch (const std::exception&) {
      return error_response(name, str_format("instruction {} failed: {}", quote(name),
                                             describe_cause(std::current_exception())));
    }
  }

  std::string describe_unknown(const std::string& name) const {
    std::string text = "no instruction is named " + quote(name);
    size_t count = 0;
    for (const auto& [known, body] : *worker_.bodies_) {
      if (count == kNamesInMessage) return text + " and more";
      text += (count++ == 0 ? "; it has " : ", ") + quote(known);
    }
    return text;
  }

  // The worker's part of the controller's cluster_sync().
  RpcMessage sync() {
    auto& scheduler = detail::Scheduler::of(worker_.context_.engine());
    BlockingWait wait(runtime_.loop());  // No deadline: the controller has one.
    std::ignore = scheduler.await_submitted(wait, "cluster_sync", [this] {
      return runtime_.loop().locked([this] { return rpc_.ending().has_value(); });
    });
    const auto failure = scheduler.take_failure();
    if (!failure) return RpcMessage::encode(RpcMessage::Kind::result);
    return error_response(failure->name.view(), Failure::from(failure->error()).text);
  }

  // Ends an instruction with a broadcast that no user's call can match. If another worker still has
  // collectives to make in this instruction, each of those meets this call and throws
  // MismatchError, and this call is repeated. So those collectives neither hang nor pair with the
  // collectives of a later instruction.
  void check_collectives_match() const {
    const Array nothing(static_cast<void*>(nullptr), 0, DataType::bits32);
    while (true) {
      try {
        worker_.group_.broadcast(nothing, /*root=*/0, {.timeout = Seconds::max()});
        return;
      } catch (const MismatchError&) {
        continue;
      } catch (const Error&) {
        return;  // The group is broken, and says so to whoever uses it.
      }
    }
  }

  void answer(const RpcMessage& message) {
    runtime_.loop().locked([&] { rpc_.answer(message); });
  }

  void flush() {
    const auto failure =
        BlockingWait(runtime_.loop(), worker_.context_.world().timeout())
            .until([&] { return rpc_.flushed(); },
                   [] { return awaiting_controller(" to take the last answers"); });
    if (failure) failure->raise();
  }

  const Worker& worker_;
  Runtime& runtime_;
  ControllerRpc& rpc_;
};

Worker::Worker(Context context)
    : context_(std::move(context)),
      group_(form_workers(context_.world())),
      bodies_(std::make_shared<Bodies>()) {}

void Worker::define(std::string name, Body body) {
  if (!body) throw ArgumentError("instruction " + quote(name) + " has no body");
  (*bodies_)[std::move(name)] = std::make_shared<Body>(std::move(body));
}

void Worker::serve() { Session(*this).serve(); }

}  // namespace plait
