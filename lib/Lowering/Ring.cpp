#include "Ring.h"

namespace kgen {

Ring::Ring(Kernel &kernel, tile::RingOp op)
    : stages(static_cast<int64_t>(op.getStages())), groups(static_cast<int64_t>(op.getGroups())),
      cluster(kernel.schedule[Field::CL]), pingPong(op.getPingPong()), perTile(op.getPerTile()),
      hasTurns(pingPong || op.getTurns()),
      gathers(llvm::any_of(op->getUsers(), llvm::IsaPred<tile::ArriveOp>)), b(kernel.b),
      thread(kernel.thread), lane(kernel.thread % kernel.lanes),
      barriers(b.pure<simt::SharedOp>(b.getType<simt::PointerType>(b.getI64Type()),
                                      op.getOffset().value_or(0))) {
  b.reachShared(op.getEnd());
}

void Ring::initialize() {
  int64_t readers = 4 * (pingPong ? 1 : groups) * cluster;
  for (int64_t stage = 0; stage < stages; ++stage) {
    b.emit<simt::MbarrierInitOp>(full(b.index(stage)), b.index(gathers ? 1 + 128 : 1));
    b.emit<simt::MbarrierInitOp>(empty(b.index(stage)), b.index(readers));
  }
  for (int64_t group = 0; hasTurns && group < groups; ++group)
    b.emit<simt::MbarrierInitOp>(turn(b.index(group)), b.index(4));
  b.emit<simt::MbarrierInitFenceOp>();
}

void Ring::awaitFull(Index step) { b.emit<simt::MbarrierWaitOp>(full(step), step / stages % 2); }

// A fresh barrier counts as having finished the phase before its first.
void Ring::awaitEmpty(Index step) {
  b.emit<simt::MbarrierWaitOp>(empty(step), step / stages % 2 ^ b.index(1));
}

void Ring::release(Index step) {
  b.when(lane < cluster, [&] {
    if (cluster > 1)
      b.emit<simt::MbarrierArrivePeerOp>(empty(step), lane);
    else
      b.emit<simt::MbarrierArriveOp>(empty(step));
  });
}

void Ring::awaitTurn(Index group, Index taken) {
  Index waits = groups == 2 ? group : minimum(group, b.index(1));
  b.emit<simt::MbarrierWaitOp>(turn(group), (taken + waits + 1) % 2);
}

void Ring::passTurn(Index group) {
  b.when(b.isZero(lane), [&] {
    b.emit<simt::MbarrierArriveOp>(turn(groups == 2 ? group ^ b.index(1) : (group + 1) % groups));
  });
}

} // namespace kgen
