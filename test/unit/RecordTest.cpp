#include "../../lib/Runtime/Record.h"

#include <gtest/gtest.h>

namespace kgen {
namespace {

template <typename Number> std::optional<Number> readBack(int64_t written) {
  RecordWriter writer("test\n");
  writer.number(written);
  std::string bytes = writer.finish();
  RecordReader reader(bytes, "test\n");
  Number value{};
  reader.number(value);
  return reader.finish() ? std::optional(value) : std::nullopt;
}

TEST(Record, RefusesANumberThatItsFieldCannotHold) {
  EXPECT_EQ(readBack<int>(-1), -1);
  EXPECT_EQ(readBack<int64_t>(int64_t{1} << 40), int64_t{1} << 40);
  EXPECT_EQ(readBack<bool>(1), true);
  EXPECT_EQ(readBack<int>(int64_t{1} << 40), std::nullopt);
  EXPECT_EQ(readBack<bool>(2), std::nullopt);
}

} // namespace
} // namespace kgen
