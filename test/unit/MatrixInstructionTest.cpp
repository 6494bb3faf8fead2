// The compiler's mfma layouts, against the tables from AMD's matrix instruction calculator.
#include "kgen/Target/MatrixInstruction.h"

#include <gtest/gtest.h>

#include <fstream>
#include <set>

namespace kgen {
namespace {

int placeOf(const std::vector<Digit> &digits, int lane, int element) {
  int place = 0;
  for (Digit digit : digits)
    place += (digit.ofLane ? lane : element) / digit.divisor % digit.extent * digit.stride;
  return place;
}

/// The row and column of `matrix` that an element of a lane holds.
std::pair<int, int> slotOf(const MatrixInstruction &row, char matrix, int lane, int element) {
  int k = placeOf({row.group}, lane, 0) * (row.k / row.groups()) + element;
  if (matrix == 'A')
    return {placeOf({row.rowOfA}, lane, 0), k};
  if (matrix == 'B')
    return {k, placeOf({row.rowOfB}, lane, 0)};
  return {placeOf(row.resultRow, lane, element), placeOf(row.resultColumn, lane, element)};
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

TEST(MatrixInstruction, MfmaLayoutsAreAmds) {
  ASSERT_EQ(instructions().size(), 18U);
  std::set<std::string> paths;
  for (const MatrixInstruction *row : instructions()) {
    // Instructions of one shape share a layout, whatever their types.
    int each = row->k / row->groups();
    std::string path = KGEN_SOURCE_DIR "/../shared/data/mfma/cdna3_v_mfma_f32_";
    path.append(std::to_string(row->m)).append("x").append(std::to_string(row->n)).append("x");
    path.append(std::to_string(row->k));
    path.append(each == 1 ? "_f32.csv" : each == 4 ? "_f16.csv" : "_fp8_fp8.csv");
    std::ifstream table(path);
    if (!table && paths.empty())
      GTEST_SKIP() << "the tables from AMD's matrix instruction calculator are absent: " << path;
    paths.insert(path);

    table.ignore(100, '\n');
    char matrix = 0, comma = 0;
    int count = 0;
    for (int r = 0, c = 0, lane = 0, element = 0;
         table >> matrix >> comma >> r >> comma >> c >> comma >> lane >> comma >> element; ++count)
      ASSERT_EQ(slotOf(*row, matrix, lane, element), std::pair(r, c))
          << row->name << ": " << matrix << ", lane " << lane << ", element " << element;
    EXPECT_EQ(count, (row->m + row->n) * row->k + row->m * row->n) << path;
  }
  EXPECT_EQ(paths.size(), 6U);
}

} // namespace
} // namespace kgen
