#include "Multiply.h"

using namespace mlir;

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

const MatrixInstruction &instructionOf(tile::MmaOp op) {
  return *MatrixInstruction::named(op.getInstructionAttr().strref());
}

/// wgmma's descriptor of the matrix that starts at a position of a buffer.
Value descriptorOf(Builder &b, Value buffer, Index step, Index ownRow, Shift fixed) {
  SharedTile from(b, buffer);
  int64_t rowBytes = from.layout.swizzle.count * 16, mode = rowBytes == 128  ? 1
                                                            : rowBytes == 64 ? 2
                                                                             : 3;
  int64_t betweenEights = 8 * rowBytes;
  int64_t betweenBoxes = from.contiguous == Rows
                             ? cast<tile::SharedType>(buffer.getType()).getColumns() * rowBytes
                             : 16;
  auto fields = static_cast<int64_t>(static_cast<uint64_t>(mode) << 62) | betweenEights >> 4 << 32 |
                betweenBoxes >> 4 << 16;
  // Only a constant differs between the instructions of a step.
  Index byte = from.byteOf(step, {ownRow, b.index(0)}, fixed);
  Value start = b.pure<simt::DescriptorOp>(sharedAt(byte + -byte.offset),
                                           b.constant(b.getI64IntegerAttr(fields)));
  return b.pure<arith::AddIOp>(start, b.constant(b.getI64IntegerAttr(byte.offset >> 4)));
}

} // namespace

SmallVector<Value> readFragments(Kernel &kernel, tile::ReadOp op, Index warp, Index step) {
  Builder &b = kernel.b;
  const TileLayout &layout = tile::layoutOf(op.getResult());
  SharedTile from(b, op.getBuffer());
  Index lane = kernel.thread % kernel.lanes;
  Place corner = layout.positionOf(Warp, warp);
  auto addressOf = [&](Place own, int64_t reg) {
    return from.at(step, own,
                   layout.positionOf(Register, reg) +
                       Shift{0, static_cast<int64_t>(op.getColumn())});
  };
  int64_t count = layout.sizeOf(Register);
  SmallVector<Value> elements;
  if (!op.getLdmatrix()) {
    Place own = corner + layout.positionOf(Lane, lane);
    for (int64_t reg = 0; reg < count; ++reg) {
      auto [base, offset] = addressOf(own, reg);
      elements.push_back(b.load(base, offset, b.boolean(true)));
    }
    return elements;
  }

  // Each word of a fragment is an 8 x 8 matrix. Lane 8j + i points to the i-th 16 bytes of the
  // j-th: those of lanes 4i to 4i + 3, or transposed those of term i.
  bool transposes = from.contiguous == Rows;
  int64_t perWord = 4 / from.bytes, words = count / perWord % 4 == 0 ? 4 : 2;
  Place own = corner + layout.positionOf(Register, lane / 8 % words * perWord) +
              (transposes ? Place{b.index(0), lane % 8} : layout.positionOf(Lane, lane % 8 * 4));
  auto type = VectorType::get(words * perWord, from.element);
  for (int64_t reg = 0; reg < count; reg += type.getNumElements()) {
    Value vector = b.emit<simt::LdmatrixOp>(type, addressOf(own, reg), transposes);
    for (int64_t i = 0; i < type.getNumElements(); ++i)
      elements.push_back(b.emit<simt::ExtractOp>(from.element, vector, i));
  }
  return elements;
}

void multiplyFragments(Builder &b, tile::MmaOp op, ArrayRef<Value> left, ArrayRef<Value> right,
                       Value accumulators, Promoter &promoter) {
  const MatrixInstruction &instruction = instructionOf(op);
  InstructionGrid grid = op.getGrid();
  auto pack = [&](ArrayRef<Value> elements) {
    return b.pure<simt::PackOp>(VectorType::get(std::ssize(elements), elements[0].getType()),
                                elements);
  };
  // Consecutive instructions use different accumulators, so none waits for the one before.
  for (int64_t part = 0; part < grid.parts; ++part)
    for (int64_t number = 0; number < grid.rows * grid.columns; ++number) {
      int64_t row = number / grid.columns, column = number % grid.columns;
      // NVIDIA's go back and forth along M, so that each finds an operand in the reuse cache.
      if (!instruction.isSwapped()) {
        column = number / grid.rows;
        row = column % 2 ? grid.rows - 1 - number % grid.rows : number % grid.rows;
      }
      auto [first, second, position] = grid.registersOf(row, column, part);
      Value x = pack(left.slice(first, grid.each[0])), y = pack(right.slice(second, grid.each[1]));
      if (instruction.isSwapped())
        std::swap(x, y);
      if (!op.getPromote()) {
        b.emit<simt::MmaOp>(accumulators, x, y, position, instruction.name);
        continue;
      }
      Value partial =
          b.emit<simt::RegistersOp>(b.getType<simt::RegistersType>(grid.each[2], b.getF32Type()));
      b.emit<simt::MmaOp>(partial, x, y, 0, instruction.name);
      promoter.add(partial, accumulators, position, tile::layoutOf(op.getAccumulator()),
                   static_cast<int64_t>(op.getColumn()) + part * instruction.k);
    }
}

void multiplyBuffers(Builder &b, tile::MmaOp op, Index warp, std::array<Index, 2> steps,
                     Value keeps, Value accumulators, ArrayRef<Value> left) {
  const MatrixInstruction &instruction = instructionOf(op);
  const TileLayout &layout = tile::layoutOf(op.getAccumulator());
  int64_t columns = op.getAccumulator().getType().getColumns();
  auto first = static_cast<int64_t>(op.getColumn());
  int64_t depth = left.empty() ? cast<tile::SharedType>(op.getB().getType()).getColumns()
                               : 2 * std::ssize(left);
  int64_t slabs = left.empty() ? cast<tile::SharedType>(op.getA().getType()).getRows() /
                                     op.getAccumulator().getType().getRows()
                               : 1;
  Index firstRow =
      layout.positionOf(Warp, warp / 4 * 4)[Rows] * slabs + static_cast<int64_t>(op.getRow());
  for (int64_t term = 0; term < depth; term += instruction.k)
    for (int64_t reg = 0; reg < layout.sizeOf(Register); reg += columns / 2) {
      Value a = left.empty() ? descriptorOf(b, op.getA(), steps[0], firstRow,
                                            {layout.positionOf(Register, reg)[Rows], term})
                             : b.pure<simt::PackOp>(VectorType::get(8, left[0].getType()),
                                                    left.slice(term / 2, 8));
      b.emit<simt::WgmmaOp>(accumulators, a,
                            descriptorOf(b, op.getB(), steps[1], b.index(0), {0, first + term}),
                            term > 0 ? b.boolean(true) : keeps, reg, instruction.name, columns,
                            left.empty() && tile::contiguousDimensionOf(op.getA()) == Rows,
                            tile::contiguousDimensionOf(op.getB()) == Rows);
    }
}

} // namespace kgen
