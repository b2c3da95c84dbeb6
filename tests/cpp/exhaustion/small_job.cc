#include "exhaustion/small_job.h"

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <optional>
#include <span>
#include <string_view>

#include "plait/plait.h"

namespace plait {
namespace {

struct PeerHasEnded : std::exception {};
struct Deliberate : std::exception {};

// Its own code allocates nothing, and its arrays outlive the context.
class SmallJob {
 public:
  SmallJob(Rank rank, JobState& state) : rank_(rank), peer_(1 - rank), state_(state) {}

  bool run(const Shortage* shortage) {
    ContextOptions options{.rank = rank_, .size = 2, .timeout = Seconds(20)};
    options.broadcast = [this](const std::string& ticket) { return pass_on(ticket); };
    // As a launcher would end a rank whose peer never joined.
    options.check_interrupt = [this] {
      if (!started_ && peer_has_ended()) throw PeerHasEnded();
    };
    if (shortage != nullptr) shortage->begin();
    attempt([&] { run_steps(std::move(options)); });
    if (shortage != nullptr) state_.was_short = Shortage::end();
    expect(callbacks_run_ == callbacks_given_, "each callback runs once");
    expect(instructions_ended_ == instructions_given_, "each instruction ends once");
    return good_;
  }

 private:
  void run_steps(ContextOptions options) {
    const Context context(std::move(options));
    started_ = true;
    attempt([&] {
      reduce_in_step(context.world());
      compute_and_reduce(context);
      exchange(context.world());
      use_a_subgroup(context);
      fail_on_purpose(context);
      context.world().barrier();
    });
    // The peer must get its error while this process lives and keeps its context.
    if (context_failed_) wait_until(state_.changed, {}, [this] { return peer_has_ended(); });
    context.close();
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

  // Counts the instruction as ended when the engine drops its bodies.
  void submit(const Context& context, Instruction instruction) {
    const auto count = [](std::atomic<int>* ended) { ++*ended; };
    ++instructions_given_;
    instruction.skipped =
        [counter = std::unique_ptr<std::atomic<int>, decltype(count)>(&instructions_ended_)] {};
    context.engine().submit(std::move(instruction));
  }

  std::string pass_on(const std::string& ticket) {
    if (rank_ == 0) {
      state_.ticket_bytes = ticket.copy(state_.ticket.data(), state_.ticket.size());
      state_.changed.ring();
    }
    wait_until(state_.changed, {}, [this] { return state_.ticket_bytes != 0 || peer_has_ended(); });
    if (state_.ticket_bytes == 0) throw PeerHasEnded();
    return {state_.ticket.data(), state_.ticket_bytes};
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

  const Rank rank_;
  const Rank peer_;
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

bool run_small_job(Rank rank, const Shortage* shortage, JobState& state) {
  return SmallJob(rank, state).run(shortage);
}

}  // namespace plait
