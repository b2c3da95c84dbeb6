// Streams a table's rows between the servers and a safetensors file, and validates a file before it
// is imported. It keeps no state, and runs on the first worker that has not closed. The caller
// holds the job's call lock (in JobCore), which guards the Client.

#include "ps/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <filesystem>

#include "base/text.h"
#include "kernels/partials.h"
#include "ps/checkpoint/safetensors_header.h"
#include "ps/row_chunk.h"

namespace plait::ps {
namespace {

// How many rows go through memory at a time.
size_t batch_rows(size_t dim) { return divide_up(4 << 20, RowChunk::size_bytes(1, dim)); }

template <typename Value, typename Stored>
std::vector<Value> read_as(const File& file, uint64_t offset, size_t count) {
  std::vector<Stored> stored(count);
  file.read(offset, std::as_writable_bytes(std::span(stored)));
  return std::vector<Value>(stored.begin(), stored.end());
}

// Reads 16-bit floats, and widens them with the kernel that prepares them for a sum.
template <DataType kType>
std::vector<float> read_narrow(const File& file, uint64_t offset, size_t count) {
  std::vector<std::byte> stored(count * size_bytes(kType));
  file.read(offset, stored);
  std::vector<float> values(count);
  const Partials kernel(kType, ReduceOp::sum, /*ranks=*/1, Isa::baseline);
  kernel.prepare(stored.data(), reinterpret_cast<std::byte*>(values.data()), count);
  return values;
}

// A type of the file's elements that can be read as `Value`.
template <typename Value>
struct ElementType {
  std::string_view name;
  size_t size_bytes;
  std::vector<Value> (*read)(const File& file, uint64_t offset, size_t count);
};

constexpr std::array<ElementType<Key>, 4> kKeyTypes = {{{"I64", 8, read_as<Key, int64_t>},
                                                        {"I32", 4, read_as<Key, int32_t>},
                                                        {"U64", 8, read_as<Key, uint64_t>},
                                                        {"U32", 4, read_as<Key, uint32_t>}}};
constexpr std::array<ElementType<float>, 4> kWeightTypes = {
    {{"F32", 4, read_as<float, float>},
     {"F64", 8, read_as<float, double>},
     {"F16", 2, read_narrow<DataType::float16>},
     {"BF16", 2, read_narrow<DataType::bfloat16>}}};

// A tensor that is known to lie within its file.
template <typename Value>
struct StoredTensor {
  ElementType<Value> type;
  std::vector<uint64_t> shape;
  uint64_t offset;

