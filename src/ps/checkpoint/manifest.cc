#include "ps/manifest.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "ps/row_map.h"

namespace plait::ps {
namespace {

using Magic = std::array<char, 8>;
constexpr Magic kMagic = {'P', 'L', 'A', 'I', 'T', 'P', 'S', '\n'};
constexpr uint32_t kVersion = 1;
constexpr size_t kMaxManifestBytes = 1 << 30;

SavedTable read_table(Reader& reader) {
  SavedTable table{reader.get_text(), reader.get<Shape>(), reader.get<uint64_t>()};
  Reader::require(table.shape.valid());
  for (auto count = reader.get<uint32_t>(); count > 0; --count) {
    const Layer& layer =
        table.layers.emplace_back(Layer{reader.get<uint64_t>(), reader.get_list<Part>()});
    uint64_t rows = 0;
    for (const Part& part : layer.parts) {
      rows += part.rows;
      Reader::require(std::max({part.deleted / 2, part.candidates, part.rows}) <= RowMap::kMaxRows);
      Reader::require(!table.shape.dense() || part.deleted + part.candidates == 0);
    }
    const bool full = table.layers.size() == 1;
    Reader::require(!table.shape.dense() || !full || rows == table.shape.dense_rows);
  }
  return table;
}

}  // namespace

uint64_t Part::size_bytes(const Shape& shape) const {
  return deleted * sizeof(Key) + (candidates + rows) * sizeof(Row) +
         rows * shape.row_floats() * sizeof(float);
}

std::string SavedTable::file_name(const Layer& layer, size_t server) const {
  return to_hex(layer.id) + '-' + to_hex(hash_text(name)) + '-' + std::to_string(server) + ".rows";
}

std::string draft_name(uint64_t id) { return to_hex(id) + "-manifest.draft"; }

bool is_part_name(const std::string& name) {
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
    writer.put_text(table.name).put(table.shape).put(table.updates);
    writer.put(static_cast<uint32_t>(table.layers.size()));
    for (const Layer& layer : table.layers) writer.put(layer.id).put_list(layer.parts);
  }
  writer.put(crc32c(0, writer.bytes()));
  return {writer.bytes().begin(), writer.bytes().end()};
}

Manifest Manifest::decode(Bytes bytes, const Path& folder) {
  const std::string file = quote((folder / kManifestName).native());
  Reader reader(bytes);
  if (bytes.size() < sizeof(Magic) + 2 * sizeof(uint32_t) || reader.get<Magic>() != kMagic) {
    throw Error(file + " is damaged, or is not a checkpoint's manifest");
  }
  if (const auto version = reader.get<uint32_t>(); version > kVersion) {
    throw Error(concat(file, " has format version ", version, ", but this Plait reads up to ",
                       kVersion, "; it needs a newer Plait, or is damaged"));
  }
  const Bytes content = bytes.first(bytes.size() - sizeof(uint32_t));
  if (crc32c(0, content) != Reader(bytes.subspan(content.size())).get<uint32_t>()) {
    throw Error(file + " is damaged: its checksum is wrong");
  }
  try {
    Manifest manifest{reader.get<uint64_t>(), reader.get<uint64_t>()};
    for (auto count = reader.get<uint32_t>(); count > 0; --count) {
      manifest.tables.push_back(read_table(reader));
    }
    return manifest;
  } catch (const Error&) {
    throw Error(file + " is damaged: its entries make no sense");
  }
}

Manifest Manifest::read(const Path& folder) {
  const File file = File::open(folder / kManifestName);
  std::vector<std::byte> bytes(std::min<uint64_t>(file.size_bytes(), kMaxManifestBytes));
  file.read(0, bytes);
  return decode(bytes, folder);
}

void require_saved_shape(const std::string& name, const Shape& saved, const Shape& declared) {
  if (saved == declared) return;
  throw MismatchError(concat(title_of(name), " does not fit the checkpoint\n  saved: ",
                             saved.describe(), "\n  declared: ", declared.describe()));
}

}  // namespace plait::ps
