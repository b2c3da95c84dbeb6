#include <algorithm>
#include <deque>
#include <mutex>
#include <optional>
#include <random>

#include "engine/fixture.h"

// Seeded random programs must give the results of running them one instruction after another.

namespace plait {
namespace {

struct Cells {
  size_t begin;
  size_t count;
};

struct Step {
  enum class Kind { run, start_inline, start_later };

  Kind kind;
  size_t stream;
  std::vector<Cells> reads;
  std::vector<Cells> writes;
  bool fails;
  bool slow;
};

constexpr size_t kStreams = 5;  // The odd ones are ordered.

struct State {
  State(size_t cells, size_t steps) : memory(cells), seen(steps) {}

  std::vector<uint64_t> memory;
  std::vector<uint64_t> seen;  // A hash of each step's inputs; 0 if it did not run.
  std::array<std::vector<size_t>, kStreams> order;
};

std::vector<Step> make_program(std::mt19937& random, size_t cells, bool with_failures) {
  const auto pick = [&](size_t most) {
    std::vector<Cells> ranges(random() % (most + 1));
    for (Cells& range : ranges) {
      range.begin = random() % cells;
      range.count = std::min<size_t>(random() % 6, cells - range.begin);
    }
    return ranges;
  };
  const bool only_run = random() % 2 == 0;
  std::vector<Step> program(1000);
  size_t stream = 0;
  for (Step& step : program) {
    if (random() % 8 == 0) stream = random() % kStreams;
    step = {.kind = static_cast<Step::Kind>(only_run ? 0 : random() % 3),
            .stream = stream,
            .reads = pick(random() % 20 == 0 ? 7 : 2),
            .writes = pick(2),
            .fails = with_failures && random() % 100 == 0,
            .slow = random() % 700 == 0};
  }
  return program;
}

template <typename Visit>
void for_each_cell(const std::vector<Cells>& ranges, Visit visit) {
  for (const Cells& range : ranges) {
    for (size_t i = 0; i < range.count; ++i) visit(range.begin + i);
  }
}

void execute(const Step& step, size_t index, State& state) {
  uint64_t hash = index;
  for_each_cell(step.reads, [&](size_t cell) { hash = hash * 1'000'003 + state.memory[cell]; });
  state.seen[index] = hash | 1;
  if (step.stream % 2 == 1) state.order[step.stream].push_back(index);
  for_each_cell(step.writes, [&](size_t cell) { state.memory[cell] += state.memory[cell] ^ hash; });
}

// Returns the index of the first step that fails, if any.
std::optional<size_t> run_serially(const std::vector<Step>& program, State& state) {
  std::optional<size_t> first_failure;
  std::vector<bool> poisoned(state.memory.size());
  for (size_t index = 0; index < program.size(); ++index) {
    const Step& step = program[index];
    bool skip = false;
    for_each_cell(step.reads, [&](size_t cell) { skip |= poisoned[cell]; });
    for_each_cell(step.writes, [&](size_t cell) { skip |= poisoned[cell]; });
    if (!skip) execute(step, index, state);
    if (!skip && step.fails && !first_failure) first_failure = index;
    if (skip || step.fails) for_each_cell(step.writes, [&](size_t cell) { poisoned[cell] = true; });
  }
  return first_failure;
}

// A thread that is not the engine's, to end instructions on.
class Device {
 public:
  ~Device() {
    post(nullptr);
    thread_.join();
  }

  void post(std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    wakeup_.notify();
  }

 private:
  std::function<void()> take() {
    std::function<void()> job;
    wait_until(wakeup_, SpinPolicy::none(), [&] {
      const std::lock_guard lock(mutex_);
      if (jobs_.empty()) return false;
      job = std::move(jobs_.front());
      jobs_.pop_front();
      return true;
    });
    return job;
  }

  std::mutex mutex_;
  std::deque<std::function<void()>> jobs_;
  EventCount wakeup_;
  std::thread thread_{[this] {
    while (const auto job = take()) job();
  }};
};

Instruction compile(const Step& step, size_t index, State& state, Device& device) {
  Instruction instruction{.name = std::to_string(index)};
  const auto range = [&](Cells cells) {
    return MemoryRange(std::span(state.memory).subspan(cells.begin, cells.count));
  };
  for (const Cells cells : step.reads) instruction.reads.push_back(range(cells));
  for (const Cells cells : step.writes) instruction.writes.push_back(range(cells));
  const auto finish = [&step, index, &state](const Done& done) {
    execute(step, index, state);
    done(step.fails ? std::make_exception_ptr(index) : nullptr);
  };
  if (step.kind == Step::Kind::start_inline) {
    instruction.start = finish;
  } else if (step.kind == Step::Kind::start_later) {
    instruction.start = [finish, &device](Done done) {
      device.post([finish, done = std::move(done)] { finish(done); });
    };
  } else {
    instruction.run = [&step, index, &state] {
      // Long enough for the rest of its batch to be taken away.
      if (step.slow) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      execute(step, index, state);
      if (step.fails) throw Error("as planned");
    };
  }
  return instruction;
}

void check_seed(int seed) {
  std::mt19937 random(seed);
  const size_t cells = seed % 3 == 0 ? 24 : 1500;
  const std::vector<Step> program = make_program(random, cells, seed % 2 == 0);
  State expected(cells, program.size());
  const std::optional<size_t> expected_failure = run_serially(program, expected);

  State state(cells, program.size());
  Device device;
  Pool pool({.threads = 1 + static_cast<int>(random() % 4)});
  Engine engine(pool, {.high_water = random() % 2 == 0 ? 32U : 1024U, .low_water = 4});
  std::vector<Stream> streams(kStreams);
  for (size_t i = 0; i < kStreams; ++i) {
    streams[i] =
        engine.make_stream("s", i % 2 == 1 ? StreamOrder::ordered : StreamOrder::concurrent);
  }
  std::vector<Instruction> list;
  for (size_t index = 0; index < program.size(); ++index) {
    list.push_back(compile(program[index], index, state, device));
    list.back().stream = streams[program[index].stream];
    if (random() % 4 != 0 && index + 1 < program.size()) continue;
    engine.submit(list);
    list.clear();
  }
  std::optional<size_t> failure;
  try {
    engine.wait(Seconds(60));
  } catch (const InstructionError& error) {
    failure = std::stoul(std::string(error.instruction()));
  }
  EXPECT_EQ(failure, expected_failure);
  EXPECT_EQ(state.memory, expected.memory);
  EXPECT_EQ(state.seen, expected.seen);
  EXPECT_EQ(state.order, expected.order);
}

TEST(RandomGraphs, EqualTheirSerialRun) {
  for (int seed = 0; seed < rounds(60, 3000) && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    check_seed(seed);
  }
}

}  // namespace
}  // namespace plait
