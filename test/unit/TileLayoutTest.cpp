// The layout of tiles, against formulas from the vendors' documents.
#include "kgen/Target/MatrixInstruction.h"

#include <gtest/gtest.h>

#include <set>

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;
using Position = TileLayout::Position<int64_t>;

const MatrixInstruction &halfInstruction(MatrixInstruction::Form form) {
  return *MatrixInstruction::find(lookupTarget("sm_90"), form, DType::F16, DType::F16, false, 0);
}

TEST(TileLayout, DigitsGiveTheFragmentsOfMmaSync) {
  const MatrixInstruction &mma = halfInstruction(MatrixInstruction::Form::Warp);
  auto at = [](const TileLayout &layout, int64_t lane, int64_t i) {
    return layout.positionOf(Lane, lane) + layout.positionOf(Register, i);
  };
  for (int64_t lane = 0; lane < 32; ++lane)
    for (int64_t i = 0; i < 4; ++i) {
      int64_t group = lane / 4, pair = lane % 4 * 2 + i % 2;
      EXPECT_EQ(at(mma.operands[0], lane, i), (Position{group + i / 2 * 8, pair}));
      EXPECT_EQ(at(mma.operands[0], lane, i + 4), (Position{group + i / 2 * 8, pair + 8}));
      EXPECT_EQ(at(mma.operands[1], lane, i), (Position{group, pair + i / 2 * 8}));
      EXPECT_EQ(at(mma.result, lane, i), (Position{group + i / 2 * 8, pair}));
    }
}

TEST(TileLayout, CoversOnlyWhatItReachesOnce) {
  TileLayout layout =
      TileLayout().add(Register, Columns, 2).add(Lane, Rows, 8).add(Lane, Columns, 4, 2);
  EXPECT_TRUE(layout.covers(8, 8));
  EXPECT_FALSE(layout.covers(8, 16));
  EXPECT_TRUE(TileLayout(layout).add(Warp, Neither, 4).covers(8, 8));
  EXPECT_FALSE(TileLayout(layout).add(Warp, Rows, 2, 4).covers(16, 8));
  EXPECT_FALSE(TileLayout(layout).add(Warp, Rows, 2, 16).covers(16, 8));
  EXPECT_TRUE(layout.add(Warp, Rows, 3, 8).transposed().covers(8, 24));
}

TEST(TileLayout, WgmmaTakesWidthsThatAreNoPowerOfTwo) {
  TileLayout layout =
      warpgroupLayout(halfInstruction(MatrixInstruction::Form::Warpgroup), 128, 192, 2);
  EXPECT_TRUE(layout.covers(128, 192));
  EXPECT_EQ(layout.sizeOf(Register), 96);
  EXPECT_EQ(layout.runAlong(Columns), 2);
  EXPECT_EQ(layout.positionOf(Warp, int64_t{5}) + layout.positionOf(Register, int64_t{95}),
            (Position{88, 185}));
}

TEST(TileLayout, ABoxIsSwizzledAsTmaDoesIt) {
  for (int64_t rowBytes : {32, 64, 128}) {
    TileLayout layout = boxLayout(24, 64, 2, rowBytes, false);
    for (int64_t row = 0; row < 24; ++row)
      for (int64_t column = 0; column < 64; ++column) {
        // Bits 7 and up of a byte's address flip those from bit 4 on.
        int64_t byte =
            column * 2 / rowBytes * 24 * rowBytes + row * rowBytes + column * 2 % rowBytes;
        ASSERT_EQ(2 * layout.swizzled(layout.addressOf(Position{row, column})),
                  byte ^ (byte >> 3 & (rowBytes - 16)));
      }
  }
}

TEST(TileLayout, EightRowsOfAColumnFallInAllTheBanks) {
  for (int64_t rowBytes : {32, 64, 128}) {
    TileLayout layout = boxLayout(8, rowBytes / 2, 2, rowBytes, false);
    std::set<int64_t> chunks;
    for (int64_t row = 0; row < 8; ++row)
      chunks.insert(layout.swizzled(layout.addressOf(Position{row, 8})) / 8 % 8);
    EXPECT_EQ(chunks.size(), 8U) << rowBytes;
  }
}

TEST(TileLayout, TheAddressOfASumIsTheXorOfTheAddresses) {
  TileLayout layout = boxLayout(64, 64, 2, 128, true);
  auto address = [&](Position at) { return layout.swizzled(layout.addressOf(at)); };
  for (Position own : {Position{9, 3}, {15, 5}})
    for (Position fixed : {Position{16, 0}, {48, 56}})
      EXPECT_EQ(address(own + fixed), address(own) ^ address(fixed));
}

} // namespace
} // namespace kgen
