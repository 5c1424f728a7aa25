// An assertion that the unit tests of the store and of the block device share.
#ifndef NEAP_EXAMPLES_STORE_FAILS_WITH_H_
#define NEAP_EXAMPLES_STORE_FAILS_WITH_H_

#include <gtest/gtest.h>

#include <exception>
#include <functional>
#include <string>

namespace store {

inline testing::AssertionResult FailsWith(const std::string& cause,
                                          const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    const std::string text = error.what();
    return testing::AssertionResult(text.find(cause) != std::string::npos) << text;
  }
  return testing::AssertionFailure() << "it succeeded";
}

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_FAILS_WITH_H_
