#pragma once

#include <functional>

namespace plait {

// Saves something when the process gets SIGTERM, before the signal has the effect that the program
// has chosen: the default, or a call of its handler. An ignored SIGTERM stays ignored. While no
// hook exists, Plait has no signal handler and no thread for this.
//
// The work runs on a thread of its own ("plait-sigterm"), so it does not depend on what the
// program's threads are stuck in. It gets ten seconds. Any thread may make or end a hook, except in
// a forked child of the process that made it.
class SigtermHook {
 public:
  // The second step. The interrupted thread stands still meanwhile, so it must take no lock that a
  // thread of the program may hold.
  using Save = std::function<void()>;
  // The first step, which may take such locks and should be short.
  using Capture = std::function<Save()>;

  // Throws Error if the system refuses a thread or a timer.
  explicit SigtermHook(Capture capture);
  SigtermHook(const SigtermHook&) = delete;
  SigtermHook& operator=(const SigtermHook&) = delete;
  ~SigtermHook();

  // Runs `last` in place of any later capture. A SIGTERM that comes meanwhile waits for it.
  void finish(const std::function<void()>& last);

 private:
  class Watcher;

  Watcher& watcher_;
  Capture capture_;  // Guarded by the watcher's lock. Null once finished.
};

}  // namespace plait
