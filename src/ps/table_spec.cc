#include "ps/spec.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/text.h"

namespace plait::ps {
namespace {

constexpr int64_t kMaxDenseRows = int64_t{1} << 40;
constexpr std::array kRuleNames = {"SGD", "Adagrad", "RowwiseAdagrad", "Adam", "Ftrl"};

// The shortest text that reads back as `value`.
std::string exact(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

struct Checker {
  const std::string& table;

  void require(bool holds, const char* what, const std::string& value, const char* wanted) const {
    if (holds) return;
    throw ArgumentError(concat(title_of(table), ": ", what, " is ", value, ", but must ", wanted));
  }
  double finite(const char* what, double value) const {
    require(std::abs(value) <= std::numeric_limits<float>::max(), what, exact(value),
            "be a finite float32");
    return value;
  }
  double not_negative(const char* what, double value) const {
    require(finite(what, value) >= 0, what, exact(value), "be 0 or more");
    return value;
  }
  double positive(const char* what, double value) const {
    require(finite(what, value) >= std::numeric_limits<float>::min(), what, exact(value),
            "be more than 0");
    return value;
  }
  double fraction(const char* what, double value) const {
    require(value >= 0 && value < 1, what, exact(value), "be at least 0 and less than 1");
    return value;
  }
  int64_t up_to(const char* what, int64_t value, int64_t high) const {
    require(value >= 1 && value <= high, what, concat(value),
            concat("be from 1 to ", high).c_str());
    return value;
  }
};

void read_optimizer(const Checker& check, const Optimizer& optimizer, Spec& spec) {
  spec.shape.rule = static_cast<Rule>(optimizer.index());
  const auto read = [&]<typename Kind>(const Kind& given) {
    spec.lr = given.lr;
    if constexpr (std::is_same_v<Kind, Adam>) {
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

void read_initializer(const Checker& check, const Initializer& init, Spec& spec) {
  spec.distribution = static_cast<Distribution>(init.index());
  if (const auto* normal = std::get_if<Normal>(&init)) {
    spec.init_first = check.finite("mean", normal->mean);
    spec.init_second = check.not_negative("std", normal->std);
  } else if (const auto* uniform = std::get_if<Uniform>(&init)) {
    spec.init_first = check.finite("low", uniform->low);
    spec.init_second = check.finite("high", uniform->high);
    check.require(uniform->high >= uniform->low, "high", exact(uniform->high), "be at least low");
  }
}

std::string describe_optimizer(const Spec& spec) {
  std::string text =
      concat(kRuleNames[static_cast<size_t>(spec.shape.rule)], "(lr=", exact(spec.lr));
  if (spec.shape.rule == Rule::adam) {
    text += concat(", betas=(", exact(spec.beta1), ", ", exact(spec.beta2), ')');
  } else if (spec.shape.rule == Rule::ftrl) {
    text += concat(", beta=", exact(spec.beta1), ", l1=", exact(spec.l1), ", l2=", exact(spec.l2));
  }
  if (spec.lr_decay != 0) text += ", lr_decay=" + exact(spec.lr_decay);
  if (spec.initial_accumulator != 0) {
    text += ", initial_accumulator_value=" + exact(spec.initial_accumulator);
  }
  if (spec.eps != 0) text += ", eps=" + exact(spec.eps);
  return text + ')';
}

std::string describe_initializer(const Spec& spec) {
  if (spec.distribution == Distribution::zeros) return "Zeros()";
  const bool normal = spec.distribution == Distribution::normal;
  return concat(normal ? "Normal(mean=" : "Uniform(low=", exact(spec.init_first),
                normal ? ", std=" : ", high=", exact(spec.init_second), ')');
}

}  // namespace

std::string title_of(const std::string& name) { return "table " + quote(name); }

bool Shape::valid() const {
  return dim >= 1 && dim <= kMaxDim && rule <= Rule::ftrl && dense_rows <= kMaxDenseRows;
}

size_t Shape::state_floats() const {
  switch (rule) {
    case Rule::sgd:
      return 0;
    case Rule::rowwise_adagrad:
      return 1;
    case Rule::adagrad:
      return dim;
    default:
      return 2 * size_t{dim};
  }
}

std::string Shape::describe() const {
  return concat("dim=", dim, dense() ? concat(", rows=", dense_rows) : "",
                ", optimizer=", kRuleNames[static_cast<size_t>(rule)]);
}

Spec Spec::from(const std::string& name, const TableOptions& options) {
  if (name.empty() || name.size() > kMaxTableNameBytes) {
    throw ArgumentError(
        concat("a table's name has from 1 to ", kMaxTableNameBytes, " bytes, not ", name.size()));
  }
  const Checker check{name};
  Spec spec;
  spec.shape.dim = check.up_to("dim", options.dim, kMaxDim);
  spec.seed = options.seed;
  spec.admit_after = check.up_to("admit_after", options.admit_after, kMaxCount);
  if (options.max_bytes) spec.max_bytes = check.up_to("max_bytes", *options.max_bytes, INT64_MAX);
  if (options.rows) {
    spec.shape.dense_rows = check.up_to("rows", *options.rows, kMaxDenseRows);
    check.require(spec.admit_after == 1, "admit_after", concat(spec.admit_after),
                  "be 1 in a dense table");
  }
  read_optimizer(check, options.optimizer, spec);
  read_initializer(check, options.init, spec);
  return spec;
}

void Spec::check_lr(const std::string& name, double rate) const {
  if (shape.rule == Rule::ftrl) {
    Checker{name}.positive("lr", rate);
  } else {
    Checker{name}.not_negative("lr", rate);
  }
}

std::string Spec::describe() const {
  return concat("dim=", shape.dim, shape.dense() ? concat(", rows=", shape.dense_rows) : "",
                ", optimizer=", describe_optimizer(*this), ", init=", describe_initializer(*this),
                ", seed=", seed, admit_after != 1 ? concat(", admit_after=", admit_after) : "",
                max_bytes != 0 ? concat(", max_bytes=", max_bytes) : "");
}

}  // namespace plait::ps
