#include "Loaders.h"

#include <numeric>

using namespace mlir;

namespace kgen {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

TileLayout deal(const TileLayout &order, int64_t run, int64_t threads) {
  TileLayout layout;
  for (TileLayout::Digit digit : order.digits) {
    for (auto [source, quota] : {std::pair{Register, &run}, {Thread, &threads}}) {
      int64_t taken = std::gcd(digit.radix, *quota);
      layout.add(source, digit.dimension, taken, digit.stride);
      *quota /= taken, digit.radix /= taken, digit.stride *= taken;
    }
    layout.add(Register, digit.dimension, digit.radix, digit.stride);
  }
  return layout;
}

Loaders::Loaders(ImplicitLocOpBuilder &b, ArrayRef<tile::StageOp> stages, const Schedule &schedule,
                 bool mayCopy)
    : b(b) {
  for (tile::StageOp op : stages)
    add(op, schedule, mayCopy);
}

void Loaders::add(tile::StageOp op, const Schedule &schedule, bool mayCopy) {
  Target target = kg::targetOf(op);
  Layout layout = layoutOf(op->getParentOfType<kg::NestOp>());
  int64_t threads = schedule[Field::Warps] * target.lanes;
  tile::SharedType buffer = op.getBuffer().getType();
  auto [rowRole, columnRole] = tile::rolesOf(op.getSide());
  const Dim &along = layout[dimOf(rowRole)], &across = layout[dimOf(columnRole)];
  int64_t rows = along.tile(), depth = buffer.getColumns(),
          run = 128 / buffer.getElementType().getIntOrFloatBitWidth();
  bool fromRows = runsAlong(op.getValue(), along.axes),
       toRows = tile::contiguousDimensionOf(op.getBuffer()) == Rows;
  bool isAsync = target.hasAsyncCopy && mayCopy && fromRows == toRows &&
                 isCopyable(op.getValue(), buffer.getElementType(), (toRows ? along : across).axes);

  // Threads follow the buffer's addresses. To transpose, each takes a block, and they run along
  // K.
  TileLayout order = tile::layoutOf(op.getBuffer());
  std::erase_if(order.digits, [&](const TileLayout::Digit &digit) {
    return digit.dimension == Rows && digit.stride >= rows;
  });
  if (fromRows != toRows) {
    int64_t height = fromRows ? std::min(run, rows) : 1;
    int64_t width = fromRows ? static_cast<int64_t>(llvm::bit_floor<uint64_t>(
                                   std::clamp(rows * depth / (threads * height), run / 4, run)))
                             : run;
    order = TileLayout()
                .add(Address, Columns, width)
                .add(Address, Rows, height)
                .add(Address, Columns, depth / width, width)
                .add(Address, Rows, rows / height, height);
    run = width * height;
  }
  auto spread = b.getType<tile::RegistersType>(
      rows, depth, buffer.getElementType(), b.getAttr<tile::LayoutAttr>(deal(order, run, threads)));
  (isAsync ? copied : fetched).push_back({op, spread});
}

void Loaders::copy(Value step, int64_t ahead, int64_t piece, int64_t pieces) {
  for (auto [op, spread] : copied)
    tile::CopyOp::create(b, op.getValue(), op.getSide(), op.getBuffer(), op.getRow(), step, ahead,
                         spread.getLayout(), piece, pieces);
  if (!copied.empty() && piece == pieces - 1)
    simt::CopyCommitOp::create(b);
}

void Loaders::awaitCopies(int64_t pending) {
  if (!copied.empty())
    simt::CopyWaitOp::create(b, pending);
}

SmallVector<Value> Loaders::fetch(Value step, int64_t ahead, bool isWhole) {
  return llvm::map_to_vector(fetched, [&](Loader each) -> Value {
    return tile::FetchOp::create(b, each.spread, each.op.getValue(), each.op.getSide(), step, ahead,
                                 isWhole);
  });
}

void Loaders::put(ValueRange tiles, Value step, int64_t ahead) {
  for (auto [each, loader] : llvm::zip(tiles, fetched))
    tile::PutOp::create(b, each, loader.op.getBuffer(), loader.op.getRow(), step, ahead);
}

} // namespace kgen
