#include "exhaustion/small_job.h"

#include <algorithm>
#include <cstdio>
#include <span>
#include <string_view>
#include <thread>

#include "plait/pipeline.h"
#include "plait/plait.h"
#include "plait/ps.h"

namespace plait {
namespace {

struct PeerHasEnded : std::exception {};
struct Deliberate : std::exception {};

// Its arrays outlive the context.
class SmallJob {
 public:
  SmallJob(Scenario scenario, Rank rank, const Shortage* shortage, JobState& state)
      : scenario_(scenario), rank_(rank), peer_(1 - rank), shortage_(shortage), state_(state) {}

  bool run() {
    ContextOptions options{.rank = rank_, .size = 2, .timeout = Seconds(20)};
    options.broadcast = [this](const std::string& bootstrap_info) {
      return pass_on(bootstrap_info);
    };
    // As a launcher would end a rank whose peer never joined.
    options.check_interrupt = [this] {
      if (!started_ && peer_has_ended()) throw PeerHasEnded();
    };
    if (shortage_ != nullptr && scenario_ == Scenario::calls) shortage_->begin();
    attempt([&] { run_steps(std::move(options)); });
    if (shortage_ != nullptr) state_.was_short = Shortage::end();
    expect(callbacks_run_ == callbacks_given_, "each callback runs once");
    expect(instructions_ended_ == instructions_given_, "each instruction ends once");
    return good_;
  }

 private:
  void run_steps(ContextOptions options) {
    const Context context(std::move(options));
    started_ = true;
    if (shortage_ != nullptr && scenario_ != Scenario::calls) shortage_->begin();
    attempt([&] { play(context); });
    // The peer must get its error while this process lives and keeps its context.
    if (context_failed_) wait_until(state_.changed, {}, [this] { return peer_has_ended(); });
    context.close();
  }

  void play(const Context& context) {
    switch (scenario_) {
      case Scenario::calls:
        reduce_in_step(context.world());
        compute_and_reduce(context);
        exchange(context.world());
        use_a_subgroup(context);
        fail_on_purpose(context);
        break;
      case Scenario::slow_paths:
        return run_slow_paths(context);
      case Scenario::controller:
        return rank_ == 0 ? control(context) : serve(context);
      case Scenario::pipeline:
        return run_a_pipeline(context.world());
      case Scenario::tables:
        return use_a_table(context.world());
    }
    context.world().barrier();
  }

  // A rank that goes on after an error must not pair its next call with the peer's last.
  void reduce_in_step(const Group& world) {
    for (int call = 0; call < std::ssize(sums_); ++call) {
      sums_[call] = 100 * call + rank_;
      attempt([&] {
        world.all_reduce(std::span(&sums_[call], 1), {}, {.async_op = call == 1}).wait();
        expect(sums_[call] == 200 * call + 1, "all_reduce");
      });
    }
  }

  void compute_and_reduce(const Context& context) {
    submit(context, {.writes = {&gradient_}, .run = [this] { gradient_ = rank_ + 1; }});
    const Work work = context.world().all_reduce(std::span(&gradient_, 1), {}, {.async_op = true});
    submit(context, {.reads = {&gradient_}, .writes = {&weight_}, .run = [this] {
                       expect(gradient_ == 3, "an instruction after an all_reduce");
                       weight_ = gradient_;
                     }});
    context.rank_sync();
    work.wait();
    expect(weight_ == 3, "rank_sync");
    std::atomic<size_t> items = 0;
    context.pool().parallel_for(64, 1, [&](size_t begin, size_t end) { items += end - begin; });
    expect(items == 64, "parallel_for");
  }

  // The barrier makes sure that the callback is attached while the receive is pending.
  void exchange(const Group& world) {
    const Work receive = world.recv(received_, peer_, 0, {.async_op = true});
    receive.then([this](const std::exception_ptr& error) {
      ++callbacks_run_;
      const auto is_right = [this](int value) { return value == peer_ + 1; };
      expect(error || std::ranges::all_of(received_, is_right), "a callback after a receive");
    });
    ++callbacks_given_;
    world.barrier();
    sent_.fill(rank_ + 1);
    world.send(sent_, peer_);
    receive.wait();
  }

  void use_a_subgroup(const Context& context) {
    const Group group = context.world().subgroup({1, 0});
    keyed_ = rank_ + 5;
    const Work keyed = group.all_reduce(std::span(&keyed_, 1), {}, {.async_op = true, .key = "k"});
    const Array shared = context.empty({1}, DataType::int32);
    int& value = *static_cast<int*>(shared.data());
    value = rank_ + 7;
    group.all_gather(gathered_, shared);
    expect(gathered_ == std::array{8, 7}, "all_gather");
    keyed.wait();
    expect(keyed_ == 11, "a keyed all_reduce");
  }

