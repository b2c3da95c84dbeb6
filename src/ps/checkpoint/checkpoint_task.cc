// Writes and reads one server's row files of a checkpoint; docs/formats.md gives their layout. A
// task runs only on the server's thread, so there is no lock. That thread blocks on the files.

#include "ps/checkpoint/checkpoint_task.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/text.h"

namespace plait::ps {
namespace {

constexpr size_t kBufferBytes = 1 << 20;    // For one system call.
constexpr size_t kPortionBytes = 32 << 20;  // For one call of proceed().

// The lists of records in a row file, in order: keys evicted since the previous save, keys that
// have too few pulls to get a row yet ("candidates"), and rows.
enum Section : uint8_t { kDeleted, kCandidates, kRows, kSections };

// What saving and loading share: a pass over a list of row files, one buffer at a time.
class RowFileTask : public CheckpointTask {
 public:
  explicit RowFileTask(FileSystem& disk) : disk_(disk) {}

  uint64_t total_bytes() const final { return total_bytes_; }

  Reply proceed() final {
    const uint64_t end = done_bytes_ + kPortionBytes;
    while (current_ < files_.size() && done_bytes_ < end) transfer_some(files_[current_]);
    if (current_ < files_.size()) return {done_bytes_};
    return {done_bytes_, finish()};
  }

 protected:
  struct Entry {
    Shard* shard;
    Path path;
    RowFile contents;
    bool delta = false;  // For a save: write only what changed since the last save or load.
  };
  // The position in the current file.
  struct Cursor {
    std::optional<File> file;
    size_t section = kDeleted;
    size_t record = 0;
    uint64_t offset = 0;
    uint32_t checksum = 0;
  };

  // Writes or reads the next records of the current file.
  virtual void transfer_some(Entry& entry) = 0;
  // Called after the last file. Returns the body of the final reply, which must not be empty.
  virtual std::vector<std::byte> finish() = 0;

  void add_file(Entry entry) {
    total_bytes_ += entry.contents.size_bytes(entry.shard->spec().shape);
    files_.push_back(std::move(entry));
  }

  size_t record_bytes(const Shard& shard) const {
    if (cursor_.section == kDeleted) return sizeof(Key);
    const size_t floats = cursor_.section == kRows ? shard.spec().shape.row_floats() : 0;
    return sizeof(Row) + floats * sizeof(float);
  }

  // Moves the cursor past buffer_. If that ends the file, returns the file's checksum, and moves on
  // to the next file.
  std::optional<uint32_t> advance(bool section_ended) {
    cursor_.checksum = crc32c(cursor_.checksum, buffer_);
    cursor_.offset += buffer_.size();
    done_bytes_ += buffer_.size();
    if (!section_ended) return std::nullopt;
    cursor_.record = 0;
    if (++cursor_.section != kSections) return std::nullopt;
    ++current_;
    return std::exchange(cursor_, {}).checksum;
  }

  FileSystem& disk_;
  std::vector<Entry> files_;
  Cursor cursor_;
  std::vector<std::byte> buffer_;

 private:
  size_t current_ = 0;
  uint64_t total_bytes_ = 0;
  uint64_t done_bytes_ = 0;
};

class SaveTask final : public RowFileTask {
 public:
  SaveTask(TableSet& tables, const ShardContext& context, const Path& folder,
           const Manifest& manifest)
      : RowFileTask(context.files), folder_(folder) {
    const size_t server = context.partition.server;
    for (const SavedTable& table : manifest.tables) {
      const auto found = tables.shards.find(hash_text(table.name));
      if (found == tables.shards.end()) {
        throw Error(str_format("server {} failed to create {}", server, title_of(table.name)));
      }
      Shard& shard = *found->second;
      const bool delta = !table.layers.empty();
      const RowFile contents{delta ? shard.deleted.size() : 0, count(shard.candidates, delta),
                             count(shard.rows, delta)};
      add_file({&shard, folder / table.file_name({manifest.id}, server), contents, delta});
    }
  }

 private:
  // How many records of `map` the file gets.
  static uint64_t count(const RowMap& map, bool delta) {
    if (!delta) return map.size();
    uint64_t changed = 0;
    for (size_t i = 0; i < map.size(); ++i) changed += 1 - map.at(i).clean;
    return changed;
  }

  void append(const void* data, size_t size_bytes) {
    const auto* const bytes = static_cast<const std::byte*>(data);
    buffer_.insert(buffer_.end(), bytes, bytes + size_bytes);
  }

  void transfer_some(Entry& entry) override {
    if (!cursor_.file) cursor_.file = File::create(disk_, entry.path);
    const Shard& shard = *entry.shard;
    const size_t size = record_bytes(shard);
    const RowMap& map = cursor_.section == kRows ? shard.rows : shard.candidates;
    const size_t records = cursor_.section == kDeleted ? entry.contents.deleted : map.size();
    buffer_.clear();
    for (; cursor_.record < records && buffer_.size() < kBufferBytes; ++cursor_.record) {
      if (cursor_.section == kDeleted) {
        append(&shard.deleted[cursor_.record], size);
      } else if (Row& row = map.at(cursor_.record); !entry.delta || row.clean == 0) {
        const Row header{row.key, row.stamp, row.count, 0, 0};  // Without `saved` and `clean`.
        append(&header, sizeof(Row));
        append(row.values(), size - sizeof(Row));
      }
    }
    if (!buffer_.empty()) cursor_.file->write(cursor_.offset, buffer_);
    const bool section_ended = cursor_.record == records;
    if (section_ended && cursor_.section == kRows) cursor_.file->sync();
    if (const auto checksum = advance(section_ended)) entry.contents.checksum = *checksum;
  }

