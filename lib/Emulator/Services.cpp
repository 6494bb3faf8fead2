// The table of functions that kernels call.
#include "Machine.h"
#include "Numbers.h"

#include <cmath>

namespace kgen::emulator {
namespace {

/// A method of the active machine as a plain function. A kernel has no unwind tables, so an
/// exception stops here and is thrown again on the host thread's own stack.
template <auto Method, class Result, class... Arguments> Result serve(Arguments... arguments) {
  Machine &machine = *Machine::active;
  try {
    return (machine.*Method)(arguments...);
  } catch (...) {
    machine.failure = std::current_exception();
  }
  machine.abandon();
}

} // namespace

const kg_services &services() {
  static constexpr kg_services Table = {
      .threadId = serve<&Machine::threadId>,
      .blockId = serve<&Machine::blockId>,
      .blockCount = serve<&Machine::blockCount>,
      .iterate = serve<&Machine::iterate>,
      .trap = serve<&Machine::trap>,
      .shared = serve<&Machine::shared>,
      .address = serve<&Machine::address>,
      .load = serve<&Machine::load>,
      .store = serve<&Machine::store>,
      .copyAsync = serve<&Machine::copyAsync>,
      .copyCommit = serve<&Machine::copyCommit>,
      .copyWait = serve<&Machine::copyWait>,
      .peerStore = serve<&Machine::peerStore>,
      .widenHalf = widenHalf,
      .narrowPair = narrowPair,
      .toInteger = toInteger,
      .apply = apply,
      .power = power,
      .fma = std::fmaf,
      .shuffle = serve<&Machine::shuffle>,
      .barrier = serve<&Machine::barrier>,
      .clusterArrive = serve<&Machine::clusterArrive>,
      .clusterWait = serve<&Machine::clusterWait>,
      .gridDependency = serve<&Machine::gridDependency>,
      .setRegisters = serve<&Machine::setRegisters>,
      .mbarrierInit = serve<&Machine::mbarrierInit>,
      .mbarrierArrive = serve<&Machine::mbarrierArrive>,
      .mbarrierArrivePeer = serve<&Machine::mbarrierArrivePeer>,
      .mbarrierArriveLate = serve<&Machine::mbarrierArriveLate>,
      .mbarrierWait = serve<&Machine::mbarrierWait>,
      .tmaLoad = serve<&Machine::tmaLoad>,
      .tmaStore = serve<&Machine::tmaStore>,
      .tmaCommit = serve<&Machine::tmaCommit>,
      .tmaWait = serve<&Machine::tmaWait>,
      .ldmatrix = serve<&Machine::ldmatrix>,
      .outerProduct = outerProduct,
      .mma = serve<&Machine::mma>,
      .wgmma = serve<&Machine::wgmma>,
      .wgmmaFence = serve<&Machine::wgmmaFence>,
      .wgmmaCommit = serve<&Machine::wgmmaCommit>,
      .wgmmaWait = serve<&Machine::wgmmaWait>,
  };
  return Table;
}

} // namespace kgen::emulator
