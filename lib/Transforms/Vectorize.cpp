// Merges neighbouring scalar accesses into vectors.
#include "kgen/Analysis/Multiples.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Iterators.h"

#include <numeric>

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_VECTORIZE
#include "kgen/Passes.h.inc"

namespace {

/// Accesses that differ only in a constant, by that constant.
using Chain = std::map<int64_t, Operation *>;

class Vectorizer {
public:
  explicit Vectorizer(func::FuncOp function) : function(function), builder(function.getContext()) {}

  void run() {
    SmallVector<Block *> blocks;
    function.walk([&](Block *block) { blocks.push_back(block); });
    function.walk([&](Operation *op) { order.try_emplace(op, order.size()); });
    for (Block *block : blocks)
      scan(*block);
    // Only now, since chains that were still open may have named these results.
    for (auto [op, value] : replaced) {
      if (value)
        op->getResult(0).replaceAllUsesWith(value);
      op->erase();
    }
    disguiseWholeVectors();
    function.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
      if (isOpTriviallyDead(op))
        op->erase();
    });
  }

private:
  /// By pointer, index base and mask.
  using Chains = llvm::MapVector<std::tuple<Value, Value, Value>, Chain>;

  /// Moves `simt.opaque` from elements to their vector.
  void disguiseWholeVectors() {
    DenseMap<std::pair<Block *, Value>, Value> disguised;
    function.walk([&](simt::OpaqueOp op) {
      auto extract = op.getValue().getDefiningOp<simt::ExtractOp>();
      if (!extract)
        return;
      builder.setInsertionPoint(op);
      Value &vector = disguised[{op->getBlock(), extract.getVector()}];
      if (!vector)
        vector = simt::OpaqueOp::create(builder, op.getLoc(), extract.getVector());
      op.replaceAllUsesWith(Value(simt::ExtractOp::create(builder, op.getLoc(), op.getType(),
                                                          vector, extract.getPosition())));
      op.erase();
    });
  }

  void scan(Block &block) {
    for (Operation &op : llvm::make_early_inc_range(block)) {
      if (auto load = dyn_cast<simt::LoadOp>(op)) {
        flush(stores, load.getPointer());
        // Taking a vector apart for a later iteration would wait for it in this one.
        auto users = llvm::filter_to_vector(load->getUsers(), std::not_fn(isOpTriviallyDead));
        if (users.empty() || !llvm::all_of(users, llvm::IsaPred<scf::YieldOp>))
          add(loads, load, load.getType(), load.getPointer(), load.getOffset(), load.getLive());
      } else if (auto store = dyn_cast<simt::StoreOp>(op)) {
        flush(loads, store.getPointer());
        add(stores, store, store.getValue().getType(), store.getPointer(), store.getOffset(),
            store.getLive());
      } else if (ordersMemory(&op)) {
        flush(loads, {});
        flush(stores, {});
      }
    }
    flush(loads, {});
    flush(stores, {});
  }

  static bool ordersMemory(Operation *op) {
    return !isMemoryEffectFree(op) &&
           !isa<simt::GetOp, simt::SetOp, simt::ShuffleOp, simt::ShuffleXorOp>(op);
  }

  void add(Chains &chains, Operation *op, Type type, Value pointer, Value index, Value live) {
    if (isa<VectorType>(type))
      return;
    Value base = index;
    int64_t offset = 0;
    if (std::optional<int64_t> constant = getConstantIntValue(index)) {
      base = {}, offset = *constant;
    } else if (auto sum = index.getDefiningOp<arith::AddIOp>()) {
      if (std::optional<int64_t> constant = getConstantIntValue(sum.getRhs()))
        base = sum.getLhs(), offset = *constant;
    }
    // Two stores to one element must keep their order.
    if (op->getNumResults() == 0 && chains[{pointer, base, live}].contains(offset))
      flush(chains, pointer);
    chains[{pointer, base, live}].try_emplace(offset, op);
  }

  /// Vectorizes and forgets the chains on `pointer`, or all of them.
  void flush(Chains &chains, Value pointer) {
    auto matches = [&](auto &entry) { return !pointer || std::get<0>(entry.first) == pointer; };
    for (auto &entry : chains)
      if (matches(entry))
        vectorize(std::get<0>(entry.first), std::get<1>(entry.first), std::get<2>(entry.first),
                  entry.second);
    chains.remove_if(matches);
  }

  int64_t alignmentOf(Value pointer) {
    if (auto argument = dyn_cast<BlockArgument>(pointer))
      if (auto bytes =
              function.getArgAttrOfType<IntegerAttr>(argument.getArgNumber(), simt::AlignKey))
        return bytes.getInt();
    if (auto moved = pointer.getDefiningOp<simt::AdvanceOp>())
      return std::gcd(alignmentOf(moved.getPointer()),
                      multiples.of(moved.getOffset()) *
                          moved.getType().getElementType().getIntOrFloatBitWidth() / 8);
    return pointer.getDefiningOp<simt::SharedOp>() ? 16 : 1;
  }

  void vectorize(Value pointer, Value base, Value live, const Chain &chain) {
    Type element = cast<simt::PointerType>(pointer.getType()).getElementType();
    int64_t bytes = element.getIntOrFloatBitWidth() / 8, multiple = base ? multiples.of(base) : 0;
    for (auto next = chain.begin(); next != chain.end() && bytes <= 4;) {
      int64_t first = next->first, width = alignmentOf(pointer) / bytes;
      auto fits = [&] {
        auto last = chain.find(first + width - 1);
        return multiple % width == 0 && first % width == 0 && last != chain.end() &&
               std::distance(next, last) == width - 1;
      };
      while (width > 1 && !fits())
        width /= 2;
      if (width < 2 || width * bytes < 4) {
        ++next;
        continue;
      }
      SmallVector<Operation *> members;
      for (int64_t i = 0; i < width; ++i, ++next)
        members.push_back(next->second);
      merge(members, VectorType::get(width, element), pointer, base, first, live);
    }
  }

  /// A load goes where the first of its members was, and a store where the last was.
  void merge(ArrayRef<Operation *> members, VectorType type, Value pointer, Value base,
             int64_t offset, Value live) {
    auto before = [&](Operation *a, Operation *b) { return order.at(a) < order.at(b); };
    bool isLoad = isa<simt::LoadOp>(members.front());
    Operation *anchor =
        isLoad ? *llvm::min_element(members, before) : *llvm::max_element(members, before);
    Location loc = anchor->getLoc();
    builder.setInsertionPoint(anchor);
    Value index = arith::ConstantIndexOp::create(builder, loc, offset);
    if (base)
      index = builder.createOrFold<arith::AddIOp>(loc, base, index);
    if (isLoad) {
      Value vector = simt::LoadOp::create(builder, loc, type, pointer, index, live);
      for (auto [position, member] : llvm::enumerate(members))
        replaced.emplace_back(
            member, simt::ExtractOp::create(builder, loc, type.getElementType(), vector, position));
      return;
    }
    auto values =
        llvm::map_to_vector(members, [](Operation *store) { return store->getOperand(0); });
    simt::StoreOp::create(builder, loc, simt::PackOp::create(builder, loc, type, values), pointer,
                          index, live);
    for (Operation *member : members)
      replaced.emplace_back(member, Value());
  }

  func::FuncOp function;
  OpBuilder builder;
  Multiples multiples;
  Chains loads, stores;
  DenseMap<Operation *, size_t> order;
  SmallVector<std::pair<Operation *, Value>> replaced;
};

struct Vectorize : impl::VectorizeBase<Vectorize> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      Vectorizer(function).run();
  }
};

} // namespace
} // namespace kgen
