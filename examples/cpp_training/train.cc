// Data-parallel training of a small network that tells two spirals apart.
//
//   cmake -S examples/cpp_training -B build/example -Dplait_DIR="$(plait --cmake-dir)"
//   cmake --build build/example
//   plait run -n 2 build/example/train
//
// The program is written in serial order and never waits inside a step. Each instruction says what
// it reads and writes, so a layer's gradient is exchanged and applied while the backward pass is
// still in the layers below.

#include <plait/plait.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <numbers>
#include <random>
#include <utility>
#include <vector>

namespace {

using Floats = std::vector<float>;

constexpr size_t kBatch = 64;  // Rows on each rank.
constexpr size_t kWidth = 64;
constexpr int kSteps = 600;
constexpr int kStepsPerReport = 100;
constexpr float kLearningRate = 0.05F;
constexpr float kMomentum = 0.9F;

// A linear map, followed by ReLU unless it is the last. The weights' last row is the bias.
struct Layer {
  Layer(size_t input_count, size_t output_count, bool has_relu, std::mt19937& random)
      : inputs(input_count), outputs(output_count), relu(has_relu) {
    std::normal_distribution<float> normal(0, std::sqrt(2.0F / static_cast<float>(inputs + 1)));
    std::ranges::generate(weights, [&] { return normal(random); });
  }

  void forward(const Floats& x) {
    for (size_t row = 0; row < kBatch; ++row) {
      float* const out = &y[row * outputs];
      std::copy_n(&weights[inputs * outputs], outputs, out);
      for (size_t i = 0; i < inputs; ++i) {
        const float value = x[row * inputs + i];
        for (size_t o = 0; o < outputs; ++o) out[o] += value * weights[i * outputs + o];
      }
      for (size_t o = 0; relu && o < outputs; ++o) out[o] = std::max(out[o], 0.0F);
    }
  }

  void backward(const Floats& x, Floats& dx) {
    std::ranges::fill(gradient, 0.0F);
    for (size_t row = 0; row < kBatch; ++row) {
      float* const delta = &dy[row * outputs];
      for (size_t o = 0; o < outputs; ++o) {
        if (relu && y[row * outputs + o] == 0) delta[o] = 0;
        gradient[inputs * outputs + o] += delta[o];
      }
      for (size_t i = 0; i < inputs; ++i) {
        float sum = 0;
        for (size_t o = 0; o < outputs; ++o) {
          gradient[i * outputs + o] += x[row * inputs + i] * delta[o];
          sum += weights[i * outputs + o] * delta[o];
        }
        dx[row * inputs + i] = sum;
      }
    }
  }

  void update() {
    for (size_t i = 0; i < weights.size(); ++i) {
      velocity[i] = kMomentum * velocity[i] + gradient[i];
      weights[i] -= kLearningRate * velocity[i];
    }
  }

  size_t inputs;
  size_t outputs;
  bool relu;
  Floats weights = Floats((inputs + 1) * outputs);
  Floats gradient = Floats(weights.size());
  Floats velocity = Floats(weights.size());
  Floats y = Floats(kBatch * outputs);
  Floats dy = Floats(y.size());
};

struct Batch {
  void draw() {
    std::uniform_real_distribution<float> radius(0.1F, 1);
    for (size_t row = 0; row < kBatch; ++row) {
      const float r = radius(random);
      labels[row] = static_cast<float>(row % 2);
      const float angle = std::numbers::pi_v<float> * (2.5F * r + labels[row]);
      x[2 * row] = 2 * r * std::cos(angle);
      x[2 * row + 1] = 2 * r * std::sin(angle);
    }
  }

