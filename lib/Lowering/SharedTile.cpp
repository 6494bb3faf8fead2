#include "SharedTile.h"

#include "kgen/Schedule/Gemm.h"

using namespace mlir;

namespace kgen {

SharedTile::SharedTile(Builder &b, Value buffer)
    : layout(tile::layoutOf(buffer)), contiguous(tile::contiguousDimensionOf(buffer)),
      element(cast<tile::SharedType>(buffer.getType()).getElementType()),
      bytes(element.getIntOrFloatBitWidth() / 8), b(b) {
  auto op = buffer.getDefiningOp<tile::BufferOp>();
  start = static_cast<int64_t>(op.getOffset().value_or(0));
  pitch = static_cast<int64_t>(op.getPitch());
  stages = static_cast<int64_t>(op.getStages());
  b.reachShared(op.getEnd());
}

SharedTile::Address SharedTile::at(Index step, Place own, Shift fixed) const {
  return addressOf(element, step, own, fixed);
}

SharedTile::Address SharedTile::wordAt(Index step, Place own, Shift fixed) const {
  return addressOf(b.getI32Type(), step, own, fixed);
}

SharedTile::Address SharedTile::addressOf(Type unit, Index step, Place own, Shift fixed) const {
  int64_t count = unit.getIntOrFloatBitWidth() / 8 / bytes;
  int64_t constant = layout.swizzled(layout.addressOf(fixed));
  // Only the bits that the swizzle flips can be set in both parts.
  int64_t flipped = constant & (layout.swizzle.count - 1) * layout.swizzle.unit;
  Value memory = b.pure<simt::SharedOp>(b.getType<simt::PointerType>(unit), start);
  Index first = layout.swizzled(layout.addressOf(own)),
        stage = step % stages * (pitch / bytes / count);
  first = (count == 1 ? first : first / count) ^ b.index(flipped / count);
  int64_t rest = stage.offset + (constant - flipped) / count;
  if (stage.isConstant())
    return {memory, first + rest};
  // In separate moves, or NVRTC adds the stage to each address and not to each base.
  return {b.advance(b.advance(memory, first), stage + -stage.offset), b.index(rest)};
}

Index SharedTile::byteOf(Index step, Place own, Shift fixed) const {
  return step % stages * pitch + layout.addressOf(own) * bytes +
         (layout.addressOf(fixed) * bytes + start);
}

Value sharedAt(Index byte) {
  Builder &b = *byte.builder;
  return b.advance(b.pure<simt::SharedOp>(b.getType<simt::PointerType>(b.getI8Type()), 0), byte);
}

SmallVector<Value> coordinatesOf(Kernel &kernel, Value map, const std::array<Index, 5> &origin,
                                 int64_t members) {
  SmallVector<Value> at;
  for (kg::SideAttr side : cast<kg::TensorMapType>(map.getType()).getSides()) {
    if (side.getRole() == kg::Role::Parallel)
      continue;
    Index position = origin[dimOf(side.getRole())] / kernel.size(side.getInner());
    position = side.getWraps() ? position % kernel.size(side.getExtent()) : position;
    at.push_back(position * (at.empty() ? members : 1));
  }
  return at;
}

} // namespace kgen
