#include "plait/controller.h"

#include <utility>

#include "base/blocking_wait.h"
#include "base/text.h"
#include "runtime/group_handle.h"
#include "runtime/share.h"

namespace plait {
namespace {

constexpr Seconds kDestructorGrace{2};

Runtime& runtime_of(const Context& context) {
  Runtime& runtime = *GroupHandle::of(context.world()).runtime();
  runtime.require_own_process();
  return runtime;
}

WaitReport of_present_workers(const Context& context, WaitReport report) {
  require_open_contexts(context.world(), report.subject, report.missing);
  return report;
}

// Throws TimeoutError unless the receipt comes to be `ready`.
void await(const Context& context, const Receipt& receipt, bool (Receipt::*ready)() const,
           std::optional<Seconds> timeout) {
  const Seconds limit = timeout.value_or(context.world().timeout());
  require_timeout(limit);
  if ((receipt.*ready)()) return;
  Runtime& runtime = runtime_of(context);
  const auto failure = BlockingWait(runtime.loop(), limit)
                           .until([&] { return (receipt.*ready)(); },
                                  [&] {
                                    return of_present_workers(
                                        context, runtime.node().orders().describe_wait(receipt));
                                  });
  if (failure) failure->raise();
}

void check_workers(const std::vector<Rank>& ranks, int world_size) {
  if (ranks.empty()) throw ArgumentError("submit: ranks is empty");
  std::vector<bool> listed(world_size);
  for (const Rank rank : ranks) {
    if (rank <= Orders::kController || rank >= world_size) {
      throw ArgumentError(concat("submit: ranks holds ", rank, ", but the workers are ranks 1 to ",
                                 world_size - 1));
    }
    if (listed[rank]) throw ArgumentError(concat("submit: ranks holds rank ", rank, " twice"));
    listed[rank] = true;
  }
}

}  // namespace

Future::Future(Context context, std::shared_ptr<Receipt> receipt)
    : context_(std::move(context)), receipt_(std::move(receipt)) {}

bool Future::done() const { return receipt_->done(); }

const std::vector<Values>& Future::result(std::optional<Seconds> timeout) const {
  await(context_, *receipt_, &Receipt::done, timeout);
  if (!receipt_->troubled) return receipt_->results;
  const Loop::Access access(runtime_of(context_).loop());
  receipt_->reported = true;
  std::rethrow_exception(receipt_->error());
}

Controller::Controller(Context context) : context_(std::move(context)) {
  const Group& world = context_.world();
  if (world.rank() != Orders::kController) {
    throw ArgumentError(concat("the controller is rank 0; rank ", world.rank(), " is a worker"));
  }
  if (world.size() == 1) throw ArgumentError("a controller needs workers, but the job has 1 rank");
  Runtime& runtime = runtime_of(context_);
  const Loop::Access access(runtime.loop());
  Orders& orders = runtime.node().orders();
  if (orders.role() != Orders::Role::none) throw ArgumentError("a controller is already open");
  orders.set_role(Orders::Role::controller);
  runtime.node().add_role("controller");
}

Controller::~Controller() {
  try {
    close(kDestructorGrace);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the workers go on by themselves.
  }
}

Future Controller::submit(const std::string& name, const Values& arguments,
                          const std::optional<std::vector<Rank>>& ranks) {
  Runtime& runtime = runtime_of(context_);
  Loop& loop = runtime.loop();
  Orders& orders = runtime.node().orders();
  const int world_size = context_.world().size();
  if (name.size() > kMaxNameBytes) {
    throw ArgumentError(
        concat("submit: name has ", name.size(), " bytes, but may have at most ", kMaxNameBytes));
  }
  std::vector<Rank> workers = ranks ? *ranks : orders.all_workers();
  check_workers(workers, world_size);
  const bool to_all = std::ssize(workers) == world_size - 1;
  const Parcel parcel =
      Parcel::make(to_all ? Parcel::Kind::run_on_all : Parcel::Kind::run, name, arguments);
  std::string title = "instruction " + quote(name);

  BlockingWait wait(loop, context_.world().timeout());
  while (true) {
    const uint64_t seen = orders.room_news();
    std::shared_ptr<Receipt> receipt = loop.locked([&]() -> std::shared_ptr<Receipt> {
      if (stop_) throw CancelledError("submit: the controller is closed");
      if (!orders.full(workers).empty()) return nullptr;
      return orders.issue(std::move(title), parcel, std::move(workers));
    });
    if (receipt) return {context_, std::move(receipt)};
    const auto failure = wait.until(
        [&] { return orders.room_news() != seen; },
        [&] {
          return of_present_workers(context_, orders.describe_wait("submit", orders.full(workers)));
        });
    if (failure) failure->raise();
  }
}

void Controller::close(std::optional<Seconds> timeout) {
  if (timeout) require_timeout(*timeout);
  if (GroupHandle::of(context_.world()).runtime()->in_forked_child()) return;
  Runtime& runtime = runtime_of(context_);
  runtime.loop().locked([&] {
    Orders& orders = runtime.node().orders();
    if (!stop_) {
      stop_ = orders.issue("close", Parcel::make(Parcel::Kind::stop, {}, {}), orders.all_workers());
      stop_->reported = true;
      orders.set_role(Orders::Role::none);
    }
  });
  try {
    await(context_, *stop_, &Receipt::all_answered, timeout);
  } catch (const PeerError&) {       // NOLINT(bugprone-empty-catch): a worker's context is closed.
  } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch): this rank's is.
  }
}

}  // namespace plait
