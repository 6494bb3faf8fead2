// Gives each GEMM and each chain the simplest tile program that computes it.
#include "VisibleKeys.h"
#include "kgen/Dialect/Tile.h"
#include "kgen/Schedule/Chain.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_BUILDTILES
#include "kgen/Passes.h.inc"

namespace {

void buildGemm(Problem &problem) {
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

void buildChain(Problem &problem) {
  const Chain &chain = problem.structure.chain;
  Layout layout = layoutOf(problem.nest);
  auto b = ImplicitLocOpBuilder::atBlockEnd(chain.firsts[0].sum->getLoc(), problem.nest.getBody());
  addVisibleKeys(b, problem, layout[KDim].axes);

  struct Operand {
    Value value, buffer;
    tile::Side side;
  };
  auto operandFor = [&](Value value, GemmDim rows, GemmDim columns) {
    auto type = b.getType<tile::SharedType>(layout[rows].tile(), layout[columns].tile(),
                                            chain.elementType(), tile::LayoutAttr());
    return Operand{value, tile::BufferOp::create(b, type),
                   tile::sideWith(roleOf(rows), roleOf(columns))};
  };
  SmallVector<Operand> queries, keys, values;
  for (const Chain::Link &link : chain.firsts) {
    queries.push_back(operandFor(link.a, MDim, dimOf(chain, link)));
    keys.push_back(operandFor(link.b, KDim, dimOf(chain, link)));
  }
  for (const Chain::Link &link : chain.seconds)
    values.push_back(operandFor(link.b, dimOf(chain, link), KDim));
  auto stage = [&](const Operand &operand, Value step) {
    tile::StageOp::create(b, operand.value, operand.side, operand.buffer, 0, step, 0);
    return operand.buffer;
  };
  auto rowsBy = [&](GemmDim columns, Type element) {
    return b.getType<tile::RegistersType>(layout[MDim].tile(), layout[columns].tile(), element,
                                          tile::LayoutAttr());
  };

  tile::startProgram(b, tile::Role::All);
  SmallVector<Value> sums, weights;
  for (const Chain::Link &link : chain.seconds) {
    sums.push_back(tile::AccumulatorOp::create(b, rowsBy(dimOf(chain, link), b.getF32Type())));
    weights.push_back(link.a.getDefiningOp()->getOperand(0));
  }
  for (const Operand &query : queries)
    stage(query, {});
  tile::buildLoop(b, tile::Steps::All, 0, {}, [&](Value step, ValueRange) {
    SmallVector<Value> accumulators, scores;
    for (auto [link, query, key] : llvm::zip(chain.firsts, queries, keys)) {
      scores.push_back(link.sum->getResult(0));
      accumulators.push_back(tile::AccumulatorOp::create(b, rowsBy(KDim, b.getF32Type())));
      tile::MmaOp::create(b, query.buffer, stage(key, step), accumulators.back(), step,
                          StringAttr());
    }
    tile::MapOp::create(b, accumulators, scores, weights, step, false);
    for (auto [link, value, from, sum] : llvm::zip(chain.seconds, values, accumulators, sums)) {
      if (chain.isWeighted(link.sum))
        tile::RescaleOp::create(b, sum);
      Value rounded = tile::ConvertOp::create(b, rowsBy(KDim, chain.elementType()), from, 0);
      tile::MmaOp::create(b, rounded, stage(value, step), sum, step, StringAttr());
    }
    return SmallVector<Value>();
  });
  tile::FinishOp::create(b);
  for (auto [link, sum] : llvm::zip(chain.seconds, sums))
    tile::StoreOp::create(b, sum, link.sum->getResults(), ValueRange(), false);
}

struct BuildTiles : impl::BuildTilesBase<BuildTiles> {
  void runOnOperation() override {
    getOperation().walk([](kg::NestOp nest) {
      auto group = nest->getParentOfType<kg::GroupOp>();
      if (!group || !group.getSchedule() ||
          !isGemm(group.getScheduleAttr().getValue().kind.value_or(Kind::Plain)) ||
          nest.getOps<kg::TileOp>().empty() || !nest.getOps<tile::ProgramOp>().empty())
        return;
      Problem problem(nest);
      (problem.structure.family == Family::Chain ? buildChain : buildGemm)(problem);
    });
  }
};

} // namespace
} // namespace kgen
