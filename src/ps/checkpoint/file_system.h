#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/wire.h"

namespace plait::ps {

using Path = std::filesystem::path;

// Everything that a save or a load asks of the machine, so that a test can supply a disk that
// fails, fills up or loses what was not synced. Calls block, and every failure is an Error that
// names the path. The real one has no state, and any thread may use it.
//
// After a crash, a file's bytes are there only if it was synced, and a change to a folder's entries
// (create, rename, remove, make_folder) only if that folder was synced.
class FileSystem {
 public:
  // An open file, for one thread. It stays readable when its name is removed or replaced.
  class Handle {
   public:
    virtual ~Handle() = default;
    virtual uint64_t size_bytes() const = 0;
    // Fills all of `bytes`, or throws.
    virtual void read(uint64_t offset, std::span<std::byte> bytes) const = 0;
    virtual void write(uint64_t offset, Bytes bytes) = 0;
    virtual void sync() = 0;
  };

  static FileSystem& real();
  virtual ~FileSystem() = default;

  // For reading. `path` must be a regular file.
  virtual std::unique_ptr<Handle> open(const Path& path) = 0;
  // For writing. `path` must not exist yet.
  virtual std::unique_ptr<Handle> create(const Path& path) = 0;
  // Whether a file or a folder has this path. It throws if it cannot tell.
  virtual bool exists(const Path& path) = 0;
  // Atomic, also if `to` exists.
  virtual void rename(const Path& from, const Path& to) = 0;
  // Removes a file, if there is one.
  virtual void remove(const Path& path) = 0;

  // The names of the folder's entries, in any order.
  virtual std::vector<std::string> list(const Path& folder) = 0;
  // Its parent must exist. Does nothing if the folder does.
  virtual void make_folder(const Path& folder) = 0;
  virtual void sync_folder(const Path& folder) = 0;

  // For the names of files. Never 0.
  virtual uint64_t random_id() = 0;
};

}  // namespace plait::ps
