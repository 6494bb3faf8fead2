#include "Promoter.h"

#include "kgen/Analysis/Subscripts.h"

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

// For terms with two scales that many columns share: one scale for each register, their product.
// Where that is not a normal number, the first is applied here instead. The tile has no say in
// this, so a row's bits do not depend on it.
SmallVector<Value> Promoter::joinScales(Value partial, int64_t position, const TileLayout &layout,
                                        int64_t column) {
  constexpr int64_t ManyColumns = 32;
  llvm::MapVector<std::pair<Value, Value>, SmallVector<int64_t>> pairs;
  int64_t count = cast<simt::RegistersType>(partial.getType()).getCount();
  for (int64_t reg = 0; reg < count; ++reg) {
    auto [sum, site] = siteOf(layout, position + reg, column);
    Operation *product = productOf(sum, problem.free);
    Operation *once = product->hasOneUse() ? *product->user_begin() : nullptr;
    Value first = cofactorIn(once, product->getResult(0));
    Value second = first ? cofactorIn(sum.getValue().getDefiningOp(), once->getResult(0)) : Value();
    auto isShared = [&](Value scale) {
      return plateauOf(scale, tile.layout[NDim].axes, problem.free) % ManyColumns == 0;
    };
    if (!second || !isShared(first) || !isShared(second))
      return {};
    pairs[{values.at(first, site), values.at(second, site)}].push_back(reg);
  }
  Builder::Values joined;
  Value isRisky = b.boolean(false);
  auto test = [&](arith::CmpFPredicate predicate, Value value, double limit) {
    return b.pure<arith::CmpFOp>(predicate, value, b.number(value.getType(), limit));
  };
  auto leavesF32 = [&](Value product) {
    Value size = b.pure<math::AbsFOp>(product),
          isSmall = test(arith::CmpFPredicate::ULT, size, 0x1p-126);
    return b.pure<arith::OrIOp>(isSmall, test(arith::CmpFPredicate::OGT, size, 0x1p127));
  };
  for (auto [first, second] : llvm::make_first_range(pairs))
    isRisky = b.pure<arith::OrIOp>(
        isRisky, leavesF32(joined.emplace_back(b.pure<arith::MulFOp>(first, second))));
  joined = b.replaceIf(isRisky, joined, [&] {
    Builder::Values rest;
    for (const auto &[pair, product] : llvm::zip(pairs, joined)) {
      auto [first, second] = pair.first;
      Value inTurn = b.both(leavesF32(product), test(arith::CmpFPredicate::UNE, second, 0));
      rest.push_back(b.select(inTurn, second, product));
      Value early = b.select(inTurn, first, b.number(first.getType(), 1));
      for (int64_t reg : pair.second)
        b.emit<simt::SetOp>(b.emit<arith::MulFOp>(get(partial, reg), early), partial, reg);
    }
    return rest;
  });
  SmallVector<Value> scales(count);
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
      isScaled && isWhole ? joinScales(partial, position, layout, column) : SmallVector<Value>();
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
