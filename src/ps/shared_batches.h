#pragma once

#include <list>
#include <optional>

#include "ps/job_channel.h"

// A server on a worker's host writes a pull's rows into the worker's shared memory, and reads a
// push's gradients from there. That saves the server two copies of each row. A push's memory is
// "lent" for as long as the server may still read it.

namespace plait::ps {

// Memory for the rows of one request. If `shared` is empty, the rows travel as messages.
struct BatchBuffer {
  Buffer rows;
  SharedBuffer shared = {};
};

// Allocates a worker's batch buffers, and tracks the lent ones. Callers hold the job's call lock
// (in JobCore), which guards it and the Client that owns it. Servers return memory through an
// atomic flag in that memory.
class SharedBatches {
 public:
  // Borrows both arguments, which must outlive it.
  SharedBatches(const JobChannel& channel, const BufferPool& private_buffers);

  // The memory is shared if the batch is large and the server is on this host. The server has
  // finished with it on announcing the last chunk.
  BatchBuffer for_pull(size_t server, size_t size_bytes) const;
  // Like for_pull(). But a server may keep gradients until the step is applied, so waiting for lent
  // memory could deadlock. When too much is lent, this returns private memory instead.
  BatchBuffer for_push(size_t server, size_t size_bytes);
  // Keeps the shared memory of a push from being reused until the server returns it.
  void lend(const BatchBuffer& push);
  // Frees the buffers that servers have returned, and returns the size of those still lent.
  size_t lent_bytes();

 private:
  const JobChannel& channel_;
  const BufferPool& private_buffers_;
  const BufferPool shared_buffers_;
  std::list<Buffer> lent_;
  size_t lent_bytes_ = 0;
};

// For a server: maps the lent memory of a push. It is returned to the worker when the last copy of
// the Buffer is destroyed. Gives nothing if the worker's process has ended.
std::optional<Buffer> borrow_push(const JobChannel& channel, MemberIndex worker,
                                  SharedBuffer shared, size_t size_bytes);

}  // namespace plait::ps
