#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/fd.h"
#include "base/wire.h"

namespace plait::ps {

using Path = std::filesystem::path;

// CRC-32C of what came before, whose checksum is `crc`, and `bytes`.
uint32_t crc32c(uint32_t crc, Bytes bytes);

// Every failure is an Error that names the file.
class File {
 public:
  // It must be a regular file.
  static File open(const Path& path);
  // It must not exist.
  static File create(const Path& path);

  uint64_t size_bytes() const;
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

// A file that takes the place of `path` as a whole, or not at all.
class Replacement {
 public:
  Replacement(Path path, Path draft);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  const File& file() const { return file_; }
  // After it returns the file is on disk. If it throws, `path` is either file.
  void commit() const;

 private:
  Path path_;
  Path draft_;
  File file_;
};

void sync_folder(const Path& folder);
// Absolute, so that it means the same on ranks with other working folders. Throws ArgumentError.
Path resolve(const Path& path);
// Never 0.
uint64_t random_id();

}  // namespace plait::ps
