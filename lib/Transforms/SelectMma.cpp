// Picks each product's matrix instruction.
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_SELECTMMA
#include "kgen/Passes.h.inc"

namespace {

LogicalResult select(kg::GroupOp group, const Settings &settings) {
  FailureOr<Schedule> schedule = scheduleOf(group);
  if (failed(schedule))
    return failure();
  Kind kind = schedule->kind.value_or(Kind::Plain);
  if (!isGemm(kind))
    return success();
  Problem problem(group.getNests().front());
  if (problem.structure.family != Family::Gemm)
    return group.emitOpError("has a product's schedule, but is not a product");
  if (kind == Kind::Fma)
    return success();
  const MatrixInstruction *instruction =
      instructionFor(problem.structure.gemm, settings, *schedule);
  if (!instruction)
    return group.emitOpError() << "needs " << nameOf(kind) << " for types that "
                               << settings.target.name << " has none for";
  group.setInstruction(instruction->name);
  return success();
}

struct SelectMma : impl::SelectMmaBase<SelectMma> {
  void runOnOperation() override {
    Settings settings(getOperation());
    getOperation().walk([&](kg::GroupOp group) {
      if (failed(select(group, settings)))
        signalPassFailure();
    });
  }
};

} // namespace
} // namespace kgen
