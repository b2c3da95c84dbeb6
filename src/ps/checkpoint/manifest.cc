// Encodes, decodes and validates the manifest that lists a checkpoint's files, and names those
// files. No shared state.

#include "ps/checkpoint/manifest.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/text.h"
#include "ps/store/row_map.h"

namespace plait::ps {
namespace {

using Magic = std::array<char, 8>;
constexpr Magic kMagic = {'P', 'L', 'A', 'I', 'T', 'P', 'S', '\n'};
constexpr uint32_t kVersion = 1;
constexpr size_t kMaxManifestBytes = 1 << 30;

// Also checks the counts, from which file sizes and allocations are computed.
SavedTable read_table(Reader& reader) {
  SavedTable table{reader.get_text(),
                   {reader.get<uint32_t>(), reader.get<OptimizerKind>(), reader.get<uint64_t>()},
                   reader.get<uint64_t>()};
  Reader::require(table.shape.valid());
  for (auto count = reader.get<uint32_t>(); count > 0; --count) {
    const Layer& layer =
        table.layers.emplace_back(Layer{reader.get<uint64_t>(), reader.get_list<RowFile>()});
    uint64_t rows = 0;
    for (const RowFile& row_file : layer.files) {
      rows += row_file.rows;
      Reader::require(std::max({row_file.deleted / 2, row_file.candidates, row_file.rows}) <=
                      RowMap::kMaxRows);
      Reader::require(!table.shape.dense() || row_file.deleted + row_file.candidates == 0);
    }
    const bool full = table.layers.size() == 1;
    Reader::require(!table.shape.dense() || !full || rows == table.shape.dense_rows);
  }
  return table;
}

}  // namespace

uint64_t RowFile::size_bytes(const TableShape& shape) const {
  return deleted * sizeof(Key) + (candidates + rows) * sizeof(Row) +
         rows * shape.row_floats() * sizeof(float);
}

std::string SavedTable::file_name(const Layer& layer, size_t server) const {
  return str_format("{:016x}-{:016x}-{}.rows", layer.id, hash_text(name), server);
}

std::string draft_name(uint64_t id) { return to_hex(id) + "-manifest.draft"; }

bool is_save_file_name(const std::string& name) {
  return name.find_first_not_of("0123456789abcdef") == 16 && name[16] == '-' &&
         (name.ends_with(".rows") || name.ends_with("-manifest.draft"));
}

const SavedTable* Manifest::find(const std::string& name) const {
  const auto found = std::ranges::find(tables, name, &SavedTable::name);
  return found != tables.end() ? &*found : nullptr;
}

std::vector<std::byte> Manifest::encode() const {
  Writer writer;
  writer.put(kMagic).put(kVersion).put(id).put(steps).put(static_cast<uint32_t>(tables.size()));
  for (const SavedTable& table : tables) {
    writer.put_text(table.name).put(table.shape.dim).put(table.shape.optimizer);
    writer.put(table.shape.dense_rows).put(table.updates);
    writer.put(static_cast<uint32_t>(table.layers.size()));
    for (const Layer& layer : table.layers) writer.put(layer.id).put_list(layer.files);
  }
  writer.put(crc32c(/*crc=*/0, writer.bytes()));
  return {writer.bytes().begin(), writer.bytes().end()};
}

Manifest Manifest::decode(Bytes bytes, const Path& folder) {
  const std::string file = quote((folder / kManifestName).native());
  Reader reader(bytes);
  if (bytes.size() < sizeof(Magic) + 2 * sizeof(uint32_t) || reader.get<Magic>() != kMagic) {
    throw Error(file + " is damaged, or is not a checkpoint's manifest");
  }
  if (const auto version = reader.get<uint32_t>(); version > kVersion) {
    throw Error(
        str_format("{} has format version {}, but this Plait reads up to {}; it needs a newer "
                   "Plait, or is damaged",
                   file, version, kVersion));
  }
  const Bytes content = bytes.first(bytes.size() - sizeof(uint32_t));
  if (crc32c(/*crc=*/0, content) != Reader(bytes.subspan(content.size())).get<uint32_t>()) {
    throw Error(file + " is damaged: its checksum is wrong");
  }
  try {
    Manifest manifest{reader.get<uint64_t>(), reader.get<uint64_t>()};
    std::set<uint64_t> table_ids;  // A server has one shard for each, so they must differ.
    for (auto count = reader.get<uint32_t>(); count > 0; --count) {
      const SavedTable& table = manifest.tables.emplace_back(read_table(reader));
      Reader::require(table_ids.insert(hash_text(table.name)).second);
    }
    return manifest;
  } catch (const Error&) {
    throw Error(file + " is damaged: its entries make no sense");
  }
}

Manifest Manifest::read(FileSystem& files, const Path& folder) {
  const File file = File::open(files, folder / kManifestName);
  std::vector<std::byte> bytes(std::min<uint64_t>(file.size_bytes(), kMaxManifestBytes));
  file.read(/*offset=*/0, bytes);
  return decode(bytes, folder);
}

void require_saved_shape(const std::string& name, const TableShape& saved,
                         const TableShape& declared) {
  if (saved == declared) return;
  throw MismatchError(str_format("{} does not fit the checkpoint\n  saved: {}\n  declared: {}",
                                 title_of(name), saved.describe(), declared.describe()));
}

}  // namespace plait::ps
