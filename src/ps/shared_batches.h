#pragma once

#include <list>
#include <optional>

#include "ps/net/peers.h"

// A server on a worker's host writes a pull's rows into the worker's shared memory, and reads a
// push's gradients from there. That saves the server two copies of each row. A push's memory is
// "lent" for as long as a server may still read it.

namespace plait::ps {

// Memory for the rows of one request. If `shared` is empty, the rows travel as messages.
struct BatchBuffer {
  Buffer rows;
  SharedBuffer shared = {};
};

// Allocates a worker's batch buffers, and tracks the lent ones. It belongs to the Client's thread.
// Servers return memory through atomic flags in that memory.
class SharedBatches {
 public:
  // Borrows its arguments. Batches of up to `max_private_bytes` always travel as messages.
  SharedBatches(SharedMemory& memory, const Peers& peers, const BufferPool& private_buffers,
                size_t max_private_bytes);

  // Shared memory for a pull, if it is large and a replica is on this host. The server has finished
  // with it on announcing the last part.
  std::optional<BatchBuffer> for_pull(size_t partition, size_t size_bytes) const;
  // Whether a push of `total_bytes` over all partitions should use shared memory for this one. A
  // server may keep gradients until the step is applied, so waiting for lent memory could deadlock.
  // When too much is lent, pushes use private memory instead.
  bool shares_push(size_t partition, size_t total_bytes);
  BatchBuffer for_push(size_t size_bytes, bool share) const;
  // Call it once every replica has had the push. Keeps its memory until they have returned it.
  void keep_while_lent(const Buffer& rows);
  // Never reuses the memory that is in use now, since a server may still act on a request that has
  // been sent again.
  void retire_buffers();
  // Frees the buffers that servers have returned.
  void reclaim();
  // Keeps the lent buffers until the process ends. For a worker that leaves a job which goes on:
  // freed memory loses its contents, also for a server that has mapped it.
  void abandon() noexcept;
  // The bytes of pushes that have been sent from shared memory, and not reclaimed.
  size_t lent_bytes = 0;

 private:
  BufferPool make_pool() const;
  Buffer take_shared(size_t size_bytes) const;

  SharedMemory& memory_;
  const Peers& peers_;
  const BufferPool& private_buffers_;
  const size_t max_private_bytes_;
  BufferPool shared_buffers_ = make_pool();
  std::list<Buffer> lent_;
};

// For a server: maps the memory of a push, and marks it as held by `self`, which is holder number
// `place` of the partition. It is returned when the last copy of the Buffer is destroyed. Gives
// nothing if the worker's process has ended.
std::optional<Buffer> borrow_push(SharedMemory& memory, NodeId worker, const Header& push,
                                  NodeId self, size_t place);

}  // namespace plait::ps
