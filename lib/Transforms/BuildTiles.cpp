// Gives each GEMM the simplest tile program that computes it.
#include "kgen/Dialect/Tile.h"
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_BUILDTILES
#include "kgen/Passes.h.inc"

namespace {

void build(Problem &problem) {
  const Gemm &gemm = problem.structure.gemm;
  Layout layout = layoutOf(problem.nest);
  auto b = ImplicitLocOpBuilder::atBlockEnd(gemm.sums[0]->getLoc(), problem.nest.getBody());
  int64_t rows = layout[MDim].tile(), columns = layout[NDim].tile() * std::ssize(gemm.b);
  auto bufferFor = [&](Value operand, int64_t height) -> Value {
    return tile::BufferOp::create(b, b.getType<tile::SharedType>(height, layout[KDim].tile(),
                                                                 storageTypeOf(operand),
                                                                 tile::LayoutAttr()));
  };
  Value left = bufferFor(gemm.a, rows), right = bufferFor(gemm.b[0], columns);

  tile::startProgram(b, tile::Role::All);
  Value accumulator = tile::AccumulatorOp::create(
      b, b.getType<tile::RegistersType>(rows, columns, gemm.a.getType(), tile::LayoutAttr()));
  tile::buildLoop(b, tile::Steps::All, 0, {}, [&](Value step, ValueRange) {
    tile::StageOp::create(b, gemm.a, tile::Side::A, left, 0, step, 0);
    for (auto [index, operand] : llvm::enumerate(gemm.b))
      tile::StageOp::create(b, operand, tile::Side::B, right, index * layout[NDim].tile(), step, 0);
    tile::MmaOp::create(b, left, right, accumulator, step, StringAttr(), false, false);
    return SmallVector<Value>();
  });
  tile::StoreOp::create(
      b, accumulator, llvm::map_to_vector(gemm.sums, [](kg::ReduceOp sum) -> Value { return sum; }),
      ValueRange(), false);
}

struct BuildTiles : impl::BuildTilesBase<BuildTiles> {
  void runOnOperation() override {
    getOperation().walk([](kg::GemmOp op) {
      auto nest = op->getParentOfType<kg::NestOp>();
      kg::ScheduleAttr schedule = nest->getParentOfType<kg::GroupOp>().getScheduleAttr();
      if (schedule && isGemm(schedule.getValue().kind.value_or(Kind::Plain)) &&
          !nest.getOps<kg::TileOp>().empty() && nest.getOps<tile::ProgramOp>().empty()) {
        Problem problem(nest);
        build(problem);
      }
    });
  }
};

} // namespace
} // namespace kgen
