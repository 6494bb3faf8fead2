#include "Promoter.h"

#include <cmath>

using namespace mlir;

namespace kgen {
namespace {

/// The other operand of `product`, if that multiplies `factor`; else null.
Value cofactorIn(Operation *product, Value factor) {
  if (!isa_and_present<arith::MulFOp>(product) ||
      !llvm::is_contained(product->getOperands(), factor))
    return {};
  return product->getOperand(product->getOperand(0) == factor);
}

} // namespace

std::pair<kg::ReduceOp, Site> Promoter::siteOf(const TileLayout &layout, int64_t reg,
                                               int64_t column) {
  Place own = layout.positionOf(TileLayout::Warp, warp) +
              layout.positionOf(TileLayout::Lane, kernel.thread % kernel.lanes);
  auto [row, across] = layout.positionOf(TileLayout::Register, reg);
  int64_t width = tile.layout[NDim].tile();
  return {problem.structure.gemm.sums[across / width],
          {{own[0], own[1], b.index(0)}, {row, across % width, column}}};
}

void Promoter::expect(tile::PromoteOp op) {
  const TileLayout &layout = tile::layoutOf(op.getTotal());
  for (int64_t reg = 0; op.getStep() && reg < layout.sizeOf(TileLayout::Register); ++reg) {
    auto [sum, site] = siteOf(layout, reg, static_cast<int64_t>(op.getColumn()));
    values.expect(sum.getValue(), productOf(sum, problem.free)->getResult(0), site);
  }
}

// For terms with two scales, of which a thread has few pairs: one scale for each register, their
// product. If one such product is not a normal number, the first scales are applied here instead.
SmallVector<Value> Promoter::joinScales(Value partial, const TileLayout &layout, int64_t column) {
  constexpr size_t MostPairs = 8;
  llvm::MapVector<std::pair<Value, Value>, SmallVector<int64_t>> pairs;
  for (int64_t reg = 0; reg < layout.sizeOf(TileLayout::Register); ++reg) {
    auto [sum, site] = siteOf(layout, reg, column);
    Operation *product = productOf(sum, problem.free);
    Operation *once = product->hasOneUse() ? *product->user_begin() : nullptr;
    Value first = cofactorIn(once, product->getResult(0));
    Value second = first ? cofactorIn(sum.getValue().getDefiningOp(), once->getResult(0)) : Value();
    if (!second)
      return {};
    pairs[{values.at(first, site), values.at(second, site)}].push_back(reg);
  }
  if (pairs.size() > MostPairs)
    return {};
  Builder::Values joined;
  Value isRisky = b.boolean(false);
  for (auto [first, second] : llvm::make_first_range(pairs)) {
    Value size = b.pure<math::AbsFOp>(joined.emplace_back(b.pure<arith::MulFOp>(first, second)));
    for (auto [test, limit] :
         {std::pair{arith::CmpFPredicate::ULT, 0x1p-126}, {arith::CmpFPredicate::OGT, 0x1p127}})
      isRisky = b.pure<arith::OrIOp>(
          isRisky, b.pure<arith::CmpFOp>(test, size, b.number(size.getType(), limit)));
  }
  joined = b.replaceIf(isRisky, joined, [&] {
    Builder::Values seconds;
    for (const auto &[scales, registers] : pairs) {
      seconds.push_back(scales.second);
      for (int64_t reg : registers)
        b.emit<simt::SetOp>(b.emit<arith::MulFOp>(get(partial, reg), scales.first), partial, reg);
    }
    return seconds;
  });
  SmallVector<Value> scales(layout.sizeOf(TileLayout::Register));
  for (auto [scale, registers] : llvm::zip(joined, llvm::make_second_range(pairs)))
    for (int64_t reg : registers)
      scales[reg] = scale;
  return scales;
}

void Promoter::add(Value partial, Value total, int64_t position, const TileLayout &layout,
                   int64_t column) {
  bool isScaled = !problem.structure.gemm.groups.empty(),
       isWhole = kernel.schedule.kind == Kind::Wgmma;
  SmallVector<Value> scales =
      isScaled && isWhole ? joinScales(partial, layout, column) : SmallVector<Value>();
  for (int64_t i = 0; i < cast<simt::RegistersType>(partial.getType()).getCount(); ++i) {
    Value before = get(total, position + i), term = get(partial, i);
    if (!scales.empty()) {
      term = b.pure<arith::MulFOp>(term, scales[i]);
    } else if (isScaled) {
      auto [sum, site] = siteOf(layout, position + i, column);
      term = values.at(sum.getValue(), site, productOf(sum, problem.free)->getResult(0), term);
      // Past the end of the sum, a scale may be anything.
      if (!isWhole)
        term = b.select(values.isInside(site), term, b.number(term.getType(), 0));
    }
    auto product = term.getDefiningOp<arith::MulFOp>();
    b.emit<simt::SetOp>(product
                            ? Value(b.emit<math::FmaOp>(product.getLhs(), product.getRhs(), before))
                            : Value(b.emit<arith::AddFOp>(before, term)),
                        total, position + i);
  }
}

} // namespace kgen
