// Encodes, decodes and validates the manifest that lists a save's files, and names those files. No
// shared state.

#include "ps/checkpoint/manifest.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "base/text.h"
#include "ps/checkpoint/crc32c.h"
#include "ps/store/row_map.h"

namespace plait::ps {
namespace {

using Magic = std::array<char, 8>;
constexpr Magic kMagic = {'P', 'L', 'A', 'I', 'T', 'P', 'S', '\n'};
constexpr size_t kMaxManifestBytes = 1 << 30;
constexpr uint64_t kMaxStateEntryBytes = uint64_t{1} << 48;

// The options that are 0 or more, in the order of the format.
constexpr std::array kOptimizerFields = {
    &TableSpec::lr,  &TableSpec::lr_decay, &TableSpec::initial_accumulator,
    &TableSpec::eps, &TableSpec::beta1,    &TableSpec::beta2,
    &TableSpec::l1,  &TableSpec::l2,       &TableSpec::weight_decay};
static_assert(sizeof(TableSpec) == 144, "a new option needs a new format version");

enum TableFlag : uint32_t { kShapeOnly = 1, kDecoupledWeightDecay = 2 };

double get_finite(Reader& reader, double low = -std::numeric_limits<float>::max()) {
  const auto value = reader.get<double>();
  Reader::require(value >= low && value <= std::numeric_limits<float>::max());
  return value;
}

// What format version 2 has added to a table.
void put_options(Writer& writer, const SavedTable& table) {
  const TableSpec& spec = table.spec;
  uint32_t flags = 0;
  if (spec.shape_only) flags |= kShapeOnly;
  if (spec.decoupled_weight_decay) flags |= kDecoupledWeightDecay;
  writer.put(static_cast<uint32_t>(spec.shape.weight_type)).put(flags).put(table.lr);
  for (const auto field : kOptimizerFields) writer.put(spec.*field);
  writer.put(spec.distribution).put(spec.init_first).put(spec.init_second).put(spec.seed);
  writer.put(spec.admit_after).put(spec.max_bytes);
}

void get_options(Reader& reader, SavedTable& table) {
  TableSpec& spec = table.spec;
  const auto weight_type = reader.get<uint32_t>(), flags = reader.get<uint32_t>();
  Reader::require(weight_type <= static_cast<uint32_t>(WeightType::bfloat16) &&
                  flags <= (kShapeOnly | kDecoupledWeightDecay));
  spec.shape.weight_type = static_cast<WeightType>(weight_type);
  spec.shape_only = (flags & kShapeOnly) != 0;
  spec.decoupled_weight_decay = (flags & kDecoupledWeightDecay) != 0;
  table.lr = get_finite(reader, /*low=*/0);
  for (const auto field : kOptimizerFields) spec.*field = get_finite(reader, /*low=*/0);
  spec.distribution = reader.get<Distribution>();
  spec.init_first = get_finite(reader);
  spec.init_second = get_finite(reader);
  spec.seed = reader.get<int64_t>();
  spec.admit_after = reader.get<uint32_t>();
  spec.max_bytes = reader.get<uint64_t>();
  Reader::require(spec.distribution <= Distribution::zeros && spec.admit_after >= 1 &&
                  spec.admit_after <= kMaxCount && spec.beta2 < 1 &&
                  (spec.shape.optimizer != OptimizerKind::adam || spec.beta1 < 1));
}

// Also checks the counts, from which file sizes and allocations are computed.
SavedTable read_table(Reader& reader, uint32_t version) {
  SavedTable table{
      reader.get_text(),
      {.shape = {reader.get<uint32_t>(), reader.get<OptimizerKind>(), reader.get<uint64_t>()}}};
  table.updates = reader.get<uint64_t>();
  table.spec.shape_only = true;
  if (version >= 2) get_options(reader, table);
  const TableShape& shape = table.spec.shape;
  Reader::require(shape.valid() && table.name.size() <= kMaxTableNameBytes);
  for (auto count = reader.get<uint32_t>(); count > 0; --count) {
    const Layer& layer =
        table.layers.emplace_back(Layer{reader.get<uint64_t>(), reader.get_list<RowFile>()});
    Reader::require(!layer.files.empty());
    for (const RowFile& row_file : layer.files) {
      Reader::require(std::max({row_file.deleted / 2, row_file.candidates, row_file.rows}) <=
                      RowMap::kMaxRows);
      Reader::require(!shape.dense() || row_file.deleted + row_file.candidates == 0);
    }
  }
  return table;
}

// Reads what lies between the version and the checksum.
Manifest read_content(Reader& reader, uint32_t version) {
  Manifest manifest{reader.get<uint64_t>(), reader.get<uint64_t>()};
  manifest.version = version;
  manifest.first_id = version >= 2 ? reader.get<uint64_t>() : manifest.id;
  if (version >= 2) {
    manifest.previous_id = reader.get<uint64_t>();
    manifest.number = reader.get<uint64_t>();
  }
  std::set<uint64_t> table_ids;  // A server has one shard for each, so they must differ.
  for (auto count = reader.get<uint32_t>(); count > 0; --count) {
    const SavedTable& table = manifest.tables.emplace_back(read_table(reader, version));
    Reader::require(table_ids.insert(hash_text(table.name)).second);
  }
  std::set<std::string> names;
  for (auto count = version >= 2 ? reader.get<uint32_t>() : 0; count > 0; --count) {
    const StateEntry& entry = manifest.state.emplace_back(
        StateEntry{reader.get_text(), reader.get<uint64_t>(), reader.get<uint32_t>()});
    Reader::require(names.insert(entry.name).second && entry.size_bytes <= kMaxStateEntryBytes);
  }
  Reader::require(reader.rest().size() == sizeof(uint32_t));
  return manifest;
}

}  // namespace

uint64_t RowFile::size_bytes(const TableShape& shape) const {
  return deleted * sizeof(Key) + (candidates + rows) * sizeof(Row) +
         rows * shape.row_floats() * sizeof(float);
}

std::string SavedTable::file_name(const Layer& layer, size_t partition) const {
  return str_format("{:016x}-{:016x}-{}.rows", layer.id, hash_text(name), partition);
}

std::string Manifest::state_name() const { return str_format("{:016x}-values.state", id); }
std::string Manifest::draft_name() const { return str_format("{:016x}-manifest.draft", id); }
std::string Manifest::kept_name(uint64_t place) const {
  return str_format("{:016x}-{}.manifest", first_id, place);
}

bool is_save_file_name(const std::string& name) {
  return name.find_first_not_of("0123456789abcdef") == 16 && name[16] == '-' &&
         (name.ends_with(".rows") || name.ends_with("-manifest.draft") ||
          name.ends_with("-values.state") || name.ends_with(".manifest"));
}

uint64_t Manifest::state_bytes() const {
  uint64_t sum = 0;
  for (const StateEntry& entry : state) sum += entry.size_bytes;
  return sum;
}

const SavedTable* Manifest::find(const std::string& name) const {
  const auto found = std::ranges::find(tables, name, &SavedTable::name);
  return found != tables.end() ? &*found : nullptr;
}

std::vector<std::byte> Manifest::encode() const {
  Writer writer;
  writer.put(kMagic).put(kFormatVersion).put(id).put(steps);
  writer.put(first_id).put(previous_id).put(number).put(static_cast<uint32_t>(tables.size()));
  for (const SavedTable& table : tables) {
    const TableShape& shape = table.spec.shape;
    writer.put_text(table.name).put(shape.dim).put(shape.optimizer).put(shape.dense_rows);
    put_options(writer.put(table.updates), table);
    writer.put(static_cast<uint32_t>(table.layers.size()));
    for (const Layer& layer : table.layers) writer.put(layer.id).put_list(layer.files);
  }
  writer.put(static_cast<uint32_t>(state.size()));
  for (const StateEntry& entry : state) {
    writer.put_text(entry.name).put(entry.size_bytes).put(entry.checksum);
  }
  writer.put(crc32c(/*crc=*/0, writer.bytes()));
  return {writer.bytes().begin(), writer.bytes().end()};
}

Manifest Manifest::decode(Bytes bytes, const Path& path) {
  const std::string file = quote(path.native());
  Reader reader(bytes);
  if (bytes.size() < sizeof(Magic) + 2 * sizeof(uint32_t) || reader.get<Magic>() != kMagic) {
    throw Error(file + " is damaged, or is not a checkpoint's manifest");
  }
  const auto version = reader.get<uint32_t>();
  if (version > kFormatVersion) {
    throw Error(
        str_format("{} has format version {}, but this Plait reads up to {}; it needs a newer "
                   "Plait, or is damaged",
                   file, version, kFormatVersion));
  }
  const Bytes content = bytes.first(bytes.size() - sizeof(uint32_t));
  if (crc32c(/*crc=*/0, content) != Reader(bytes.subspan(content.size())).get<uint32_t>()) {
    throw Error(file + " is damaged: its checksum is wrong");
  }
  try {
    return read_content(reader, version);
  } catch (const Error&) {
    throw Error(file + " is damaged: its entries make no sense");
  }
}

std::vector<std::byte> read_manifest_bytes(FileSystem& files, const Path& path) {
  const File file = File::open(files, path);
  std::vector<std::byte> bytes(std::min<uint64_t>(file.size_bytes(), kMaxManifestBytes));
  file.read(/*offset=*/0, bytes);
  return bytes;
}

Manifest Manifest::read(FileSystem& files, const Path& path) {
  return decode(read_manifest_bytes(files, path), path);
}

void require_saved_shape(const std::string& name, const TableShape& saved,
                         const TableShape& declared) {
  if (saved == declared) return;
  throw MismatchError(str_format("{} does not fit the checkpoint\n  saved: {}\n  declared: {}",
                                 title_of(name), saved.describe(), declared.describe()));
}

}  // namespace plait::ps
