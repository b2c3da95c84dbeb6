#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/array.h"
#include "plait/export.h"
#include "plait/types.h"
#include "plait/work.h"

namespace plait {

inline constexpr Rank kAnySource = -1;

struct CallOptions {
  // Return at once. Otherwise the call returns finished work, or throws its error.
  bool async_op = false;
  // Replaces the group's timeout, and counts from the call.
  std::optional<Seconds> timeout = std::nullopt;
  // Pairs a collective with the peers' calls of the same key, whatever the order of the calls.
  std::string_view key = {};
  // For language bindings that found an argument wrong: the call throws ArgumentError with this
  // reason, ignores its arrays, and fails on the peers like any other refused call.
  std::string_view refusal = {};
  // For sums and averages of floating types in all_reduce() and reduce_scatter(). With a key, what
  // one call loses is added to the next call of that key.
  Compression compress = Compression::none;
};

struct GroupOptions {
  // For messages. Members that give one name must also give the same ranks.
  std::string name = {};
  // Bounds the forming, and becomes the new group's timeout. By default the parent's.
  std::optional<Seconds> timeout = std::nullopt;
  // For shrink() and grow(): go on without a majority. The caller guarantees that no other subset
  // of the members will go on too.
  bool force = false;
  // For shrink() and grow(): members that have not called it in time count as named in `exclude`,
  // if that makes a quorum. After a TimeoutError another call may still succeed. A caller that is
  // cut off for good gets PeerError.
  bool exclude_late = false;
};

// A handle to a set of ranks that run collectives together. Copies share one group, which closes
// when the last copy and the last Work of it are gone. Safe to use from any thread.
//
// Members make the same collectives in the same order, except for keyed ones. Each call is checked
// against the peers' before any output is written. Every call may wait for its partners.
// An output may overlap an input only where the input is exactly this rank's own part of it, or
// the other way round.
class PLAIT_API Group {
 public:
  Rank rank() const;
  int size() const;
  const std::string& name() const;
  // Each member's rank in the world. Messages name ranks by these.
  const std::vector<Rank>& members() const;

  Seconds timeout() const;
  void set_timeout(Seconds timeout) const;
  // How many collectives without a key this rank has issued.
  uint64_t sequence_number() const;
  // How often a key had to be resolved because it was new, had changed or had left the cache.
  uint64_t key_resolutions() const;
  // The error that broke the group, or null.
  std::exception_ptr error() const;
  // The members, as ranks of this group, that have died, are unreachable, or have caused a failure
  // in any group of the context: by being late, by leaving the job, or by being excluded from a
  // shrink. Members that only gave up on a call are not listed. All survivors get the same list
  // once they have been notified; this call does not wait for that. A rank that survives a shrink
  // is taken off the list.
  std::vector<Rank> failed_ranks() const;

  Work barrier(const CallOptions& options = {}) const;
  Work all_reduce(const Array& data, Reduction reduction = {},
                  const CallOptions& options = {}) const;
  // In place on `root`; the other ranks' data is only read.
  Work reduce(const Array& data, Rank root, Reduction reduction = {},
              const CallOptions& options = {}) const;
  Work broadcast(const Array& data, Rank root, const CallOptions& options = {}) const;
  // A broadcast that needs `options.key` and finds its root: the one rank with `is_source`.
  // A receiver without `data` gets an array of the source's shape and type in Work::result().
  Work keyed_broadcast(const std::optional<Array>& data, bool is_source,
                       const CallOptions& options) const;
  Work all_gather(const Parts& output, const Array& input, const CallOptions& options = {}) const;
  Work gather(const Parts& output, const Array& input, Rank root,
              const CallOptions& options = {}) const;
  Work scatter(const Array& output, const Parts& input, Rank root,
               const CallOptions& options = {}) const;
  Work reduce_scatter(const Array& output, const Parts& input, Reduction reduction = {},
                      const CallOptions& options = {}) const;
  Work all_to_all(const Parts& output, const Parts& input, const CallOptions& options = {}) const;

  // A send pairs with the peer's oldest receive of its tag, and must equal it in type and count.
  // Sends and receives are ordered among themselves only, not against collectives.
  Work send(const Array& data, Rank peer, int64_t tag = 0, const CallOptions& options = {}) const;
  Work recv(const Array& data, Rank peer = kAnySource, int64_t tag = 0,
            const CallOptions& options = {}) const;

  // Forms the group of `ranks`, numbered in that order. Only they call it, and only they wait.
  // It works on a broken group too.
  Group subgroup(const std::vector<Rank>& ranks, const GroupOptions& options = {}) const;

  // A collective that forms one group for each colour, ordered by `order` and then by rank.
  // A rank without a colour joins none.
  std::optional<Group> split(std::optional<int64_t> color, int64_t order = 0,
                             const GroupOptions& options = {}) const;

  // Ends this group and forms a new one of the survivors, in their old order. All survivors call
  // it. Members that are dead, have left or are in `exclude` are left out. So are those that have
  // not called it within `options.timeout`. The new group keeps this group's timeout.
  //
  // The callers must be a majority of the living members, not counting excluded members on a
  // caller's host. Exactly half will do if that half has the lowest member and excludes the rest.
  //
  // After a failure, a member that still waits for a caller in another group gets PeerError there.
  Group shrink(const std::vector<Rank>& exclude = {}, const GroupOptions& options = {}) const;

  // Whether the job was started with ContextOptions::join, which the next three need.
  bool takes_newcomers() const;
  // How many newcomers wait at this member. It is quick, and other members may see other numbers.
  int waiting() const;
  // Ends this group and forms a new one: the members in their old order, then the newcomers that
  // wait at any of them. All members call it. If anybody dies or is late meanwhile, or the group
  // has failed, it is a shrink() instead, and pairs with the others' shrink(). The newcomers then
  // wait for the next call. After a fault in its last moments, the result has failed already.
  //
  // A group with newcomers is a new world, in which members() counts from 0 again. It belongs to
  // this group's context, and keeps this group's timeout.
  Group grow(const GroupOptions& options = {}) const;
  // For a rank that was left out: closes this group, waits as a newcomer until the job grows, and
  // returns the grown group. Throws PeerError if the job has ended.
  Group rejoin(std::optional<Seconds> timeout = std::nullopt) const;

  // Fails all pending and later calls: with CancelledError here, with PeerError on the peers.
  void abort() const;

  // Leaves the group and tells the peers. Pending collectives and sends get two seconds to finish;
  // the rest is cancelled.
  void close() const;

 private:
  friend class GroupHandle;
  explicit Group(std::shared_ptr<GroupHandle> handle);

  std::shared_ptr<GroupHandle> handle_;
};

namespace detail {

// Two collectives. Throws MismatchError, "ranks disagree on `subject`" with a list of who said
// what, unless all members give the same `opinion`. Returns every member's `attachment`.
PLAIT_API std::vector<std::string> require_agreement(const Group& group, std::string_view subject,
                                                     std::string_view opinion,
                                                     std::string_view attachment = {});

}  // namespace detail

}  // namespace plait