  void fail_on_purpose(const Context& context) {
    submit(context, {.writes = {&weight_}, .run = [] { throw Deliberate(); }});
    submit(context,
           {.reads = {&weight_}, .run = [this] { expect(false, "a skip after a failure"); }});
    try {
      context.cluster_sync();
      expect(false, "an InstructionError from cluster_sync");
    } catch (const InstructionError&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  void run_slow_paths(const Context& context) {
    constexpr size_t kCount = 1 << 15;
    const Group& world = context.world();
    // Late enough for the other's call to be handed to the loop, and to see its ticks.
    if (shortage_ == nullptr) std::this_thread::sleep_for(2 * kTick);
    world.barrier();
    try {
      world.all_reduce(std::span(sums_).first(1 + rank_));
      expect(false, "a MismatchError");
    } catch (const MismatchError&) {  // NOLINT(bugprone-empty-catch)
    }
    const Array shared = context.empty({kCount}, DataType::int32);
    const std::span values(static_cast<int*>(shared.data()), kCount);
    std::ranges::fill(values, rank_ + 1);
    world.all_reduce(shared);
    expect(std::ranges::count(values, 3) == kCount, "an all_reduce in place");
    std::vector<int> own(kCount, rank_);
    std::vector<int> all(2 * kCount, -1);
    world.all_gather(all, own);
    expect(all.front() == 0 && all.back() == 1, "a large all_gather");
    world.shrink().barrier();
  }

  void control(const Context& context) {
    Controller controller(context);
    const Future future = controller.submit("twice", {int64_t{21}});
    expect(std::get<int64_t>(future.result()[0][0]) == 42, "a worker's result");
    context.cluster_sync();
    controller.close();
  }

  static void serve(const Context& context) {
    Worker worker(context);
    worker.define(
        "twice", [](const Values& values) -> Values { return {2 * std::get<int64_t>(values[0])}; });
    worker.serve();
  }

  // Each rank has a node on a thread of its own.
  void run_a_pipeline(const Group& world) {
    using pipeline::Firing;
    const auto pass = [](Firing& firing) { firing.outputs[0] = std::move(firing.inputs[0]); };
    pipeline::Graph graph;
    const std::array nodes = {
        graph.source("source", [](Firing& firing) { firing.outputs[0].note = "n"; }),
        graph.compute("out", pass, {.rank = 0, .thread = 1}),
        graph.compute("in", pass, {.rank = 1, .thread = 1}),
        graph.sink("sink",
                   [this](Firing& firing) { weight_ += firing.inputs[0].note == "n" ? 1 : 0; },
                   {.rank = 1})};
    for (size_t i = 1; i < nodes.size(); ++i) graph.connect(nodes[i - 1], nodes[i]);
    const pipeline::Runner runner(graph, world);
    runner.step(2);
    expect(weight_ == 2 * rank_, "a pipeline's messages");
    runner.close();
  }

  void use_a_table(const Group& world) {
    const ps::Job job(world, {.layout = ps::Layout::colocated});
    const ps::Table table =
        job.table("t", {.dim = 1, .optimizer = ps::SGD{1}, .init = ps::Zeros{}});
    const std::array<ps::Key, 4> keys = {1, 2, 3, 4};
    table.push(keys, std::array{1.F, 1.F, 1.F, 1.F});
    job.step();
    const Array rows = table.pull(keys);
    expect(std::ranges::count(std::span(static_cast<float*>(rows.data()), 4), -1.F) == 4, "rows");
    job.close();
  }

  // Counts the instruction as ended when the engine drops its bodies.
  void submit(const Context& context, Instruction instruction) {
    const auto count = [](std::atomic<int>* ended) { ++*ended; };
    ++instructions_given_;
    instruction.skipped =
        [counter = std::unique_ptr<std::atomic<int>, decltype(count)>(&instructions_ended_)] {};
    context.engine().submit(std::move(instruction));
  }

  std::string pass_on(const std::string& bootstrap_info) {
    if (rank_ == 0) {
      state_.bootstrap_info_bytes =
          bootstrap_info.copy(state_.bootstrap_info.data(), state_.bootstrap_info.size());
      state_.changed.notify();
    }
    wait_until(state_.changed, {},
               [this] { return state_.bootstrap_info_bytes != 0 || peer_has_ended(); });
    if (state_.bootstrap_info_bytes == 0) throw PeerHasEnded();
    return {state_.bootstrap_info.data(), state_.bootstrap_info_bytes};
  }

  template <typename Step>
  void attempt(Step step) {
    try {
      step();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "rank %d: %s\n", rank_, error.what());
      state_.ranks[rank_].had_error = true;
      context_failed_ |= std::string_view(error.what()).starts_with("plait: out of memory: this");
      expect(dynamic_cast<const TimeoutError*>(&error) == nullptr, "an end before the timeout");
    }
  }

  void expect(bool holds, const char* what) {
    if (holds) return;
    std::fprintf(stderr, "rank %d: WRONG: %s\n", rank_, what);
    good_ = false;
  }

  bool peer_has_ended() const { return state_.ranks[peer_].ended; }

  const Scenario scenario_;
  const Rank rank_;
  const Rank peer_;
  const Shortage* const shortage_;  // Null on the other rank.
  JobState& state_;
  std::atomic<bool> started_ = false;
  bool context_failed_ = false;
  std::atomic<bool> good_ = true;
  int callbacks_given_ = 0;
  int instructions_given_ = 0;
  std::atomic<int> callbacks_run_ = 0;
  std::atomic<int> instructions_ended_ = 0;

  std::array<int, 3> sums_{};
  int gradient_ = 0;
  int weight_ = 0;
  int keyed_ = 0;
  std::array<int, 2> gathered_{};
  std::array<int, 5000> sent_{};  // Too long to travel with its offer.
  std::array<int, 5000> received_{};
};

}  // namespace

bool run_small_job(Scenario scenario, Rank rank, const Shortage* shortage, JobState& state) {
  return SmallJob(scenario, rank, shortage, state).run();
}

}  // namespace plait
