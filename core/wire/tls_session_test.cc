#include "core/wire/tls_session.h"

#include <gtest/gtest.h>

namespace neap::core {
namespace {

using enum TlsSession::Progress;

TEST(TlsSessionTest, ADamagedHandshakeByKeyIsNotBlamedOnACertificate) {
  const auto context = TlsContext::Create(std::nullopt).value();
  const std::string key(32, 'k');
  TlsSession dialler(*context, {.client = true, .binding = "said", .shared_key = key});
  TlsSession listener(*context, {.binding = "said", .shared_key = key});
  std::string greeting;
  std::string answer;
  std::string finished;
  ASSERT_EQ(dialler.Advance({}, greeting), kUnfinished);
  ASSERT_EQ(listener.Advance(greeting, answer), kUnfinished);
  ASSERT_EQ(dialler.Advance(answer, finished), kFinished);

  finished.back() = static_cast<char>(~finished.back());
  EXPECT_EQ(listener.Advance(finished, answer), kFailed);
  EXPECT_TRUE(listener.failure().starts_with("the TLS handshake has failed")) << listener.failure();
}

}  // namespace
}  // namespace neap::core
