#include "kgen/Target/MatrixInstruction.h"

#include "llvm/Support/FormatVariadic.h"

#include <algorithm>
#include <array>

namespace kgen {
namespace {

using Form = MatrixInstruction::Form;
using llvm::formatv;

using enum TileLayout::Source;
using enum TileLayout::Dimension;

struct Spelling {
  DType type;
  const char *text;
};

/// mma.sync with `m` rows and `bytes` of k.
MatrixInstruction mmaSync(Spelling a, Spelling b, int m, int bytes, unsigned units) {
  int k = bytes / bytesOf(a.type);
  std::string sum = isInteger(a.type) ? "s32" : "f32";
  MatrixInstruction row{
      .name =
          formatv("mma.sync.aligned.m{0}n8k{1}.row.col.{2}.{3}.{4}.{2}", m, k, sum, a.text, b.text),
      .form = Form::Warp,
      .units = units,
      .a = a.type,
      .b = b.type,
      .tf32 = a.type == DType::F32,
      .m = m,
      .n = 8,
      .k = k,
  };
  // Four lanes hold 16 bytes of a row, a word each. B's 8 rows are two digits, as the result's
  // columns are.
  int perWord = 4 / bytesOf(a.type), perQuad = 4 * perWord;
  row.operands[0]
      .add(Register, Columns, perWord)
      .add(Register, Rows, m / 8, 8)
      .add(Register, Columns, bytes / 16, perQuad);
  row.operands[0].add(Lane, Columns, 4, perWord).add(Lane, Rows, 8);
  row.operands[1].add(Register, Columns, perWord).add(Register, Columns, bytes / 16, perQuad);
  row.operands[1].add(Lane, Columns, 4, perWord).add(Lane, Rows, 2).add(Lane, Rows, 4, 2);
  row.result.add(Register, Columns, 2)
      .add(Register, Rows, m / 8, 8)
      .add(Lane, Columns, 4, 2)
      .add(Lane, Rows, 8);
  return row;
}

/// From Ampere on, mma.sync and wgmma both consume 32 bytes of k, and lay 16 rows out alike.
void addNvidia(std::vector<MatrixInstruction> &table, Spelling a, Spelling b, unsigned warpUnit) {
  MatrixInstruction row = table.emplace_back(mmaSync(a, b, 16, 32, warpUnit));
  row.name = formatv("wgmma.mma_async.sync.aligned.m64nNk{0}.{1}.{2}.{3}", row.k,
                     isInteger(a.type) ? "s32" : "f32", a.text, b.text);
  row.form = Form::Warpgroup;
  row.units = Wgmma;
  row.m = 64;
  row.operands = {};
  row.result.add(Warp, Rows, 4, 16);
  table.push_back(row);
}

/// Both square shapes of an mfma whose lanes hold `elements` of each operand.
void addMfma(std::vector<MatrixInstruction> &table, DType a, DType b, const std::string &suffix,
             int elements, unsigned units) {
  for (int size : {16, 32}) {
    int groups = 64 / size, k = elements * groups;
    TileLayout operand, result;
    operand.add(Register, Columns, elements)
        .add(Lane, Rows, size)
        .add(Lane, Columns, groups, elements);
    result.add(Register, Rows, 4)
        .add(Register, Rows, size / groups / 4, 8)
        .add(Lane, Columns, size)
        .add(Lane, Rows, groups, 4);
    table.push_back(
        {.name = formatv("mfma_{0}32_{1}x{1}x{2}{3}", isInteger(a) ? "i" : "f", size, k, suffix),
         .form = Form::Wave,
         .units = units,
         .a = a,
         .b = b,
         .tf32 = suffix == "_xf32",
         .m = size,
         .n = size,
         .k = k,
         .operands = {operand, operand},
         .result = result});
  }
}

/// Each half of a wave has all 16 rows of an operand. On RDNA3 both halves hold the same terms, and
/// on RDNA4 they take turns, 8 bytes at a time.
void addWmma(std::vector<MatrixInstruction> &table, DType a, DType b, const std::string &suffix,
             MatrixUnit unit) {
  TileLayout operand, result;
  if (unit == Rdna3) {
    operand.add(Register, Columns, 16).add(Lane, Rows, 16).add(Lane, Neither, 2);
    result.add(Register, Rows, 8, 2).add(Lane, Columns, 16).add(Lane, Rows, 2);
  } else {
    int run = 8 / bytesOf(a);
    operand.add(Register, Columns, run).add(Register, Columns, 8 / run, 8);
    operand.add(Lane, Rows, 16).add(Lane, Columns, 2, run);
    result.add(Register, Rows, 8).add(Lane, Columns, 16).add(Lane, Rows, 2, 8);
  }
  table.push_back({.name = formatv("wmma_{0}32_16x16x16{1}_w32{2}", isInteger(a) ? "i" : "f",
                                   suffix, unit == Rdna4 ? "_gfx12" : ""),
                   .form = Form::Wmma,
                   .units = unit,
                   .a = a,
                   .b = b,
                   .m = 16,
                   .n = 16,
                   .k = 16,
                   .operands = {operand, operand},
                   .result = result});
}

void addAmd(std::vector<MatrixInstruction> &table) {
  using enum DType;
  addMfma(table, F16, F16, "f16", 4, Cdna2 | Cdna3);
  addMfma(table, F16, F16, "_f16", 8, Cdna4);
  addMfma(table, BF16, BF16, "bf16_1k", 4, Cdna2 | Cdna3);
  addMfma(table, BF16, BF16, "_bf16", 8, Cdna4);
  addMfma(table, F32, F32, "f32", 1, Cdna2 | Cdna3 | Cdna4);
  addMfma(table, F32, F32, "_xf32", 2, Cdna3);
  addMfma(table, I8, I8, "i8", 4, Cdna2);
  addMfma(table, I8, I8, "_i8", 8, Cdna3);
  addMfma(table, I8, I8, "_i8", 16, Cdna4);
  for (MatrixUnit unit : {Rdna3, Rdna4})
    for (Spelling type : {Spelling{F16, "_f16"}, {BF16, "_bf16"}, {I8, "_iu8"}})
      addWmma(table, type.type, type.type, type.text, unit);

  // The same mnemonics take FNUZ on CDNA3, and the OCP encodings after it.
  constexpr std::array Fnuz = {F8E4M3Fnuz, F8E5M2Fnuz}, Ocp = {F8E4M3, F8E5M2};
  constexpr std::array Names = {"_fp8", "_bf8"};
  for (int a : {0, 1})
    for (int b : {0, 1}) {
      std::string suffix = std::string(Names[a]) + Names[b];
      addMfma(table, Fnuz[a], Fnuz[b], suffix, 8, Cdna3);
      addMfma(table, Ocp[a], Ocp[b], suffix + ".ocp", 8, Cdna4);
      addWmma(table, Ocp[a], Ocp[b], suffix, Rdna4);
    }
}

/// Eight lanes lie along the columns, and each lane multiplies `run` rows by `run` columns.
void addScalar(std::vector<MatrixInstruction> &table, Spelling type, int lanes, int run) {
  MatrixInstruction row{.form = Form::Scalar,
                        .a = type.type,
                        .b = type.type,
                        .m = lanes / 8 * run,
                        .n = 8 * run,
                        .k = 1};
  row.name = "fma.m" + std::to_string(row.m) + "n" + std::to_string(row.n) + "k1." + type.text;
  row.operands[0].add(Register, Rows, run).add(Lane, Neither, 8).add(Lane, Rows, lanes / 8, run);
  row.operands[1].add(Register, Rows, run).add(Lane, Rows, 8, run).add(Lane, Neither, lanes / 8);
  row.result.add(Register, Columns, run)
      .add(Register, Rows, run)
      .add(Lane, Columns, 8, run)
      .add(Lane, Rows, lanes / 8, run);
  table.push_back(row);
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
  constexpr Spelling Half = {DType::F16, "f16"}, Byte = {DType::I8, "s8"};
  table.push_back(mmaSync(Half, Half, 16, 16, Turing));
  table.push_back(mmaSync(Byte, Byte, 8, 16, Turing));
  addAmd(table);

  for (Spelling type : {Spelling{DType::F32, "f32"}, {DType::I32, "s32"}})
    for (int lanes : {32, 64})
      for (int run : {1, 4})
        addScalar(table, type, lanes, run);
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
    return row.form == form && row.runsOn(target) && row.operandType(0) == a &&
           row.operandType(1) == b && row.tf32 == tf32 && (form < Form::Wave || row.n == size);
  });
  return !row && tf32 ? find(target, form, a, b, false, size) : row;
}

