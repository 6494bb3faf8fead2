// The one pipeline, shared by kgen-opt and the JIT.
#include "kgen/Schedule/Problem.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/Transforms/Passes.h"

using namespace mlir;

namespace kgen {

void registerDialects(DialectRegistry &registry) {
  registry.insert<kg::KgDialect, tile::TileDialect, simt::SimtDialect, arith::ArithDialect,
                  func::FuncDialect, math::MathDialect, scf::SCFDialect>();
  registerAnalysisVerifier(registry);
}

void addFusionPasses(OpPassManager &passes) {
  passes.addPass(createDifferentiate());
  passes.addPass(createLowerScatters());
  passes.addPass(createForwardStores());
  // Folds the defaults of omitted tensors away, and merges what statements compute alike, so that
  // sums can be compared by their operands.
  passes.addPass(createCanonicalizerPass());
  passes.addPass(createMarkWindows());
  passes.addPass(createCSEPass());
  passes.addPass(createFactorSums());
  passes.addPass(createMergeSums());
  passes.addPass(createNarrowOperands());
  passes.addPass(createCSEPass());
  passes.addPass(createFormChains());
  passes.addPass(createOnlineReductions());
  passes.addPass(createCSEPass());
  // Before fusion, whose f32 temporaries would hide where a value ends up.
  passes.addPass(createRelaxMath());
  passes.addPass(createFormFma());
  passes.addPass(createFuse());
  passes.addPass(createElideCopies());
  passes.addPass(createLayOutTemporaries());
  passes.addPass(createTileGathers());
  passes.addPass(createStackReductions());
  passes.addPass(createCSEPass());
  passes.addPass(createChunkTemporaries());
}

void addSchedulingPasses(OpPassManager &passes) {
  addFusionPasses(passes);
  passes.addPass(createChooseSchedule());
}

void addPlanningPasses(OpPassManager &passes) {
  addSchedulingPasses(passes);
  passes.addPass(createTile());
}

void addLoweringPasses(OpPassManager &passes) {
  passes.addPass(createBuildTiles());
  passes.addPass(createSelectMma());
  // After the instruction, which decides where the operands' tiles can come from.
  passes.addPass(createPipelineTiles());
  passes.addPass(createAllocateShared());
  passes.addPass(createDistribute());
  // Before any clean-up, which would reshape the `base + constant` indices that it looks for.
  passes.addPass(createVectorize());
  passes.addPass(createLoopInvariantCodeMotionPass());
  passes.addPass(createCSEPass());
}

} // namespace kgen
