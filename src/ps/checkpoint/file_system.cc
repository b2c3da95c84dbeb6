// The system calls behind checkpoints and exports. They block the calling thread. There is no
// shared state.

#include "ps/checkpoint/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/fd.h"
#include "base/random.h"
#include "base/text.h"

namespace plait::ps {
namespace {

[[noreturn]] void fail_to(const char* verb, const Path& path, int error = errno) {
  const std::error_code code(error, std::generic_category());
  throw Error(str_format("cannot {} {}: {}", verb, quote(path.native()), code.message()));
}

class RealFile final : public FileSystem::Handle {
 public:
  RealFile(Path path, int flags, const char* verb) : path_(std::move(path)) {
    const int fd = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
    if (fd < 0) fail_to(verb, path_);
    fd_ = Fd(fd);
    if (!S_ISREG(status().st_mode)) {
      throw Error(
          str_format("cannot {} {}: it is not a regular file", verb, quote(path_.native())));
    }
  }

  uint64_t size_bytes() const override { return status().st_size; }

  void read(uint64_t offset, std::span<std::byte> bytes) const override {
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = ::pread(fd_.get(), bytes.data() + done, bytes.size() - done,
                                    static_cast<off_t>(offset + done));
      if (count == 0) throw Error(quote(path_.native()) + " is damaged: it ends too soon");
      if (count < 0 && errno != EINTR) fail_to("read", path_);
      if (count > 0) done += count;
    }
  }

  // Starts the write-back too, so that sync() has little left to do.
  void write(uint64_t offset, Bytes bytes) override {
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = ::pwrite(fd_.get(), bytes.data() + done, bytes.size() - done,
                                     static_cast<off_t>(offset + done));
      if (count < 0 && errno != EINTR) fail_to("write", path_);
      if (count > 0) done += count;
    }
    ::sync_file_range(fd_.get(), static_cast<off_t>(offset), std::ssize(bytes),
                      SYNC_FILE_RANGE_WRITE);
  }

  void sync() override {
    if (::fsync(fd_.get()) != 0) fail_to("write", path_);
  }

 private:
  struct stat status() const {
    struct stat result{};
    if (::fstat(fd_.get(), &result) != 0) fail_to("read", path_);
    return result;
  }

  Path path_;
  Fd fd_;
};

class RealFileSystem final : public FileSystem {
 public:
  std::unique_ptr<Handle> open(const Path& path) override {
    // Without O_NONBLOCK, opening a FIFO blocks.
    return std::make_unique<RealFile>(path, O_RDONLY | O_NONBLOCK, "read");
  }

  std::unique_ptr<Handle> create(const Path& path) override {
    return std::make_unique<RealFile>(path, O_WRONLY | O_CREAT | O_EXCL, "create");
  }

  bool exists(const Path& path) override {
    if (::access(path.c_str(), F_OK) == 0) return true;
    if (errno != ENOENT && errno != ENOTDIR) fail_to("read", path);
    return false;
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_to("write", to);
  }

  void remove(const Path& path) override {
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_to("remove", path);
  }

  std::vector<std::string> list(const Path& folder) override {
    std::vector<std::string> names;
    std::error_code code;
    for (std::filesystem::directory_iterator entry(folder, code), end; !code && entry != end;
         entry.increment(code)) {
      names.push_back(entry->path().filename());
    }
    if (code) fail_to("list", folder, code.value());
    return names;
  }

  void make_folder(const Path& folder) override {
    std::error_code code;
    std::filesystem::create_directory(folder, code);
    if (code) fail_to("make the folder", folder, code.value());
  }

  void sync_folder(const Path& folder) override {
    const int opened = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (opened < 0 && errno == EACCES) return;  // A parent that this user may only pass through.
    if (opened < 0) fail_to("sync", folder);
    const Fd fd(opened);
    // Some network and read-only file systems cannot sync a folder.
    if (::fsync(fd.get()) != 0 && errno != EINVAL && errno != EROFS) fail_to("sync", folder);
  }

  uint64_t random_id() override { return random_value<uint64_t>() | 1; }
};

}  // namespace

FileSystem& FileSystem::real() {
  // Never destroyed, since a server's thread may still save while the process exits.
  static auto* const files = new RealFileSystem;
  return *files;
}

}  // namespace plait::ps
