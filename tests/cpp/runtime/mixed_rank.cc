#include "runtime/mixed_rank.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <list>
#include <numeric>
#include <optional>

#include "base/failure.h"
#include "base/text.h"
#include "plait/engine.h"
#include "runtime/ranks.h"
#include "simulator/timeline.h"
#include "transport/shm/unix_socket.h"

namespace plait::mixed {
namespace {

constexpr uint32_t kUntouched = 0xdeadbeef;

// An array within a larger allocation, whose other elements no call may touch.
class Storage {
 public:
  Storage(const Context& context, const Step::Member& layout, size_t count)
      : stride_(layout.stride), total_(layout.offset + count * std::abs(stride_) + 1) {
    if (layout.shared) {
      memory_ = context.empty({static_cast<int64_t>(total_)}, DataType::uint32).owner();
    } else {
      memory_ = std::shared_ptr<uint32_t[]>(new uint32_t[total_]);
    }
    first_ = layout.offset + (stride_ < 0 && count > 0 ? count - 1 : 0);
    const int64_t shape[] = {static_cast<int64_t>(count)};
    const int64_t strides_bytes[] = {stride_ * static_cast<int64_t>(sizeof(uint32_t))};
    array_ = Array(data() + first_, DataType::uint32, shape, strides_bytes);
    std::fill_n(data(), total_, kUntouched);
  }

  const Array& array() const { return array_; }
  MemoryRange range() const { return {data(), total_ * sizeof(uint32_t)}; }

  void fill(const Elements& values) const { place(values, data()); }
  bool holds(const Elements& values) const {
    Elements whole(total_, kUntouched);
    place(values, whole.data());
    return std::equal(whole.begin(), whole.end(), data());
  }

 private:
  uint32_t* data() const { return static_cast<uint32_t*>(memory_.get()); }
  void place(const Elements& values, uint32_t* allocation) const {
    if (stride_ == 1) return void(std::ranges::copy(values, allocation + first_));
    for (int64_t i = 0; i < std::ssize(values); ++i) (allocation + first_)[i * stride_] = values[i];
  }

  const int64_t stride_;
  const size_t total_;
  size_t first_ = 0;
  std::shared_ptr<void> memory_;
  Array array_;
};

// One member's side of a step. It may run many times: start(), then finish().
class CallRunner {
 public:
  CallRunner(const Context& context, const Step& step, const Group& group)
      : engine_(context.engine()),
        step_(step),
        group_(group),
        self_(group.rank()),
        how_(step.members[self_]),
        input_(context, how_, step.input(self_, 0).size()),
        output_(context, how_, has_parts(step.operation) ? step.output(self_, 0).size() : 0) {}

  bool early() const { return how_.early; }

  void start(uint32_t salt) {
    salt_ = hash_mix(salt, step_.tag);
    checked_ = std::make_shared<std::promise<void>>();
    const MemoryRanges arrays = {input_.range(), output_.range()};
    const auto fill = [this] { input_.fill(step_.input(self_, salt_)); };
    // Only a call that touches the arrays waits for the instruction.
    if (how_.filled_by_instruction && step_.operation != Operation::barrier &&
        input_.array().count() > 0) {
      engine_.submit({.name = "fill", .writes = arrays, .run = fill});
    } else {
      fill();
    }
    if (step_.forms_group && !std::exchange(formed_, true)) {
      std::vector<Rank> all(group_.size());
      std::iota(all.begin(), all.end(), 0);
      group_ = group_.subgroup(all, {.name = str_format("{}, {}", step_.name, salt)});
    }
    const auto call_and_check = [this, checked = checked_] {
      check(error_of([&] { call(false); }));
      checked->set_value();
    };
    if (how_.issue == Step::Issue::blocking) return call_and_check();
    if (how_.issue == Step::Issue::in_instruction) {
      // A body that blocks holds up its own stream.
      return engine_.submit({.name = "call",
                             .stream = engine_.make_stream(step_.name),
                             .writes = arrays,
                             .run = call_and_check});
    }
    work_ = call(true);
    if (how_.check == Step::Check::in_callback) {
      work_.then([this](const std::exception_ptr& error) { on_callback(error); });
    } else if (how_.check == Step::Check::in_instruction) {
      const auto run = [this, checked = checked_] {
        check(nullptr);
        checked->set_value();
      };
      engine_.submit(
          {.name = "check", .reads = arrays, .run = run, .skipped = [checked = checked_] {
             checked->set_value();
           }});
    }
  }

