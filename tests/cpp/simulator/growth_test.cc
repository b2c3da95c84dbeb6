// Jobs that grow while their members and newcomers crash, stall and are cut off.

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "simulator/growing_job.h"
#include "simulator/seeds.h"

namespace plait::sim {
namespace {

struct GrowthFault {
  enum class Kind : uint8_t { crash, crash_in_send, stall, cut, vanish };

  Kind kind;
  int victim;
  int trigger;  // It strikes after this process has begun `phase`.
  GrowingProcess::Phase phase;
  int skipped;  // How often the phase passes first.
};

struct GrowthTotals {
  int growths = 0;
  int failed_growths = 0;
  int returns = 0;
  int whole = 0;  // Jobs that end with every living process in one group.
};

class GrowthScenario {
 public:
  explicit GrowthScenario(uint64_t seed) : random_(seed) {
    const int hosts = 1 + random_.below(4);
    JobOptions options{.seed = seed, .hosts = {}, .timeout = Seconds(1)};
    const int first_members = 1 + random_.below(4);
    for (int rank = 0; rank < first_members; ++rank) options.hosts.push_back(random_.below(hosts));
    job_.emplace(options, [this](GrowingProcess& process, GrowingProcess::Phase phase) {
      on_phase(process, phase);
    });
    const int newcomers = 1 + random_.below(4);
    for (int count = 0; count < newcomers; ++count) add_newcomer(random_.below(hosts));

    using enum GrowthFault::Kind;
    using enum GrowingProcess::Phase;
    for (int count = random_.pick({0, 1, 1, 1, 2, 2, 3}); count > 0; --count) {
      const int victim = random_.below(first_members + newcomers);
      faults_.push_back(
          {random_.pick({crash, crash_in_send, stall, cut, cut, vanish}), victim,
           random_.one_in(2) ? victim : random_.below(first_members),
           random_.pick({stepping, gathering, forming, shrinking, shrinking, confirming}),
           random_.pick({0, 0, 0, 1})});
    }
  }

  std::vector<std::string> run(GrowthTotals& totals) {
    Timeline& timeline = job_->job().timeline();
    const bool whole = timeline.run_until([this] { return is_whole(); }, std::chrono::seconds(60));
    std::vector<std::string> problems = job_->problems();
    for (const std::string& each : job_->job().network().violations()) problems.push_back(each);
    const bool lives = std::ranges::any_of(job_->processes(), &GrowingProcess::is_member);
    const bool may_end = may_end_ || (has_stalls_ && deaths_ > 0);
    if (!whole && lives) problems.emplace_back("the job lives, but not all have joined it");
    if (!whole && !lives && !may_end) problems.emplace_back("the job has ended without a reason");
    totals.growths += job_->growths();
    totals.failed_growths += job_->failed_growths();
    totals.returns += job_->returns();
    totals.whole += whole ? 1 : 0;
    return problems;
  }

 private:
  void add_newcomer(uint64_t host) {
    ++due_;
    const Duration delay = random_.up_to(std::chrono::milliseconds(random_.pick({0, 3, 300})));
    job_->job().timeline().after(delay, [this, host] {
      --due_;
      job_->add_newcomer(host);
    });
  }

  bool is_whole() {
    const auto living = std::ranges::count_if(job_->processes(), &GrowingProcess::is_alive);
    return due_ == 0 && living > 0 &&
           std::ranges::all_of(job_->processes(), [&](const GrowingProcess& process) {
             return !process.is_alive() || process.stepped_with() == living;
           });
  }

  void on_phase(GrowingProcess& process, GrowingProcess::Phase phase) {
    for (GrowthFault& fault : faults_) {
      if (fault.trigger != process.id() || fault.phase != phase || fault.skipped-- != 0) continue;
      ++due_;
      const Duration delay =
          random_.up_to(std::chrono::microseconds(random_.pick({0, 30, 150, 500})));
      job_->job().timeline().after(delay, [this, &fault] {
        inject(fault);
        job_->job().timeline().after(std::chrono::milliseconds(2), [this] { --due_; });
      });
    }
  }

  void inject(const GrowthFault& fault) {
    using enum GrowthFault::Kind;
    GrowingProcess& victim = job_->processes()[fault.victim % job_->processes().size()];
    job_->job().timeline().note(victim.id(), "meets fault", {static_cast<uint64_t>(fault.kind)});
    // A job ends with its last member, or with its majority. A member that stalls may be left out,
    // and a process that dies alone on its host may count as unreachable.
    has_stalls_ |= fault.kind == stall;
    if (fault.kind == stall) return victim.stall(random_.up_to(std::chrono::seconds(5)));
    const auto can_witness = [&](const GrowingProcess& process) {
      return &process != &victim && process.host() == victim.host() && process.is_member();
    };
    may_end_ |=
        fault.kind >= cut || ++deaths_ > 1 || std::ranges::none_of(job_->processes(), can_witness);
    if (fault.kind >= cut) {
      job_->cut(victim.host(), random_.pick({Cut::silent, Cut::one_way, Cut::resets}),
                random_.up_to(std::chrono::seconds(8)));
    }
    if (fault.kind == crash) victim.crash();
    if (fault.kind == crash_in_send) victim.crash_after_sends(random_.below(8));
    for (GrowingProcess& process : job_->processes()) {
      if (fault.kind == vanish && process.host() == victim.host()) process.crash();
    }
    if (fault.kind != cut && random_.one_in(2)) add_newcomer(victim.host());
  }

  Random random_;
  std::optional<GrowingJob> job_;
  std::vector<GrowthFault> faults_;
  int due_ = 0;  // Newcomers and faults that are scheduled.
  int deaths_ = 0;
  bool has_stalls_ = false;
  bool may_end_ = false;
};

TEST(Growth, NeverMakesTwoJobsAndTakesInAllWhoWait) {
  const auto [first, last] = seed_range(500);
  GrowthTotals totals;
  int failed = 0;
  for (int64_t seed = first; seed <= last && failed < 10; ++seed) {
    const std::vector<std::string> problems = GrowthScenario(seed).run(totals);
    if (problems.empty()) continue;
    ++failed;
    ADD_FAILURE() << "PLAIT_SIM_SEEDS=" << seed << ": " << problems[0];
  }
  std::puts(str_format("{} growths, {} given up, {} ranks left out; {} of {} jobs whole at the end",
                       totals.growths, totals.failed_growths, totals.returns, totals.whole,
                       last - first + 1)
                .c_str());
  if (last - first < 100) return;
  for (const int count : {totals.growths, totals.failed_growths, totals.returns}) {
    EXPECT_GT(count, (last - first) / 20) << "the seeds no longer reach one kind of event";
  }
}

}  // namespace
}  // namespace plait::sim
