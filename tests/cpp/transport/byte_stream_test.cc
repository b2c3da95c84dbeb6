#include "transport/byte_stream.h"

#include <gmock/gmock.h>

#include <deque>
#include <random>

namespace plait {
namespace {

std::vector<std::byte> random_bytes(std::mt19937& random, size_t size) {
  std::vector<std::byte> bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

bool copy_fragment(StreamReceiver<int>::Entry& entry, Bytes fragment) {
  std::ranges::copy(fragment, entry.rest.begin());
  return true;
}

TEST(ByteStream, DeliversEveryBufferWhateverTheRoomAndTheCuts) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Fragmentation rule{.max_bytes = 64 * (1 + random() % 4), .coalesce = seed % 2 == 0};
    std::deque<std::vector<std::byte>> inputs;
    std::deque<std::vector<std::byte>> outputs;
    StreamSender<int> sender;
    StreamReceiver<int> receiver;
    for (int tag = 0; tag < 6; ++tag) {
      sender.push(inputs.emplace_back(random_bytes(random, 1 + random() % 900)), tag);
      receiver.post(outputs.emplace_back(inputs.back().size()), tag);
    }
    std::vector<int> sent;
    std::vector<int> filled;
    const auto send = [&](int, Bytes first, Bytes second) {
      if (random() % 3 == 0) return false;
      EXPECT_LE(first.size() + second.size(), rule.max_bytes);
      std::vector<std::byte> message(first.begin(), first.end());
      message.insert(message.end(), second.begin(), second.end());
      receiver.receive(message, [&](int tag) { filled.push_back(tag); });
      return true;
    };
    while (!sender.empty()) sender.pump(rule, send, [&](int tag) { sent.push_back(tag); });
    EXPECT_EQ(outputs, inputs);
    EXPECT_THAT(sent, testing::ElementsAre(0, 1, 2, 3, 4, 5));
    EXPECT_EQ(filled, sent);
  }
}

TEST(ByteStream, ASenderStopsAtTheWindowUntilABufferIsPosted) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const std::vector<std::byte> input = random_bytes(random, 1024);
  StreamSender<int> sender(256);
  StreamReceiver<int> receiver(256);
  const auto pump = [&] {
    const auto send = [&](int, Bytes fragment, Bytes) {
      receiver.receive_or_keep(fragment, copy_fragment);
      return true;
    };
    return sender.pump({.max_bytes = 128, .burst = 100}, send, [](int) {});
  };
  sender.push(input);
  EXPECT_TRUE(pump());
  EXPECT_EQ(sender.sent(), 256);
  EXPECT_FALSE(pump());
  EXPECT_FALSE(receiver.grant_is_due());

  std::vector<std::byte> output(input.size());
  receiver.post(output);
  receiver.store_kept(copy_fragment);
  EXPECT_TRUE(receiver.grant_is_due());
  sender.on_grant(receiver.grant());
  EXPECT_TRUE(pump());
  EXPECT_EQ(output, input);
}

TEST(ByteStream, RefusesBytesBeyondTheGrantOrTheBuffers) {
  const std::vector<std::byte> fragment(65);
  EXPECT_THROW(StreamReceiver<int>(64).receive_or_keep(fragment, copy_fragment), Error);
  std::vector<std::byte> output(64);
  StreamReceiver<int> receiver;
  receiver.post(output);
  EXPECT_THROW(receiver.receive(fragment, [](int) {}), Error);
}

}  // namespace
}  // namespace plait
