#include <map>
#include <numeric>
#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "engine/scheduler.h"
#include "plait/controller.h"
#include "runtime/group_handle.h"
#include "runtime/share.h"

namespace plait {
namespace {

constexpr size_t kMaxErrorBytes = 1 << 20;
constexpr size_t kNamesInMessage = 32;
constexpr Duration kFlushGrace = std::chrono::seconds(2);

Group form_workers(const Group& world) {
  if (world.rank() == Orders::kController) {
    throw ArgumentError("rank 0 is the controller, and cannot be a worker");
  }
  std::vector<Rank> ranks(world.size() - 1);
  std::iota(ranks.begin(), ranks.end(), Orders::kController + 1);
  return world.subgroup(ranks, {.name = "workers"});
}

WaitReport awaiting_controller(const char* detail) {
  return {.subject = "serve", .missing = {Orders::kController}, .detail = detail};
}

Parcel error_parcel(std::string_view instruction, std::string_view text) {
  return Parcel::make(Parcel::Kind::error, shorten(text, kMaxErrorBytes),
                      {std::string(instruction)});
}

}  // namespace

// A body is shared, so that it may replace itself while it runs.
struct Worker::Bodies : std::map<std::string, std::shared_ptr<Body>> {};

// One call of serve().
class Worker::Session {
 public:
  explicit Session(const Worker& worker)
      : worker_(worker),
        runtime_(*GroupHandle::of(worker.group_).runtime()),
        orders_(runtime_.node().orders()) {
    runtime_.require_own_process();
    const Loop::Access access(runtime_.loop());
    if (orders_.role() != Orders::Role::none) throw ArgumentError("this rank is already serving");
    orders_.set_role(Orders::Role::worker);
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (runtime_.in_forked_child()) return;
    runtime_.loop().locked_noexcept([this] { orders_.set_role(Orders::Role::none); });
  }

  void serve() {
    while (const std::optional<Parcel::Contents> order = next_order()) {
      try {
        answer(carry_out(*order));
      } catch (...) {
        runtime_.require_own_process();
        answer(error_parcel(order->text, "the worker was interrupted in " + quote(order->text)));
        Loop::Waiter(runtime_.loop())
            .wait([&] { return orders_.flushed(); }, runtime_.loop().now() + kFlushGrace);
        throw;
      }
      if (order->kind == Parcel::Kind::run_on_all) realign();
      if (order->kind == Parcel::Kind::stop) return flush();
    }
  }

 private:
  // Nothing once the controller has left.
  std::optional<Parcel::Contents> next_order() {
    if (!orders_.has_news()) {
      const auto report = [this] {
        WaitReport waiting = awaiting_controller(" to give an instruction");
        require_open_contexts(worker_.context_.world(), waiting.subject, waiting.missing);
        return waiting;
      };
      try {
        // No deadline: a worker may idle for ever.
        std::ignore = BlockingWait(runtime_.loop(), Seconds::max(), PendingOperation::Kind::idle)
                          .until([&] { return orders_.has_news(); }, report);
      } catch (const PeerError&) {
        return std::nullopt;  // The controller has closed a context that it shares.
      }
    }
    return runtime_.loop().locked([this] {
      std::optional<Parcel::Contents> order = orders_.take_order();
      const std::optional<Orders::Ending>& ending = orders_.ending();
      if (!order && ending && !ending->intended) ending->failure.raise();
      return order;
    });
  }

  Parcel carry_out(const Parcel::Contents& order) {
    if (order.kind == Parcel::Kind::stop) return Parcel::make(Parcel::Kind::result, {}, {});
    if (order.kind == Parcel::Kind::sync) return sync();
    const std::string& name = order.text;
    const auto found = worker_.bodies_->find(name);
    if (found == worker_.bodies_->end()) return error_parcel(name, describe_unknown(name));
    const std::shared_ptr<Body> body = found->second;
    const TraceSpan span(&runtime_.node().trace(), "controller", name);
    try {
      return Parcel::make(Parcel::Kind::result, {}, (*body)(order.values));
    } catch (const std::exception&) {
      return error_parcel(name, concat("instruction ", quote(name),
                                       " failed: ", describe_cause(std::current_exception())));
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

  Parcel sync() {
    auto& scheduler = detail::Scheduler::of(worker_.context_.engine());
    BlockingWait wait(runtime_.loop());  // The controller keeps the time.
    std::ignore = scheduler.settle(wait, "cluster_sync", [this] {
      return runtime_.loop().locked([this] { return orders_.ending().has_value(); });
    });
    const auto failure = scheduler.take_failure();
    if (!failure) return Parcel::make(Parcel::Kind::result, {}, {});
    return error_parcel(failure->name.view(), Failure::from(failure->error()).text);
  }

  // A call that only this makes. It disagrees with each collective that another worker has left to
  // make in the instruction, which so neither hangs nor pairs with a later instruction's.
  void realign() const {
    const Array nothing(static_cast<void*>(nullptr), 0, DataType::bits32);
    while (true) {
      try {
        worker_.group_.broadcast(nothing, 0, {.timeout = Seconds::max()});
        return;
      } catch (const MismatchError&) {
        continue;
      } catch (const Error&) {
        return;  // The group is broken, and says so to whoever uses it.
      }
    }
  }

  void answer(const Parcel& parcel) {
    runtime_.loop().locked([&] { orders_.answer(parcel); });
  }

  void flush() {
    const auto failure =
        BlockingWait(runtime_.loop(), worker_.context_.world().timeout())
            .until([&] { return orders_.flushed(); },
                   [] { return awaiting_controller(" to take the last answers"); });
    if (failure) failure->raise();
  }

  const Worker& worker_;
  Runtime& runtime_;
  Orders& orders_;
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
