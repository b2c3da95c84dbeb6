// The fuzzer's entry point without libFuzzer: well-formed inputs, damaged by seed.

#include <gtest/gtest.h>

#include <array>

#include "base/failure.h"
#include "cluster/process.h"
#include "fuzz/decoders.h"
#include "rendezvous/bootstrap_info.h"
#include "simulator/timeline.h"
#include "transport/tcp/handshake.h"
#include "transport/ucx/packets.h"

namespace plait::fuzz {
namespace {

using Input = std::vector<std::byte>;

Input input_of(Decoder decoder, std::initializer_list<Bytes> pieces) {
  Input input{static_cast<std::byte>(decoder)};
  for (const Bytes piece : pieces) input.insert(input.end(), piece.begin(), piece.end());
  return input;
}

std::vector<Input> well_formed_inputs() {
  const auto text = [](std::string_view words) { return std::as_bytes(std::span(words)); };
  const JobKey key("a stranger's key");
  Handshake acceptor = Handshake::accept(key, 1, /*wants_tls=*/true);
  Handshake dialler = Handshake::dial(key, 2, 1, /*wants_tls=*/false);
  const Input challenge = acceptor.take_output();
  dialler.receive(challenge);
  const Input proof = dialler.take_output();
  acceptor.receive(proof);
  acceptor.answer(true);

  Writer frames;
  frames.put(std::array<uint64_t, 8>{0, 3, 0x636261, 16, 1, 2, 8, 3});
  Writer process;
  Process{.host_name = "host", .address = "address", .core_mask = {1, 2}}.write(process);
  const BootstrapInfo info{std::string(32, 'a'), "plait-socket",
                           Endpoint::parse("tcp:00000000000000ff:1@::1")};
  Writer failure;
  Failure{Failure::Kind::peer, "text", {1, 2}}.write(failure);
  return {input_of(Decoder::frames, {frames.bytes()}),
          input_of(Decoder::acceptor, {proof}),
          input_of(Decoder::dialler, {challenge, acceptor.take_output()}),
          input_of(Decoder::tcp_address, {text("tcp:00000000000000ff:4000@127.0.0.1,::1")}),
          input_of(Decoder::ucx_address, {text("ucx:00ff17")}),
          input_of(Decoder::ucx_packet,
                   {bytes_of(ucx::PacketHeader{7, 0, ucx::PacketHeader::Kind::hello}),
                    ucx::write_hello(key, 7, text("from"), text("to"))}),
          input_of(Decoder::process, {process.bytes()}),
          input_of(Decoder::bootstrap_info, {text(info.text())}),
          input_of(Decoder::failure, {failure.bytes()})};
}

void damage(Input& input, sim::Random& random) {
  const auto place = input.begin() + 1 + random.below(std::ssize(input));
  const auto byte = static_cast<std::byte>(random.pick({0, 1, 0x7f, 0xff, random.below(256)}));
  if (place == input.end() || random.one_in(4)) {
    input.insert(place, 1 + random.below(size_t{9}), byte);
  } else if (random.one_in(4)) {
    input.erase(place, random.one_in(2) ? place + 1 : input.end());
  } else {
    *place = byte;
  }
}

TEST(Decoders, SurviveDamagedInput) {
  constexpr int kRounds = 10'000;
  const std::vector<Input> inputs = well_formed_inputs();
  ASSERT_EQ(inputs.size(), kDecoders);
  for (const Input& whole : inputs) {
    const auto decoder = static_cast<Decoder>(whole[0]);
    // A failure that is read well is raised.
    EXPECT_EQ(feed(whole), decoder != Decoder::failure) << static_cast<int>(decoder);
    sim::Random random(static_cast<uint64_t>(decoder));
    for (int generation = 0; generation < kRounds; ++generation) {
      Input input = whole;
      for (int count = 1 + random.below(4); count > 0; --count) damage(input, random);
      input.shrink_to_fit();  // So that AddressSanitizer sees a read beyond it.
      feed(input);
    }
  }
}

}  // namespace
}  // namespace plait::fuzz
