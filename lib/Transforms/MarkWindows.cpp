// Records what the subscripts of windows show.
#include "kgen/Analysis/Structure.h"
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_MARKWINDOWS
#include "kgen/Passes.h.inc"

namespace {

/// Whether each axis of a reduction slides a subscript of one load.
bool isSmallWindow(kg::ReduceOp reduce, FreeAxes &free) {
  constexpr int64_t MostTaps = 16;
  Axes axes(reduce.getAxes());
  kg::SizeAttr taps = extentOf(reduce.getContext(), axes);
  if (!isMajor(reduce) || !taps.isStatic() || taps.getFactor() > MostTaps ||
      !reduce.getBounds().empty() || Gemm::match(reduce, free))
    return false;
  return llvm::any_of(accessesOf(sliceOf(reduce.getOperation())), [&](const Access &load) {
    return intersect(axes, load.axes()).empty() &&
           subtract(axes, free.of(load.subscripts)).empty() &&
           llvm::all_of(load.subscripts,
                        [](Value subscript) { return loadsBehind(subscript).empty(); });
  });
}

struct MarkWindows : impl::MarkWindowsBase<MarkWindows> {
  void runOnOperation() override {
    getOperation().walk([](kg::LoadOp load) {
      if (llvm::all_of(load.getSubscripts().getTypes(), llvm::IsaPred<IndexType>))
        load.setPadded(false);
      else if (staysInRange(load))
        load.setPadded(true);
    });
    FreeAxes free;
    getOperation().walk([&](kg::ReduceOp reduce) {
      if (isSmallWindow(reduce, free) && !getOperation()->hasAttr(kg::LiteralPlanKey))
        reduce->setAttr(kg::UnrolledKey, UnitAttr::get(&getContext()));
    });
  }
};

} // namespace
} // namespace kgen
