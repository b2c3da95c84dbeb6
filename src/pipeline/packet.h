#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/buffer_pool.h"
#include "base/ids.h"
#include "plait/pipeline.h"

namespace plait::pipeline {

// What one rank of a pipeline tells another during a step, which is one run of the graph. Between
// two ranks, packets arrive in order. A plain value, which one thread uses at a time.
struct Packet {
  // The numbers are part of the wire format.
  enum class Kind : uint8_t {
    count,      // The step has `number` micro-batches.
    message,    // For the edge `subject`, of micro-batch `number`.
    credit,     // `number` places have become free in the buffer of the edge `subject`.
    loop_over,  // The last micro-batch has left the loop node `subject`.
    // Each rank's last packet of a step, to every other rank, is one of these three:
    done,
    refused,      // `message.note` says what is wrong with the step.
    node_failed,  // `message.note` says what the node `subject` threw, at micro-batch `number`.
  };
  static constexpr size_t kKindCount = 7;

  Kind kind = Kind::done;
  uint32_t subject = 0;
  uint64_t step = 0;
  int64_t number = 0;
  int64_t iteration = 0;  // Of a message inside a loop.
  Message message = {};
};

// Takes packets to other members of the pipeline's group, without blocking.
class PacketSender {
 public:
  virtual ~PacketSender() = default;
  virtual void send(MemberIndex peer, Packet packet) = 0;
};

// If the message cannot go to another rank, completes the sentence "the message ..." with why.
std::optional<std::string> why_unsendable(const Message& message);

// A packet travels as a description, which includes its small arrays, followed by the elements of
// its large arrays.

// Appends the description, and returns the bytes that must follow it. They point into the packet's
// arrays and share their owners, except that strided arrays are copied.
std::vector<Buffer> encode(const Packet& packet, Writer& description, const BufferPool& buffers);

// Gives the packet new arrays, and returns the memory of the large ones for the caller to fill, in
// order. Throws Error if the description is malformed.
std::vector<Buffer> decode(Bytes description, Packet& packet, const BufferPool& buffers);

}  // namespace plait::pipeline
