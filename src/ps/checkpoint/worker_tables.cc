// Compares a worker's declarations with the checkpoint that it has loaded, and keeps its handles of
// tables that it has not declared. The job's call lock guards all state.

#include "ps/checkpoint/worker_tables.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait::ps {
namespace {

std::string list_table_names(const Manifest& latest) {
  constexpr size_t kMaxNames = 30;
  std::vector<std::string> names;
  names.reserve(latest.tables.size());
  for (const SavedTable& table : latest.tables) names.push_back(quote(table.name));
  std::ranges::sort(names);
  std::string text = names.empty() ? "none" : names.front();
  for (size_t i = 1; i < std::min(names.size(), kMaxNames); ++i) text += ", " + names[i];
  return names.size() > kMaxNames ? text + ", ..." : text;
}

// Says how a declaration differs from the checkpoint, for the differences that the servers accept.
std::optional<std::string> describe_difference(const Manifest& latest, const std::string& name,
                                               const TableSpec& declared) {
  const SavedTable* const table = latest.find(name);
  if (table == nullptr) {
    return str_format("{} is not in the loaded checkpoint, so it has no trained rows\n  saved: {}",
                      title_of(name), list_table_names(latest));
  }
  const TableSpec& saved = table->spec;
  if (saved.shape_only || saved.shape != declared.shape) return std::nullopt;
  TableSpec expected = saved;  // Programs change these two on purpose.
  expected.lr = declared.lr;
  expected.max_bytes = declared.max_bytes;
  if (expected == declared) return std::nullopt;
  const bool same_init = saved.distribution == declared.distribution &&
                         saved.init_first == declared.init_first &&
                         saved.init_second == declared.init_second;
  const char* what = "other options";
  if (saved.seed != declared.seed) what = "another seed";
  if (!same_init) what = "another init";
  return str_format(
      "{} is declared with {} than in the loaded checkpoint\n  saved: {}\n  declared: {}",
      title_of(name), what, saved.describe(), declared.describe());
}

}  // namespace

void WorkerTables::check_declaration(const std::string& name, const TableSpec& spec) const {
  if (!loaded_ || !strict_) return;
  if (const auto text = describe_difference(*loaded_, name, spec)) throw MismatchError(*text);
}

void WorkerTables::add_declared(const std::shared_ptr<TableState>& table) {
  Known& known = known_[table->name];
  known.handle = table;
  if (known.declared) return;
  known.declared = table->spec;
  if (const auto opened = known.opened.lock()) opened->lr = table->spec.lr;
  if (!loaded_) return;
  if (const auto text = describe_difference(*loaded_, table->name, table->spec)) warn(*text);
}

std::shared_ptr<TableState> WorkerTables::open(const SavedTable& table) {
  if (table.spec.shape_only) {
    throw ArgumentError(
        str_format("{} comes from a checkpoint of format version 1, which lacks its options; "
                   "declare it with table() first\n  saved: {}",
                   title_of(table.name), table.spec.shape.describe()));
  }
  Known& known = known_[table.name];
  if (auto handle = known.handle.lock()) return handle;
  if (auto opened = known.opened.lock()) return opened;
  auto opened =
      std::make_shared<TableState>(table.name, hash_text(table.name), table.spec, table.lr);
  known.opened = opened;
  return opened;
}

void WorkerTables::note_rate(const std::string& name, double lr, uint64_t steps) {
  known_[name].rate = {lr, steps};
}

void WorkerTables::apply_rates(Manifest& tables, uint64_t steps) const {
  for (SavedTable& table : tables.tables) {
    const auto found = known_.find(table.name);
    if (found == known_.end()) continue;
    const auto& rate = found->second.rate;
    if (rate && rate->second == steps) table.lr = rate->first;
  }
}

bool WorkerTables::has_opened() const {
  return std::ranges::any_of(known_,
                             [](const auto& each) { return !each.second.opened.expired(); });
}

void WorkerTables::check_load(const Manifest& latest, bool strict) const {
  for (const auto& [name, known] : known_) {
    const SavedTable* const saved = latest.find(name);
    if (known.declared) {
      const auto text =
          strict && saved ? describe_difference(latest, name, *known.declared) : std::nullopt;
      if (text) throw MismatchError(*text);
    } else if (const auto opened = known.opened.lock()) {
      if (saved == nullptr || saved->spec.shape_only) {
        throw MismatchError(str_format(
            "the checkpoint does not describe {}, which is in use from tables()", title_of(name)));
      }
      require_saved_shape(name, saved->spec.shape, opened->spec.shape);
    }
  }
}

std::vector<std::shared_ptr<TableState>> WorkerTables::finish_load(
    std::optional<Manifest> latest, bool strict, std::pair<uint64_t, uint64_t> steps) {
  loaded_ = std::move(latest);
  strict_ = strict;
  std::vector<std::shared_ptr<TableState>> outdated;
  for (auto& [name, known] : known_) {
    const auto rate = std::exchange(known.rate, std::nullopt);
    const bool rate_waits = rate && rate->second == steps.first;
    const SavedTable* const saved = loaded_ ? loaded_->find(name) : nullptr;
    if (known.declared) {
      if (rate_waits) known.rate = {rate->first, steps.second};
      const auto text =
          loaded_ ? describe_difference(*loaded_, name, *known.declared) : std::nullopt;
      if (text) warn(*text);
    } else if (const auto opened = known.opened.lock(); opened && saved != nullptr) {
      opened->lr = saved->lr;
      if (rate_waits) outdated.push_back(opened);
    }
  }
  return outdated;
}

}  // namespace plait::ps
