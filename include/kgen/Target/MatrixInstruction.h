// The table of matrix instructions: those of NVIDIA's tensor cores and AMD's matrix cores.
//
// An instruction computes d[m, n] += a[m, k] * b[k, n] across the lanes of a warp. Which lane holds
// what is written in mixed-radix digits. In mma.sync's 16 x 8 result, for example, register r of
// lane l is at
//
//   row    = (l / 4) % 8  +  8 * (r / 2)        digits {lane, 4, 8, 1} and {register, 2, 2, 8}
//   column = 2 * (l % 4)  +  r % 2              digits {lane, 1, 4, 2} and {register, 1, 2, 1}
//
// For an operand, only a lane's row and its *k group* are recorded. A sum does not care in which
// order k runs if both operands agree, so the lanes of each k group read adjacent elements of k,
// whichever ones the instruction would call them.
#pragma once

#include "kgen/Support/DType.h"
#include "kgen/Target/Target.h"

#include <string>
#include <vector>

namespace kgen {

/// Contributes (source / divisor) % extent * stride, where the source is a lane or a register.
struct Digit {
  bool ofLane;
  int divisor, extent, stride;
};

struct MatrixInstruction {
  enum class Form : uint8_t { Warp, Warpgroup, Wave };

  /// The table's row for these operands, or null. f32 operands mean tf32 if that is set, and `size`
  /// picks between the square shapes of a `Wave` instruction.
  static const MatrixInstruction *find(const Target &target, Form form, DType a, DType b, bool tf32,
                                       int size);
  static const MatrixInstruction *named(std::string_view name);
  /// Plain multiply-adds, described as an instruction with one result per lane.
  static MatrixInstruction scalar(int lanes, DType type);

  int groups() const { return group.extent; }
  /// Rows of `a` per lane; they lie `rowOfA.extent` apart.
  int rowsPerLane() const { return m / rowOfA.extent; }
  int resultsPerLane(int lanes) const { return m * n / lanes; }
  /// Whether adjacent result registers are adjacent rows, not columns.
  bool runsAlongRows() const;

  /// The vendor's mnemonic.
  std::string name;
  Form form = Form::Warp;
  unsigned units = 0;
  DType a = DType::F32, b = DType::F32;
  bool tf32 = false;
  /// A `Warpgroup` instruction takes any multiple of this `n`, and its layout repeats along it.
  int m = 0, n = 0, k = 0;
  Digit rowOfA{}, rowOfB{}, group{};
  std::vector<Digit> resultRow, resultColumn;
};

} // namespace kgen
