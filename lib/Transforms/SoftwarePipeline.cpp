// The main loop for mma.sync, mfma and FMA.
//
// With S buffers, step s loads step s + S - 1 into the buffer that step s - 1 has left. Each slice
// reads the next slice's fragments, starts a part of the copies, and multiplies its own. The step's
// one barrier comes before its last slice, which can therefore read from the next step's buffer:
//
//   slice 0        read slice 1     copy piece 0                            multiply slice 0
//   slice 1        read slice 2     copy piece 1, commit                    multiply slice 1
//   slice 2        put, wait, barrier, read slice 0 of the next step        multiply slice 2
//
// With one buffer, the next step waits in registers between two barriers.
#include "Pipelining.h"

using namespace mlir;

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

/// Deals the digits of `order`, from the lowest: `run` elements to a thread's registers, then to
/// `threads` threads, and the rest to registers again.
TileLayout deal(const TileLayout &order, int64_t run, int64_t threads) {
  TileLayout layout;
  for (TileLayout::Digit digit : order.digits) {
    for (auto [source, quota] : {std::pair{Register, &run}, {Thread, &threads}}) {
      int64_t taken = std::min(digit.radix, *quota);
      layout.add(source, digit.dimension, taken, digit.stride);
      *quota /= taken, digit.radix /= taken, digit.stride *= taken;
    }
    layout.add(Register, digit.dimension, digit.radix, digit.stride);
  }
  return layout;
}

class Pipeliner {
public:
  Pipeliner(SerialProgram serial, const Schedule &schedule)
      : serial(serial), b(serial.loop.getLoc(), serial.loop),
        layout(layoutOf(serial.program->getParentOfType<kg::NestOp>())), settings(serial.program),
        shape(serial.instruction(), std::ssize(serial.store.getSums()), settings, schedule),
        threads(schedule[Field::Warps] * settings.target.lanes) {}

  void run() {
    for (tile::StageOp op : serial.stages) {
      op.getBuffer().getDefiningOp<tile::BufferOp>().setStages(shape.buffers);
      addLoader(op);
    }
    shape.buffers > 1 ? rotate() : alternate();
    serial.loop.erase();
  }

private:
  struct Loader {
    tile::StageOp op;
    tile::RegistersType spread;
  };
  using Values = SmallVector<Value>;

  void addLoader(tile::StageOp op) {
    tile::SharedType buffer = op.getBuffer().getType();
    const Dim &along = layout[op.getSide() == tile::Side::A ? MDim : NDim];
    int64_t rows = along.tile(), depth = buffer.getColumns(),
            run = 128 / buffer.getElementType().getIntOrFloatBitWidth();
    bool fromRows = runsAlong(op.getValue(), along.axes),
         toRows = tile::contiguousDimensionOf(op.getBuffer()) == Rows;
    bool isAsync =
        settings.target.hasAsyncCopy && shape.buffers > 1 && fromRows == toRows &&
        isCopyable(op.getValue(), buffer.getElementType(), (toRows ? along : layout[KDim]).axes);

    // Threads follow the buffer's addresses. To transpose, each takes a block, and they run along
    // K.
    TileLayout order = tile::layoutOf(op.getBuffer());
    std::erase_if(order.digits, [&](const TileLayout::Digit &digit) {
      return digit.dimension == Rows && digit.stride >= rows;
    });
    if (fromRows != toRows) {
      int64_t height = fromRows ? std::min(run, rows) : 1;
      int64_t width = fromRows ? std::clamp(rows * depth / (threads * height), run / 4, run) : run;
      order = TileLayout()
                  .add(Address, Columns, width)
                  .add(Address, Rows, height)
                  .add(Address, Columns, depth / width, width)
                  .add(Address, Rows, rows / height, height);
      run = width * height;
    }
    auto spread =
        b.getType<tile::RegistersType>(rows, depth, buffer.getElementType(),
                                       b.getAttr<tile::LayoutAttr>(deal(order, run, threads)));
    (isAsync ? copied : fetched).push_back({op, spread});
  }

