// Adds the tensor cores' partial sums to f32 totals, with the scales of their group of terms.
#pragma once

#include "StepValues.h"

namespace kgen {

class Promoter {
public:
  Promoter(Kernel &kernel, Problem &problem, const GemmTile &tile, StepValues &values, Index warp)
      : kernel(kernel), b(kernel.b), problem(problem), tile(tile), values(values), warp(warp) {}

  /// Before the loop.
  void expect(tile::PromoteOp op);
  /// Adds `partial` to the registers of `total` from `position` on. `layout` is that of all of
  /// `total`, and the partial sums start at `column` of the step.
  void add(Value partial, Value total, int64_t position, const TileLayout &layout, int64_t column);

private:
  /// The sum that a register belongs to, and its site.
  std::pair<kg::ReduceOp, Site> siteOf(const TileLayout &layout, int64_t reg, int64_t column);
  SmallVector<Value> joinScales(Value partial, int64_t position, const TileLayout &layout,
                                int64_t column);
  Value get(Value registers, int64_t reg) {
    return b.emit<simt::GetOp>(b.getF32Type(), registers, reg);
  }

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  const GemmTile &tile;
  StepValues &values;
  Index warp;
};

} // namespace kgen
