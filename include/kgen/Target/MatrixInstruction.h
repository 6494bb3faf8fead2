// The table of matrix instructions.
//
// An instruction computes d[m, n] += a[m, k] * b[n, k] across the lanes of a warp, or for wgmma of
// a warpgroup. A `TileLayout` for each of the three says which lane holds what. Plain FMAs are in
// the table too, as outer products with k = 1.
#pragma once

#include "kgen/Support/DType.h"
#include "kgen/Target/Target.h"
#include "kgen/Target/TileLayout.h"

#include <optional>
#include <string>

namespace kgen {

struct MatrixInstruction {
  /// mma.sync, wgmma, WMMA, mfma and FMA.
  enum class Form : uint8_t { Warp, Warpgroup, Wmma, Wave, Scalar };

  /// The table's row for a GEMM's operands, or null. f32 operands mean tf32 if that is set. `size`
  /// picks between the shapes of a `Wave` or `Scalar` instruction by their `n`.
  static const MatrixInstruction *find(const Target &target, Form form, DType a, DType b, bool tf32,
                                       int size);
  static const MatrixInstruction *named(std::string_view name);

  bool runsOn(const Target &target) const;
  bool isAmd() const { return form == Form::Wmma || form == Form::Wave; }
  bool takesFp8() const { return bytesOf(a) == 1 && !isInteger(a); }
  /// A lane of mfma holds neighbouring rows of the result, and an output is contiguous along its
  /// columns. So such an instruction takes the GEMM's B as its `a`, and computes the transpose.
  bool isSwapped() const {
    return result.runAlong(TileLayout::Columns) < result.runAlong(TileLayout::Rows);
  }
  /// These are in the GEMM's terms: side 0 is its A, and side 1 its B.
  DType operandType(int side) const { return (side == 1) != isSwapped() ? b : a; }
  const TileLayout &operandLayout(int side) const { return operands[(side == 1) != isSwapped()]; }
  TileLayout resultLayout() const { return isSwapped() ? result.transposed() : result; }
  int extentOf(int side) const { return (side == 1) != isSwapped() ? n : m; }

  /// The vendor's mnemonic. One of AMD's that means two things has a note after a dot.
  std::string name;
  Form form = Form::Warp;
  unsigned units = 0;
  DType a = DType::F32, b = DType::F32;
  bool tf32 = false;
  /// A `Warpgroup` instruction takes any multiple of this `n`, and its layout repeats along it.
  int m = 0, n = 0, k = 0;
  std::array<TileLayout, 2> operands;
  TileLayout result;
};

/// The instructions that multiply two fragments. A thread's registers go through an instruction's
/// own, then the parts along K, and then M or N. Those of the accumulators go through M, then N.
struct InstructionGrid {
  /// Empty if the counts of registers do not fit. `depth` is the fragments' extent along K.
  static std::optional<InstructionGrid> of(const MatrixInstruction &instruction,
                                           const TileLayout &a, const TileLayout &b,
                                           const TileLayout &result, int64_t depth);
  /// The first register of A, B and the accumulators for one instruction.
  std::array<int64_t, 3> registersOf(int64_t row, int64_t column, int64_t part) const {
    return {(row * parts + part) * each[0], (column * parts + part) * each[1],
            (column * rows + row) * each[2]};
  }

  int64_t rows, columns, parts;
  /// One instruction's registers.
  std::array<int64_t, 3> each;
};

/// wgmma's accumulators, with the rows divided between `groups` warpgroups.
TileLayout warpgroupLayout(const MatrixInstruction &instruction, int64_t rows, int64_t columns,
                           int64_t groups);
/// Such a layout, with a lane's two rows side by side. If A is in registers, any row may stand for
/// any.
TileLayout withPairedRows(TileLayout layout);

/// A tile as TMA writes and wgmma reads it: boxes side by side, each `rowBytes` wide along the
/// columns, or if `transposed` along the rows.
TileLayout boxLayout(int64_t rows, int64_t columns, int64_t elementBytes, int64_t rowBytes,
                     bool transposed);

} // namespace kgen
