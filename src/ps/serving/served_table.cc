// Reads a table's weights from a checkpoint, answers pulls from them, and merges deltas into them.
// ReadOnlyCheckpoint's lock guards a table that is in service.

#include "ps/serving/served_table.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/text.h"
#include "ps/checkpoint/chain.h"

namespace plait::ps {
namespace {

TableSpec with_initial_rows(const SavedTable& saved, const InitialRows* initial) {
  if (initial == nullptr) return saved.spec;
  TableSpec spec =
      TableSpec::from(saved.name, {.dim = 1, .init = initial->init, .seed = initial->seed});
  spec.shape = saved.spec.shape;
  return spec;
}

// Calls `body(i, row or null)` for each key, with the row's first `warm_bytes` prefetched.
template <typename Body>
void look_up(const RowMap& map, std::span<const Key> keys, size_t warm_bytes, Body&& body) {
  std::vector<RowMap::Hint> hints(keys.size(), RowMap::kNoHint);
  map.fill_hints(keys, hints.data());
  map.visit(keys, hints.data(), warm_bytes, body);
}

}  // namespace

ServedTable::ServedTable(FileSystem& files, const Path& folder, const SavedTable& saved,
                         const ServedTable* before, const InitialRows* initial,
                         const OnRead& on_read)
    : name_(saved.name), spec_(with_initial_rows(saved, initial)), seed_(spec_.seed_of(name_)) {
  const TableShape& shape = spec_.shape;
  if (before != nullptr) {
    require_saved_shape(name_, shape, before->spec_.shape);
    rows_ = before->rows_;
    changes_ = std::make_unique<RowMap>(shape.weight_floats());
  } else {
    require_full_layer(folder, saved);
    rows_ = std::make_shared<RowMap>(shape.weight_floats(),
                                     shape.dense() ? std::optional<Key>(0) : std::nullopt);
    for (uint64_t key = 0; key < shape.dense_rows; ++key) rows_->insert(static_cast<Key>(key));
  }
  RowMap& map = changes_ ? *changes_ : *rows_;
  saved.for_each_file([&](const std::string& name, const RowFile& contents) {
    for (RowFileReader reader(files, folder / name, saved, contents); !reader.done();) {
      on_read(reader.read_some(
          map, [&](Section section, Key key, Bytes record) { store(map, section, key, record); }));
    }
  });
  map.shrink();
  count_rows();
}

// The checksum has not been checked yet, so this must be safe for any bytes.
void ServedTable::store(RowMap& map, Section section, Key key, Bytes record) const {
  if (section == kCandidates || !spec_.shape.holds(key)) return;
  if (section == kDeleted && !changes_) return map.erase(key);
  Row& row = map.find_or_insert(key);
  row.count = section == kDeleted ? 1 : 0;
  if (section == kDeleted) return;
  std::memcpy(row.values(), &record[sizeof(Row)], spec_.shape.weight_floats() * sizeof(float));
}

void ServedTable::count_rows() {
  size_ = rows_->size();
  for (size_t i = 0; changes_ && i < changes_->size(); ++i) {
    const Row& change = changes_->at(i);
    if (rows_->find(change.key) != nullptr) --size_;
    if (change.count == 0) ++size_;
  }
}

TableInfo ServedTable::info() const {
  return {name_, dim(), spec_.shape.rows(), spec_.shape.weight_type, size_};
}

void ServedTable::pull(const RowKernels& kernels, std::span<const Key> keys, float* weights) const {
  const TableShape& shape = spec_.shape;
  const auto write = [&](size_t i, Row* row) {
    if (row != nullptr) return kernels.read_weights(shape, row->values(), weights + i * shape.dim);
    if (!shape.holds(keys[i])) {
      throw ArgumentError(str_format("key {} is not in {}, whose keys are from 0 to {}", keys[i],
                                     title_of(name_), shape.dense_rows - 1));
    }
    if (spec_.shape_only) {
      throw ArgumentError(str_format(
          "{} has no row for key {}, and format version 1 does not say what its initial row is; "
          "give the table's init and seed when opening the checkpoint",
          title_of(name_), keys[i]));
    }
    kernels.initialize(spec_, hash_mix(seed_, static_cast<uint64_t>(keys[i])),
                       weights + i * shape.dim);
  };
  const size_t warm_bytes = rows_->stride_bytes();
  if (!changes_) return look_up(*rows_, keys, warm_bytes, write);
  std::vector<uint8_t> changed(keys.size());
  look_up(*changes_, keys, warm_bytes, [&](size_t i, Row* change) {
    if (change == nullptr) return;
    changed[i] = 1;
    write(i, change->count == 0 ? change : nullptr);
  });
  look_up(*rows_, keys, warm_bytes, [&](size_t i, Row* row) {
    if (changed[i] == 0) write(i, row);
  });
}

std::unique_ptr<RowMap> ServedTable::merge_some() {
  constexpr size_t kPortionBytes = 256 << 10;
  const size_t stride_bytes = rows_->stride_bytes();
  const size_t end = std::min(changes_->size(), merged_ + divide_up(kPortionBytes, stride_bytes));
  for (; merged_ < end; ++merged_) {
    const Row& change = changes_->at(merged_);
    if (change.count == 0) {
      std::memcpy(&rows_->find_or_insert(change.key), &change, stride_bytes);
    } else {
      rows_->erase(change.key);
    }
  }
  return merged_ == changes_->size() ? std::move(changes_) : nullptr;
}

}  // namespace plait::ps
