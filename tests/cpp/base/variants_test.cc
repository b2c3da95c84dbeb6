#include "base/variants.h"

#include <gmock/gmock.h>

namespace plait {
namespace {

TEST(Variants, GroupsRanksByTextInOrderOfFirstAppearance) {
  Variants variants;
  EXPECT_TRUE(variants.agree());
  for (const Rank rank : {0, 1, 2}) variants.add(rank, "z");
  EXPECT_TRUE(variants.agree());
  variants.add(3, "a");
  variants.add(4, "z");
  EXPECT_FALSE(variants.agree());
  EXPECT_EQ(variants.describe(), "\n  ranks 0-2, 4: z\n  rank 3: a");
}

TEST(Variants, CountsTheRanksWhoseTextsItDoesNotKeep) {
  Variants variants;
  for (Rank rank = 0; rank < 20; ++rank) variants.add(rank, std::to_string(rank));
  variants.add(20, "15");
  EXPECT_THAT(variants.describe("calls"),
              testing::EndsWith("\n  ranks 15, 20: 15\n  other calls on 4 more ranks"));
}

TEST(Variants, KeepsSomeMoreTextsIfTheirCategoryIsNew) {
  Variants variants;
  for (Rank rank = 0; rank < 20; ++rank) variants.add(rank, std::to_string(rank));
  for (Rank rank = 20; rank < 40; ++rank) variants.add(rank, std::to_string(rank), rank);
  EXPECT_THAT(variants.describe(), testing::HasSubstr("\n  rank 15: 15\n  rank 20: 20\n"));
  EXPECT_THAT(variants.describe(),
              testing::EndsWith("\n  rank 35: 35\n  other values on 8 more ranks"));
}

}  // namespace
}  // namespace plait
