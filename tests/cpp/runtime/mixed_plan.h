#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "collective/call.h"

// A random program that uses a random subset of Plait's features at once. Every rank draws the same
// plan from the seed, and plays its own part of it.

namespace plait::mixed {

struct Features {
  bool blocking = false;
  bool asynchronous = false;
  bool keyed = false;
  bool sends = false;
  bool shared = false;  // Arrays from Context::empty().
  bool strided = false;
  bool subgroups = false;     // They overlap, and some are formed for one call.
  bool instructions = false;  // They write inputs, check outputs and make calls.
  bool callbacks = false;     // They check outputs and make calls.
  bool threads = false;
  bool mismatches = false;
  bool status = false;  // Each rank answers `plait status` all the while.
  std::vector<Operation> operations = {};

  std::string describe() const;
};

Features draw_features(uint64_t seed);

using Elements = std::vector<uint32_t>;

// One call, on all ranks that take part in it. Members are numbered as in its group.
struct Step {
  enum class Issue : uint8_t { blocking, asynchronous, in_instruction };
  enum class Check : uint8_t { after_wait, in_instruction, in_callback };

  // What members may do differently.
  struct Member {
    Issue issue = Issue::blocking;
    Check check = Check::after_wait;
    bool filled_by_instruction = false;
    bool early = false;  // It is issued before the round's other calls.
    bool shared = false;
    int64_t stride = 1;  // In elements.
    size_t offset = 0;   // Of the array within its allocation, in elements.
  };

  std::string name;  // Differs from those of all steps that may run beside it.
  int64_t tag = 0;   // Likewise.
  Operation operation = Operation::barrier;
  size_t group = 0;          // An index into Plan::groups.
  bool forms_group = false;  // It runs on a new copy of that group.
  bool keyed = false;
  bool uneven = false;
  bool mismatched = false;  // The root has one element too many.
  bool chained = false;     // A callback that checks it makes one more call.
  size_t count = 0;
  Rank root = 0;      // Also a send's source.
  Rank receiver = 0;  // Of a send.
  std::vector<Member> members;

  int size() const { return static_cast<int>(members.size()); }
  // For calls with parts: how many elements go from one member to another.
  size_t part(Rank from, Rank to) const;
  // `salt` makes the values of each run of the step different.
  Elements input(Rank member, uint32_t salt) const;
  // For a call on one array, what that array holds afterwards.
  Elements output(Rank member, uint32_t salt) const;
};

// Steps that are all issued before any is waited for. They run `repeats` times on the same arrays.
struct Round {
  std::vector<Step> steps;
  int repeats = 1;
};

// It cannot deadlock: all ranks issue a thread's blocking steps in one order, and a group's calls
// without a key all come from one thread.
struct Plan {
  Plan(uint64_t seed, const Features& features, int rounds);

  int size = 0;
  bool asks_for_status = false;
  std::vector<std::vector<Rank>> groups;  // The first is the world.
  std::vector<std::vector<Round>> threads;
};

}  // namespace plait::mixed
