// These digests go on the wire, so they must be equal in every release.

#include "transport/job_key.h"

#include <gtest/gtest.h>

#include "base/text.h"

namespace plait {
namespace {

Bytes signed_text() { return std::as_bytes(std::span(std::string_view("message"))); }

std::string digits_of(const Digest& digest) {
  std::string digits;
  for (const unsigned byte : digest) digits += str_format("{:02x}", byte);
  return digits;
}

TEST(JobKey, HashesWithSha256) {
  EXPECT_EQ(digits_of(sha256({})),
            "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(digits_of(sha256(signed_text())),
            "ab530a13e45914982b79f9b7e3fba994cfd1f3fb22f71cea1afbf02b460c6d1d");
}

TEST(JobKey, SignsWithSecretsOfAnyLength) {
  EXPECT_EQ(digits_of(JobKey().sign({})),
            "b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad");
  EXPECT_EQ(digits_of(JobKey("secret").sign(signed_text())),
            "8b5f48702995c1598c573db1e21866a9b825d4a794d169d7060a03605796360b");
  // HMAC hashes a secret that is longer than a block of 64 bytes.
  EXPECT_EQ(digits_of(JobKey(std::string(64, 'k')).sign(signed_text())),
            "890f3a16e0ca0aaa3bf180f70fa8e3970b3fd6505e98fde157988dcc19d1685c");
  EXPECT_EQ(digits_of(JobKey(std::string(65, 'k')).sign(signed_text())),
            "0c256505306af48015530c139bb7add5ad7a6a9291cd511278a067e765816fbd");
}

TEST(JobKey, DerivesAFixedValue) {
  EXPECT_EQ(JobKey("token/secret").derive("shared memory"), "a664d17a3b32fa7c1ca90f8e17fbda5a");
}

TEST(JobKey, RefusesASignatureWithAnyWrongByte) {
  const JobKey key("secret");
  const Digest right = key.sign(signed_text());
  EXPECT_TRUE(key.verify(signed_text(), right));
  for (size_t i = 0; i < right.size(); ++i) {
    Digest wrong = right;
    wrong[i] ^= 1;
    EXPECT_FALSE(key.verify(signed_text(), wrong)) << i;
  }
}

}  // namespace
}  // namespace plait
