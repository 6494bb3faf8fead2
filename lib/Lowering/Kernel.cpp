#include "kgen/Lowering/Kernel.h"

using namespace mlir;

namespace kgen {

Kernel::Kernel(func::FuncOp tiled, func::FuncOp lowered, const Schedule &schedule)
    : tiled(tiled), lowered(lowered), b(tiled.getLoc(), lowered.front()), settings(tiled),
      schedule(schedule), threads(tiled->getAttrOfType<IntegerAttr>(kg::ThreadsKey).getInt()),
      lanes(settings.target.lanes),
      overlaps(settings.target.hasDependentLaunch && schedule[Field::PDL] != 0),
      thread(b.bounded(b.pure<simt::ThreadIdOp>(), threads)) {
  if (overlaps && !releasesLate())
    b.emit<simt::GridReleaseOp>();
}

bool Kernel::leads() {
  return !isGemm(*schedule.kind) &&
         llvm::none_of(tiled.getArguments(), [&](Value v) { return isIndependent(v); });
}

// There are two reasons to release the next kernel only after this one's wait. If the next has
// `kg.independent` arguments, it reads them at once, so all kernels before this one must have
// finished. And if this one `leads`, an earlier start would crowd the next one's blocks onto the
// few multiprocessors that have room.
bool Kernel::releasesLate() { return tiled->hasAttr(kg::FollowedKey) || leads(); }

Index Kernel::size(kg::SizeAttr size) {
  Index product = b.index(1);
  for (StringAttr name : size.getSymbols())
    for (BlockArgument passed : tiled.getArguments())
      if (tiled.getArgAttr(passed.getArgNumber(), kg::SymbolKey) == name)
        product = product * b.index(argument(passed));
  return product * size.getFactor();
}

bool Kernel::isIndependent(Value tensor) {
  return tiled.getArgAttr(cast<BlockArgument>(tensor).getArgNumber(), kg::IndependentKey) !=
         nullptr;
}

void Kernel::waitForPredecessor(function_ref<void()> meanwhile) {
  if (!overlaps)
    return;
  // About as many blocks as fit beside the previous kernel.
  const Target &target = settings.target;
  int64_t early = target.multiprocessors * (target.threadsPerMultiprocessor / threads) / 4;
  if (leads())
    b.when(b.pure<simt::StartedEarlyOp>(), [&] {
      if (meanwhile)
        b.when(b.index(b.pure<simt::BlockIdOp>()) < early, meanwhile);
      b.emit<simt::GridWaitOp>();
    });
  else
    b.emit<simt::GridWaitOp>();
  if (releasesLate())
    b.emit<simt::GridReleaseOp>();
}

} // namespace kgen