  void finish() {
    if (how_.issue == Step::Issue::asynchronous && how_.check == Step::Check::after_wait) {
      check(error_of([&] { work_.wait(); }));
    } else {
      checked_->get_future().wait();
      // This also takes a mismatch's error, which the next sync would raise otherwise.
      const std::exception_ptr error = error_of([&] { work_.wait(); });
      EXPECT_TRUE(error == nullptr || step_.mismatched) << step_.name;
    }
  }

 private:
  static std::exception_ptr error_of(const std::function<void()>& action) {
    try {
      action();
      return nullptr;
    } catch (const Error&) {
      return std::current_exception();
    }
  }

  Parts parts_of(const Storage& storage, bool sent) const {
    std::vector<size_t> counts(step_.size());
    for (Rank other = 0; other < step_.size(); ++other) {
      counts[other] = sent ? step_.part(self_, other) : step_.part(other, self_);
    }
    return {storage.array(), std::move(counts)};
  }

  Work call(bool async_op) const {
    const CallOptions options{.async_op = async_op,
                              .key = step_.keyed ? step_.name : std::string_view()};
    const Array& input = input_.array();
    const Array& output = output_.array();
    const Rank root = step_.root;
    switch (step_.operation) {
      case Operation::barrier:
        return group_.barrier(options);
      case Operation::all_reduce:
        return group_.all_reduce(input, ReduceOp::sum, options);
      case Operation::reduce:
        return group_.reduce(input, root, ReduceOp::sum, options);
      case Operation::broadcast:
        if (step_.keyed && step_.uneven)
          return group_.keyed_broadcast(input, self_ == root, options);
        return group_.broadcast(input, root, options);
      case Operation::all_gather:
        return group_.all_gather(parts_of(output_, false), input, options);
      case Operation::gather:
        return group_.gather(parts_of(output_, false), input, root, options);
      case Operation::scatter:
        return group_.scatter(output, parts_of(input_, true), root, options);
      case Operation::reduce_scatter:
        return group_.reduce_scatter(output, parts_of(input_, true), ReduceOp::sum, options);
      case Operation::all_to_all:
        return group_.all_to_all(parts_of(output_, false), parts_of(input_, true), options);
      default:
        if (self_ == root) return group_.send(input, step_.receiver, step_.tag, options);
        return group_.recv(input, root, step_.tag, options);
    }
  }

  void check(const std::exception_ptr& error) const {
    const std::string what = str_format("{}, {} of {}, on member {} of {}", step_.name,
                                        name(step_.operation), step_.count, self_, group_.name());
    if (error) {
      const Failure failure = failure_of(error);
      EXPECT_TRUE(step_.mismatched && failure.kind == Failure::Kind::mismatch)
          << what << ": " << failure.text;
    } else {
      EXPECT_FALSE(step_.mismatched) << what;
    }
    const bool in_place = !has_parts(step_.operation);
    EXPECT_TRUE((in_place ? input_ : output_).holds(step_.output(self_, salt_))) << what;
    EXPECT_TRUE(in_place || input_.holds(step_.input(self_, salt_))) << what;
  }

  static Failure failure_of(const std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& thrown) {
      return Failure::from(thrown);
    }
  }

