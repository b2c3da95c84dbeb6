#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ps/checkpoint/manifest.h"
#include "ps/client/client.h"

namespace plait::ps {

// What one worker knows of the job's tables beyond their rows: which it has declared, which it uses
// without a declaration ("opened"), and what the checkpoint that it loaded last says of them. The
// job's call lock (in JobCore) guards it.
class WorkerTables {
 public:
  // Call these before and after a declaration. If the declaration differs from the loaded
  // checkpoint, the first throws MismatchError after a strict load. After any other load the second
  // warns.
  void check_declaration(const std::string& name, const TableSpec& spec) const;
  void add_declared(const std::shared_ptr<TableState>& table);
  // The handle of a table that the servers have listed. Throws if its options are unknown.
  std::shared_ptr<TableState> open(const SavedTable& table);

  // In sync mode the servers take up a new rate only with the step, so a save before then gets it
  // from here. `steps` is the worker's count.
  void note_rate(const std::string& name, double lr, uint64_t steps);
  void apply_rates(Manifest& tables, uint64_t steps) const;

  // Whether there is an opened table. The servers check only the declared ones at a load.
  bool has_opened() const;
  // Throws MismatchError if this worker cannot go on with the checkpoint.
  void check_load(const Manifest& latest, bool strict) const;
  // `latest` is the loaded manifest, or empty if this worker could not read that. `steps` is the
  // worker's count before and after the load. Returns the opened tables whose rate this worker must
  // set again, to the saved one, since the servers may still hold another for the open step.
  std::vector<std::shared_ptr<TableState>> finish_load(std::optional<Manifest> latest, bool strict,
                                                       std::pair<uint64_t, uint64_t> steps);

 private:
  struct Known {
    std::optional<TableSpec> declared;
    std::weak_ptr<TableState> handle;  // The latest.
    std::weak_ptr<TableState> opened;
    std::optional<std::pair<double, uint64_t>> rate;  // And the step count when it was set.
  };

  std::map<std::string, Known> known_;
  std::optional<Manifest> loaded_;
  bool strict_ = false;
};

}  // namespace plait::ps
