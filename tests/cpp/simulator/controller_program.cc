#include "simulator/controller_program.h"

#include <algorithm>
#include <vector>

namespace plait::sim {

ControllerProgram::ControllerProgram(Referee& referee, uint64_t seed, Seconds timeout)
    : referee_(referee),
      seed_(seed),
      random_(seed),
      timeout_(std::chrono::duration_cast<Duration>(timeout)) {}

bool ControllerProgram::fails(int64_t order, Rank worker) const {
  return hash_mix(seed_ + order, worker) % 8 == 0;
}

std::string ControllerProgram::argument(int64_t order) const {
  Random random(seed_ + order);
  std::string text(random.below(random.one_in(16) ? 200'000 : 300), '.');
  for (size_t i = 0; i < text.size(); i += 97) text[i] = static_cast<char>(random.next());
  return text;
}

SimRank::Program ControllerProgram::control(SimRank& rank) {
  using namespace std::chrono_literals;
  Orders& orders = rank.node().orders();
  Loop& loop = rank.loop();
  loop.locked([&] { orders.set_role(Orders::Role::controller); });
  const auto issue = [&](const Parcel& parcel, const std::vector<Rank>& workers) {
    return loop.locked([&] { return orders.issue("an order", parcel, workers); });
  };
  std::vector<std::shared_ptr<Receipt>> receipts;
  for (int64_t order = 1, last = 1 + random_.below(6); order <= last; ++order) {
    co_await rank.sleep(random_.up_to(300us));
    std::vector<Rank> workers = orders.all_workers();
    random_.shuffle(workers);
    workers.resize(1 + random_.below(workers.size()));
    receipts.push_back(issue(Parcel::make(Parcel::Kind::run, argument(order), {order}), workers));
  }
  const std::shared_ptr<Receipt> stop =
      issue(Parcel::make(Parcel::Kind::stop, {}, {}), orders.all_workers());
  const Time deadline = rank.alarm(timeout_);
  co_await Until([&] { return stop->all_answered() || rank.now() >= deadline; });
  if (!stop->all_answered()) {
    const WaitReport wait = orders.describe_wait(*stop);
    referee_.judge_error(rank, "close", {Failure::Kind::timeout, "no answer", wait.missing});
    co_return false;
  }
  for (const auto& receipt : receipts) check(rank, *receipt);
  co_return true;
}

void ControllerProgram::check(SimRank& rank, const Receipt& receipt) {
  const auto order = static_cast<int64_t>(receipt.number);
  const std::string what = concat("order ", order);
  if (!receipt.all_answered()) return referee_.complain(rank, what, "a later one has overtaken it");
  if (receipt.loss) return referee_.judge_error(rank, what, *receipt.loss);
  ++answered_;
  for (size_t index = 0; index < receipt.ranks.size(); ++index) {
    const Rank worker = receipt.ranks[index];
    const Values& result = receipt.results[index];
    const auto* const text = result.size() == 1 ? std::get_if<std::string>(&result[0]) : nullptr;
    const bool right = fails(order, worker)
                           ? std::ranges::binary_search(receipt.failed, worker)
                           : text != nullptr && *text == concat(worker, argument(order));
    if (!right) referee_.complain(rank, what, concat("rank ", worker, "'s answer is wrong"));
  }
}

SimRank::Program ControllerProgram::serve(SimRank& rank) {
  Orders& orders = rank.node().orders();
  Loop& loop = rank.loop();
  loop.locked([&] { orders.set_role(Orders::Role::worker); });
  for (int64_t last = 0;;) {
    co_await Until([&] { return orders.has_news(); });
    const auto order = loop.locked([&] { return orders.take_order(); });
    if (!order) {
      referee_.judge_error(rank, "serve", orders.ending()->failure);
      co_return false;
    }
    if (order->kind == Parcel::Kind::stop) break;
    const auto* const number =
        order->values.size() == 1 ? std::get_if<int64_t>(&order->values[0]) : nullptr;
    if (number == nullptr || *number <= last || order->text != argument(*number)) {
      referee_.complain(rank, "serve", concat("the order after ", last, " is wrong"));
      co_return false;
    }
    last = *number;
    const Parcel answer =
        fails(last, rank.rank())
            ? Parcel::make(Parcel::Kind::error, "it failed", {std::string("an order")})
            : Parcel::make(Parcel::Kind::result, {}, {concat(rank.rank(), order->text)});
    loop.locked([&] { orders.answer(answer); });
  }
  loop.locked([&] { orders.answer(Parcel::make(Parcel::Kind::result, {}, {})); });
  co_await Until([&] { return orders.flushed(); });
  co_return true;
}

}  // namespace plait::sim
