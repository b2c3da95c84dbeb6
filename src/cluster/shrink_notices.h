#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cluster/channel.h"

namespace plait {

// Ends the deadlock between a rank that shrinks a group and a member of that group which still
// waits for it in another one. Runs under the loop's lock.
//
// The shrinking rank tells the members that it waits for which calls it has issued in the other
// groups that it shares with them. A member that waits for any further call fails that group.
// Groups without such a wait are left alone.
class ShrinkNotices final : private Loop::Client {
 public:
  explicit ShrinkNotices(Messenger& messenger) : messenger_(messenger) {}
  ~ShrinkNotices() override { messenger_.loop().remove(*this); }

  // This rank starts to shrink that group. Without a `cause` it sends no notices.
  void begin(GroupId shrunk, std::optional<Failure> cause);
  // Tells those ranks, unless nothing has changed since the last time.
  void tell(GroupId shrunk, std::span<const Rank> absent);
  void end(GroupId shrunk, bool formed);

  void on_notice(Rank sender, Reader& body);
  // A PeerError if one of `ranks` is in a shrink that waits for this rank. `wait` ends its text.
  std::optional<Failure> blocker(std::span<const Rank> ranks, std::string_view wait) const;

 private:
  struct Entry {
    GroupId group;
    IssuedCalls calls;

    bool operator==(const Entry&) const = default;
  };
  struct OwnShrink {
    std::optional<Failure> cause;
    std::optional<std::vector<Entry>> entries = {};  // As last told.
    std::vector<Rank> told = {};
  };
  struct Heard {
    Failure cause;
    std::map<GroupId, IssuedCalls> calls;
  };
  using Key = std::pair<GroupId, Rank>;  // The group that is being shrunk, and by whom.

  bool poll() override { return false; }
  void tick(Time now) override;
  Topics topics() const override { return heard_.empty() ? 0 : kMessageTopic; }

  void send(Rank to, GroupId shrunk, const Failure& cause, std::span<const Entry> entries);
  // Null if the notice has lapsed.
  const Channel* shrunk_group(const Key& key) const;
  Failure describe(const Key& key, std::string_view wait) const;

  Messenger& messenger_;
  std::map<GroupId, OwnShrink> own_;
  std::map<Key, Heard> heard_;
};

}  // namespace plait
