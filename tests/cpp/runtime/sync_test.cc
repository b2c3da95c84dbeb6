// rank_sync, cluster_sync and the single controller, with ranks as threads.

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <latch>
#include <numeric>
#include <utility>

#include "base/random.h"
#include "plait/controller.h"
#include "runtime/ranks.h"

namespace plait {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::VariantWith;

// Matches a call that throws a `Kind` which says `text` and blames exactly `rank`.
template <typename Kind>
auto blames(Rank rank, const std::string& text) {
  return testing::Throws<Kind>(AllOf(testing::Property(&Error::ranks, ElementsAre(rank)),
                                     testing::Property(&Error::what, HasSubstr(text))));
}

void submit_failure(const Context& context) {
  context.engine().submit({.name = "load", .run = [] { throw Error("no such file"); }});
}

TEST(Syncs, RankSyncWaitsAndThrowsAFailureOnce) {
  run_ranks(1, [](const Context& context) {
    Done open;
    context.engine().submit({.name = "open", .start = [&](Done done) { open = std::move(done); }});
    EXPECT_THAT([&] { context.rank_sync(Seconds(0)); }, blames<TimeoutError>(0, "\"open\""));
    open();
    submit_failure(context);
    EXPECT_THROW(context.rank_sync(), InstructionError);
    context.rank_sync();
  });
}

TEST(Syncs, NobodyPassesBeforeAllHaveArrived) {
  std::atomic<int> arrivals = 0;
  run_ranks(3, [&](const Context& context) {
    for (int round = 1; round <= 50; ++round) {
      context.engine().submit({.run = [&] { ++arrivals; }});
      context.cluster_sync();
      EXPECT_GE(arrivals, 3 * round);
    }
  });
}

TEST(Syncs, AFailureIsReportedOnAllRanksOnce) {
  run_ranks(3, [](const Context& context) {
    for (Rank failing = 0; failing < 3; ++failing) {
      if (context.world().rank() == failing) submit_failure(context);
      EXPECT_THAT([&] { context.cluster_sync(); },
                  blames<InstructionError>(failing, "no such file"));
      context.cluster_sync();
    }
  });
}

TEST(Syncs, ATimeoutNamesTheLateRankAndTheNextCallPasses) {
  for (const Rank late : {0, 1}) {
    std::latch timed_out(1);
    run_ranks(2, [&](const Context& context) {
      if (context.world().rank() != late) {
        EXPECT_THAT([&] { context.cluster_sync(Seconds(0.01)); },
                    blames<TimeoutError>(late, "cluster_sync"));
        timed_out.count_down();
      }
      timed_out.wait();
      for (int round = 0; round < 3; ++round) context.cluster_sync();
    });
  }
}

TEST(Syncs, AnAbandonedSyncKeepsItsFailureForTheNextCall) {
  struct Interrupt {};
  static thread_local bool interrupted = false;
  const ContextOptions options{.check_interrupt = [] {
    if (std::exchange(interrupted, false)) throw Interrupt();
  }};
  for (const Rank early : {0, 1}) {
    std::latch abandoned(1);
    const auto body = [&](const Context& context) {
      if (context.world().rank() == early) {
        submit_failure(context);
        interrupted = true;
        EXPECT_THROW(context.cluster_sync(), Interrupt);
        abandoned.count_down();
      }
      abandoned.wait();
      EXPECT_THAT([&] { context.cluster_sync(); }, blames<InstructionError>(early, "no such file"));
      context.cluster_sync();
    };
    run_ranks(3, body, options);
  }
}

TEST(Syncs, ARankThatHasLeftIsNamed) {
  run_ranks(3, [](const Context& context) {
    if (context.world().rank() == 2) return;
    EXPECT_THAT([&] { context.cluster_sync(); },
                testing::ThrowsMessage<PeerError>(HasSubstr("left the job")));
  });
}

// Runs `drive` on rank 0. Two workers know the instruction "work", which is `body`.
void run_controller(const std::function<void(const Context&, Controller&)>& drive,
                    const std::function<Values(const Context&, const Values&)>& body) {
  run_ranks(3, [&](const Context& context) {
    if (context.world().rank() == 0) {
      Controller controller(context);
      drive(context, controller);
      return controller.close();
    }
    Worker worker(context);
    worker.define("work", [&](const Values& arguments) { return body(context, arguments); });
    worker.serve();
  });
}

TEST(SingleController, WorkersKeepTheOrderAndResultsFollowTheRanks) {
  std::array<std::string, 3> heard;  // By rank.
  const auto drive = [](const Context&, Controller& controller) {
    for (const char* word : {"a", "b"}) controller.submit("work", {std::string(word)});
    controller.submit("work", {std::string("c")}, {{2}});
    const Future last = controller.submit("work", {std::string("d")}, {{2, 1}});
    EXPECT_THAT(last.result(), ElementsAre(ElementsAre(VariantWith<std::string>("abcd")),
                                           ElementsAre(VariantWith<std::string>("abd"))));
  };
  run_controller(drive, [&](const Context& context, const Values& arguments) {
    return Values{heard[context.world().rank()] += std::get<std::string>(arguments[0])};
  });
}

TEST(SingleController, AnArrayOfManyFragmentsGoesAndComesBack) {
  const auto drive = [](const Context&, Controller& controller) {
    std::vector<int32_t> sent(200'001);
    std::iota(sent.begin(), sent.end(), 7);
    const Future echoes = controller.submit("work", {Array(sent)});
    for (const Values& echo : echoes.result()) {
      const auto& array = std::get<Array>(echo.at(0));
      EXPECT_TRUE(
          std::ranges::equal(std::span(static_cast<int32_t*>(array.data()), array.count()), sent));
    }
  };
  run_controller(drive, [](const Context&, const Values& arguments) { return arguments; });
}

TEST(SingleController, EachFailureIsThrownByItsFutureOrElseByTheNextSync) {
  const auto drive = [](const Context& context, Controller& controller) {
    EXPECT_THAT([&] { controller.submit("wrok", {}, {{1}}).result(); },
                blames<InstructionError>(1, R"(no instruction is named "wrok"; it has "work")"));
    EXPECT_THAT([&] { controller.submit("work", {true}, {{2}}).result(); },
                blames<InstructionError>(2, "bad batch"));
    context.cluster_sync();
    controller.submit("work", {true}, {{1}});
    EXPECT_THAT([&] { context.cluster_sync(); }, blames<InstructionError>(1, "bad batch"));
    controller.submit("work", {false}, {{2}}).result();
    EXPECT_THAT([&] { context.cluster_sync(); }, blames<InstructionError>(2, "no such file"));
    context.cluster_sync();
  };
  run_controller(drive, [](const Context& context, const Values& arguments) {
    if (std::get<bool>(arguments[0])) throw Error("bad batch");
    submit_failure(context);
    return Values{};
  });
}

TEST(SingleController, ATimeoutNamesTheLateWorkerAndChangesNothing) {
  std::latch timed_out(1);
  const auto drive = [&](const Context&, Controller& controller) {
    const Future slow = controller.submit("work", {}, {{2}});
    EXPECT_THAT([&] { slow.result(Seconds(0.01)); }, blames<TimeoutError>(2, "\"work\""));
    EXPECT_FALSE(slow.done());
    timed_out.count_down();
    EXPECT_THAT(slow.result(), ElementsAre(IsEmpty()));
  };
  run_controller(drive, [&](const Context&, const Values&) {
    timed_out.wait();
    return Values{};
  });
}

// Serves "sum", on a copy of the workers' group, and "leave", which ends it.
void serve_sums(const Context& context) {
  struct Leave {};
  Worker worker(context);
  worker.define("sum", [group = worker.group(), rank = context.world().rank()](const Values&) {
    std::array<int64_t, 1> sum = {rank};
    group.all_reduce(sum);
    return Values{sum[0]};
  });
  worker.define("leave", [](const Values&) -> Values { throw Leave(); });
  try {
    worker.serve();
  } catch (const Leave&) {
    context.close();
  }
}

TEST(SingleController, ReplacesWorkersWhileAnotherThreadSyncs) {
  const std::string job = random_hex();
  const auto drive = [&](const Context& context) {
    std::vector<std::jthread> replacements;
    Controller controller(context);
    const Future first = controller.submit("sum");
    for (const Rank rank : {2, 1, 2}) {
      controller.submit("leave", {}, {{rank}});
      while (controller.dead_workers().empty()) std::this_thread::yield();
      const Future refused = controller.submit("sum");
      EXPECT_FALSE(refused.sent());
      EXPECT_THAT([&] { refused.result(); }, blames<PeerError>(rank, "sent to no worker"));

      std::jthread syncing([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          try {
            context.cluster_sync();
          } catch (const PeerError&) {         // NOLINT(bugprone-empty-catch): not yet replaced.
          } catch (const InstructionError&) {  // NOLINT(bugprone-empty-catch): from "leave".
          }
        }
      });
      const size_t started = replacements.size();
      const auto supply = [&](const std::vector<Rank>& dead) {
        EXPECT_THAT(dead, ElementsAre(rank));
        if (replacements.size() > started) return;
        replacements.emplace_back([&] { serve_sums(Context({.join = job, .join_only = true})); });
      };
      EXPECT_THAT(controller.replace({.supply = supply}), ElementsAre(rank));
      const Future sum = controller.submit("sum");
      EXPECT_THAT(sum.result(), testing::Each(ElementsAre(VariantWith<int64_t>(3))));
    }
    EXPECT_EQ(first.result().size(), 2);
    controller.close();
  };
  run_ranks(3,
            [&](const Context& context) {
              context.world().rank() == 0 ? drive(context) : serve_sums(context);
            },
            {.join = job});
}

}  // namespace
}  // namespace plait
