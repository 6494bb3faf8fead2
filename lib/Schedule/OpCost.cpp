// The table of op costs.
#include "kgen/Schedule/Problem.h"

using namespace mlir;

namespace kgen {

int instructionsFor(Operation *op) {
  return llvm::TypeSwitch<Operation *, int>(op)
      .Case<math::ErfOp, math::LogOp, math::Log1pOp, math::PowFOp>([](auto) { return 20; })
      .Case([](math::TanhOp) { return 15; })
      .Case<kg::SigmoidOp, math::SinOp, math::CosOp>([](auto) { return 5; })
      .Case<math::ExpOp, math::Exp2Op, kg::WeightOp, math::SqrtOp, math::RsqrtOp, arith::DivFOp>(
          [](auto) { return 3; })
      .Case<kg::ReduceOp, math::FmaOp>([](auto) { return 2; })
      .Default(1);
}

bool isCostly(Operation *op) { return isa<kg::ReduceOp>(op) || instructionsFor(op) > 2; }

} // namespace kgen
