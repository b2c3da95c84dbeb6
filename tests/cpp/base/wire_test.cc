#include "base/wire.h"

#include <gtest/gtest.h>

#include <tuple>

namespace plait {
namespace {

TEST(Wire, AReaderRefusesEveryTruncationAndAnAbsurdLength) {
  Writer writer;
  writer.put(uint16_t{7}).put_text("text").put_list(std::vector<uint64_t>{1, 2});
  const auto read = [](Bytes bytes) {
    Reader reader(bytes);
    return std::tuple{reader.get<uint16_t>(), reader.get_text(), reader.get_list<uint64_t>()};
  };
  EXPECT_EQ(read(writer.bytes()), std::tuple(7, "text", std::vector<uint64_t>{1, 2}));
  for (size_t size = 0; size < writer.bytes().size(); ++size) {
    EXPECT_THROW(read(writer.bytes().first(size)), Error);
  }
  EXPECT_THROW(Reader(bytes_of(~uint64_t{0})).get_list<uint64_t>(), Error);
}

}  // namespace
}  // namespace plait
