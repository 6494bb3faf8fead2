#include "kgen/Lowering/Kernel.h"

using namespace mlir;

namespace kgen {

Kernel::Kernel(func::FuncOp tiled, func::FuncOp lowered, const Schedule &schedule)
    : tiled(tiled), lowered(lowered), b(tiled.getLoc(), lowered.front()), settings(tiled),
      schedule(schedule), threads(tiled->getAttrOfType<IntegerAttr>(kg::ThreadsKey).getInt()),
      lanes(settings.target.lanes),
      overlaps(settings.target.hasLaunchOverlap && schedule[Field::PDL] != 0),
      thread(b.bounded(b.pure<simt::ThreadIdOp>(), threads)) {
  if (overlaps && !tiled->hasAttr(kg::FollowedKey))
    b.emit<simt::GridReleaseOp>();
}

Index Kernel::size(kg::SizeAttr size) {
  Index product = b.index(1);
  for (StringAttr name : size.getSymbols())
    for (BlockArgument passed : tiled.getArguments())
      if (tiled.getArgAttr(passed.getArgNumber(), kg::SymbolKey) == name)
        product = product * b.index(argument(passed));
  return product * size.getFactor();
}

bool Kernel::isSettled(Value tensor) {
  return tiled.getArgAttr(cast<BlockArgument>(tensor).getArgNumber(), kg::SettledKey) != nullptr;
}

void Kernel::waitForPredecessor() {
  if (!overlaps)
    return;
  b.emit<simt::GridWaitOp>();
  // The next kernel takes its start as proof that all kernels before this one have finished.
  if (tiled->hasAttr(kg::FollowedKey))
    b.emit<simt::GridReleaseOp>();
}

} // namespace kgen