  // The body is a list of RowFiles, as Writer::put_list() would write it.
  std::vector<std::byte> finish() override {
    disk_.sync_folder(folder_);
    Writer writer;
    writer.put(static_cast<uint32_t>(files_.size()));
    for (const Entry& entry : files_) writer.put(entry.contents);
    return {writer.bytes().begin(), writer.bytes().end()};
  }

  const Path folder_;
};

class LoadTask final : public RowFileTask {
 public:
  LoadTask(TableSet& tables, const ShardContext& context, const Path& folder,
           const Manifest& manifest)
      : RowFileTask(context.files),
        tables_(tables),
        partition_(context.partition),
        loaded_{{}, manifest.steps, manifest.id} {
    for (const auto& [id, live] : tables.shards) {
      if (!live->declared) continue;
      const SavedTable* const saved = manifest.find(live->name());
      if (saved == nullptr) {
        throw MismatchError(str_format("{} has no {}; declare new tables after the load",
                                       quote(folder.native()), title_of(live->name())));
      }
      require_saved_shape(live->name(), saved->shape, live->spec().shape);
    }
    for (const SavedTable& table : manifest.tables) add_table(table, context, folder);
  }

  bool commit() override {
    tables_ = std::move(loaded_);
    return true;
  }

 private:
  // Makes an empty shard, and lists the files that may hold its keys. A table that a worker has
  // declared keeps its options and its learning rate.
  void add_table(const SavedTable& table, const ShardContext& context, const Path& folder) {
    const uint64_t id = hash_text(table.name);
    const auto live = tables_.shards.find(id);
    const bool declared = live != tables_.shards.end() && live->second->declared;
    const TableSpec spec = declared ? live->second->spec() : TableSpec{.shape = table.shape};
    auto shard = std::make_unique<Shard>(table.name, spec, context);
    if (declared) shard->set_lr(live->second->lr());
    shard->declared = declared;
    shard->updates = table.updates;
    for (const Layer& layer : table.layers) {
      for (size_t server = 0; server < layer.files.size(); ++server) {
        if (!partition_.overlaps({server, layer.files.size()})) continue;
        add_file({shard.get(), folder / table.file_name(layer, server), layer.files[server]});
      }
    }
    loaded_.shards[id] = std::move(shard);
  }

  // Applies one record, unless its key is another server's. Later files override earlier ones. The
  // checksum is checked only at the file's end, so this must be safe for any bytes.
  void restore(Shard& shard, const std::byte* record, size_t size) const {
    const TableShape& shape = shard.spec().shape;
    const Key key = Reader({record, size}).get<Key>();
    if (!shape.holds(key) || shape.server_of(key, partition_.servers) != partition_.server) return;
    if (cursor_.section != kCandidates) shard.candidates.erase(key);
    if (cursor_.section == kDeleted) return shard.rows.erase(key);
    RowMap& map = cursor_.section == kRows ? shard.rows : shard.candidates;
    Row* const row = map.find(key);
    std::memcpy(row != nullptr ? row : &map.insert(key), record, size);
  }

  void transfer_some(Entry& entry) override {
    if (!cursor_.file) cursor_.file = File::open(disk_, entry.path);
    const size_t size = record_bytes(*entry.shard);
    const std::array counts = {entry.contents.deleted, entry.contents.candidates,
                               entry.contents.rows};
    const size_t left = counts[cursor_.section] - cursor_.record;
    const size_t records = std::min(left, divide_up(kBufferBytes, size));
    buffer_.resize(records * size);
    cursor_.file->read(cursor_.offset, buffer_);
    for (size_t i = 0; i < records; ++i) {
      if (constexpr size_t kAhead = 8; i + kAhead < records) {
        entry.shard->rows.prefetch(Reader({&buffer_[(i + kAhead) * size], size}).get<Key>());
      }
      restore(*entry.shard, &buffer_[i * size], size);
    }
    cursor_.record += records;
    const std::optional<uint32_t> checksum = advance(records == left);
    if (checksum && *checksum != entry.contents.checksum) {
      throw Error(str_format("{}, a file of {}, is damaged: its checksum is wrong",
                             quote(entry.path.native()), title_of(entry.shard->name())));
    }
  }

  std::vector<std::byte> finish() override {
    for (const auto& [id, shard] : loaded_.shards) {
      if (!shard->fits(/*more_bytes=*/0)) throw Error(shard->describe_limit());
      shard->mark_saved();
    }
    return std::vector<std::byte>(1);  // Any body tells the worker that the task has finished.
  }

  TableSet& tables_;
  const Partition partition_;
  TableSet loaded_;
};

}  // namespace

std::unique_ptr<CheckpointTask> make_save_task(TableSet& tables, const ShardContext& context,
                                               const Path& folder, const Manifest& manifest) {
  return std::make_unique<SaveTask>(tables, context, folder, manifest);
}

std::unique_ptr<CheckpointTask> make_load_task(TableSet& tables, const ShardContext& context,
                                               const Path& folder, const Manifest& manifest) {
  return std::make_unique<LoadTask>(tables, context, folder, manifest);
}

}  // namespace plait::ps
