// TLS sessions and the handshake that sets them up, on bytes alone.

#include "transport/tcp/tls.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <random>

#include "transport/tcp/handshake.h"

namespace plait {
namespace {

using Buffer = std::vector<std::byte>;
using HandshakeState = Handshake::State;

// Two sides of a Handshake, and the path between them.
struct HandshakePair {
  HandshakePair(bool dialler_wants_tls, bool acceptor_wants_tls)
      : dialler(Handshake::dial(key, 2, 1, dialler_wants_tls)),
        acceptor(Handshake::accept(key, 1, acceptor_wants_tls)) {}

  // Carries bytes one by one until neither side has more, and flips a bit of the byte `altered`.
  void run(std::optional<size_t> altered = std::nullopt) {
    const auto carry = [&](Handshake& from, Handshake& to) {
      const Buffer bytes = from.take_output();
      for (std::byte byte : bytes) {
        if (carried++ == altered) byte ^= std::byte{1};
        if (to.wanted_bytes() != 0) to.receive({&byte, 1});
      }
      return !bytes.empty();
    };
    while (carry(acceptor, dialler) && carry(dialler, acceptor)) {
      if (acceptor.state() == HandshakeState::authenticated) acceptor.answer(/*accepted=*/true);
    }
  }

  const JobKey key{"secret"};
  Handshake dialler;
  Handshake acceptor;
  size_t carried = 0;
};

struct SessionPair {
  explicit SessionPair(uint64_t records_per_key = TlsSession::kRecordsPerKey,
                       const Digest& server_key = {})
      : client(TlsSession::Role::client, {}, records_per_key),
        server(TlsSession::Role::server, server_key) {
    Buffer hello;
    Buffer reply;
    Buffer finished;
    Buffer rest;
    client.advance_handshake({}, hello);
    server.advance_handshake(hello, reply);
    EXPECT_TRUE(client.advance_handshake(reply, finished));
    EXPECT_TRUE(server.advance_handshake(finished, rest));
    EXPECT_TRUE(rest.empty());
  }

  TlsSession client;
  TlsSession server;
};

TEST(Tls, IsUsedIfEitherSideWantsIt) {
  for (const bool dialler_wants : {false, true}) {
    for (const bool acceptor_wants : {false, true}) {
      HandshakePair pair(dialler_wants, acceptor_wants);
      pair.run();
      for (Handshake* const side : {&pair.dialler, &pair.acceptor}) {
        EXPECT_EQ(side->state(), HandshakeState::accepted);
        EXPECT_EQ(side->differs_in_tls(), dialler_wants != acceptor_wants);
        EXPECT_EQ(side->take_tls() != nullptr, dialler_wants || acceptor_wants);
      }
    }
  }
}

// TLS ignores the version field in the header of a record that is not encrypted yet. So a handshake
// may survive an altered byte, but must then be as good as any other.
TEST(Tls, NoAlteredByteOfTheHandshakeGivesAConnectionInTheClear) {
  HandshakePair clean(true, true);
  clean.run();
  size_t survived = 0;
  for (size_t altered = 0; altered < clean.carried; ++altered) {
    HandshakePair pair(true, true);
    pair.run(altered);
    if (pair.acceptor.state() == HandshakeState::accepted) {
      EXPECT_NE(pair.acceptor.take_tls(), nullptr);
    }
    if (pair.dialler.state() != HandshakeState::accepted) continue;
    EXPECT_NE(pair.dialler.take_tls(), nullptr);
    ++survived;
  }
  EXPECT_LE(survived, 4);
}

TEST(Tls, NeedsTheSameKeyOnBothSides) {
  EXPECT_THROW(SessionPair(TlsSession::kRecordsPerKey, Digest{1}), Error);
}

TEST(Tls, CarriesAStreamInAnyPiecesAndChangesItsKey) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  SessionPair pair(/*records_per_key=*/3);
  Buffer sent;
  Buffer records;
  size_t size_without_key_updates = 0;
  for (int i = 0; i < 100; ++i) {
    Buffer message(1 + random() % (i % 2 == 0 ? 100 : 50'000));
    std::ranges::generate(message, [&] { return static_cast<std::byte>(random()); });
    pair.client.encrypt(message, records);
    sent.insert(sent.end(), message.begin(), message.end());
    const size_t count = (message.size() + 16'383) / 16'384;
    size_without_key_updates += message.size() + count * TlsSession::kRecordOverheadBytes;
  }
  EXPECT_GT(records.size(), size_without_key_updates);
  Buffer received;
  for (Bytes rest = records; !rest.empty();) {
    const size_t size_bytes = std::min<size_t>(rest.size(), 1 + random() % 30'000);
    pair.server.decrypt_all(rest.first(size_bytes), received);
    rest = rest.subspan(size_bytes);
  }
  EXPECT_EQ(received, sent);
}

TEST(Tls, RefusesARecordWithAnyAlteredByte) {
  const Buffer message(8, std::byte{7});
  for (size_t altered = 0; altered < message.size() + TlsSession::kRecordOverheadBytes; ++altered) {
    SessionPair pair;
    Buffer records;
    pair.client.encrypt(message, records);
    records[altered] ^= std::byte{1};
    pair.client.encrypt(Buffer(1000), records);  // For a length that has grown.
    Buffer received;
    EXPECT_THROW(pair.server.decrypt_all(records, received), Error) << "byte " << altered;
    EXPECT_TRUE(received.empty());
  }
}

TEST(Tls, RefusesARepeatedOrReflectedRecord) {
  SessionPair pair;
  Buffer record;
  Buffer received;
  pair.client.encrypt(Buffer(8), record);
  pair.server.decrypt_all(record, received);
  EXPECT_THROW(pair.server.decrypt_all(record, received), Error);
  EXPECT_THROW(pair.client.decrypt_all(record, received), Error);
  EXPECT_EQ(received.size(), 8);
}

}  // namespace
}  // namespace plait
