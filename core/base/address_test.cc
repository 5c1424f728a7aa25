#include "core/base/address.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <net/if.h>

namespace neap::core {
namespace {

using ::testing::HasSubstr;

std::string Read(const char* text) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  return address.ok() ? address->ToString() : std::string(address.status().message());
}

TEST(Address, AScopeIsAnInterfacesNameOrNumber) {
  EXPECT_EQ(Read("[fe80::1%lo]:7"), "[fe80::1%" + std::to_string(if_nametoindex("lo")) + "]:7");
  EXPECT_FALSE(Address::Parse("[fe80::1%lo]:7", Address::Scope::kNumber).ok());
  EXPECT_EQ(Read("[fe80::1%42]:7"), "[fe80::1%42]:7");
  EXPECT_THAT(Read("[fe80::1%absent0]:7"), HasSubstr("names no interface of this machine"));
  EXPECT_THAT(Read("[fe80::1%]:7"), HasSubstr("names no interface of this machine"));
}

TEST(Address, OnlyALinkLocalOneNeedsAScope) {
  EXPECT_TRUE(Address::Parse("[fe80::1]:7")->lacks_scope());
  for (const char* text : {"[fe80::1%1]:7", "[2001:db8::1]:7", "169.254.0.1:7"}) {
    EXPECT_FALSE(Address::Parse(text)->lacks_scope()) << text;
  }
}

TEST(Address, BracketsAreOptionalForIpv4Alone) {
  EXPECT_EQ(Read("[192.0.2.1]:7"), "192.0.2.1:7");
  EXPECT_THAT(Read("2001:db8::1:7"), HasSubstr("needs brackets"));
}

}  // namespace
}  // namespace neap::core
