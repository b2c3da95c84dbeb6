#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/trace.h"
#include "cluster/messenger.h"
#include "cluster/resolver.h"
#include "collective/call.h"
#include "collective/completion.h"
#include "collective/tuning.h"
#include "engine/claim.h"
#include "plait/engine.h"
#include "plait/pool.h"

namespace plait {

// A call that runs on the loop, and where its outcome goes.
struct Request {
  explicit Request(Call of_call) : call(std::move(of_call)) {}

  Call call;
  std::shared_ptr<Completion> completion = std::make_shared<Completion>();

  // Takes its instruction's token. If that is skipped, the call becomes a refused one.
  void begin(Done token);
};

Stream make_callback_stream(Engine& engine);

// What all groups of a rank share.
struct Services {
  Messenger& messenger;
  Resolver& resolver;
  Pool& pool;
  Engine& engine;
  Trace& trace;
  Tuning tuning = {};
  Stream callbacks = make_callback_stream(engine);
  Stream unordered = engine.make_stream("messages and keyed calls", StreamOrder::concurrent);
  // Between accept() and finish(), in no order. An exception may drop a request, but not this.
  mutable std::vector<std::shared_ptr<Completion>> unfinished = {};

  Loop& loop() const { return messenger.loop(); }

  // The memory that `call` touches. None inside an instruction, which has declared its own.
  detail::Claim claim(const Call& call) const;

  // The rest needs the loop's lock. Users' code runs outside it.

  // From here on the request is sure to end.
  void accept(const Request& request) const;
  // Adds a callback to an unfinished call, and gets all that is needed to run it.
  void then(Completion& completion, Completion::Callback callback) const;
  // Ends a request, unless it has ended or was moved from. Allocates nothing.
  void finish(Request& request, std::optional<Failure> failure) const noexcept;
  void finish(std::shared_ptr<Completion> completion,
              std::optional<Failure> failure) const noexcept;
  // For a loop that has failed, once no algorithm is running.
  void finish_all(const Failure& failure) const;
};

}  // namespace plait
