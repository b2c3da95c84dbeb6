// Validates a user's TableOptions into a TableSpec, and describes specs for error messages. Pure
// functions: no shared state.

#include "ps/table_spec.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/text.h"

namespace plait::ps {
namespace {

constexpr int64_t kMaxDenseRows = int64_t{1} << 40;
constexpr std::array kOptimizerNames = {"SGD", "Adagrad", "RowwiseAdagrad", "Adam", "Ftrl"};

// The shortest text that reads back as `value`.
std::string exact(auto value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

// Each check returns the value, or throws an ArgumentError that names the table and the option.
struct Checker {
  const std::string& table;

  template <typename Number>
  Number require(bool holds, const char* what, Number value, std::string_view wanted) const {
    if (holds) return value;
    throw ArgumentError(
        str_format("{}: {} is {}, but must {}", title_of(table), what, exact(value), wanted));
  }
  double finite(const char* what, double value) const {
    const bool fits = std::abs(value) <= std::numeric_limits<float>::max();
    return require(fits, what, value, "be a finite float32");
  }
  double not_negative(const char* what, double value) const {
    return require(finite(what, value) >= 0, what, value, "be 0 or more");
  }
  double positive(const char* what, double value) const {
    const bool is_positive = finite(what, value) >= std::numeric_limits<float>::min();
    return require(is_positive, what, value, "be more than 0");
  }
  double fraction(const char* what, double value) const {
    return require(value >= 0 && value < 1, what, value, "be at least 0 and less than 1");
  }
  int64_t up_to(const char* what, int64_t value, int64_t high) const {
    return require(value >= 1 && value <= high, what, value, str_format("be from 1 to {}", high));
  }
};

void read_optimizer(const Checker& check, const Optimizer& optimizer, TableSpec& spec) {
  spec.shape.optimizer = static_cast<OptimizerKind>(optimizer.index());
  const auto read = [&]<typename Kind>(const Kind& given) {
    spec.lr = given.lr;
    if constexpr (!std::is_same_v<Kind, Ftrl>) {
      spec.weight_decay = check.not_negative("weight_decay", given.weight_decay);
    }
    if constexpr (std::is_same_v<Kind, Adam>) {
      spec.decoupled_weight_decay = given.decoupled_weight_decay && given.weight_decay != 0;
      spec.beta1 = check.fraction("the first beta", given.beta1);
      spec.beta2 = check.fraction("the second beta", given.beta2);
      spec.eps = check.positive("eps", given.eps);
    } else if constexpr (std::is_same_v<Kind, Ftrl>) {
      spec.beta1 = check.positive("beta", given.beta);
      spec.l1 = check.not_negative("l1", given.l1);
      spec.l2 = check.not_negative("l2", given.l2);
    } else if constexpr (!std::is_same_v<Kind, SGD>) {
      spec.lr_decay = check.not_negative("lr_decay", given.lr_decay);
      spec.initial_accumulator =
          check.not_negative("initial_accumulator_value", given.initial_accumulator_value);
      spec.eps = check.positive("eps", given.eps);
    }
  };
  std::visit(read, optimizer);
  spec.check_lr(check.table, spec.lr);
}

void read_initializer(const Checker& check, const Initializer& init, TableSpec& spec) {
  spec.distribution = static_cast<Distribution>(init.index());
  if (const auto* normal = std::get_if<Normal>(&init)) {
    spec.init_first = check.finite("mean", normal->mean);
    spec.init_second = check.not_negative("std", normal->std);
  } else if (const auto* uniform = std::get_if<Uniform>(&init)) {
    spec.init_first = check.finite("low", uniform->low);
    spec.init_second = check.finite("high", uniform->high);
    check.require(uniform->high >= uniform->low, "high", uniform->high, "be at least low");
  }
}

std::string describe_optimizer(const TableSpec& spec) {
  std::string text = str_format(
      "{}(lr={}", kOptimizerNames[static_cast<size_t>(spec.shape.optimizer)], exact(spec.lr));
  if (spec.shape.optimizer == OptimizerKind::adam) {
    text += str_format(", betas=({}, {})", exact(spec.beta1), exact(spec.beta2));
  } else if (spec.shape.optimizer == OptimizerKind::ftrl) {
    text +=
        str_format(", beta={}, l1={}, l2={}", exact(spec.beta1), exact(spec.l1), exact(spec.l2));
  }
  if (spec.lr_decay != 0) text += ", lr_decay=" + exact(spec.lr_decay);
  if (spec.initial_accumulator != 0) {
    text += ", initial_accumulator_value=" + exact(spec.initial_accumulator);
  }
  if (spec.eps != 0) text += ", eps=" + exact(spec.eps);
  if (spec.weight_decay != 0) text += ", weight_decay=" + exact(spec.weight_decay);
  if (spec.decoupled_weight_decay) text += ", decoupled_weight_decay=True";
  return text + ')';
}

// The options that fix a table's size.
std::string describe_size(const TableShape& shape) {
  return str_format("dim={}{}{}", shape.dim,
                    shape.dense() ? str_format(", rows={}", shape.dense_rows) : "",
                    shape.weight_type == WeightType::bfloat16 ? ", dtype=bfloat16" : "");
}

std::string describe_initializer(const TableSpec& spec) {
  if (spec.distribution == Distribution::zeros) return "Zeros()";
  const std::string first = exact(spec.init_first), second = exact(spec.init_second);
  return spec.distribution == Distribution::normal
             ? str_format("Normal(mean={}, std={})", first, second)
             : str_format("Uniform(low={}, high={})", first, second);
}

}  // namespace

std::string title_of(const std::string& name) { return "table " + quote(name); }

bool TableShape::valid() const {
  return dim >= 1 && dim <= kMaxDim && optimizer <= OptimizerKind::ftrl &&
         dense_rows <= kMaxDenseRows && weight_type <= WeightType::bfloat16;
}

size_t TableShape::state_floats() const {
  if (optimizer == OptimizerKind::sgd) return 0;
  if (optimizer == OptimizerKind::rowwise_adagrad) return 1;
  return optimizer == OptimizerKind::adagrad ? dim : 2 * size_t{dim};
}

std::string TableShape::describe() const {
  return str_format("{}, optimizer={}", describe_size(*this),
                    kOptimizerNames[static_cast<size_t>(optimizer)]);
}

TableSpec TableSpec::from(const std::string& name, const TableOptions& options) {
  if (name.empty() || name.size() > kMaxTableNameBytes) {
    throw ArgumentError(str_format("a table's name has from 1 to {} bytes, not {}",
                                   kMaxTableNameBytes, name.size()));
  }
  const Checker check{name};
  TableSpec spec;
  spec.shape.dim = check.up_to("dim", options.dim, kMaxDim);
  spec.shape.weight_type = options.weight_type;
  check.require(options.weight_type <= WeightType::bfloat16, "weight_type",
                static_cast<int>(options.weight_type), "be float32 or bfloat16");
  spec.seed = options.seed;
  spec.admit_after = check.up_to("admit_after", options.admit_after, kMaxCount);
  if (options.max_bytes) spec.max_bytes = check.up_to("max_bytes", *options.max_bytes, INT64_MAX);
  if (options.rows) {
    spec.shape.dense_rows = check.up_to("rows", *options.rows, kMaxDenseRows);
    check.require(spec.admit_after == 1, "admit_after", spec.admit_after, "be 1 in a dense table");
  }
  read_optimizer(check, options.optimizer, spec);
  read_initializer(check, options.init, spec);
  return spec;
}

void TableSpec::check_lr(const std::string& name, double rate) const {
  const Checker check{name};
  if (shape.optimizer == OptimizerKind::ftrl) check.positive("lr", rate);  // FTRL divides by it.
  check.not_negative("lr", rate);
}

std::string TableSpec::describe() const {
  return str_format("{}, optimizer={}, init={}, seed={}{}{}", describe_size(shape),
                    describe_optimizer(*this), describe_initializer(*this), seed,
                    admit_after != 1 ? str_format(", admit_after={}", admit_after) : "",
                    max_bytes != 0 ? str_format(", max_bytes={}", max_bytes) : "");
}

}  // namespace plait::ps
