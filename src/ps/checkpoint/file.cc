// Replaces a file atomically, and resolves a user's path. There is no shared state.

#include "ps/checkpoint/file.h"

#include "base/text.h"

namespace plait::ps {

AtomicFile::AtomicFile(Path path, Path draft, FileSystem& files)
    : files_(files),
      path_(std::move(path)),
      draft_(std::move(draft)),
      file_(File::create(files, draft_)) {}

AtomicFile::~AtomicFile() {
  try {
    files_.remove(draft_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a draft does no harm.
  }
}

void AtomicFile::commit() const {
  file_.sync();
  files_.rename(draft_, path_);
  files_.sync_folder(path_.parent_path());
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
