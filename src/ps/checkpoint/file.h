#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/wire.h"
#include "ps/checkpoint/file_system.h"

// Blocking file access for checkpoints and exports. There is no shared state, and each object is
// used by one thread.

namespace plait::ps {

// An open file of a FileSystem, which describes these calls.
class File {
 public:
  static File open(FileSystem& files, const Path& path) { return File(files.open(path)); }
  static File open(const Path& path) { return open(FileSystem::real(), path); }
  static File create(FileSystem& files, const Path& path) { return File(files.create(path)); }

  uint64_t size_bytes() const { return handle_->size_bytes(); }
  void read(uint64_t offset, std::span<std::byte> bytes) const { handle_->read(offset, bytes); }
  void write(uint64_t offset, Bytes bytes) const { handle_->write(offset, bytes); }
  void sync() const { handle_->sync(); }

 private:
  explicit File(std::unique_ptr<FileSystem::Handle> handle) : handle_(std::move(handle)) {}

  std::unique_ptr<FileSystem::Handle> handle_;
};

// Replaces `path` atomically: the file is written as `draft`, and commit() renames it. Without a
// commit the draft is removed.
class AtomicFile {
 public:
  AtomicFile(Path path, Path draft, FileSystem& files = FileSystem::real());
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  const File& file() const { return file_; }
  // When this returns, the file is on disk. If it throws, `path` is the whole old or the whole new
  // file.
  void commit() const;

 private:
  FileSystem& files_;
  Path path_;
  Path draft_;
  File file_;
};

// Makes a path absolute and resolves its links, so that it means the same on ranks with other
// working folders. Throws ArgumentError.
Path resolve(const Path& path);
// For the name of an export's draft.
inline uint64_t random_id() { return FileSystem::real().random_id(); }

}  // namespace plait::ps
