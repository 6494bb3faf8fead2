// The compiler's mfma and WMMA layouts, against the tables from AMD's matrix instruction
// calculator.
#include "kgen/Target/MatrixInstruction.h"

#include <gtest/gtest.h>

#include <fstream>
#include <set>

namespace kgen {
namespace {

/// The row and column of `matrix` that an element of a lane holds.
std::pair<int64_t, int64_t> slotOf(const MatrixInstruction &row, char matrix, int64_t lane,
                                   int64_t element) {
  const TileLayout &layout = matrix == 'A'   ? row.operands[0]
                             : matrix == 'B' ? row.operands[1].transposed()
                                             : row.result;
  auto [down, across] =
      layout.positionOf(TileLayout::Lane, lane) + layout.positionOf(TileLayout::Register, element);
  return {down, across};
}

/// The mfma instructions that some choice of chip, types and size finds, but for xf32, which the
/// tables leave out.
std::set<const MatrixInstruction *> instructions() {
  const std::vector<DType> types = {DType::F16, DType::BF16,       DType::F32,
                                    DType::I8,  DType::F8E4M3Fnuz, DType::F8E5M2Fnuz};
  std::set<const MatrixInstruction *> rows;
  for (const char *chip : {"gfx90a", "gfx942"})
    for (DType a : types)
      for (DType b : types)
        for (int size : {16, 32})
          rows.insert(MatrixInstruction::find(lookupTarget(chip), MatrixInstruction::Form::Wave, a,
                                              b, false, size));
  rows.erase(nullptr);
  return rows;
}

/// The table must have a line for each register of each lane.
void compare(const MatrixInstruction &row, std::ifstream &table) {
  table.ignore(100, '\n');
  char matrix = 0, comma = 0;
  int count = 0;
  for (int64_t r = 0, c = 0, lane = 0, element = 0;
       table >> matrix >> comma >> r >> comma >> c >> comma >> lane >> comma >> element; ++count)
    ASSERT_EQ(slotOf(row, matrix, lane, element), std::pair(r, c))
        << row.name << ": " << matrix << ", lane " << lane << ", element " << element;
  EXPECT_EQ(count, row.result.sizeOf(TileLayout::Lane) *
                       (2 * row.operands[0].sizeOf(TileLayout::Register) +
                        row.result.sizeOf(TileLayout::Register)))
      << row.name;
}

TEST(MatrixInstruction, WmmaLayoutsAreAmds) {
  for (auto [chip, file] : {std::pair{"gfx1100", "rdna3"}, {"gfx1201", "rdna4"}})
    for (DType type : {DType::F16, DType::BF16}) {
      std::string path = KGEN_SOURCE_DIR "/../shared/data/mfma/";
      std::ifstream table(path.append(file).append("_v_wmma_f32_16x16x16_f16.csv"));
      if (!table)
        GTEST_SKIP() << "the tables from AMD's matrix instruction calculator are absent: " << path;
      compare(*MatrixInstruction::find(lookupTarget(chip), MatrixInstruction::Form::Wmma, type,
                                       type, false, 0),
              table);
    }
}

TEST(MatrixInstruction, MfmaLayoutsAreAmds) {
  ASSERT_EQ(instructions().size(), 18U);
  std::set<std::string> paths;
  for (const MatrixInstruction *row : instructions()) {
    // Instructions of one shape share a layout, whatever their types.
    int64_t each = row->operands[0].sizeOf(TileLayout::Register);
    std::string path = KGEN_SOURCE_DIR "/../shared/data/mfma/cdna3_v_mfma_f32_";
    path.append(std::to_string(row->m)).append("x").append(std::to_string(row->n)).append("x");
    path.append(std::to_string(row->k));
    path.append(each == 1 ? "_f32.csv" : each == 4 ? "_f16.csv" : "_fp8_fp8.csv");
    std::ifstream table(path);
    if (!table && paths.empty())
      GTEST_SKIP() << "the tables from AMD's matrix instruction calculator are absent: " << path;
    paths.insert(path);

    compare(*row, table);
  }
  EXPECT_EQ(paths.size(), 6U);
}

} // namespace
} // namespace kgen