  std::mt19937 random;
  Floats x = Floats(2 * kBatch);
  Floats dx = Floats(x.size());
  Floats labels = Floats(kBatch);
};

// Returns the mean cross-entropy, and sets its gradient.
float logistic_loss(Layer& last, const Floats& labels) {
  float loss = 0;
  for (size_t row = 0; row < kBatch; ++row) {
    const float z = last.y[row];
    loss += std::max(z, 0.0F) - z * labels[row] + std::log1p(std::exp(-std::abs(z)));
    last.dy[row] = (1 / (1 + std::exp(-z)) - labels[row]) / kBatch;
  }
  return loss / kBatch;
}

class Trainer {
 public:
  explicit Trainer(const plait::Context& context)
      : world_(context.world()), engine_(context.engine()), batch_{std::mt19937(world_.rank())} {
    std::mt19937 random(world_.rank() + 1000);
    layers_.emplace_back(2, kWidth, true, random);
    for (int i = 0; i < 3; ++i) layers_.emplace_back(kWidth, kWidth, true, random);
    layers_.emplace_back(kWidth, 1, false, random);
    for (Layer& layer : layers_) world_.broadcast(layer.weights, 0);
  }
  // Pending instructions refer to the members, so they must end first.
  ~Trainer() { engine_.shutdown(); }

  void submit_step() {
    engine_.submit(
        {.name = "draw", .writes = {batch_.x, batch_.labels}, .run = [this] { batch_.draw(); }});
    for (size_t i = 0; i < layers_.size(); ++i) submit_forward(i);
    Layer& last = layers_.back();
    engine_.submit({.name = "loss",
                    .reads = {last.y, batch_.labels},
                    .writes = {last.dy, loss_},
                    .run = [this, &last] {
                      loss_[0] += logistic_loss(last, batch_.labels) / kStepsPerReport;
                      in_backward_ = true;
                    }});
    for (size_t i = layers_.size(); i-- > 0;) submit_backward(i);
  }

  // The mean loss over all ranks and all steps since the last call. It waits for those steps.
  float take_loss() {
    world_.all_reduce(loss_, plait::ReduceOp::avg);
    return std::exchange(loss_[0], 0.0F);
  }

  bool weights_agree() const {
    return std::ranges::all_of(layers_, [this](const Layer& layer) {
      Floats low = layer.weights;
      Floats high = layer.weights;
      world_.all_reduce(low, plait::ReduceOp::min);
      world_.all_reduce(high, plait::ReduceOp::max);
      return low == high;
    });
  }

  int overlapped_exchanges() const { return overlapped_; }

 private:
  Floats& input_of(size_t i) { return i == 0 ? batch_.x : layers_[i - 1].y; }

  void submit_forward(size_t i) {
    Layer& layer = layers_[i];
    const Floats& x = input_of(i);
    engine_.submit(
        {.name = "forward", .reads = {x, layer.weights}, .writes = {layer.y}, .run = [&] {
           layer.forward(x);
         }});
  }

  void submit_backward(size_t i) {
    Layer& layer = layers_[i];
    const Floats& x = input_of(i);
    Floats& dx = i == 0 ? batch_.dx : layers_[i - 1].dy;
    engine_.submit({.name = "backward",
                    .reads = {x, layer.y, layer.weights},
                    .writes = {layer.dy, layer.gradient, dx},
                    .run = [this, i, &layer, &x, &dx] {
                      layer.backward(x, dx);
                      if (i == 0) in_backward_ = false;
                    }});
    world_.all_reduce(layer.gradient, plait::ReduceOp::avg, {.async_op = true});
    engine_.submit({.name = "update",
                    .reads = {layer.gradient},
                    .writes = {layer.weights, layer.velocity},
                    .run = [this, &layer] {
                      if (in_backward_) ++overlapped_;
                      layer.update();
                    }});
  }

  const plait::Group& world_;
  plait::Engine& engine_;
  Batch batch_;
  std::vector<Layer> layers_;
  Floats loss_ = {0};
  std::atomic<bool> in_backward_{false};
  std::atomic<int> overlapped_{0};
};

}  // namespace

int main() try {
  const plait::Context context;
  const bool prints = context.world().rank() == 0;
  Trainer trainer(context);
  for (int step = 1; step <= kSteps; ++step) {
    trainer.submit_step();
    if (step % kStepsPerReport != 0) continue;
    const float loss = trainer.take_loss();
    if (prints) std::printf("step %d: loss %.4f\n", step, loss);
  }
  context.cluster_sync();

  const bool agree = trainer.weights_agree();
  if (prints) {
    std::printf("%d exchanges ended during a backward pass\n", trainer.overlapped_exchanges());
    std::printf("the ranks' weights %s\n", agree ? "are identical" : "differ");
  }
  return agree ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
