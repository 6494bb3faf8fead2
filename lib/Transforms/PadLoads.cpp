// Marks the loads whose computed subscripts are never out of range.
#include "kgen/Analysis/Access.h"
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_PADLOADS
#include "kgen/Passes.h.inc"

namespace {

struct PadLoads : impl::PadLoadsBase<PadLoads> {
  void runOnOperation() override {
    getOperation().walk([](kg::LoadOp load) {
      if (llvm::all_of(load.getSubscripts().getTypes(), llvm::IsaPred<IndexType>))
        load.setPadded(false);
      else if (staysInRange(load))
        load.setPadded(true);
    });
  }
};

} // namespace
} // namespace kgen
