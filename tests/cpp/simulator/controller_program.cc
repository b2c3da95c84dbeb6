#include "simulator/controller_program.h"

#include <algorithm>
#include <vector>

namespace plait::sim {

ControllerProgram::ControllerProgram(Oracle& oracle, uint64_t seed, Seconds timeout)
    : oracle_(oracle),
      seed_(seed),
      random_(seed),
      timeout_(std::chrono::duration_cast<Duration>(timeout)) {}

bool ControllerProgram::fails(int64_t request, Rank worker) const {
  return hash_mix(seed_ + request, worker) % 8 == 0;
}

std::string ControllerProgram::argument(int64_t request) const {
  Random random(seed_ + request);
  std::string text(random.below(random.one_in(16) ? 200'000 : 300), '.');
  for (size_t i = 0; i < text.size(); i += 97) text[i] = static_cast<char>(random.next());
  return text;
}

SimRank::Program ControllerProgram::control(SimRank& rank) {
  using namespace std::chrono_literals;
  ControllerRpc& rpc = rank.stack().controller_rpc();
  Loop& loop = rank.loop();
  loop.locked([&] { rpc.set_role(ControllerRpc::Role::controller); });
  const auto issue = [&](const RpcMessage& message, const std::vector<Rank>& workers) {
    return loop.locked([&] { return rpc.issue("a request", message, workers); });
  };
  std::vector<std::shared_ptr<PendingRpc>> issued;
  for (int64_t request = 1, last = 1 + random_.below(6); request <= last; ++request) {
    co_await rank.sleep(random_.up_to(300us));
    std::vector<Rank> workers = rpc.all_workers();
    random_.shuffle(workers);
    workers.resize(1 + random_.below(workers.size()));
    issued.push_back(
        issue(RpcMessage::encode(RpcMessage::Kind::run, argument(request), {request}), workers));
  }
  const std::shared_ptr<PendingRpc> stop =
      issue(RpcMessage::encode(RpcMessage::Kind::stop), rpc.all_workers());
  const Time deadline = rank.alarm(timeout_);
  co_await Until([&] { return stop->all_answered() || rank.now() >= deadline; });
  if (!stop->all_answered()) {
    const WaitReport wait = rpc.describe_wait(*stop);
    oracle_.check_error(rank, "close", {Failure::Kind::timeout, "no answer", wait.missing});
    co_return false;
  }
  for (const auto& pending : issued) check(rank, *pending);
  co_return true;
}

void ControllerProgram::check(SimRank& rank, const PendingRpc& pending) {
  const auto request = static_cast<int64_t>(pending.number);
  const std::string what = str_format("request {}", request);
  if (!pending.all_answered())
    return oracle_.report_violation(rank, what, "a later one has overtaken it");
  if (pending.loss) return oracle_.check_error(rank, what, *pending.loss);
  ++answered_;
  for (size_t index = 0; index < pending.ranks.size(); ++index) {
    const Rank worker = pending.ranks[index];
    const Values& result = pending.results[index];
    const auto* const text = result.size() == 1 ? std::get_if<std::string>(&result[0]) : nullptr;
    const bool right =
        fails(request, worker)
            ? std::ranges::binary_search(pending.failed, worker)
            : text != nullptr && *text == str_format("{}{}", worker, argument(request));
    if (!right)
      oracle_.report_violation(rank, what, str_format("rank {}'s answer is wrong", worker));
  }
}

SimRank::Program ControllerProgram::serve(SimRank& rank) {
  ControllerRpc& rpc = rank.stack().controller_rpc();
  Loop& loop = rank.loop();
  loop.locked([&] { rpc.set_role(ControllerRpc::Role::worker); });
  for (int64_t last = 0;;) {
    co_await Until([&] { return rpc.has_request_or_end(); });
    const auto request = loop.locked([&] { return rpc.take_request(); });
    if (!request) {
      oracle_.check_error(rank, "serve", rpc.ending()->failure);
      co_return false;
    }
    if (request->kind == RpcMessage::Kind::stop) break;
    const auto* const number =
        request->values.size() == 1 ? std::get_if<int64_t>(&request->values[0]) : nullptr;
    if (number == nullptr || *number <= last || request->text != argument(*number)) {
      oracle_.report_violation(rank, "serve", str_format("the request after {} is wrong", last));
      co_return false;
    }
    last = *number;
    const RpcMessage answer =
        fails(last, rank.rank())
            ? RpcMessage::encode(RpcMessage::Kind::error, "it failed", {std::string("a request")})
            : RpcMessage::encode(RpcMessage::Kind::result, {},
                                 {str_format("{}{}", rank.rank(), request->text)});
    loop.locked([&] { rpc.answer(answer); });
  }
  loop.locked([&] { rpc.answer(RpcMessage::encode(RpcMessage::Kind::result)); });
  co_await Until([&] { return rpc.flushed(); });
  co_return true;
}

}  // namespace plait::sim
