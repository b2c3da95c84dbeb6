#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <cerrno>
#include <utility>

#include "base/random.h"
#include "rendezvous/rendezvous.h"

namespace plait {

// Rank 0 writes its BootstrapInfo to PLAIT_FILE, on a file system that all hosts share, and removes
// the file when this object is destroyed. The other ranks poll the file. Only the thread that
// starts the job uses this object, so it has no lock.
//
// The file holds one line: "plait ticket GENERATION INFO". Users know the BootstrapInfo as the
// ticket; see rendezvous.h for the generation.
class FileRendezvous final : public Rendezvous {
 public:
  FileRendezvous(std::string path, uint64_t generation)
      : path_(std::move(path)),
        label_("PLAIT_FILE " + quote(path_)),
        prefix_(str_format("{}{} ", kMark, generation)) {}
  ~FileRendezvous() override {
    if (written_) ::unlink(path_.c_str());
  }

  void publish(const std::string& info) override {
    load();  // Throws if the path holds some other file, which must not be replaced.
    const std::string line = prefix_ + info + '\n';
    // Written under another name and then renamed, so that readers never see half a line.
    const std::string draft = folder() + "/.plait-" + random_hex();
    const Fd file =
        Fd::checked(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600),
                    "cannot write " + label_);
    errno = ENOSPC;  // A short write sets no errno.
    written_ = ::write(file.get(), line.data(), line.size()) == std::ssize(line) &&
               ::fsync(file.get()) == 0 && ::rename(draft.c_str(), path_.c_str()) == 0;
    if (written_) return;
    const int cause = errno;
    ::unlink(draft.c_str());
    errno = cause;
    throw_system_error("cannot write " + label_);
  }

  std::optional<std::string> try_fetch(std::string& detail) override {
    detail = "it has not written " + label_;
    // Opening the folder makes NFS look again for a file that it has cached as missing.
    if (DIR* const listing = ::opendir(folder().c_str())) ::closedir(listing);
    const std::string line = load();
    if (!line.starts_with(prefix_) || !line.ends_with('\n')) return std::nullopt;
    return line.substr(prefix_.size(), line.size() - prefix_.size() - 1);
  }

  bool may_be_stale() const override { return true; }

 private:
  static constexpr std::string_view kMark = "plait ticket ";

  std::string folder() const {
    const size_t slash = path_.rfind('/');
    return slash == std::string::npos ? "." : path_.substr(0, slash + 1);
  }

  // Empty if there is no file. Throws ArgumentError if the file is not one that this class wrote.
  std::string load() const {
    const Fd file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file && (errno == ENOENT || errno == ESTALE)) return {};
    struct stat status{};
    if (!file || ::fstat(file.get(), &status) != 0) throw_system_error("cannot read " + label_);
    if (!S_ISREG(status.st_mode)) throw ArgumentError(label_ + " is not a regular file");
    std::string line(2 * BootstrapInfo::kMaxBytes, '\0');
    const ssize_t size_bytes = ::read(file.get(), line.data(), line.size());
    if (size_bytes < 0 && errno != ESTALE) throw_system_error("cannot read " + label_);
    line.resize(std::max<ssize_t>(size_bytes, 0));
    if (line.empty() || line.starts_with(kMark)) return line;
    throw ArgumentError(label_ + " holds something else than a ticket; choose another path");
  }

  const std::string path_;
  const std::string label_;  // How errors name the file.
  const std::string prefix_;
  bool written_ = false;
};

}  // namespace plait
