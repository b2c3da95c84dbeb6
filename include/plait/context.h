#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/array.h"
#include "plait/export.h"
#include "plait/group.h"
#include "plait/types.h"

namespace plait {

class Engine;
class Pool;
class Runtime;

// A store that all ranks reach, such as PyTorch's. What its functions throw ends the start.
struct KeyValueStore {
  std::function<void(const std::string& key, const std::string& value)> set = nullptr;
  // Nothing while the key is not set, or the store has yet to answer. It must not wait for long.
  std::function<std::optional<std::string>(const std::string& key)> find = nullptr;
  // Ends the message "rank 0 waited 5 s for rank 1 to ...".
  std::string purpose = "start the job";
};

struct ContextOptions {
  // Set both or neither. By default they come from the launcher's variables; without those, the
  // world has one rank.
  std::optional<Rank> rank = std::nullopt;
  std::optional<int> size = std::nullopt;

  // Bounds the start, and becomes the world's timeout. By default PLAIT_TIMEOUT, or 30 minutes.
  std::optional<Seconds> timeout = std::nullopt;

  // How ranks find rank 0, in place of the launcher's variables. Every rank calls this once, and
  // must get back the text of at most 1,000 bytes that rank 0 passed in.
  std::function<std::string(const std::string&)> broadcast = nullptr;

  // Called about every 50 ms on a thread that waits in Plait. If it throws, the awaited work is
  // cancelled and the wait throws that exception. This is how Ctrl-C gets in.
  std::function<void()> check_interrupt = nullptr;

  // Returns "file:line" of the calling thread's current call, for errors and warnings. An empty
  // text or a std::exception means that it is unknown. It should be quick: it runs as an
  // asynchronous call is made, and for every collective under PLAIT_CHECK_CALL_SITES=1. Otherwise a
  // blocking call runs it only once it has failed, or has waited for some milliseconds.
  std::function<std::string()> call_site = nullptr;

  // How ranks find rank 0 if there is no `broadcast`. Needs `rank` and `size`.
  KeyValueStore store = {};

  // A group of an open context. The new context shares that context's threads and connections if
  // all its ranks are in that context. That is so:
  // - with a `store`, if each rank passes any group of that context;
  // - without one, if each rank passes this group, and its members are the job's ranks in their
  //   order. A shrunk world counts as the launcher's job.
  // PLAIT_TLS must be as it was for the open context. That context's `check_interrupt` and
  // `call_site` then apply. With a `broadcast` nothing is shared.
  std::optional<Group> share = std::nullopt;

  // Where the job takes newcomers: a name for a job on one host, or "host,host:port" with
  // PLAIT_SECRET. If a job runs there, this process waits until that calls Group::grow(). Otherwise
  // it starts the job with the other ranks. Empty means that the job takes none. By default
  // PLAIT_JOIN, unless there is a `broadcast` or a `store`. Such a context shares no open one.
  std::optional<std::string> join = std::nullopt;
  // Never start the job, but wait for it. By default PLAIT_JOIN_ONLY.
  std::optional<bool> join_only = std::nullopt;
};

// This process's place in a job. Constructing it waits for all ranks. Copies share one context,
// which closes when the last copy and the last of its groups are gone. Safe to use from any
// thread. In a forked child calls throw, and destruction leaves the parent's job alone.
//
// Contexts can share the loop's thread, connections, failure detection, the pool and cluster_sync.
// Each has groups and an engine of its own, and may outlive the others.
class PLAIT_API Context {
 public:
  explicit Context(ContextOptions options = {});
  // A context that shares threads and connections with the context of `group`. Its world is a new
  // group of the same members, who all call this. It does not count as a collective on `group`.
  static Context within(const Group& group, const GroupOptions& options = {});

  const Group& world() const { return world_; }
  // Whether this process has joined a running job. Its world is then the group to which that grew.
  bool joined() const;

  // The IP address at which this rank reaches rank 0's host; 127.0.0.1 on that host. For starting
  // other libraries that need one.
  const std::string& leader_ip() const;

  // An uninitialised array that the ranks of this host reduce in place, with no staging copy.
  // Views of it work as well. The memory lives as long as the array's owner().
  Array empty(const std::vector<int64_t>& shape, DataType type) const;

  // The threads and the engine that this context's groups use. They live as long as the context.
  // Calls on its groups are ordered against this engine's instructions by the arrays they touch.
  Pool& pool() const;
  Engine& engine() const;

  // Waits for the instructions and calls that this rank has issued so far, and throws
  // InstructionError if one has failed. `timeout` is by default the world's. A TimeoutError or an
  // interrupt changes nothing.
  void rank_sync(std::optional<Seconds> timeout = std::nullopt) const;
  // The same for every rank; all call it. Each throws InstructionError if any rank's work failed,
  // and PeerError if a rank is gone. After a TimeoutError, which names the late ranks, or an
  // interrupt, everything stays usable and the next call takes up the same sync again.
  // After Group::grow(), the ranks are those of the grown group.
  void cluster_sync(std::optional<Seconds> timeout = std::nullopt) const;

  // Closes its groups and its engine. Unless another context shares them, it also releases threads,
  // sockets and staging. Local and bounded.
  void close() const;

 private:
  explicit Context(Group world);

  std::shared_ptr<Runtime> runtime_;
  Group world_;
};

// PLAIT_TIMEOUT, or 30 minutes.
PLAIT_API Seconds default_timeout();

// Such as "0.1.0".
PLAIT_API const char* version();

}  // namespace plait
