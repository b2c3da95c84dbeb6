// Appends a rank's timeline to the trace file that the job shares, a JSON array in Chrome's trace
// format. Each append overwrites the closing bracket, and holds an flock() on the file meanwhile.

#include "runtime/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "base/scope_exit.h"
#include "base/text.h"

namespace plait {
namespace {

using WallClock = std::chrono::system_clock;

constexpr std::string_view kEnding = "\n]\n";

// When this process first opened a trace. No rank of its job can have closed before that, so a file
// that was last written earlier belongs to another job.
WallClock::time_point job_start() {
  // The margin allows for files' timestamps, which come from a coarser clock.
  static const WallClock::time_point start = WallClock::now() - std::chrono::milliseconds(20);
  return start;
}

WallClock::time_point modified(const struct stat& status) {
  return WallClock::time_point(std::chrono::seconds(status.st_mtim.tv_sec) +
                               std::chrono::nanoseconds(status.st_mtim.tv_nsec));
}

bool write_at(const Fd& file, std::string_view text, off_t offset) {
  while (!text.empty()) {
    const ssize_t written = ::pwrite(file.get(), text.data(), text.size(), offset);
    if (written < 0 && errno != EINTR) return false;
    text.remove_prefix(std::max<ssize_t>(written, 0));
    offset += std::max<ssize_t>(written, 0);
  }
  return true;
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

TraceFile::TraceFile(std::string path)
    : path_(std::move(path)), file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
  if (!file_) {
    throw ArgumentError(
        str_format("PLAIT_TRACE is {}, which cannot be written: {}", quote(path_), last_error()));
  }
  job_start();
}

// Viewers need the number of a track (a row of the timeline) to be unique in the whole file, to
// which many processes add. So the numbers are derived from the file offset of the tracks' names.
// The spans take long to format, so they are formatted without the lock and appended in a second
// step.
void TraceFile::add(const Trace::Layout& layout, Rank rank, std::string_view process_name) {
  constexpr uint64_t kLeastBytesPerName = 64;
  uint64_t first_track = 0;
  const bool named = append([&](uint64_t offset) {
    first_track = 1 + offset / kLeastBytesPerName;
    return layout.names_json(rank, process_name, first_track);
  });
  std::string spans = layout.spans_json(rank, first_track);
  if (named && !spans.empty()) append([&](uint64_t /*offset*/) { return std::move(spans); });
}

bool TraceFile::append(const std::function<std::string(uint64_t)>& events) {
  ::flock(file_.get(), LOCK_EX);
  const ScopeExit unlock([this] { ::flock(file_.get(), LOCK_UN); });
  struct stat status{};
  ::fstat(file_.get(), &status);
  const bool continues =
      status.st_size > std::ssize(kEnding) && (has_written_ || modified(status) >= job_start());
  const off_t offset = continues ? status.st_size - std::ssize(kEnding) : 0;
  std::string text = events(offset);
  text.resize(text.size() - std::string_view(",\n").size());
  text = (continues ? ",\n" : "[\n") + text + std::string(kEnding);
  has_written_ = write_at(file_, text, offset);
  if (!has_written_) {
    warn(str_format("cannot write the trace to {}: {}", quote(path_), last_error()));
    text = continues ? kEnding : "";
    write_at(file_, text, offset);
  }
  // Fails for a device or a pipe, which has nothing to cut.
  [[maybe_unused]] const int cut = ::ftruncate(file_.get(), offset + std::ssize(text));
  return has_written_;
}

}  // namespace plait
