#include "kgen/Target/MatrixInstruction.h"

#include <algorithm>
#include <array>

namespace kgen {
namespace {

using Form = MatrixInstruction::Form;

constexpr Digit lane(int divisor, int extent, int stride = 1) {
  return {true, divisor, extent, stride};
}
constexpr Digit reg(int divisor, int extent, int stride = 1) {
  return {false, divisor, extent, stride};
}

struct Spelling {
  DType type;
  const char *text;
};

/// mma.sync and wgmma both consume 32 bytes of k, and lay a warp's 16 rows out alike.
void addNvidia(std::vector<MatrixInstruction> &table, Spelling a, Spelling b, unsigned warpUnit) {
  int k = 32 / bytesOf(a.type);
  std::string sum = isInteger(a.type) ? "s32" : "f32";
  std::string types = sum + "." + a.text + "." + b.text;
  MatrixInstruction row{.name = "mma.sync.aligned.m16n8k" + std::to_string(k) + ".row.col." +
                                types + "." + sum,
                        .form = Form::Warp,
                        .units = warpUnit,
                        .a = a.type,
                        .b = b.type,
                        .tf32 = a.type == DType::F32,
                        .m = 16,
                        .n = 8,
                        .k = k,
                        .rowOfA = lane(4, 8),
                        .rowOfB = lane(4, 8),
                        .group = lane(1, 4),
                        .resultRow = {lane(4, 8), reg(2, 2, 8)},
                        .resultColumn = {lane(1, 4, 2), reg(1, 2)}};
  table.push_back(row);
  row.name = "wgmma.mma_async.sync.aligned.m64nNk" + std::to_string(k) + "." + types;
  row.form = Form::Warpgroup;
  row.units = Wgmma;
  row.m = 64;
  row.resultRow.push_back(lane(32, 4, 16));
  table.push_back(row);
}

/// Both square shapes of an mfma whose lanes hold `elements` of each operand.
void addAmd(std::vector<MatrixInstruction> &table, DType a, DType b, const std::string &suffix,
            int elements, unsigned units) {
  for (int size : {16, 32}) {
    int groups = 64 / size, k = elements * groups;
    std::string side = std::to_string(size) + "x";
    std::string name = isInteger(a) ? "mfma_i32_" : "mfma_f32_";
    name.append(side).append(side).append(std::to_string(k)).append(suffix);
    table.push_back({.name = name,
                     .form = Form::Wave,
                     .units = units,
                     .a = a,
                     .b = b,
                     .tf32 = suffix == "_xf32",
                     .m = size,
                     .n = size,
                     .k = k,
                     .rowOfA = lane(1, size),
                     .rowOfB = lane(1, size),
                     .group = lane(size, groups),
                     .resultRow = {reg(1, 4), lane(size, groups, 4), reg(4, 4, 8)},
                     .resultColumn = {lane(1, size)}});
  }
}

std::vector<MatrixInstruction> makeTable() {
  std::vector<MatrixInstruction> table;
  for (Spelling type : {Spelling{DType::F16, "f16"},
                        {DType::BF16, "bf16"},
                        {DType::F32, "tf32"},
                        {DType::I8, "s8"}})
    addNvidia(table, type, type, Mma);
  constexpr std::array<Spelling, 2> Fp8 = {{{DType::F8E4M3, "e4m3"}, {DType::F8E5M2, "e5m2"}}};
  for (Spelling a : Fp8)
    for (Spelling b : Fp8)
      addNvidia(table, a, b, MmaFp8);

  addAmd(table, DType::F16, DType::F16, "f16", 4, Cdna2 | Cdna3);
  addAmd(table, DType::BF16, DType::BF16, "bf16_1k", 4, Cdna2 | Cdna3);
  addAmd(table, DType::F32, DType::F32, "f32", 1, Cdna2 | Cdna3);
  addAmd(table, DType::F32, DType::F32, "_xf32", 2, Cdna3);
  addAmd(table, DType::I8, DType::I8, "i8", 4, Cdna2);
  addAmd(table, DType::I8, DType::I8, "_i8", 8, Cdna3);
  constexpr std::array<Spelling, 2> Fnuz = {
      {{DType::F8E4M3Fnuz, "_fp8"}, {DType::F8E5M2Fnuz, "_bf8"}}};
  for (Spelling a : Fnuz)
    for (Spelling b : Fnuz)
      addAmd(table, a.type, b.type, std::string(a.text) + b.text, 8, Cdna3);
  return table;
}

template <class Predicate> const MatrixInstruction *findIf(Predicate matches) {
  static const std::vector<MatrixInstruction> table = makeTable();
  auto found = std::find_if(table.begin(), table.end(), matches);
  return found == table.end() ? nullptr : &*found;
}

} // namespace

const MatrixInstruction *MatrixInstruction::find(const Target &target, Form form, DType a, DType b,
                                                 bool tf32, int size) {
  const MatrixInstruction *row = findIf([&](const MatrixInstruction &row) {
    return row.form == form && (row.units & target.matrixUnits) != 0 && row.a == a && row.b == b &&
           row.tf32 == tf32 && (form != Form::Wave || row.m == size);
  });
  return !row && tf32 ? find(target, form, a, b, false, size) : row;
}

const MatrixInstruction *MatrixInstruction::named(std::string_view name) {
  return findIf([&](const MatrixInstruction &row) { return row.name == name; });
}

MatrixInstruction MatrixInstruction::scalar(int lanes, DType type) {
  return {.a = type,
          .b = type,
          .m = lanes / 8,
          .n = 8,
          .k = 1,
          .rowOfA = lane(8, lanes / 8),
          .rowOfB = lane(1, 8),
          .group = lane(1, 1),
          .resultRow = {lane(8, lanes / 8)},
          .resultColumn = {lane(1, 8)}};
}

bool MatrixInstruction::runsAlongRows() const {
  return std::any_of(resultRow.begin(), resultRow.end(),
                     [](Digit digit) { return !digit.ofLane && digit.stride == 1; });
}

} // namespace kgen
