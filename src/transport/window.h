#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/wait.h"
#include "shm/shared_buffer.h"

namespace plait {

// The interface to a region of memory that some processes of one host share, and to those
// processes' own buffers. The region stays valid when the other processes end. Any number of
// threads may use a Window at once, without a lock.
//
// `other` is an index into the list of the other processes that share the window.
class Window {
 public:
  virtual ~Window() = default;

  virtual std::byte* data() = 0;

  // As EventCount::notify(), for each of the other processes: wakes the threads that sleep on
  // `topics` (kinds of events; see base/doorbell.h).
  virtual void notify_others(Topics topics) = 0;

  // Describes a buffer of this process so that the others can map() it. Empty if the buffer is not
  // in shared memory.
  virtual SharedBuffer locate(const void* data, size_t size_bytes) = 0;

  // Maps a buffer that another process has described with locate(). It stays mapped while the
  // result is held. Throws Error if it cannot be mapped.
  virtual std::shared_ptr<std::byte> map(size_t other, const SharedBuffer& buffer) = 0;

  // Copies from any memory of another process. False if the system does not allow that, or the
  // process has ended.
  virtual bool read(size_t other, uint64_t address, std::span<std::byte> to) = 0;

  // For a buffer that locate() has described: replaces the pages that lie wholly inside it by
  // private ones, so that no peer can write to them any more. Their contents are lost.
  virtual void revoke(void* data, size_t size_bytes) = 0;

  // The size of a page for revoke().
  virtual size_t page_bytes() const = 0;
};

}  // namespace plait
