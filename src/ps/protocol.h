#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "base/failure.h"
#include "base/text.h"
#include "shm/shared_buffer.h"

// The messages between workers and parameter servers, as plain values with no shared state. A
// server handles each worker's requests in order. A receive must know its size in advance, so every
// request and reply starts with a struct of fixed size, which announces what follows.
//
// A worker is "open" until it has sent `close`. A "joint operation" is one that all open workers
// must call, such as save() or barrier(). The open worker with the lowest index, the "leader",
// performs it while the others wait for its outcome.

namespace plait::ps {

enum Tag : uint8_t {
  kRequestTag,   // To a server: a Request.
  kArgumentTag,  // To a server: the request's arguments, or its RowChunks.
  kResultTag,    // From a server: the chunks of a pull, or the body of a reply.
  kReplyTag,     // From a server: a ReplyHeader.
  kStepTag,      // A ReplyHeader for a step. Replies to later requests may overtake these.
};

// `count` and `value` below are the fields of the Request.
enum class Command : uint32_t {
  pull,    // The arguments are `count` keys. Chunks of weights come back, and then the reply.
  push,    // RowChunks with `count` gradients follow. No reply.
  assign,  // RowChunks with `count` rows of weights follow.
  set_lr,  // `value` has the bits of the learning rate, a double. No reply.
  step,    // Ends the worker's training step. The reply says that the server acknowledges it.
  close,   // The worker's last request.
  // The arguments describe a joint operation. The reply comes once all open workers have sent this,
  // and its value is 1 for the leader and 0 for the others.
  begin_joint,
  // From the leader, with the outcome as a ReplyHeader. The server sends that to all open workers.
  end_joint,

  // The Store executes the rest.
  declare,       // The arguments are the table's name and its TableSpec.
  size,          // Replies with the number of rows.
  find_changed,  // Replies with a byte for each key: whether it changed since step `value`.
  evict,         // `value` is max_age and `count` is min_count. Replies with the rows removed.
  read,          // Replies with a RowChunk of `count` rows, from row number `value` on.
  list,  // Replies with the last checkpoint's id, and a Manifest of all tables, without files.
  begin_save,   // The arguments are a folder and a Manifest. Starts a CheckpointTask.
  begin_load,   // Like begin_save.
  proceed,      // CheckpointTask::proceed().
  commit,       // CheckpointTask::commit(), which ends a load.
  commit_save,  // TableSet::mark_saved(), with the checkpoint's id in `value`. It needs no task.
};

// The joint operation at whose end a server's own barrier() returns.
inline constexpr std::string_view kBarrierOperation = "barrier()";

struct Request {
  Command command;
  uint32_t create = 0;  // Whether a pull may add rows.
  uint64_t table = 0;   // The hash of the table's name.
  uint64_t count = 0;
  uint64_t value = 0;
  uint64_t argument_bytes = 0;
  // If set, the rows lie in this memory of the worker and are not sent (see shared_batches.h). An
  // empty message then announces each finished chunk of a pull.
  SharedBuffer shared = {};
};

// A reply as it travels. `body_bytes` more follow under kResultTag. A failure's text is cut to fit.
struct ReplyHeader {
  static ReplyHeader of(uint64_t value, const std::optional<Failure>& failure = std::nullopt) {
    ReplyHeader header{.value = value};
    if (!failure) return header;
    const std::string_view text = shorten(failure->text, header.failure_text.size());
    std::ranges::copy(text, header.failure_text.begin());
    header.failure_bytes = text.size();
    header.failure_kind = failure->kind;
    return header;
  }
  std::optional<Failure> failure() const {
    if (failure_bytes == 0) return std::nullopt;
    Reader::require(failure_bytes <= failure_text.size());
    return Failure{failure_kind, {failure_text.data(), failure_bytes}};
  }

  uint64_t value = 0;
  uint32_t body_bytes = 0;
  uint16_t failure_bytes = 0;
  Failure::Kind failure_kind = Failure::Kind::system;
  uint8_t unused = 0;
  std::array<char, 2032> failure_text = {};
};

// A whole reply, as a server computes it and a worker uses it.
struct Reply {
  uint64_t value = 0;
  std::vector<std::byte> body = {};
  std::optional<Failure> failure = std::nullopt;
};

}  // namespace plait::ps