  std::vector<Value> read(const File& file, size_t first, size_t count) const {
    return type.read(file, offset + first * type.size_bytes, count);
  }
};

// Throws unless the tensor exists, has one of `types`, has `dimensions` dimensions, and has offsets
// that match its size.
template <typename Value, size_t kCount>
StoredTensor<Value> find_tensor(const SafetensorsHeader& header, const std::string& name,
                                const std::array<ElementType<Value>, kCount>& types,
                                size_t dimensions) {
  if (!header.tensors.contains(name)) throw Error("it has no tensor " + quote(name));
  const auto& [type_name, shape, offsets] = header.tensors.at(name);
  const auto type = std::ranges::find(types, type_name, &ElementType<Value>::name);
  if (type == types.end()) {
    throw Error(str_format("{} has the type {}; convert it to {}", quote(name), quote(type_name),
                           types[0].name));
  }
  if (shape.size() != dimensions) {
    throw Error(str_format("{} has {} dimensions, not {}", quote(name), shape.size(), dimensions));
  }
  uint64_t size = type->size_bytes;
  bool overflow = false;
  for (const uint64_t extent : shape) overflow |= __builtin_mul_overflow(size, extent, &size);
  if (overflow || size > header.data_bytes || offsets[0] + size != offsets[1]) {
    throw Error(str_format("it is damaged: the offsets of {} do not fit its shape", quote(name)));
  }
  return {*type, shape, header.data_offset + offsets[0]};
}

void check_keys(std::vector<Key> keys, const TableShape& shape) {
  std::ranges::sort(keys);
  if (const auto twice = std::ranges::adjacent_find(keys); twice != keys.end()) {
    throw Error(str_format("it has key {} twice", *twice));
  }
  const auto stray = std::ranges::find_if(keys, [&](Key key) { return !shape.holds(key); });
  if (stray == keys.end()) return;
  throw Error(
      str_format("it has key {}, but the table's are from 0 to {}", *stray, shape.dense_rows - 1));
}

// Returns where the file's keys and weights lie. It reads all their values, and throws unless they
// fit the table.
std::pair<StoredTensor<Key>, StoredTensor<float>> check_file(const File& file, const Path& path,
                                                             const TableState& table) try {
  const SafetensorsHeader header = SafetensorsHeader::read(file);
  const auto keys = find_tensor(header, "keys", kKeyTypes, 1);
  const auto weights = find_tensor(header, "weights", kWeightTypes, 2);
  const size_t rows = keys.shape[0];
  const size_t dim = table.spec.shape.dim;
  if (weights.shape[0] != rows || weights.shape[1] != dim) {
    throw Error(str_format("\"weights\" has the shape [{}, {}], not [{}, {}]", weights.shape[0],
                           weights.shape[1], rows, dim));
  }
  check_keys(keys.read(file, 0, rows), table.spec.shape);
  for (size_t first = 0; first < rows; first += batch_rows(dim)) {
    const size_t count = std::min(batch_rows(dim), rows - first);
    const std::vector<float> values = weights.read(file, first * dim, count * dim);
    const auto bad = std::ranges::find_if(values, [](float each) { return !std::isfinite(each); });
    if (bad == values.end()) continue;
    const Key key = keys.read(file, first + (bad - values.begin()) / dim, 1)[0];
    throw Error(str_format("a weight of key {} is not a finite float32", key));
  }
  return {keys, weights};
} catch (const Error& error) {
  throw Error(str_format("cannot import {} into {}: {}", quote(path.native()), title_of(table.name),
                         Failure::from(error).text));
}

// An export is written to its path with this ending, and then renamed.
std::string draft_suffix(uint64_t id) { return '.' + to_hex(id) + ".draft"; }

// Removes what killed exports to `path` have left. A draft that cannot be removed stays.
void remove_export_drafts(const Path& path) {
  namespace fs = std::filesystem;
  const std::string target = path.filename();
  std::error_code code;
  for (fs::directory_iterator entry(path.parent_path(), code);
       !code && entry != fs::directory_iterator(); entry.increment(code)) {
    const std::string name = entry->path().filename();
    if (name.size() != target.size() + draft_suffix(0).size()) continue;
    uint64_t id = 0;
    std::from_chars(&name[target.size() + 1], name.data() + name.size(), id, /*base=*/16);
    if (std::error_code ignored; name == target + draft_suffix(id))
      fs::remove(entry->path(), ignored);
  }
}

}  // namespace

Coroutine<Reply> export_table(Client& client, const TableState& table, Path path,
                              const Progress& progress) {
  const uint64_t failovers = client.requests().failovers();
  const std::vector<Reply> sizes =
      co_await client.request_all({Command::size, /*held=*/0, table.id});
  uint64_t rows = 0;
  for (const Reply& size : sizes) rows += size.value;
  const size_t dim = table.spec.shape.dim;
  const uint64_t total_bytes = RowChunk::size_bytes(rows, dim);

  remove_export_drafts(path);
  const AtomicFile output(path, path.native() + draft_suffix(random_id()));
  const File& file = output.file();
  const uint64_t keys_offset = SafetensorsHeader::write(file, table.name, rows, dim);
  const uint64_t weights_offset = keys_offset + rows * sizeof(Key);
  uint64_t done = 0;
  if (progress) progress(0, total_bytes);
  for (size_t partition = 0; partition < sizes.size(); ++partition) {
    for (uint64_t first = 0; first < sizes[partition].value; first += batch_rows(dim)) {
      const uint64_t count = std::min<uint64_t>(batch_rows(dim), sizes[partition].value - first);
      const Reply reply = co_await client.request_one(
          partition, {Command::read, /*held=*/0, table.id, count, first});
      // Another replica has its rows in another order.
      if (client.requests().failovers() != failovers)
        throw Error("a server was lost in the export");
      const Bytes chunk = reply.body;  // The keys, and then their weights.
      Reader::require(chunk.size() == RowChunk::size_bytes(count, dim));
      file.write(keys_offset + done * sizeof(Key), chunk.first(count * sizeof(Key)));
      file.write(weights_offset + done * dim * sizeof(float), chunk.subspan(count * sizeof(Key)));
      done += count;
      if (progress) progress(RowChunk::size_bytes(done, dim), total_bytes);
    }
  }
  output.commit();
  co_return {};
}

Coroutine<Reply> import_table(Client& client, std::shared_ptr<TableState> table, Path path,
                              const Progress& progress) {
  const File file = File::open(path);
  const auto [keys, weights] = check_file(file, path, *table);
  const size_t rows = keys.shape[0];
  const size_t dim = table->spec.shape.dim;
  const uint64_t total_bytes = RowChunk::size_bytes(rows, dim);
  if (progress) progress(0, total_bytes);
  for (size_t first = 0; first < rows; first += batch_rows(dim)) {
    const size_t count = std::min(batch_rows(dim), rows - first);
    const std::vector<Key> some_keys = keys.read(file, first, count);
    const std::vector<float> values = weights.read(file, first * dim, count * dim);
    co_await client.assign(table, some_keys, values.data());
    if (progress) progress(RowChunk::size_bytes(first + count, dim), total_bytes);
  }
  co_return {};
}

}  // namespace plait::ps
