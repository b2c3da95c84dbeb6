// Writes and reads one partition's row files of a checkpoint; docs/formats.md gives their layout. A
// task runs only on the server's thread, so there is no lock. That thread blocks on the files.

#include "ps/checkpoint/checkpoint_task.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "ps/checkpoint/crc32c.h"
#include "ps/checkpoint/row_file_reader.h"

namespace plait::ps {
namespace {

constexpr size_t kPortionBytes = 32 << 20;  // For one call of proceed().

// What saving and loading share: a pass over a list of row files, one buffer at a time.
class RowFileTask : public CheckpointTask {
 public:
  explicit RowFileTask(FileSystem& disk) : disk_(disk) {}

  uint64_t total_bytes() const final { return total_bytes_; }

  Reply proceed() final {
    const uint64_t end = done_bytes_ + kPortionBytes;
    while (current_ < files_.size() && done_bytes_ < end) {
      const auto [size_bytes, ended] = transfer_some(files_[current_]);
      done_bytes_ += size_bytes;
      if (ended) ++current_;
    }
    if (current_ < files_.size()) return {done_bytes_};
    return {done_bytes_, finish()};
  }

 protected:
  struct Entry {
    Shard* shard;
    Path path;
    RowFile contents;
    bool delta = false;  // For a save: write only what changed since the last save or load.
    const SavedTable* table = nullptr;  // For a load.
  };
  struct Transferred {
    size_t size_bytes;
    bool file_ended;
  };

  // Writes or reads the next records of the current file.
  virtual Transferred transfer_some(Entry& entry) = 0;
  // Called after the last file. Returns the body of the final reply, which must not be empty.
  virtual std::vector<std::byte> finish() = 0;

  void add_file(Entry entry) {
    total_bytes_ += entry.contents.size_bytes(entry.shard->spec().shape);
    files_.push_back(std::move(entry));
  }

  FileSystem& disk_;
  std::vector<Entry> files_;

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
    const size_t partition = context.partition.index;
    for (const SavedTable& table : manifest.tables) {
      const auto found = tables.shards.find(hash_text(table.name));
      if (found == tables.shards.end()) {
        throw Error(str_format("server {} failed to create {}", partition, title_of(table.name)));
      }
      Shard& shard = *found->second;
      const bool delta = !table.layers.empty();
      const RowFile contents{delta ? shard.deleted.size() : 0, count(shard.candidates, delta),
                             count(shard.rows, delta)};
      add_file({&shard, folder / table.file_name({manifest.id}, partition), contents, delta});
    }
  }

 private:
  // The position in the current file.
  struct Cursor {
    std::optional<File> file;
    size_t section = kDeleted;
    size_t record = 0;
    uint64_t offset = 0;
  };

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

  Transferred transfer_some(Entry& entry) override {
    if (!cursor_.file) cursor_.file = File::create(disk_, entry.path);
    const Shard& shard = *entry.shard;
    const size_t size = record_bytes(cursor_.section, shard.spec().shape);
    const RowMap& map = cursor_.section == kRows ? shard.rows : shard.candidates;
    const size_t records = cursor_.section == kDeleted ? entry.contents.deleted : map.size();
    buffer_.clear();
    for (; cursor_.record < records && buffer_.size() < kRowFileBufferBytes; ++cursor_.record) {
      if (cursor_.section == kDeleted) {
        append(&shard.deleted[cursor_.record], size);
      } else if (Row& row = map.at(cursor_.record); !entry.delta || row.clean == 0) {
        const Row header{row.key, row.stamp, row.count, 0, 0};  // Without `saved` and `clean`.
        append(&header, sizeof(Row));
        append(row.values(), size - sizeof(Row));
      }
    }
    if (!buffer_.empty()) cursor_.file->write(cursor_.offset, buffer_);
    cursor_.offset += buffer_.size();
    entry.contents.checksum = crc32c(entry.contents.checksum, buffer_);
    if (cursor_.record == records) {
      cursor_.record = 0;
      ++cursor_.section;
    }
    const bool ended = cursor_.section == kSections;
    if (ended) std::exchange(cursor_, {}).file->sync();
    return {buffer_.size(), ended};
  }

