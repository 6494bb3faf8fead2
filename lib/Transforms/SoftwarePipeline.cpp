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
#include "Loaders.h"
#include "Pipelining.h"

using namespace mlir;

namespace kgen {
namespace {

class Pipeliner {
public:
  Pipeliner(SerialProgram serial, const Schedule &schedule)
      : serial(serial), b(serial.loop.getLoc(), serial.loop), settings(serial.program),
        shape(serial.instruction(), serial.gemm, settings, schedule),
        loaders(b, serial.stages, schedule, shape.buffers > 1) {}

  void run() {
    for (tile::StageOp op : serial.stages)
      op.getBuffer().getDefiningOp<tile::BufferOp>().setStages(shape.buffers);
    shape.buffers > 1 ? rotate() : alternate();
    serial.loop.erase();
  }

private:
  using Values = SmallVector<Value>;

  Values read(tile::MmaOp slice, Value step, int64_t ahead) {
    return llvm::map_to_vector(slice->getOperands().take_front(2), [&](Value fragment) -> Value {
      auto op = fragment.getDefiningOp<tile::ReadOp>();
      return tile::ReadOp::create(b, op.getType(), op.getBuffer(), op.getColumn(), step, ahead,
                                  op.getLdmatrix());
    });
  }
  void multiply(tile::MmaOp slice, ValueRange fragments, Value step) {
    auto copy = cast<tile::MmaOp>(b.clone(*slice));
    copy->setOperands(0, 2, fragments);
    if (copy.getStep())
      copy.getStepMutable().assign(step);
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
      loaders.copy({}, early, 0, 1);
      loaders.put(loaders.fetch({}, early, false), {}, early);
    }
    loaders.awaitCopies(ahead - 1);
    simt::SharedBarrierOp::create(b);
    // With two buffers a step waits for its own copies, so they all start at once.
    int64_t pieces = ahead == 1 ? 1 : std::max<int64_t>(last, 1);
    forEachStep(ahead, read(serial.slices[0], {}, 0),
                [&](Value step, ValueRange first, bool isWhole) {
                  Values fragments = first, next, staged = loaders.fetch(step, ahead, isWhole);
                  for (int64_t slice = 0; slice <= last; ++slice) {
                    if (slice < last)
                      next = read(serial.slices[slice + 1], step, 0);
                    if (slice < pieces)
                      loaders.copy(step, ahead, slice, pieces);
                    if (slice == last) {
                      loaders.put(staged, step, ahead);
                      loaders.awaitCopies(ahead - 1);
                      simt::SharedBarrierOp::create(b);
                      next = read(serial.slices[0], step, 1);
                    }
                    multiply(serial.slices[slice], std::exchange(fragments, next), step);
                  }
                  return fragments;
                });
    loaders.awaitCopies(0);
  }

  void alternate() {
    int64_t ahead = shape.prefetches ? 1 : 0;
    if (shape.prefetches)
      loaders.put(loaders.fetch({}, 0, false), {}, 0);
    forEachStep(ahead, {}, [&](Value step, ValueRange, bool isWhole) {
      // Before the barrier, or the vendor's compiler would move the loads down to their use.
      Values staged = loaders.fetch(step, ahead, isWhole);
      if (!shape.prefetches)
        loaders.put(staged, step, ahead);
      simt::SharedBarrierOp::create(b);
      for (tile::MmaOp slice : serial.slices)
        multiply(slice, read(slice, step, 0), step);
      simt::SharedBarrierOp::create(b);
      if (shape.prefetches)
        loaders.put(staged, step, ahead);
      return Values();
    });
  }

  SerialProgram serial;
  ImplicitLocOpBuilder b;
  Settings settings;
  WarpGemm shape;
  Loaders loaders;
};

} // namespace

void pipelineInSoftware(SerialProgram serial, const Schedule &schedule) {
  Pipeliner(std::move(serial), schedule).run();
}

} // namespace kgen
