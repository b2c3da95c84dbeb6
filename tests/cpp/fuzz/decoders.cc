// Feeds arbitrary bytes to the decoders that read an outsider's data. The first byte picks the
// decoder. It may throw Error; anything else, such as a crash, a sanitizer's report or a broken
// invariant, is a finding.

#include "fuzz/decoders.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/failure.h"
#include "cluster/process.h"
#include "rendezvous/bootstrap_info.h"
#include "transport/tcp/endpoint.h"
#include "transport/tcp/frames.h"
#include "transport/tcp/handshake.h"
#include "transport/ucx/packets.h"

namespace plait::fuzz {
namespace {

void require_invariant(bool holds, const char* what) {
  if (holds) return;
  (void)std::fprintf(stderr, "broken invariant: %s\n", what);
  std::abort();
}

std::string_view text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

Bytes take(Bytes& input, size_t size_bytes) {
  const Bytes taken = input.first(std::min(size_bytes, input.size()));
  input = input.subspan(taken.size());
  return taken;
}

// The stream comes in pieces, and each message must be the stream's own bytes.
void read_frames(Bytes stream) {
  const size_t piece_bytes = 1 + stream.size() % 23 * (stream.size() % 5);
  FrameReader reader;
  FrameReader::SpareBuffers spares;
  size_t position = 0;
  for (Bytes rest = stream; !rest.empty(); reader.release_buffer(spares)) {
    const std::span<std::byte> space = reader.space(spares);
    require_invariant(!space.empty(), "there is space for the next bytes");
    const Bytes piece = take(rest, std::min(piece_bytes, space.size()));
    std::copy(piece.begin(), piece.end(), space.begin());
    reader.commit(piece.size());
    while (const std::optional<Bytes> message = reader.next()) {
      require_invariant(message->size() <= kMaxMessageBytes, "messages are bounded");
      require_invariant(text_of(stream).substr(position + 8, message->size()) == text_of(*message),
                        "a message is what was sent");
      position += 8 + (message->size() + 7) / 8 * 8;
    }
  }
}

void feed_handshake(Handshake handshake, Bytes stream) {
  while (!stream.empty() && handshake.wanted_bytes() != 0) {
    handshake.receive(take(stream, std::min(handshake.wanted_bytes(), 1 + stream.size() % 37)));
    require_invariant(handshake.take_output().size() <= 256, "a stranger gets little back");
  }
  require_invariant(handshake.state() != Handshake::State::authenticated &&
                        handshake.state() != Handshake::State::accepted,
                    "nobody passes without the key");
}

void read_ucx_packet(const JobKey& key, Bytes packet) {
  const std::optional<ucx::PacketHeader> header = ucx::PacketHeader::read(packet);
  if (!header) return;
  const Bytes body = packet.subspan(sizeof(ucx::PacketHeader));
  require_invariant(body.size() <= kMaxMessageBytes, "packets are bounded");
  require_invariant(!ucx::read_hello(key, header->cookie, body, packet),
                    "nobody passes without the key");
}

void decode(Decoder decoder, Bytes input) {
  static const JobKey key("a key that no input has");
  Reader reader(input);
  switch (decoder) {
    case Decoder::frames:
      return read_frames(input);
    case Decoder::acceptor:
      return feed_handshake(Handshake::accept(key, 1, /*wants_tls=*/true), input);
    case Decoder::dialler:
      return feed_handshake(Handshake::dial(key, 2, 1, /*wants_tls=*/false), input);
    case Decoder::tcp_address: {
      const std::string text = Endpoint::parse(text_of(input)).text();
      return require_invariant(Endpoint::parse(text).text() == text,
                               "an address keeps its meaning");
    }
    case Decoder::ucx_address:
      return require_invariant(
          ucx::address_text(ucx::parse_address(text_of(input))) == text_of(input),
          "an address keeps its meaning");
    case Decoder::ucx_packet:
      return read_ucx_packet(key, input);
    case Decoder::process:
      return require_invariant(!Process::read(reader).describe().empty(),
                               "a process has a description");
    case Decoder::bootstrap_info: {
      const std::optional<BootstrapInfo> info = BootstrapInfo::parse(text_of(input));
      Reader::require(info.has_value());
      const std::optional<BootstrapInfo> again = BootstrapInfo::parse(info->text());
      return require_invariant(!again || again->text() == info->text(),
                               "a ticket keeps its meaning");
    }
    case Decoder::failure:
      Failure::read(reader).raise();
  }
}

}  // namespace

bool feed(Bytes input) {
  if (input.empty()) return false;
  try {
    decode(static_cast<Decoder>(std::to_integer<int>(input[0]) % kDecoders), input.subspan(1));
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace plait::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  plait::fuzz::feed(std::as_bytes(std::span(data, size)));
  return 0;
}
