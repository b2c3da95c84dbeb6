// The public Worker: takes the controller's requests one by one, runs the instruction that each
// names, and responds with its result or error. A Worker is for one thread and has no lock. The
// requests and responses are queued in ControllerRpc, under the event loop's lock. When another
// worker is replaced, it follows the controller to a new world; see replacement.h.

#include <map>
#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "engine/scheduler.h"
#include "plait/controller.h"
#include "runtime/controller_world.h"
#include "runtime/growth.h"
#include "runtime/members_file.h"
#include "runtime/newcomer.h"

namespace plait {
namespace {

constexpr size_t kMaxErrorBytes = 1 << 20;
constexpr size_t kNamesInMessage = 32;
constexpr Duration kFlushGrace = std::chrono::seconds(2);

Group workers_of(const Group& world) {
  if (world.rank() == ControllerRpc::kController) {
    throw ArgumentError("rank 0 is the controller, and cannot be a worker");
  }
  std::optional<Group> prepared = GroupHandle::of(world).exchange_workers(std::nullopt);
  return prepared ? std::move(*prepared) : form_workers(world);
}

WaitReport awaiting_controller(const char* detail) {
  return {.subject = "serve", .missing = {ControllerRpc::kController}, .detail = detail};
}

RpcMessage error_response(std::string_view instruction, std::string_view text,
                          const std::vector<Rank>& lost = {}) {
  Values values = {std::string(instruction)};
  for (const Rank rank : lost) values.emplace_back(int64_t{rank});
  return RpcMessage::encode(RpcMessage::Kind::error, shorten(text, kMaxErrorBytes), values);
}

}  // namespace

// The instructions' functions, by name. Each is held by a shared pointer, so that it may replace
// itself through define() while it runs.
struct Worker::Bodies : std::map<std::string, std::shared_ptr<Body>> {};

// One call of serve(), in one world.
class Worker::Session {
 public:
  explicit Session(const Worker& worker)
      : worker_(worker),
        world_(GroupHandle::hold(worker.context_.world())),
        runtime_(*world_->runtime()),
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

  // Returns false if the workers have moved to a new world, where the serving goes on.
  bool serve() {
    runtime_.stop_listening_for_newcomers();  // Newcomers must reach the controller.
    while (const std::optional<RpcMessage::Contents> request = next_request()) {
      if (request->kind == RpcMessage::Kind::commit) {
        enter_next_world();
        return false;
      }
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
      if (request->kind == RpcMessage::Kind::stop) {
        flush();
        if (request->text.empty()) break;
        const Process& controller =
            world_->channel().messenger().roster()[ControllerRpc::kController];
        throw PeerError(str_format("the controller, {} {}", controller.describe(), request->text),
                        {controller.rank});
      }
    }
    listen_again();
    return true;
  }

