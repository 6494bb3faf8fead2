#include "kgen/Schedule/PackedTile.h"

using namespace mlir;

namespace kgen {

std::optional<PackedTile> PackedTile::of(const Gemm &gemm, const Layout &layout) {
  std::optional<Packed> packed = gemm.b.size() == 1 ? Packed::of(gemm.a) : std::nullopt;
  // Past the end of the sum, words of 0 need not decode to a finite number.
  if (!packed || gemm.isRanged() || multipleOf(gemm.k) % layout[KDim].tile() != 0)
    return std::nullopt;
  PackedTile tile{*packed, layout};
  if (packed->within.empty())
    return tile;
  tile.dim = llvm::is_contained(gemm.k, packed->within[0]) ? KDim : MDim;
  Dim &along = tile.layout[tile.dim];
  tile.packed.within = intersect(along.axes, packed->within);
  auto *first = std::ranges::search(along.axes, tile.packed.within).begin();
  if (tile.packed.within.size() != packed->within.size() || first == along.axes.end())
    return std::nullopt;
  kg::SizeAttr inner =
      extentOf(gemm.a.getContext(), ArrayRef(first + packed->within.size(), along.axes.end()));
  tile.count = countOf(packed->within), tile.inner = inner.getFactor();
  if (!inner.isStatic() || !llvm::isPowerOf2_64(tile.inner) ||
      along.vector % (tile.count * tile.inner) != 0)
    return std::nullopt;
  along.axes = subtract(along.axes, packed->within);
  along.vector /= tile.count;
  return tile;
}

std::optional<Box> PackedTile::box() const {
  kg::LoadOp words = packed.words;
  for (auto [rows, columns] : {std::pair{MDim, KDim}, {KDim, MDim}}) {
    int64_t rowBytes = std::min<int64_t>(
        layout[columns].tile() * words.getTensor().getType().getElementBytes(), 128);
    if (rowBytes < 32 || !llvm::isPowerOf2_64(layout[columns].tile()))
      continue;
    if (std::optional<Box> box = boxOf(words, layout, rows, columns, rowBytes)) {
      box->transposed = columns == MDim;
      return box;
    }
  }
  return std::nullopt;
}

SmallVector<Box> operandBoxes(const Gemm &gemm, const Layout &layout, int64_t rowBytes,
                              int64_t pieces) {
  std::optional<PackedTile> packed = PackedTile::of(gemm, layout);
  auto boxFor = [&](Value operand, GemmDim rows, int64_t sharers) {
    std::optional<Box> box = operandBox(operand, layout, rows, rowBytes, sharers);
    // cp.async has no multicast.
    if (!box && sharers == 1 && isGathered(gemm, operand, layout[KDim].axes) &&
        operand.getDefiningOp<kg::LoadOp>().getPadded())
      box = {.accesses = {*Access::of(operand)}, .rowBytes = rowBytes};
    return box;
  };
  SmallVector<std::optional<Box>> found = {packed ? packed->box() : boxFor(gemm.a, MDim, 1)};
  for (Value b : gemm.b)
    found.push_back(boxFor(b, NDim, pieces));
  SmallVector<Box> boxes;
  for (std::optional<Box> &box : found) {
    if (!box || (gemm.isRanged() && (!box->transposed || box->sides.size() > 4 ||
                                     box->accesses.front().isIrregular())))
      return {};
    if (gemm.isRanged())
      box->sides.push_back(
          {std::nullopt,
           llvm::find_if(box->sides, [](const Box::Side &side) { return side.dim == KDim; })->run,
           1});
    boxes.push_back(std::move(*box));
  }
  return boxes;
}

} // namespace kgen