  // The body is a list of RowFiles.
  std::vector<std::byte> finish() override {
    disk_.sync_folder(folder_);
    std::vector<RowFile> written;
    written.reserve(files_.size());
    for (const Entry& entry : files_) written.push_back(entry.contents);
    Writer writer;
    writer.put_list(written);
    return {writer.bytes().begin(), writer.bytes().end()};
  }

  const Path folder_;
  Cursor cursor_;
  std::vector<std::byte> buffer_;
};

class LoadTask final : public RowFileTask {
 public:
  LoadTask(TableSet& tables, const ShardContext& context, const Path& folder,
           const Manifest& manifest)
      : RowFileTask(context.files),
        tables_(tables),
        partition_(context.partition),
        loaded_{{}, manifest.steps, manifest.id},
        saved_(manifest.tables) {
    for (const auto& [id, live] : tables.shards) {
      if (!live->declared) continue;
      const SavedTable* const saved = manifest.find(live->name());
      if (saved == nullptr) {
        throw MismatchError(str_format("{} has no {}; declare new tables after the load",
                                       quote(folder.native()), title_of(live->name())));
      }
      require_saved_shape(live->name(), saved->spec.shape, live->spec().shape);
    }
    for (const SavedTable& table : saved_) add_table(table, context, folder);
  }

  bool commit() override {
    tables_ = std::move(loaded_);
    return true;
  }

 private:
  // Makes an empty shard, and lists the files that may hold its keys. A table that a worker has
  // declared keeps its options and its learning rate; any other gets the saved ones.
  void add_table(const SavedTable& table, const ShardContext& context, const Path& folder) {
    const uint64_t id = hash_text(table.name);
    const auto live = tables_.shards.find(id);
    const bool declared = live != tables_.shards.end() && live->second->declared;
    // The saved memory limit is not checked here: a later declaration may raise it.
    auto shard = std::make_unique<Shard>(
        table.name, declared ? live->second->spec() : TableSpec{.shape = table.spec.shape},
        context);
    if (!declared) shard->set_spec(table.spec);
    shard->set_lr(declared ? live->second->lr() : table.lr);
    shard->declared = declared;
    shard->updates = table.updates;
    for (const Layer& layer : table.layers) {
      for (size_t partition = 0; partition < layer.files.size(); ++partition) {
        if (!partition_.overlaps({partition, layer.files.size()})) continue;
        add_file({shard.get(), folder / table.file_name(layer, partition), layer.files[partition],
                  /*delta=*/false, &table});
      }
    }
    loaded_.shards[id] = std::move(shard);
  }

  // Applies one record, unless its key is another partition's. Later files override earlier ones.
  // The checksum is checked only at the file's end, so this must be safe for any bytes.
  void restore(Shard& shard, Section section, Key key, Bytes record) const {
    const TableShape& shape = shard.spec().shape;
    if (!shape.holds(key) || shape.partition_of(key, partition_.count) != partition_.index) return;
    if (section != kCandidates) shard.candidates.erase(key);
    if (section == kDeleted) return shard.rows.erase(key);
    RowMap& map = section == kRows ? shard.rows : shard.candidates;
    std::memcpy(&map.find_or_insert(key), record.data(), record.size());
  }

  Transferred transfer_some(Entry& entry) override {
    if (!reader_) reader_.emplace(disk_, entry.path, *entry.table, entry.contents);
    Shard& shard = *entry.shard;
    const size_t size_bytes = reader_->read_some(
        shard.rows,
        [&](Section section, Key key, Bytes record) { restore(shard, section, key, record); });
    const bool ended = reader_->done();
    if (ended) reader_.reset();
    return {size_bytes, ended};
  }

  std::vector<std::byte> finish() override {
    for (const auto& [id, shard] : loaded_.shards) {
      if (shard->declared && !shard->fits(/*more_bytes=*/0)) throw Error(shard->describe_limit());
      shard->mark_saved();
    }
    return std::vector<std::byte>(1);  // Any body tells the worker that the task has finished.
  }

  TableSet& tables_;
  const Partition partition_;
  TableSet loaded_;
  const std::vector<SavedTable> saved_;
  std::optional<RowFileReader> reader_;  // Of the current file.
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
