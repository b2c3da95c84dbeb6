#include "simulator/tables_disk.h"

#include <algorithm>

#include "base/text.h"
#include "plait/error.h"

namespace plait::sim {
namespace {

[[noreturn]] void fail_to(const char* verb, const ps::Path& path, const char* why) {
  throw Error(str_format("cannot {} {}: {}", verb, quote(path.native()), why));
}

std::string_view folder_of(std::string_view path) {
  return path.substr(0, std::max<size_t>(path.rfind('/'), 1));
}

}  // namespace

std::shared_ptr<Disk::Inode> Disk::find(const std::string& path) const {
  if (path == "/") return std::make_shared<Inode>(Inode{.is_folder = true});
  const auto found = names_.find(path);
  return found == names_.end() ? nullptr : found->second.back();
}

void Disk::bind(const std::string& path, std::shared_ptr<Inode> inode) {
  names_.try_emplace(path, 1).first->second.push_back(std::move(inode));
}

size_t Disk::used_bytes() const {
  size_t sum = 0;
  for (const auto& [path, history] : names_) {
    if (history.back()) sum += history.back()->bytes.size();
  }
  return sum;
}

// Each name falls back by itself. A folder sorts before its entries.
Disk Disk::after_power_loss() {
  Disk left(random_.next());
  for (const auto& [path, history] : names_) {
    const std::shared_ptr<Inode>& inode = history[random_.below(history.size())];
    if (!inode || !left.find(std::string(folder_of(path)))) continue;
    const std::vector<std::byte>& bytes = random_.one_in(4) ? inode->bytes : inode->synced;
    left.names_[path] = {std::make_shared<Inode>(Inode{inode->is_folder, bytes, bytes})};
  }
  return left;
}

class Mount::File final : public Handle {
 public:
  File(Mount& mount, ps::Path path, std::shared_ptr<Disk::Inode> inode)
      : mount_(mount), path_(std::move(path)), inode_(std::move(inode)) {}

  uint64_t size_bytes() const override { return inode_->bytes.size(); }

  void read(uint64_t offset, std::span<std::byte> bytes) const override {
    mount_.begin_call("read", path_);
    if (offset + bytes.size() > size_bytes()) fail_to("read", path_, "it ends too soon");
    std::copy_n(inode_->bytes.data() + offset, bytes.size(), bytes.data());
  }

  // A full disk takes the part that fits.
  void write(uint64_t offset, Bytes bytes) override {
    mount_.begin_call("write", path_);
    Disk& disk = mount_.disk_;
    const size_t room = disk.capacity_bytes - std::min(disk.capacity_bytes, disk.used_bytes());
    const size_t count = std::min(bytes.size(), room);
    inode_->bytes.resize(std::max(size_bytes(), offset + count));
    std::copy_n(bytes.data(), count, inode_->bytes.data() + offset);
    if (count == bytes.size()) return;
    ++disk.refused_writes;
    fail_to("write", path_, "simulated lack of space");
  }

  void sync() override {
    mount_.begin_call("write", path_);
    inode_->synced = inode_->bytes;
  }

 private:
  Mount& mount_;
  const ps::Path path_;
  const std::shared_ptr<Disk::Inode> inode_;
};

void Mount::begin_call(const char* verb, const ps::Path& path) {
  if (!is_alive_()) fail_to(verb, path, "the process has ended");
  if (disk_.failure_odds == 0 || !disk_.random_.one_in(disk_.failure_odds)) return;
  ++disk_.failed_calls;
  fail_to(verb, path, "simulated I/O error");
}

void Mount::require_folder(const char* verb, const ps::Path& folder) const {
  const std::shared_ptr<Disk::Inode> inode = disk_.find(folder);
  if (!inode || !inode->is_folder) fail_to(verb, folder, "no such folder");
}

std::unique_ptr<Mount::Handle> Mount::open(const ps::Path& path) {
  begin_call("read", path);
  const std::shared_ptr<Disk::Inode> inode = disk_.find(path);
  if (!inode || inode->is_folder) fail_to("read", path, "no such file");
  return std::make_unique<File>(*this, path, inode);
}

std::unique_ptr<Mount::Handle> Mount::create(const ps::Path& path) {
  begin_call("create", path);
  require_folder("create a file in", path.parent_path());
  if (disk_.find(path)) fail_to("create", path, "it exists");
  disk_.bind(path, std::make_shared<Disk::Inode>());
  return std::make_unique<File>(*this, path, disk_.find(path));
}

bool Mount::exists(const ps::Path& path) {
  begin_call("read", path);
  return disk_.find(path) != nullptr;
}

// As on a network file system, it may report a failure and yet have happened.
void Mount::rename(const ps::Path& from, const ps::Path& to) {
  begin_call("write", to);
  if (!disk_.find(from)) fail_to("rename", from, "no such file");
  disk_.bind(to, disk_.find(from));
  disk_.bind(from, nullptr);
  begin_call("write", to);
}

void Mount::remove(const ps::Path& path) {
  begin_call("remove", path);
  if (disk_.find(path)) disk_.bind(path, nullptr);
}

std::vector<std::string> Mount::list(const ps::Path& folder) {
  begin_call("list", folder);
  require_folder("list", folder);
  std::vector<std::string> names;
  for (const auto& [path, history] : disk_.names_) {
    if (history.back() && folder_of(path) == folder.native()) {
      names.push_back(path.substr(path.rfind('/') + 1));
    }
  }
  disk_.random_.shuffle(names);
  return names;
}

void Mount::make_folder(const ps::Path& folder) {
  begin_call("make the folder", folder);
  require_folder("make a folder in", folder.parent_path());
  if (disk_.find(folder)) return;
  disk_.bind(folder, std::make_shared<Disk::Inode>(Disk::Inode{.is_folder = true}));
}

void Mount::sync_folder(const ps::Path& folder) {
  begin_call("sync", folder);
  require_folder("sync", folder);
  for (auto& [path, history] : disk_.names_) {
    if (folder_of(path) == folder.native()) history.erase(history.begin(), history.end() - 1);
  }
  std::erase_if(disk_.names_, [](auto& name) { return name.second == Disk::History(1); });
}

}  // namespace plait::sim
