#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <numeric>
#include <vector>

#include "base/hash.h"
#include "plait/ps.h"
#include "ps/checkpoint/file.h"

// What the parameter server's tests share.

namespace plait::ps {

inline std::vector<Key> first_keys(size_t count) {
  std::vector<Key> keys(count);
  std::iota(keys.begin(), keys.end(), 0);
  return keys;
}

inline std::vector<float> floats_of(const Array& rows) {
  const auto* const first = static_cast<const float*>(rows.data());
  return {first, first + rows.count()};
}

// Its rows start at zero, and each push subtracts its gradients.
inline TableOptions counter(int64_t dim) {
  return {.dim = dim, .optimizer = SGD{1}, .init = Zeros{}};
}

// Gives each test an empty folder.
class FolderTest : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  const Path folder = Path(testing::TempDir()) / ("plait-ps-" + to_hex(random_id()));
};

}  // namespace plait::ps
