// The routes on which the ticket is left somewhere: in a file, or in torchrun's store.

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "runtime/routes/route.h"
#include "runtime/ticket.h"

namespace plait {
namespace {

// The file holds one line: "plait ticket ROUND TICKET".
class FileRoute final : public Route {
 public:
  FileRoute(Vigil& vigil, std::string path, uint64_t round)
      : vigil_(vigil),
        path_(std::move(path)),
        title_("PLAIT_FILE " + quote(path_)),
        prefix_(concat(kMark, round, ' ')) {}
  ~FileRoute() override {
    if (written_) ::unlink(path_.c_str());
  }

  void offer(const std::string& ticket) override {
    load();  // Refuses to replace anything but a ticket.
    const std::string line = prefix_ + ticket + '\n';
    const std::string draft = folder() + "/.plait-" + random_hex();
    const Fd file =
        Fd::checked(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600),
                    "cannot write " + title_);
    errno = ENOSPC;  // For a short write.
    written_ = ::write(file.get(), line.data(), line.size()) == std::ssize(line) &&
               ::fsync(file.get()) == 0 && ::rename(draft.c_str(), path_.c_str()) == 0;
    if (written_) return;
    const int cause = errno;
    ::unlink(draft.c_str());
    errno = cause;
    throw_system_error("cannot write " + title_);
  }

  std::string fetch() override {
    for (;; vigil_.pause("it has not written " + title_)) {
      // This makes NFS look again for a file that it remembers as missing.
      if (DIR* const listing = ::opendir(folder().c_str())) ::closedir(listing);
      const std::string line = load();
      if (line.starts_with(prefix_) && line.ends_with('\n')) {
        return line.substr(prefix_.size(), line.size() - prefix_.size() - 1);
      }
    }
  }

  bool keeps_old_tickets() const override { return true; }

 private:
  static constexpr std::string_view kMark = "plait ticket ";

  std::string folder() const {
    const size_t slash = path_.rfind('/');
    return slash == std::string::npos ? "." : path_.substr(0, slash + 1);
  }

  // Empty if there is no file.
  std::string load() const {
    const Fd file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file && (errno == ENOENT || errno == ESTALE)) return {};
    struct stat status{};
    if (!file || ::fstat(file.get(), &status) != 0) throw_system_error("cannot read " + title_);
    if (!S_ISREG(status.st_mode)) throw ArgumentError(title_ + " is not a regular file");
    std::string line(2 * Ticket::kMaxBytes, '\0');
    const ssize_t size_bytes = ::read(file.get(), line.data(), line.size());
    if (size_bytes < 0 && errno != ESTALE) throw_system_error("cannot read " + title_);
    line.resize(std::max<ssize_t>(size_bytes, 0));
    if (line.empty() || line.starts_with(kMark)) return line;
    throw ArgumentError(title_ + " holds something else than a ticket; choose another path");
  }

  Vigil& vigil_;
  const std::string path_;
  const std::string title_;
  const std::string prefix_;
  bool written_ = false;
};

// Speaks the few requests of torch.distributed.TCPStore that it needs. Each is a byte and its
// arguments; a text is its length in 8 bytes and its bytes.
class StoreRoute final : public Route {
 public:
  StoreRoute(Vigil& vigil, HostPort store, std::string key)
      : vigil_(vigil),
        store_(std::move(store)),
        key_(std::move(key)),
        title_(concat("torchrun's store at ", store_.host, ':', store_.port)) {}

  void offer(const std::string& ticket) override {
    ask(kSet + text(key_) + text(ticket));
    if (!has_key()) throw Error("cannot start the job: " + title_ + " did not keep the ticket");
  }

  std::string fetch() override {
    while (!has_key()) vigil_.pause("it has not written to " + title_);
    ask(kGet + text(key_));
    const std::string length = vigil_.read(socket_.get(), sizeof(uint64_t), title_);
    const auto size_bytes = Reader(std::as_bytes(std::span(length))).get<uint64_t>();
    if (size_bytes > Ticket::kMaxBytes) {
      throw Error("cannot start the job: " + title_ + " holds no ticket under " + quote(key_));
    }
    return vigil_.read(socket_.get(), size_bytes, title_);
  }

  bool keeps_old_tickets() const override { return true; }

 private:
  static constexpr char kValidate = 0;
  static constexpr char kSet = 1;
  static constexpr char kGet = 3;
  static constexpr char kCheck = 5;
  static constexpr char kReady = 0;
  static constexpr uint32_t kValidationMagic = 0x3C85F7CE;

  template <Plain T>
  static std::string raw(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof(value)};
  }
  static std::string text(const std::string& text) { return raw<uint64_t>(text.size()) + text; }

  bool has_key() {
    ask(kCheck + raw<uint64_t>(1) + text(key_));
    return vigil_.read(socket_.get(), 1, title_)[0] == kReady;
  }

  void ask(const std::string& request) {
    if (!socket_) {
      socket_ = vigil_.connect(store_, title_);
      vigil_.write(socket_.get(), kValidate + raw(kValidationMagic), title_);
    }
    vigil_.write(socket_.get(), request, title_);
  }

  Vigil& vigil_;
  const HostPort store_;
  const std::string key_;
  const std::string title_;
  Fd socket_;
};

}  // namespace

std::unique_ptr<Route> file_route(Vigil& vigil, const std::string& path, uint64_t round) {
  return std::make_unique<FileRoute>(vigil, path, round);
}

std::unique_ptr<Route> store_route(Vigil& vigil, const HostPort& store, const std::string& key) {
  return std::make_unique<StoreRoute>(vigil, store, key);
}

}  // namespace plait
