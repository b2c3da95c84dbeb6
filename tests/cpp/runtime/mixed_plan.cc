#include "runtime/mixed_plan.h"

#include <numeric>

#include "base/text.h"
#include "simulator/timeline.h"

namespace plait::mixed {
namespace {

using sim::Random;

struct Switch {
  const char* name;
  bool Features::* on;
};
constexpr Switch kSwitches[] = {
    {"blocking", &Features::blocking},     {"asynchronous", &Features::asynchronous},
    {"keyed", &Features::keyed},           {"sends", &Features::sends},
    {"shared", &Features::shared},         {"strided", &Features::strided},
    {"subgroups", &Features::subgroups},   {"instructions", &Features::instructions},
    {"callbacks", &Features::callbacks},   {"threads", &Features::threads},
    {"mismatches", &Features::mismatches}, {"status", &Features::status}};

// Adds elements `first` and on of a member's input to `to`, which no other thread sees.
[[gnu::no_sanitize_thread]] void add_input(std::span<uint32_t> to, Rank member, uint32_t salt,
                                           size_t first) {
  const auto start = static_cast<uint32_t>(hash_mix(salt, member));
  const uint32_t step = 2 * member + 1;
  uint32_t* const data = to.data();
  const size_t count = to.size();
  for (size_t i = 0; i < count; ++i) data[i] += start + step * static_cast<uint32_t>(first + i);
}

// Where the part for `to` starts in the input of `from`.
size_t start_of_part(const Step& step, Rank from, Rank to) {
  if (step.operation == Operation::all_gather || step.operation == Operation::gather) return 0;
  size_t start = 0;
  for (Rank member = 0; member < to; ++member) start += step.part(from, member);
  return start;
}

Step::Member draw_member(Random& random, const Features& features, const Step& step, bool shared) {
  using Issue = Step::Issue;
  using Check = Step::Check;
  const bool unordered = step.keyed || step.operation == Operation::send;
  // A failed call would skip the instruction that checks it.
  const bool instructions = features.instructions && !step.mismatched;
  Step::Member member;
  if (features.asynchronous && (!features.blocking || random.below(4) < (unordered ? 3 : 1))) {
    member.issue = Issue::asynchronous;
    member.early = unordered && !step.forms_group && !random.one_in(4);
    if (instructions && random.one_in(2)) member.check = Check::in_instruction;
    if (features.callbacks && random.one_in(2)) member.check = Check::in_callback;
  } else if (instructions && unordered && random.one_in(2)) {
    member.issue = Issue::in_instruction;
  }
  if (step.chained) {
    member.issue = Issue::asynchronous;
    member.check = Check::in_callback;
  }
  member.filled_by_instruction = instructions && random.one_in(2);
  member.shared = shared && !random.one_in(16);
  if (features.strided && random.one_in(6)) member.stride = random.pick({-1, 2, 3});
  member.offset = random.pick<size_t>({0, 0, 1, 1024});
  return member;
}

Step draw_step(Random& random, const Features& features, const Plan& plan, size_t thread,
               size_t place) {
  Step step;
  step.name = str_format("step {} of thread {}", place, thread);
  step.tag = static_cast<int64_t>(100 * thread + place);
  step.group = random.below(plan.groups.size());
  const auto size = static_cast<int>(plan.groups[step.group].size());
  const bool sends = features.sends && random.one_in(4);
  step.operation =
      sends ? Operation::send : features.operations[random.below(features.operations.size())];
  step.keyed = !sends && features.keyed && random.one_in(2);
  step.forms_group = !sends && features.subgroups && random.one_in(10);
  if (!sends && !step.keyed && step.group % plan.threads.size() != thread) {
    // Another thread orders that group's calls.
    (features.keyed && !random.one_in(4) ? step.keyed : step.forms_group) = true;
  }
  step.uneven = random.one_in(2);
  step.mismatched =
      features.mismatches && step.operation == Operation::all_reduce && random.one_in(6);
  step.chained = features.callbacks && !sends && random.one_in(6);
  // Counts for: no data, data in the flag's cache line, one step, and reducing shared arrays in
  // place. The two larger ones below give parts that peers read in place, and several rounds.
  step.count = random.pick<size_t>({0, 3, 700, 4500, 4500, 4500, 4500});
  if (random.one_in(12)) step.count = 33'000;
  if (!has_parts(step.operation) && random.one_in(60)) step.count = 300'001;
  step.root = random.below(size);
  step.receiver = (step.root + 1 + random.below(size - 1)) % size;
  const bool shared = features.shared && !random.one_in(8);
  for (Rank member = 0; member < size; ++member) {
    step.members.push_back(draw_member(random, features, step, shared));
  }
  return step;
}

}  // namespace

std::string Features::describe() const {
  std::string text = str_format("{} operations ", operations.size());
  for (const Switch& feature : kSwitches)
    text += this->*feature.on ? str_format("{} ", feature.name) : "";
  return text;
}

Features draw_features(uint64_t seed) {
  using enum Operation;
  Random random(~seed);
  Features features;
  for (const Switch& feature : kSwitches) features.*feature.on = !random.one_in(4);
  if (!features.asynchronous) features.blocking = true;
  // The reductions have the most algorithms, so there is always one.
  features.operations = {random.pick({all_reduce, all_reduce, reduce, reduce_scatter})};
  const int odds = random.pick({1, 3, 9});
  for (const Operation operation : {barrier, all_reduce, reduce, broadcast, all_gather, gather,
                                    scatter, reduce_scatter, all_to_all}) {
    if (random.one_in(odds)) features.operations.push_back(operation);
  }
  return features;
}

size_t Step::part(Rank from, Rank to) const {
  const auto count_for = [&](int which) { return count + (uneven ? which % 3 : 0); };
  switch (operation) {
    case Operation::all_gather:
      return count_for(from);
    case Operation::gather:
      return to == root ? count_for(from) : 0;
    case Operation::scatter:
      return from == root ? count_for(to) : 0;
    case Operation::reduce_scatter:
      return count_for(to);
    default:
      return count_for(2 * from + to);
  }
}

Elements Step::input(Rank member, uint32_t salt) const {
  size_t length = count + (mismatched && member == root ? 1 : 0);
  if (operation == Operation::all_gather || operation == Operation::gather) {
    length = part(member, root);
  } else if (has_parts(operation)) {
    length = start_of_part(*this, member, size());
  }
  Elements values(length);
  add_input(values, member, salt, 0);
  return values;
}

Elements Step::output(Rank member, uint32_t salt) const {
  if (mismatched || operation == Operation::barrier ||
      (operation == Operation::reduce && member != root)) {
    return input(member, salt);
  }
  if (operation == Operation::broadcast || operation == Operation::send) return input(root, salt);
  Elements values;
  for (Rank from = 0; from < size(); ++from) {
    const size_t length = has_parts(operation) ? part(from, member) : count;
    values.resize(reduces(operation) ? length : values.size() + length);
    add_input(std::span(values).last(length), from, salt,
              has_parts(operation) ? start_of_part(*this, from, member) : 0);
  }
  return values;
}

Plan::Plan(uint64_t seed, const Features& features, int rounds) {
  Random random(seed);
  size = random.pick({2, 2, 3, 4});
  asks_for_status = features.status;
  std::vector<Rank> everybody(size);
  std::iota(everybody.begin(), everybody.end(), 0);
  groups = {everybody};
  for (int left = features.subgroups ? 1 + random.below(3) : 0; left > 0; --left) {
    random.shuffle(everybody);
    groups.emplace_back(everybody.begin(), everybody.end() - random.below(size - 1));
  }
  threads.resize(features.threads ? 2 + random.below(2) : 1);
  for (size_t thread = 0; thread < threads.size(); ++thread) {
    threads[thread].resize(rounds);
    for (Round& round : threads[thread]) {
      round.repeats = 1 + random.below(3);
      for (int left = 2 + random.below(8); left > 0; --left) {
        round.steps.push_back(draw_step(random, features, *this, thread, round.steps.size()));
      }
    }
  }
}

}  // namespace plait::mixed
