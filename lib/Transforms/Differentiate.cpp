// Turns forward statements into those of their gradient.
#include "kgen/Gradient/Gradient.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_DIFFERENTIATE
#include "kgen/Passes.h.inc"

namespace {

struct Differentiate : impl::DifferentiateBase<Differentiate> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      differentiate(function, GemmPrecision::Rounded);
  }
};

} // namespace
} // namespace kgen
