#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "base/fd.h"
#include "base/random.h"
#include "base/wire.h"

// Blocking file access for checkpoints and exports. There is no shared state, and each object is
// used by one thread.

namespace plait::ps {

using Path = std::filesystem::path;

// Extends the CRC-32C `crc` of earlier data by `bytes`. Start with 0.
uint32_t crc32c(uint32_t crc, Bytes bytes);

// An open file, read and written at explicit offsets. Every failure is an Error that names the
// file.
class File {
 public:
  // For reading. `path` must be a regular file.
  static File open(const Path& path);
  // For writing. `path` must not exist yet.
  static File create(const Path& path);

  uint64_t size_bytes() const;
  // Fills all of `bytes`, or throws.
  void read(uint64_t offset, std::span<std::byte> bytes) const;
  // Starts the write-back too, so that sync() has little left to do.
  void write(uint64_t offset, Bytes bytes) const;
  void sync() const;

 private:
  File(Path path, int flags, const char* verb);
  [[noreturn]] void fail(const char* verb) const;

  Path path_;
  Fd fd_;
};

// Replaces `path` atomically: the file is written as `draft`, and commit() renames it. Without a
// commit the draft is removed.
class AtomicFile {
 public:
  AtomicFile(Path path, Path draft);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  const File& file() const { return file_; }
  // When this returns, the file is on disk. If it throws, `path` is the whole old or the whole new
  // file.
  void commit() const;

 private:
  Path path_;
  Path draft_;
  File file_;
};

// Makes the folder's entries durable.
void sync_folder(const Path& folder);
// Makes a path absolute and resolves its links, so that it means the same on ranks with other
// working folders. Throws ArgumentError.
Path resolve(const Path& path);
// For the names of files. Never 0.
inline uint64_t random_id() { return random_value<uint64_t>() | 1; }

}  // namespace plait::ps
