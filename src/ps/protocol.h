#pragma once

#include <optional>
#include <vector>

#include "base/buffer_pool.h"
#include "base/failure.h"
#include "base/ids.h"
#include "shm/shared_buffer.h"

// The messages of a parameter-server job, as plain values with no shared state.
//
// The keys are cut into one "partition" for each server. A partition's replicas form a "chain". A
// worker sends its requests to the first replica, the "head", which gives all workers' requests one
// order, the "log". Each replica executes the log and passes it on, and the last complete one, the
// "tail", replies. So whatever has a reply is on every replica. When a server is lost, workers send
// again what has no reply yet, and the replicas know a repeat by its id.
//
// A worker is "open" until it has sent `close` or has been left out. A "joint operation" is one
// that all open workers must call, such as save() or barrier(). Partition 0 picks the open worker
// with the lowest index, the "leader", which performs it while the others wait for its outcome.

namespace plait::ps {

// A process of the job. The first ones count from 0, and a replacement gets a new number.
using NodeId = Id<struct NodeKind>;
inline constexpr NodeId kNoNode = -1;

// A node may have both roles. Each role has its own inbox.
enum class Role : uint8_t { worker, server };

// `table`, `count` and `value` below are the fields of the Request.
enum class Command : uint32_t {
  // These have no reply.
  push,     // The body has `count` Parts, and then a RowChunk for each.
  set_lr,   // `value` has the bits of the learning rate, a double.
  scale,    // Multiplies the worker's waiting gradients. `value` has the bits of a double.
  discard,  // Drops them: those of `table`, or of all tables if `count` is 1.
  // Worker `value` is left out. From the head, with id 0 and the Failure as its body, or from the
  // leader of a joint operation.
  leave,

  // The body has `count` Parts, and then their keys. `rows` messages come back, and then the reply.
  pull,
  assign,   // Like push, with weights.
  step,     // Ends the worker's training step. The reply acknowledges it.
  close,    // The worker's last request.
  flush,    // Does nothing. The reply's value is the number of complete replicas.
  workers,  // Replies with a list of the open workers.
  // The body lists tables. Replies with a double for each: the squared norm of its next update.
  measure,
  // Like pull. Replies with a byte for each key: whether it changed since step `value`.
  find_changed,
  // To partition 0; the body describes a joint operation. Once all open workers have sent this, the
  // leader's reply has `leads`, the operation's number and a list of the workers that are left out.
  // The others get `started`, and the outcome as their reply.
  begin_joint,
  // From the leader to each partition, the last being 0. The body is the outcome, as a Reply.
  // `value` is 1 for a barrier.
  end_joint,

  // The Store executes the rest.
  declare,  // The arguments are the table's name and its TableSpec.
  size,     // Replies with the number of rows.
  evict,    // `value` is max_age and `count` is min_count. Replies with the rows removed.
  read,     // Replies with a RowChunk of `count` rows, from row number `value` on.
  list,     // Replies with the last checkpoint's id, and a Manifest of all tables, without files.
  begin_save,   // The arguments are a folder and a Manifest. Starts a CheckpointTask.
  begin_load,   // Like begin_save.
  proceed,      // CheckpointTask::proceed().
  commit,       // CheckpointTask::commit(), which ends a load.
  commit_save,  // TableSet::mark_saved(), with the checkpoint's id in `value`. It needs no task.
};

constexpr bool has_reply(Command command) { return command >= Command::pull; }

// The joint operation at whose end a server's own barrier() returns.
inline constexpr std::string_view kBarrierOperation = "barrier()";

struct Request {
  Command command = Command::flush;
  // For a push outside sync mode: its gradients wait for the worker's step.
  uint32_t held = 0;
  uint64_t table = 0;  // The hash of the table's name.
  uint64_t count = 0;
  uint64_t value = 0;
};

struct Reply {
  static Reply read(Reader& reader) {
    Reply reply{reader.get<uint64_t>(), reader.get_list<std::byte>()};
    if (reader.get<uint8_t>() != 0) reply.failure = Failure::read(reader);
    reply.leads = reader.get<uint8_t>() != 0;
    return reply;
  }
  void write(Writer& writer) const {
    writer.put(value).put_list(body).put<uint8_t>(failure ? 1 : 0);
    if (failure) failure->write(writer);
    writer.put<uint8_t>(leads ? 1 : 0);
  }

  uint64_t value = 0;
  std::vector<std::byte> body = {};
  std::optional<Failure> failure = std::nullopt;
  bool leads = false;  // See Command::begin_joint.
};

enum class MessageType : uint8_t {
  // From a worker to a server.
  request,
  goodbye,  // All its requests have their replies, and no more will come.
  ping,
  // From a server to a worker.
  reply,  // The body is a Reply, or empty for one that has only `request.value`.
  // The weights of `request.count` Parts of a pull, from Part `request.value` on.
  rows,
  last_rows,  // The same, standing for a plain reply too.
  started,    // Another worker leads the joint operation.
  pong,       // `request.value` is 1 if all of the server's replicas are complete.
  // From a replica to the next.
  entry,         // A request of the log.
  failed_entry,  // One that has failed on an earlier replica. The body is its Reply.
  begin_fill,    // The body is a snapshot of all but the rows. Entries follow from here on.
  records,       // Rows of a table as they lie in memory; see fill.h.
  end_fill,      // Another snapshot. The receiver is now complete, and the tail.
  // From a replica to the one before, whenever that is a new one. `index` is its latest entry, and
  // `request.value` is 1 if it is complete.
  follow,
  // From any node. The body is a Loss.
  lost,
};

struct Header {
  MessageType type = MessageType::request;
  Role to = Role::server;
  uint16_t copies = 0;  // The replicas that have had this entry before.
  uint32_t partition = 0;
  uint32_t worker = 0;
  uint32_t attempt = 0;  // How often the worker has sent its requests to this partition again.
  uint64_t id = 0;       // Counts the worker's requests to this partition, from 1.
  uint64_t covered = 0;  // The highest id that has a reply. All up to it are on every replica.
  uint64_t oldest = 0;   // The lowest id whose reply the worker still needs.
  uint64_t joint = 0;    // The number of the joint operation that the worker leads, or 0.
  uint64_t index = 0;    // Counts the log's entries, from 1.
  Request request = {};
  // The worker's memory for a pull's rows, or with a push's body; see shared_batches.h.
  SharedBuffer shared = {};
  uint64_t shared_bytes = 0;
  uint64_t body_bytes = 0;
};

struct Message {
  NodeId from;
  Header header;
  Buffer body = {};
  uint32_t generation = 0;  // Of the Link that has carried it.
};

// A node has ended, or counts as having ended.
struct Loss {
  static Loss read(Reader& reader) {
    return {reader.get<NodeId>(), reader.get<uint8_t>() != 0, reader.get<uint8_t>() != 0,
            Failure::read(reader)};
  }
  void write(Writer& writer) const {
    cause.write(writer.put(node).put<uint8_t>(proven ? 1 : 0).put<uint8_t>(intended ? 1 : 0));
  }

  NodeId node;
  bool proven = false;    // Otherwise it is unreachable or silent, and may still run.
  bool intended = false;  // It has left on purpose.
  Failure cause = {};     // "rank 3 (host b, pid 912) died".
};

}  // namespace plait::ps
