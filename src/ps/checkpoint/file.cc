// The system calls behind checkpoints and exports, and the CRC-32C of their contents. Reads, writes
// and syncs block the calling thread. There is no shared state.

#include "ps/checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/text.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#endif

namespace plait::ps {
namespace {

// Table i gives the remainder of a byte that is followed by i zero bytes.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
      table[byte] = crc;
    }
  }
  return tables;
}();

uint64_t word_at(Bytes bytes, size_t offset) {
  uint64_t word = 0;
  std::memcpy(&word, bytes.data() + offset, sizeof(word));
  return word;
}

// The "slicing-by-8" algorithm, for a whole number of 8-byte words.
uint32_t add_words(uint32_t crc, Bytes words) {
  for (size_t offset = 0; offset < words.size(); offset += 8) {
    const uint64_t word = word_at(words, offset) ^ crc;
    crc = 0;
    for (size_t i = 0; i < 8; ++i) crc ^= kCrcTables[7 - i][word >> 8 * i & 255];
  }
  return crc;
}

#if defined(__x86_64__)
[[gnu::target("sse4.2")]] uint32_t add_words_in_hardware(uint32_t crc, Bytes words) {
  uint64_t wide = crc;
  for (size_t offset = 0; offset < words.size(); offset += 8) {
    wide = _mm_crc32_u64(wide, word_at(words, offset));
  }
  return wide;
}
#endif

}  // namespace

uint32_t crc32c(uint32_t crc, Bytes bytes) {
  auto add = add_words;
#if defined(__x86_64__)
  // Short inputs use the portable code on every processor, so that tests cover both versions.
  if (bytes.size() > 1024 && __builtin_cpu_supports("sse4.2")) add = add_words_in_hardware;
#endif
  crc = add(~crc, bytes.first(bytes.size() / 8 * 8));
  for (const std::byte byte : bytes.last(bytes.size() % 8)) {
    crc = crc >> 8 ^ kCrcTables[0][(crc ^ static_cast<uint32_t>(byte)) & 255];
  }
  return ~crc;
}

File::File(Path path, int flags, const char* verb) : path_(std::move(path)) {
  const int fd = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
  if (fd < 0) fail(verb);
  fd_ = Fd(fd);
}

void File::fail(const char* verb) const {
  const std::error_code code(errno, std::generic_category());
  throw Error(str_format("cannot {} {}: {}", verb, quote(path_.native()), code.message()));
}

File File::open(const Path& path) {
  File file(path, O_RDONLY | O_NONBLOCK, "read");  // Without O_NONBLOCK, opening a FIFO blocks.
  struct stat status{};
  if (::fstat(file.fd_.get(), &status) != 0) file.fail("read");
  if (!S_ISREG(status.st_mode)) {
    throw Error(str_format("cannot read {}: it is not a regular file", quote(path.native())));
  }
  return file;
}

File File::create(const Path& path) { return {path, O_WRONLY | O_CREAT | O_EXCL, "create"}; }

uint64_t File::size_bytes() const {
  struct stat status{};
  if (::fstat(fd_.get(), &status) != 0) fail("read");
  return status.st_size;
}

void File::read(uint64_t offset, std::span<std::byte> bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::pread(fd_.get(), bytes.data() + done, bytes.size() - done,
                                  static_cast<off_t>(offset + done));
    if (count == 0) throw Error(quote(path_.native()) + " is damaged: it ends too soon");
    if (count < 0 && errno != EINTR) fail("read");
    if (count > 0) done += count;
  }
}

void File::write(uint64_t offset, Bytes bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::pwrite(fd_.get(), bytes.data() + done, bytes.size() - done,
                                   static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) fail("write");
    if (count > 0) done += count;
  }
  ::sync_file_range(fd_.get(), static_cast<off_t>(offset), std::ssize(bytes),
                    SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  if (::fsync(fd_.get()) != 0) fail("write");
}

AtomicFile::AtomicFile(Path path, Path draft)
    : path_(std::move(path)), draft_(std::move(draft)), file_(File::create(draft_)) {}

AtomicFile::~AtomicFile() { ::unlink(draft_.c_str()); }

void AtomicFile::commit() const {
  file_.sync();
  const std::string what = "cannot write " + quote(path_.native());
  if (::rename(draft_.c_str(), path_.c_str()) != 0) throw_system_error(what);
  sync_folder(path_.parent_path());
}

void sync_folder(const Path& folder) {
  const std::string what = "cannot sync " + quote(folder.native());
  const Fd fd = Fd::checked(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), what);
  // Some network file systems cannot sync a folder, and report EINVAL.
  if (::fsync(fd.get()) != 0 && errno != EINVAL) throw_system_error(what);
}

Path resolve(const Path& path) {
  std::error_code code;
  Path resolved = std::filesystem::absolute(path, code);
  if (!code) resolved = std::filesystem::weakly_canonical(resolved, code);
  if (code || path.native().find('\0') != std::string::npos) {
    throw ArgumentError(str_format("cannot use the path {}: {}", quote(path.native()),
                                   code ? code.message() : "it holds a NUL"));
  }
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

}  // namespace plait::ps
