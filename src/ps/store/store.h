#pragma once

#include <memory>

#include "ps/checkpoint/checkpoint_task.h"
#include "ps/protocol.h"
#include "ps/store/shard.h"

namespace plait::ps {

// One replica's tables, and the commands on them that need no coordination between workers. Only
// the server's thread uses it, so there is no lock.
class Store : public TableSet {
 public:
  explicit Store(const ShardContext& shard_context) : context(shard_context) {}

  // Throws if there is no table with this id. The reference is valid until a load commits.
  Shard& shard(uint64_t table) const;
  // Runs one of the Store's commands (see protocol.h). An error is not thrown, but returned as the
  // reply's failure. A command that fails changes no row, except an eviction that runs out of
  // memory.
  Reply execute(const Request& request, Bytes arguments);
  // Drops the checkpoint task, finished or not. Returns true if it was a load that committed, and
  // so replaced the tables.
  bool end_task();
  bool has_task() const { return task_ != nullptr; }

  const ShardContext context;

 private:
  void declare(uint64_t table, const std::string& name, const TableSpec& spec);

  std::unique_ptr<CheckpointTask> task_;
  bool tables_replaced_ = false;  // By that task.
};

}  // namespace plait::ps
