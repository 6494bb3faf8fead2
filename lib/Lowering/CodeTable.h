// The codes of each two fields of a packed operand, in shared memory.
//
// A row holds one pair, repeated in all the banks, so lanes never conflict whatever rows they read.
#pragma once

#include "kgen/Analysis/Packed.h"
#include "kgen/Lowering/Kernel.h"

namespace kgen {

class CodeTable {
public:
  CodeTable(Kernel &kernel, tile::DecodeOp op, const Packed &packed, const Decoding &decoding);

  /// If so, it must be filled after the wait for the previous kernel.
  bool readsTensors() const;
  /// By the block's first threads. A barrier must follow.
  void fill();
  /// Whether the second code of a pair is that of the low bits of its row's number.
  bool isDescending() const { return decoding.shifts.front() > decoding.shifts.back(); }
  /// The pair in the row that a byte of `word` numbers, in f32 if the decoding is wide.
  Value read(Value word, Index byte);

private:
  Kernel &kernel;
  Builder &b;
  const Packed &packed;
  const Decoding &decoding;
  Type element;
  /// Elements in a row.
  int64_t width;
  Value start;
};

} // namespace kgen