 private:
  // Blocks for the next request. Nothing once the controller has left on purpose; throws if it was
  // lost.
  std::optional<RpcMessage::Contents> next_request() {
    if (!rpc_.has_request_or_end()) {
      const auto report = [&] {
        return world_->require_open_contexts(awaiting_controller(" to give an instruction"));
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
    using enum RpcMessage::Kind;
    if (request.kind == run || request.kind == run_on_all) return run_instruction(request);
    if (request.kind == RpcMessage::Kind::sync) return rank_sync();
    if (request.kind == prepare) return prepare_next_world(request.text);
    if (request.kind == cancel) next_world_.reset();
    return RpcMessage::encode(result);
  }

  RpcMessage run_instruction(const RpcMessage::Contents& request) {
    const std::string& name = request.text;
    const auto found = worker_.bodies_->find(name);
    if (found == worker_.bodies_->end()) return error_response(name, describe_unknown(name));
    const std::shared_ptr<Body> body = found->second;
    const TraceSpan span(&runtime_.stack().trace(), "controller", name);
    try {
      return RpcMessage::encode(RpcMessage::Kind::result, {}, (*body)(request.values));
    } catch (const std::exception&) {
      return error_response(name,
                            str_format("instruction {} failed: {}", quote(name),
                                       describe_cause(std::current_exception())),
                            lost_workers());
    }
  }

  // The workers that this rank has seen depart, or for whose loss the workers' group has failed.
  std::vector<Rank> lost_workers() const {
    const Channel& channel = GroupHandle::of(worker_.group_).channel();
    const Loop::Lock access(runtime_.loop());
    std::vector<Rank> lost = channel.ranks_of(channel.gone());
    if (const auto& failure = channel.failure(); failure && failure->kind == Failure::Kind::peer) {
      lost.insert(lost.end(), failure->ranks.begin(), failure->ranks.end());
    }
    return lost;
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
  RpcMessage rank_sync() {
    auto& scheduler = detail::Scheduler::of(worker_.context_.engine());
    BlockingWait wait(runtime_.loop());  // No deadline: the controller has one.
    std::ignore = scheduler.await_submitted(wait, "cluster_sync", [this] {
      return runtime_.loop().locked([this] { return rpc_.ending().has_value(); });
    });
    const auto failure = scheduler.take_failure();
    if (!failure) return RpcMessage::encode(RpcMessage::Kind::result);
    return error_response(failure->name.view(), Failure::from(failure->error()).text);
  }

  // Forms the world of `offer_bytes`, a JoinOffer. It gives up if the controller cancels or ends.
  RpcMessage prepare_next_world(std::string_view offer_bytes) {
    try {
      auto offer = Reader(std::as_bytes(std::span(offer_bytes))).get<JoinOffer>();
      offer.rank = world_->channel().self();
      auto settings = world_->context()->join_settings();
      if (!settings) {
        settings = std::make_shared<const JoinSettings>(
            JoinSettings{JoinAddress{}, Settings::from_environment(), runtime_.hooks()});
      }
      const Group world = form_grown_world(
          settings, ContextCore::origin_of(world_->context()), offer, world_->channel().name(),
          {.give_up = [this] { return rpc_.has_request_or_end(); },
           .preferred = preferred_ips(world_->channel().messenger().roster(), /*reached=*/{})},
          [&](const std::string&) { return offer.ticket_text(); });
      prepare_workers(world, offer);
      next_world_ = world;
      return RpcMessage::encode(RpcMessage::Kind::result);
    } catch (const Error& error) {
      return error_response("replace", Failure::from(error).text);
    }
  }

  void enter_next_world() {
    if (!next_world_) {
      throw PeerError(
          "serve: the controller has replaced a worker while this rank did not serve, and has gone "
          "on without it",
          {ControllerRpc::kController});
    }
    const auto workers = GroupHandle::of(*next_world_).exchange_workers(std::nullopt);
    GroupHandle::redirect(worker_.group_, workers.value());
    GroupHandle::redirect(worker_.context_.world(), *next_world_);
    runtime_.retire();
    record_members(*next_world_);
  }

  // The program may go on without a controller, and let the job grow.
  void listen_again() {
    const auto& settings = world_->context()->join_settings();
    if (!settings) return;
    try {
      world_->context()->require_open();
      runtime_.listen_for_newcomers(settings->address, settings->settings.interface);
    } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch): the context is closed.
    } catch (const Error& error) {
      warn("this rank takes no more newcomers: " + Failure::from(error).text);
    }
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
  const std::shared_ptr<GroupHandle> world_;
  Runtime& runtime_;
  ControllerRpc& rpc_;
  std::optional<Group> next_world_;  // Between `prepare` and its `commit` or `cancel`.
};

Worker::Worker(Context context)
    : context_(std::move(context)),
      group_(workers_of(context_.world())),
      bodies_(std::make_shared<Bodies>()) {}

void Worker::define(std::string name, Body body) {
  if (!body) throw ArgumentError("instruction " + quote(name) + " has no body");
  (*bodies_)[std::move(name)] = std::make_shared<Body>(std::move(body));
}

void Worker::serve() {
  for (bool has_ended = false; !has_ended;) has_ended = Session(*this).serve();
}

}  // namespace plait
