#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ps/checkpoint/file_system.h"
#include "simulator/timeline.h"

namespace plait::sim {

// Files in memory, which all simulated processes share. Calls may fail, it may fill up, and a power
// loss keeps only what FileSystem promises.
class Disk {
 public:
  explicit Disk(uint64_t seed) : random_(seed) {}

  // What is left after a power loss at this moment. Calls on that disk do not fail.
  Disk after_power_loss();
  // No call fails from now on.
  void mend() {
    failure_odds = 0;
    capacity_bytes = SIZE_MAX;
  }

  int failure_odds = 0;  // One call in so many fails; 0 is none.
  size_t capacity_bytes = SIZE_MAX;
  uint64_t failed_calls = 0;
  uint64_t refused_writes = 0;  // For lack of space.

 private:
  friend class Mount;

  struct Inode {
    bool is_folder = false;
    std::vector<std::byte> bytes = {};
    std::vector<std::byte> synced = {};
  };
  // What a name has stood for since its folder was last synced, the present last. Null is nothing.
  using History = std::vector<std::shared_ptr<Inode>>;

  std::shared_ptr<Inode> find(const std::string& path) const;
  void bind(const std::string& path, std::shared_ptr<Inode> inode);
  size_t used_bytes() const;

  Random random_;
  std::map<std::string, History> names_;
};

// One process's view of a Disk.
class Mount final : public ps::FileSystem {
 public:
  // `is_alive` is asked before each call. A dead process's calls fail, and change nothing.
  Mount(Disk& disk, std::function<bool()> is_alive) : disk_(disk), is_alive_(std::move(is_alive)) {}

  std::unique_ptr<Handle> open(const ps::Path& path) override;
  std::unique_ptr<Handle> create(const ps::Path& path) override;
  bool exists(const ps::Path& path) override;
  void rename(const ps::Path& from, const ps::Path& to) override;
  void remove(const ps::Path& path) override;
  std::vector<std::string> list(const ps::Path& folder) override;
  void make_folder(const ps::Path& folder) override;
  void sync_folder(const ps::Path& folder) override;
  uint64_t random_id() override { return (disk_.random_.next() | 0x100) >> 8 << 8 | tag; }

  // The lowest byte of each id, so that a checkpoint's id tells which save has made it.
  uint8_t tag = 0;

 private:
  class File;

  void begin_call(const char* verb, const ps::Path& path);
  void require_folder(const char* verb, const ps::Path& folder) const;

  Disk& disk_;
  const std::function<bool()> is_alive_;
};

}  // namespace plait::sim