  // Ranks' callbacks run in different orders, so they must not wait for each other.
  void on_callback(const std::exception_ptr& error) {
    check(error);
    const auto checked = checked_;
    if (!step_.chained) return checked->set_value();
    ones_ = {1, 1};
    const std::string key = "after " + step_.name;
    group_.all_reduce(ones_, ReduceOp::sum, {.async_op = true, .key = key})
        .then([this, checked](const std::exception_ptr& failed) {
          EXPECT_EQ(failed, nullptr) << step_.name;
          EXPECT_EQ(ones_, Elements(2, step_.size())) << step_.name;
          checked->set_value();
        });
  }

  Engine& engine_;
  const Step& step_;
  Group group_;
  const Rank self_;
  const Step::Member& how_;
  const Storage input_;
  const Storage output_;
  bool formed_ = false;
  uint32_t salt_ = 0;
  Elements ones_;
  Work work_;
  std::shared_ptr<std::promise<void>> checked_;
};

using Groups = std::vector<std::optional<Group>>;  // Empty where this rank is no member.

void play_round(const Context& context, const Groups& groups, const Round& round, uint32_t salt) {
  std::list<CallRunner> runners;
  std::vector<CallRunner*> order;
  for (const Step& step : round.steps) {
    const std::optional<Group>& group = groups[step.group];
    if (!group) continue;
    if (step.operation == Operation::send && group->rank() != step.root &&
        group->rank() != step.receiver) {
      continue;
    }
    order.push_back(&runners.emplace_back(context, step, *group));
  }
  // Each rank starts the early ones in an order of its own.
  sim::Random random(hash_mix(salt, context.world().rank()));
  const auto late = std::ranges::stable_partition(order, &CallRunner::early);
  for (auto end = late.begin(); end != order.begin(); --end) {
    std::iter_swap(end - 1, order.begin() + random.below(end - order.begin()));
  }
  for (int repeat = 0; repeat < round.repeats; ++repeat) {
    try {
      for (CallRunner* const runner : order) runner->start(hash_mix(salt, repeat));
      for (CallRunner& runner : runners) runner.finish();
    } catch (const Error& error) {
      // Unwinding would free arrays that calls and instructions still use.
      ADD_FAILURE() << error.what();
      std::fflush(nullptr);
      std::_Exit(1);
    }
  }
}

// The name of the socket of this process on which `world`'s rank answers `plait status`.
std::string status_socket(const Group& world) {
  for (int fd = 0; fd < 1024; ++fd) {
    sockaddr_un address{};
    socklen_t size_bytes = sizeof(address);
    if (::getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size_bytes) != 0) continue;
    std::string name(address.sun_path + 1);
    if (name.starts_with("plait-status-") &&
        name.ends_with(str_format("-{}-{}", world.rank(), world.size()))) {
      return name;
    }
  }
  throw Error("this rank has no status socket");
}

void ask_for_status(const std::stop_token& stop, const std::string& socket_name) {
  while (!stop.stop_requested()) {
    const Fd socket = connect_unix(socket_name);
    pollfd answered{socket.get(), POLLIN, 0};
    EXPECT_EQ(::poll(&answered, 1, 60'000), 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));  // Leaves the cores to the calls.
  }
}

}  // namespace

void play(const Plan& plan, const Context& context) {
  const Group& world = context.world();
  std::jthread asker;
  if (plan.asks_for_status) asker = std::jthread(ask_for_status, status_socket(world));
  Groups groups = {world};
  for (size_t index = 1; index < plan.groups.size(); ++index) {
    const std::vector<Rank>& members = plan.groups[index];
    groups.emplace_back();
    if (std::ranges::count(members, world.rank()) == 0) continue;
    groups.back() = world.subgroup(members, {.name = str_format("group {}", index)});
  }
  on_threads(static_cast<int>(plan.threads.size()), [&](int thread) {
    uint32_t salt = 0;
    for (const Round& round : plan.threads[thread]) play_round(context, groups, round, ++salt);
  });
  context.cluster_sync();
}

}  // namespace plait::mixed
