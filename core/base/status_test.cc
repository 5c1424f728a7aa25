#include "core/base/status.h"

#include <gtest/gtest.h>

namespace neap::core {
namespace {

TEST(Status, ItHasARealCodeAndKeepsTheNumberOfTheApi) {
  EXPECT_TRUE(absl::IsResourceExhausted(Fail(NEAP_NO_MEMORY, "")));
  EXPECT_TRUE(absl::IsAlreadyExists(Fail(NEAP_PORT_IN_USE, "")));
  for (neap_status code = 1; code <= NEAP_NEEDS_RESTART; ++code) {
    const absl::Status status = Fail(code, "why");
    EXPECT_FALSE(absl::IsUnknown(status));
    EXPECT_EQ(CodeOf(status), code);
    EXPECT_EQ(status.message(), "why");
  }
  EXPECT_EQ(CodeOf(absl::OkStatus()), NEAP_OK);
  EXPECT_EQ(CodeOf(absl::NotFoundError("not ours")), NEAP_INTERNAL);
}

}  // namespace
}  // namespace neap::core
