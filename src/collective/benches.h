#pragma once

#include <array>
#include <memory>
#include <optional>

#include "collective/hosts/hierarchy.h"
#include "collective/services.h"

namespace plait {

// What a group's two lanes run their collectives on: a board each, shared with the members of this
// host, and a hierarchy each if there are other hosts. Needs the loop's lock.
class Benches {
 public:
  Benches(const Services& services, Channel& channel);

  bool span_hosts() const { return hosts_.count() > 1; }

  // Makes the boards, or looks for them. Returns whether they are open now.
  bool open();
  // The rank of the world that makes them.
  Rank creator() const { return channel_.members()[creator_]; }
  // Follow open().
  Workbench& ordered() { return *benches_[0]; }
  Workbench& keyed() { return *benches_[1]; }
  const Workbench& ordered() const { return *benches_[0]; }
  const Workbench& keyed() const { return *benches_[1]; }

  void on_message(Rank member, MessageKind kind, Reader& body);
  void tick();

  // The group has closed, so boards that have yet to arrive are not wanted.
  void decline();
  // Gives back boards and staging. Needs no lock once no call can run.
  void release();

 private:
  const Services& services_;
  Channel& channel_;
  const HostMap hosts_;
  const Rank creator_;  // The member that makes this host's boards.
  std::unique_ptr<Window> window_;
  // By Lane.
  std::array<std::optional<Workbench>, 2> benches_;
  std::array<std::optional<Hierarchy>, 2> hierarchies_;
};

}  // namespace plait
