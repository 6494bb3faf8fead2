#include "VerifyChain.h"

#include "kgen/Dialect/Tile.h"
#include "kgen/Schedule/Chain.h"

using namespace mlir;

namespace kgen {
namespace {

using Link = Chain::Link;

class Checker {
public:
  explicit Checker(Problem &problem) : problem(problem), chain(problem.structure.chain) {}

  LogicalResult run() {
    for (auto keys : problem.nest.getOps<tile::KeysOp>())
      if (!subtract(problem.free.of(keys->getOperands().take_front(4)), chain.rows).empty())
        return keys.emitOpError("needs spans that vary only with the row");
    for (auto program : problem.nest.getOps<tile::ProgramOp>())
      if (program.walk([&](Operation *op) { return WalkResult(check(op)); }).wasInterrupted() ||
          (program.getRole() != tile::Role::Producer && failed(checkWhole(program))))
        return failure();
    return success();
  }

private:
  LogicalResult check(Operation *op) {
    return llvm::TypeSwitch<Operation *, LogicalResult>(op)
        .Case<tile::StageOp, tile::CopyOp, tile::TmaOp>(
            [&](auto each) { return checkTransfer(each, each.getBuffer()); })
        .Case([&](tile::PutOp put) {
          return checkTransfer(put.getTile().getDefiningOp<tile::FetchOp>(), put.getBuffer());
        })
        .Case([&](tile::MapOp map) { return checkMap(map); })
        .Default(success());
  }

  template <class Op> LogicalResult checkTransfer(Op op, Value buffer) {
    auto is = [&](Value operand, GemmDim rows, GemmDim columns) {
      return op.getValue() == operand &&
             tile::rolesOf(op.getSide()) == std::array{roleOf(rows), roleOf(columns)};
    };
    bool isOperand = llvm::any_of(chain.firsts,
                                  [&](const Link &link) {
                                    return is(link.a, MDim, dimOf(chain, link)) ||
                                           is(link.b, KDim, dimOf(chain, link));
                                  }) ||
                     llvm::any_of(chain.seconds, [&](const Link &link) {
                       return is(link.b, dimOf(chain, link), KDim);
                     });
    if (!isOperand || contents.try_emplace(buffer, op.getValue()).first->second != op.getValue())
      return op.emitOpError("moves another value than its chain has on this side");
    return success();
  }

  LogicalResult checkMap(tile::MapOp op) {
    bool fits = op.getAccumulators().size() == chain.firsts.size() &&
                llvm::all_equal(op.getAccumulators().getTypes()) &&
                llvm::equal(op.getScores(), chain.firsts,
                            [](Value v, Link link) { return v == link.sum; }) &&
                llvm::equal(op.getWeights(), chain.seconds, [](Value v, const Link &link) {
                  return v == link.a.getDefiningOp()->getOperand(0);
                });
    if (!fits || (map && !llvm::equal(map.getAccumulators(), op.getAccumulators())))
      return op.emitOpError("needs the scores of its chain, and what the second GEMMs round");
    map = op;
    return success();
  }

  /// What a fragment, a buffer or rounded accumulators hold.
  Value contentOf(Value tile) {
    if (auto carried = dyn_cast<BlockArgument>(tile))
      return contentOf(carried.getOwner()->getParentOp()->getOperand(carried.getArgNumber() - 1));
    Operation *op = tile.getDefiningOp();
    if (isa<tile::ReadOp, tile::LoopOp>(op))
      return contentOf(op->getOperand(cast<OpResult>(tile).getResultNumber()));
    if (isa<tile::ConvertOp>(op))
      for (auto [link, from] : llvm::zip(chain.seconds, map.getAccumulators()))
        if (from == op->getOperand(0))
          return link.a;
    return contents.lookup(tile);
  }

  LogicalResult checkWhole(tile::ProgramOp program) {
    auto stores = llvm::to_vector(program.getOps<tile::StoreOp>());
    if (!map || !llvm::hasSingleElement(program.getOps<tile::FinishOp>()) ||
        !llvm::equal(stores, chain.seconds, [](tile::StoreOp store, Link link) {
          return llvm::equal(store.getSums(), ValueRange(link.sum.getResult()));
        }))
      return program.emitOpError(
          "needs a tile.map, a tile.finish, and a tile.store for each second GEMM");
    DenseMap<Value, Link> links;
    for (auto [accumulator, link] : llvm::zip(map.getAccumulators(), chain.firsts))
      links[accumulator] = link;
    for (auto [store, link] : llvm::zip(stores, chain.seconds)) {
      links[store.getAccumulator()] = link;
      if (llvm::any_of(store.getAccumulator().getUsers(), llvm::IsaPred<tile::RescaleOp>) !=
          chain.isWeighted(link.sum))
        return store.emitOpError(
            "needs accumulators that are rescaled if, and only if, its sum has a kg.weight");
    }
    return failure(
        program
            .walk([&](tile::MmaOp op) -> WalkResult {
              Link link = links.lookup(op.getAccumulator());
              if (!link.sum || contentOf(op.getA()) != link.a || contentOf(op.getB()) != link.b)
                return op.emitOpError("multiplies other operands than its accumulator's sum has");
              return WalkResult::advance();
            })
            .wasInterrupted());
  }

  Problem &problem;
  const Chain &chain;
  /// The operand that each buffer gets.
  DenseMap<Value, Value> contents;
  tile::MapOp map;
};

} // namespace

LogicalResult verifyChainPrograms(Problem &problem) { return Checker(problem).run(); }

} // namespace kgen