  void copy(Value step, int64_t ahead, int64_t piece, int64_t pieces) {
    for (auto [op, spread] : copied)
      tile::CopyOp::create(b, op.getValue(), op.getSide(), op.getBuffer(), op.getRow(), step, ahead,
                           spread.getLayout(), piece, pieces);
    if (!copied.empty() && piece == pieces - 1)
      simt::CopyCommitOp::create(b);
  }
  void awaitCopies(int64_t pending) {
    if (!copied.empty())
      simt::CopyWaitOp::create(b, pending);
  }
  Values fetch(Value step, int64_t ahead, bool isWhole) {
    return llvm::map_to_vector(fetched, [&](Loader each) -> Value {
      return tile::FetchOp::create(b, each.spread, each.op.getValue(), each.op.getSide(), step,
                                   ahead, isWhole);
    });
  }
  void put(ValueRange tiles, Value step, int64_t ahead) {
    for (auto [each, loader] : llvm::zip(tiles, fetched))
      tile::PutOp::create(b, each, loader.op.getBuffer(), loader.op.getRow(), step, ahead);
  }
  Values read(tile::MmaOp slice, Value step, int64_t ahead) {
    return llvm::map_to_vector(slice->getOperands().take_front(2), [&](Value fragment) -> Value {
      auto op = fragment.getDefiningOp<tile::ReadOp>();
      return tile::ReadOp::create(b, op.getType(), op.getBuffer(), op.getColumn(), step, ahead,
                                  op.getLdmatrix());
    });
  }
  void multiply(tile::MmaOp slice, ValueRange fragments) {
    b.clone(*slice)->setOperands(0, 2, fragments);
  }

  /// Loops over all steps, and tells `body` whether the one that is `ahead` needs no mask along K.
  void forEachStep(int64_t ahead, ValueRange first,
                   function_ref<Values(Value, ValueRange, bool)> body) {
    auto loop = [&](tile::Steps steps, int64_t peeled, ValueRange carried) {
      return tile::buildLoop(b, steps, peeled, carried, [&](Value step, ValueRange tiles) {
        return body(step, tiles, steps == tile::Steps::Head);
      });
    };
    if (settings.target.hasPredicatedLoads)
      loop(tile::Steps::All, 0, first);
    else
      loop(tile::Steps::Tail, ahead + 1, loop(tile::Steps::Head, ahead + 1, first).getResults());
  }

  void rotate() {
    int64_t ahead = shape.buffers - 1, last = std::ssize(serial.slices) - 1;
    for (int64_t early = 0; early < ahead; ++early) {
      copy({}, early, 0, 1);
      put(fetch({}, early, false), {}, early);
    }
    awaitCopies(ahead - 1);
    simt::SharedBarrierOp::create(b);
    // With two buffers a step waits for its own copies, so they all start at once.
    int64_t pieces = ahead == 1 ? 1 : std::max<int64_t>(last, 1);
    forEachStep(ahead, read(serial.slices[0], {}, 0),
                [&](Value step, ValueRange first, bool isWhole) {
                  Values fragments = first, next, staged = fetch(step, ahead, isWhole);
                  for (int64_t slice = 0; slice <= last; ++slice) {
                    if (slice < last)
                      next = read(serial.slices[slice + 1], step, 0);
                    if (slice < pieces)
                      copy(step, ahead, slice, pieces);
                    if (slice == last) {
                      put(staged, step, ahead);
                      awaitCopies(ahead - 1);
                      simt::SharedBarrierOp::create(b);
                      next = read(serial.slices[0], step, 1);
                    }
                    multiply(serial.slices[slice], std::exchange(fragments, next));
                  }
                  return fragments;
                });
    awaitCopies(0);
  }

  void alternate() {
    int64_t ahead = shape.prefetches ? 1 : 0;
    if (shape.prefetches)
      put(fetch({}, 0, false), {}, 0);
    forEachStep(ahead, {}, [&](Value step, ValueRange, bool isWhole) {
      // Before the barrier, or the vendor's compiler would move the loads down to their use.
      Values staged = fetch(step, ahead, isWhole);
      if (!shape.prefetches)
        put(staged, step, ahead);
      simt::SharedBarrierOp::create(b);
      for (tile::MmaOp slice : serial.slices)
        multiply(slice, read(slice, step, 0));
      simt::SharedBarrierOp::create(b);
      if (shape.prefetches)
        put(staged, step, ahead);
      return Values();
    });
  }

  SerialProgram serial;
  ImplicitLocOpBuilder b;
  Layout layout;
  Settings settings;
  WarpGemm shape;
  int64_t threads;
  SmallVector<Loader> copied, fetched;
};

} // namespace

void pipelineInSoftware(SerialProgram serial, const Schedule &schedule) {
  Pipeliner(std::move(serial), schedule).run();
}

} // namespace kgen