const MatrixInstruction *MatrixInstruction::named(std::string_view name) {
  return findIf([&](const MatrixInstruction &row) { return row.name == name; });
}

bool MatrixInstruction::runsOn(const Target &target) const {
  return form == Form::Scalar ? result.sizeOf(Lane) == target.lanes
                              : (units & target.matrixUnits) != 0;
}

std::optional<InstructionGrid> InstructionGrid::of(const MatrixInstruction &instruction,
                                                   const TileLayout &a, const TileLayout &b,
                                                   const TileLayout &result, int64_t depth) {
  std::array each = {instruction.operandLayout(0).sizeOf(Register),
                     instruction.operandLayout(1).sizeOf(Register),
                     instruction.result.sizeOf(Register)};
  int64_t parts = std::max<int64_t>(depth / instruction.k, 1);
  InstructionGrid grid{a.sizeOf(Register) / each[0] / parts, b.sizeOf(Register) / each[1] / parts,
                       parts, each};
  bool fits = parts * instruction.k == depth && grid.rows * parts * each[0] == a.sizeOf(Register) &&
              grid.columns * parts * each[1] == b.sizeOf(Register) &&
              grid.rows * grid.columns * each[2] == result.sizeOf(Register);
  return fits ? std::optional(grid) : std::nullopt;
}

TileLayout warpgroupLayout(const MatrixInstruction &instruction, int64_t rows, int64_t columns,
                           int64_t groups) {
  TileLayout layout = instruction.result;
  layout.add(Register, Columns, columns / instruction.n, instruction.n);
  return layout.add(Register, Rows, rows / groups / instruction.m, instruction.m)
      .add(Warp, Rows, groups, rows / groups);
}

TileLayout withPairedRows(TileLayout layout) {
  for (TileLayout::Digit &digit : layout.digits)
    if (digit.dimension == Rows && digit.stride < 16)
      digit.stride = digit.source == Register ? 1 : 2 * digit.stride;
  return layout;
}

TileLayout boxLayout(int64_t rows, int64_t columns, int64_t elementBytes, int64_t rowBytes,
                     bool transposed) {
  if (transposed)
    return boxLayout(columns, rows, elementBytes, rowBytes, false).transposed();
  int64_t width = rowBytes / elementBytes;
  TileLayout layout{.swizzle = {16 / elementBytes, 128 / elementBytes, rowBytes / 16}};
  return layout.add(Address, Columns, width)
      .add(Address, Rows, rows)
      .add(Address, Columns, columns / width, width);
}

} // namespace kgen
