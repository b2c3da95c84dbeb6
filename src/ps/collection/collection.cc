// The public classes of plait/ps_collection.h. They hold only shared pointers. The job's call lock
// (in JobCore) guards a lookup's state.

#include <array>

#include "base/text.h"
#include "ps/collection/lookup_state.h"
#include "ps/job_core.h"
#include "ps/row_chunk.h"

namespace plait::ps {

Collection::Collection(const std::vector<Feature>& features) {
  if (features.empty()) throw ArgumentError("a collection needs a feature");
  core_ = features[0].table.core_;
  std::vector<FeatureState> states;
  size_t column = 0;
  for (const Feature& feature : features) {
    if (feature.table.core_ != core_) {
      throw ArgumentError(str_format("{} and {} are of different jobs, so no collection has both",
                                     title_of(features[0].table.name()),
                                     title_of(feature.table.name())));
    }
    if (feature.pooling > Pooling::max) throw ArgumentError("a feature's pooling is unknown");
    states.push_back({feature.table.state_, feature.pooling, column});
    column += feature.table.dim();
  }
  features_ = std::make_shared<const std::vector<FeatureState>>(std::move(states));
}

size_t Collection::features() const { return features_->size(); }

Lookup Collection::start(const Bags& bags, const std::vector<bool>& create) const {
  auto state = std::make_shared<LookupState>(features_, bags, BagKernels::for_isa(core_->isa));
  core_->run("lookup", [&](Client& client) { return state->start(client, bags, create); });
  return {core_, std::move(state)};
}

Lookup::Lookup(std::shared_ptr<JobCore> core, std::shared_ptr<LookupState> state)
    : core_(std::move(core)), state_(std::move(state)) {}

bool Lookup::matches(const Bags& bags) const { return state_->matches(bags); }

Array Lookup::wait(bool keep_rows) const {
  const Buffer pooled =
      core_->run("lookup", [&](Client& client) { return state_->finish(client, keep_rows); });
  return to_array(pooled, std::array<int64_t, 2>{static_cast<int64_t>(state_->samples()),
                                                 static_cast<int64_t>(state_->width())});
}

Gradients Lookup::gradients(std::span<const float> gradient,
                            const std::vector<bool>& trained) const {
  return {core_, core_->with_client("gradients()", [&](Client& client) {
            return std::make_shared<Transfer>(state_->gradients(client, gradient, trained));
          })};
}

Array Lookup::weight_gradients(std::span<const float> gradient) const {
  const Buffer gradients = core_->with_client("weight_gradients()", [&](Client& client) {
    return state_->weight_gradients(client, gradient);
  });
  return to_array(gradients, std::array{static_cast<int64_t>(state_->id_count())});
}

}  // namespace plait::ps
