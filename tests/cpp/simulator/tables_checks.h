#pragma once

#include <bitset>
#include <map>
#include <string>
#include <vector>

#include "simulator/tables_disk.h"
#include "simulator/tables_reference.h"

namespace plait::sim::tables {

// Compares what a finished run has seen and left with what its script allows.
class Checks {
 public:
  // Checks all that the workers have seen. Borrows both.
  Checks(const Script& script, std::vector<std::string>& problems);

  // For a complete replica, once a worker has passed the last round.
  void check_final(const Contents& replica, size_t partition, const std::string& who);
  // Loads the folder on one server. `acknowledged` is the round of the last save that had returned.
  // Returns whether there was a checkpoint.
  bool check_folder(Disk& disk, std::optional<size_t> acknowledged);

  // Whether the reference knows the final rows.
  bool is_exact() const { return exact_rounds_ >= script_.rounds.size(); }

 private:
  using Rounds = std::bitset<32>;
  // What one cell of the ledger may hold.
  struct Cell {
    std::vector<float> on_the_way = {0};
    std::vector<float> at_last = {};
  };

  void replay();
  void replay_calls(size_t round, size_t worker, std::vector<std::pair<const Call*, bool>>& pending);
  void replay_end(size_t round, size_t open_workers);
  void follow_loads();
  Cell cell(size_t worker, size_t round, Key key) const;
  void check_ledger_pulls();
  void check_ledger_row(Key key, const float* row, Rounds undone, const RoundCounts& acknowledged,
                        const std::string& where);
  void check_ledger(const Contents& contents, std::optional<size_t> partition, Rounds undone,
                    const std::string& where);

  const Script& script_;
  std::vector<std::string>& problems_;
  // The leading rounds that the reference knows: in sync mode, those before a worker was left out.
  size_t exact_rounds_ = 0;
  Reference reference_;
  std::map<size_t, Contents> saves_;  // By round.
  std::vector<Rounds> undone_;        // By round: the earlier ones that loads have taken back.
  std::vector<std::vector<Cell>> cells_;  // By key and column.
};

}  // namespace plait::sim::tables
