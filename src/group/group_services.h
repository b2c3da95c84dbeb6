#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/coroutine.h"
#include "base/trace.h"
#include "cluster/groups/group_resolver.h"
#include "cluster/messenger.h"
#include "collective/call.h"
#include "collective/tuning.h"
#include "engine/call_accesses.h"
#include "group/completion.h"
#include "plait/engine.h"
#include "plait/pool.h"

namespace plait {

// A call that runs on the loop, and where its outcome goes.
struct Request {
  explicit Request(Call of_call) : call(std::move(of_call)) {}

  Call call;
  std::shared_ptr<Completion> completion = std::make_shared<Completion>();

  // The engine has started the call's instruction; keeps the `token` that ends it. If the engine
  // skips that instruction, because one that it depends on has failed, the call becomes a refused
  // one: it moves no data, but gives the peers an error, so that they do not wait.
  void begin(Done token);
};

// A running collective. Its result is its failure, if any.
using CollectiveRoutine = Coroutine<std::optional<Failure>>;

Stream make_callback_stream(Engine& engine);

// What all groups of one Context share, and the one place where their calls are registered and
// ended. The event loop's lock guards `unfinished`; the other fields never change.
struct GroupServices {
  Messenger& messenger;
  GroupResolver& resolver;
  Pool& pool;
  Engine& engine;
  Trace& trace;
  Tuning tuning = {};
  // The engine streams of users' callbacks, and of the instructions of sends, receives and keyed
  // calls.
  Stream callbacks = make_callback_stream(engine);
  Stream unordered = engine.make_stream("messages and keyed calls", StreamOrder::concurrent);
  // The calls between accept() and finish(), in no order. If an exception destroys a Request,
  // finish_all() still finds its Completion here.
  mutable std::vector<std::shared_ptr<Completion>> unfinished = {};
  // The context, if `engine` is not its own. Such a context does not wait for the engine when it
  // ends, so a call's instruction keeps the context alive until the instruction has started. Set
  // before the first call.
  std::weak_ptr<void> borrower = {};

  Loop& loop() const { return messenger.loop(); }

  // The memory that `call` reads and writes. Empty inside an instruction, which has declared its
  // own.
  detail::CallAccesses accesses_of(const Call& call) const;

  // For the rest, callers hold the loop's lock. Users' code runs outside it.

  // Adds the request to `unfinished`. From here on it is sure to end.
  void accept(const Request& request) const;
  // Adds a callback to an unfinished call, and allocates now all that running it will take.
  void then(Completion& completion, Completion::Callback callback) const;
  // Ends a request, with success if there is no `failure`, unless it has ended or was moved from.
  // Allocates nothing.
  void finish(Request& request, std::optional<Failure> failure) const noexcept;
  void finish(std::shared_ptr<Completion> completion,
              std::optional<Failure> failure) const noexcept;
  // Ends all unfinished calls. For a loop that has failed, once no algorithm is running.
  void finish_all(const Failure& failure) const;
};

}  // namespace plait
