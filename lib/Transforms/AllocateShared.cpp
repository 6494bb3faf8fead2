// Places a kernel's buffers and mbarriers in shared memory.
#include "kgen/Dialect/Tile.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_ALLOCATESHARED
#include "kgen/Passes.h.inc"

namespace {

/// Interleaves the stages of `buffers` from byte `start` on, so that all have the same pitch and a
/// step's addresses share one multiplication. Buffers that `overlap` all take the same bytes.
int64_t place(ArrayRef<tile::BufferOp> buffers, int64_t start, int64_t alignment, bool overlap) {
  int64_t pitch = 0, end = start;
  for (tile::BufferOp op : buffers) {
    int64_t offset = overlap ? 0 : pitch;
    op.setOffset(start + offset);
    pitch = std::max(pitch, offset + static_cast<int64_t>(
                                         llvm::alignTo(tile::bytesOf(op.getType()), alignment)));
  }
  for (tile::BufferOp op : buffers) {
    op.setPitch(pitch);
    end = std::max(end, start + static_cast<int64_t>(op.getStages()) * pitch);
  }
  return end;
}

LogicalResult allocate(kg::GroupOp group) {
  auto rings = group.getOps<tile::RingOp>();
  // TMA and wgmma swizzle by the address, with a period of up to 1024 bytes.
  int64_t alignment = rings.empty() ? 16 : 1024, end = 0;
  // A block works on one nest at a time, so all nests use the same bytes.
  SmallVector<tile::BufferOp> staging;
  for (kg::NestOp nest : group.getNests()) {
    std::map<uint64_t, SmallVector<tile::BufferOp>> byStages;
    for (auto op : nest.getOps<tile::BufferOp>())
      (op.getPerWarp() ? staging : byStages[op.getStages()]).push_back(op);
    int64_t start = 0;
    for (const auto &[stages, operands] : byStages)
      start = place(operands, start, alignment, false);
    end = std::max(end, start);
  }
  end = place(staging, end, alignment, true);
  for (tile::RingOp ring : rings) {
    ring.setOffset(end);
    end = ring.getEnd();
  }
  if (Target target = kg::targetOf(group); end > target.sharedBytesPerBlock)
    return group.emitOpError() << "needs " << end << " bytes of shared memory; " << target.name
                               << " has " << target.sharedBytesPerBlock;
  return success();
}

struct AllocateShared : impl::AllocateSharedBase<AllocateShared> {
  void runOnOperation() override {
    if (getOperation()
            .walk([](kg::GroupOp group) { return WalkResult(allocate(group)); })
            .wasInterrupted())
      signalPassFailure();
  }
};

} // namespace
} // namespace kgen
