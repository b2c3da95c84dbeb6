#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "plait/array.h"
#include "plait/context.h"
#include "plait/engine.h"
#include "plait/export.h"
#include "plait/group.h"
#include "plait/types.h"

// Lets one process drive the others: rank 0 makes a Controller, and every other rank a Worker.

namespace plait {

struct PendingRpc;

// What travels between a controller and its workers. An array arrives as a contiguous copy of the
// same shape, which has an owner.
using Value = std::variant<bool, int64_t, double, std::string, Array>;
using Values = std::vector<Value>;

// The results of one Controller::submit(). Safe to use from any thread.
class PLAIT_API Future {
 public:
  // Returns each rank's result, in the order of the ranks that it was submitted to. Throws
  // InstructionError as soon as it has failed on one, and PeerError if one is gone. `timeout` is by
  // default the world's. A TimeoutError, which names the late ranks, or an interrupt changes
  // nothing.
  const std::vector<Values>& result(std::optional<Seconds> timeout = std::nullopt) const;

  // Whether result() would not wait.
  bool done() const;

  // False if one of its ranks was known to be gone when it was submitted. It has then run nowhere,
  // and result() throws PeerError. Otherwise every living rank runs it, even if another dies.
  bool sent() const;

 private:
  friend class Controller;
  Future(Context context, std::shared_ptr<PendingRpc> pending);

  Context context_;
  std::shared_ptr<PendingRpc> pending_;
};

struct ReplaceOptions {
  // By default the world's.
  std::optional<Seconds> timeout = std::nullopt;
  // For a program that starts the new processes itself. It is called with the dead workers, on the
  // thread in replace(), at once and then about every 50 ms while processes are missing. What it
  // throws ends replace().
  std::function<void(const std::vector<Rank>& dead)> supply = nullptr;
};

// Sends instructions to the workers. Safe to use from any thread.
//
// While a controller is open, only its rank calls Context::cluster_sync(). That call waits for
// everything submitted so far and for each worker's rank_sync(), and throws any failure that no
// Future has thrown.
class PLAIT_API Controller {
 public:
  explicit Controller(Context context);
  Controller(const Controller&) = delete;
  Controller& operator=(const Controller&) = delete;
  // As close(), but waits at most two seconds and never throws.
  ~Controller();

  // Has `ranks`, or else all workers, run the instruction `name` after those submitted before.
  // Copies the arguments and returns at once, unless a worker is 1,024 instructions or 256 MiB
  // behind. Then it first waits, for at most the world's timeout, until that backlog has halved.
  // If one of those workers is dead, none gets the instruction, and the Future has already failed.
  Future submit(const std::string& name, const Values& arguments = {},
                const std::optional<std::vector<Rank>>& ranks = std::nullopt);

  // The workers that have died, left or become unreachable, in ascending order.
  std::vector<Rank> dead_workers() const;

  // Gives the ranks of all dead workers to processes that wait at ContextOptions::join, and returns
  // those ranks. It waits for such processes, and for the survivors to run what they were given.
  // Afterwards Context::world() and Worker::group(), and their copies, hold the new workers.
  //
  // Throws ArgumentError if the job takes no newcomers. After that, a TimeoutError or an interrupt,
  // nobody has been replaced and the survivors go on serving.
  std::vector<Rank> replace(const ReplaceOptions& options = {});

  // Lets the workers return from serve() once they have run everything, and waits for that.
  // Throws TimeoutError after `timeout`, by default the world's. May be called again.
  void close(std::optional<Seconds> timeout = std::nullopt);
  // As close(), but serve() then throws a PeerError that gives `reason`. For a controller that has
  // failed, under a launcher that takes the clean exit of any rank for the end of the job.
  void fail(const std::string& reason, std::optional<Seconds> timeout = std::nullopt);

 private:
  void stop(const std::string& failure, std::optional<Seconds> timeout);

  Context context_;
  std::shared_ptr<PendingRpc> stop_;  // Set by close(), under the current world's loop's lock.
};

// Runs the controller's instructions. For one thread.
class PLAIT_API Worker {
 public:
  // Fails its instruction by throwing. What is not a std::exception also ends serve().
  using Body = std::function<Values(const Values& arguments)>;

  // Waits for the other workers, unless this process replaces one.
  explicit Worker(Context context);

  // All workers, for their collectives. An instruction that is sent to all ends with a check on
  // this group: if one worker has skipped a collective, the others' call throws MismatchError.
  // The group and its copies work again once Controller::replace() has replaced a dead member.
  const Group& group() const { return group_; }

  // Registers an instruction type, or replaces it.
  void define(std::string name, Body body);

  // Runs instructions on this thread, in the controller's order, until the controller closes.
  // Throws PeerError if it dies or fails.
  void serve();

 private:
  class Session;
  struct Bodies;

  Context context_;
  Group group_;
  std::shared_ptr<Bodies> bodies_;
};

}  // namespace plait
