// Gives each temporary that a GEMM reads or writes the layout that its reader wants.
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_LAYOUTTEMPORARIES
#include "kgen/Passes.h.inc"

namespace {

/// Positions among a tensor's axes.
using Places = SmallVector<size_t>;

/// `order`, with the places that `access` subscripts by `axes` moved to its end in their order.
Places withInnermost(Places order, const Access &access, ArrayRef<Value> axes) {
  for (Value axis : axes)
    std::stable_partition(order.begin(), order.end(),
                          [&](size_t place) { return access.subscripts[place] != axis; });
  return order;
}

class Arranger {
public:
  explicit Arranger(func::FuncOp function) : function(function), settings(function) {}

  void run() {
    for (auto group : function.getOps<kg::GroupOp>())
      for (kg::NestOp nest : group.getNests()) {
        problems.push_back(std::make_unique<Problem>(nest));
        for (const Access &access : accessesOf(nest))
          uses[access.tensor].emplace_back(access, problems.back().get());
      }
    // From the last, so that a reader's other temporaries have their layouts already.
    auto temporaries = llvm::to_vector(function.getOps<kg::AllocOp>());
    for (kg::AllocOp temporary : llvm::reverse(temporaries))
      if (!isInout(temporary) && llvm::none_of(temporary->getUsers(), llvm::IsaPred<kg::ViewOp>))
        arrange(temporary);
  }

private:
  void arrange(kg::AllocOp temporary) {
    Places order = llvm::to_vector(llvm::seq<size_t>(temporary.getType().getRank()));
    auto &all = uses[temporary];
    if (all.size() < 2 || order.empty())
      return;
    // A chain moves tiles that are contiguous along the head.
    for (auto &[access, problem] : llvm::reverse(all))
      if (Axes head = headOf(access, problem->structure.chain); !head.empty())
        return assign(temporary, withInnermost(order, access, head), [&](size_t place) {
          return llvm::is_contained(head, access.subscripts[place]);
        });
    auto &[store, writer] = all.front();
    bool fromGemm = writer->structure.family == Family::Gemm;
    for (auto &[load, reader] : all) {
      const Gemm &gemm = reader->structure.gemm;
      if (reader->structure.family != Family::Gemm || load.writes() ||
          (gemm.a != load.op->getResult(0) && !llvm::is_contained(gemm.b, load.op->getResult(0))))
        continue;
      // TMA transposes 16-bit operands, which spares an elementwise writer that work.
      Value last = load.subscripts.back();
      if (fromGemm || load.type().getElementBytes() != 2 || settings.batchInvariant ||
          !llvm::is_contained(unite(gemm.m, gemm.n), last))
        order = withInnermost(order, load, depthOrderFor(gemm, load));
      return assign(temporary, order, [&](size_t place) {
        return llvm::is_contained(gemm.k, load.subscripts[place]);
      });
    }
    if (!fromGemm || all.back().first.writes())
      return;
    auto &[load, reader] = *llvm::find_if(all, [](auto &use) { return !use.first.writes(); });
    order = withInnermost(order, load, orderWantedBy(*reader, load));
    // A GEMM stores vectors along its rows or its columns, but not along its batch.
    if (!llvm::is_contained(writer->structure.gemm.batch, store.subscripts[order.back()]))
      assign(temporary, order, nullptr);
  }

  /// Empty unless `access` is an operand of one of the chain's GEMMs, or stores a second one.
  static Axes headOf(const Access &access, const Chain &chain) {
    Value value = access.writes() ? Value() : access.op->getResult(0);
    for (const Chain::Link &link : llvm::concat<const Chain::Link>(chain.firsts, chain.seconds))
      if (value ? value == link.a || value == link.b : subtract(link.own, access.axes()).empty())
        return link.own;
    return {};
  }

  /// The axes of the sum, as the other operand has them in memory.
  Axes depthOrderFor(const Gemm &gemm, const Access &load) const {
    std::optional<Access> other = Access::of(gemm.a == load.op->getResult(0) ? gemm.b[0] : gemm.a);
    return other && !settings.batchInvariant ? sortLike(*other, gemm.k) : gemm.k;
  }

  /// The axes that should be innermost: as in another access over the same points, or else swept.
  static Axes orderWantedBy(Problem &reader, const Access &load) {
    for (const Access &other : accessesOf(reader.nest))
      if (other.tensor != load.tensor && sameSet(other.memoryOrder(), load.memoryOrder()) &&
          !other.tensor.getDefiningOp<kg::AllocOp>())
        return other.memoryOrder();
    return subtract(load.axes(), reader.structure.kept);
  }

  /// With `isDepth`, the innermost run of a GEMM's dimension is padded to the 16 bytes that TMA and
  /// cp.async need.
  void assign(kg::AllocOp temporary, const Places &order, function_ref<bool(size_t)> isDepth) {
    kg::TensorType type = temporary.getType();
    SmallVector<kg::SizeAttr> strides(type.getRank());
    auto stride = kg::SizeAttr::get(type.getContext(), 1);
    for (size_t place : llvm::reverse(order)) {
      if (isDepth && isDepth(place) != isDepth(order.back()))
        stride = padded(stride, 16 / type.getElementBytes());
      strides[place] = stride;
      stride = stride * type.getShape()[place];
    }
    temporary.getResult().setType(kg::TensorType::get(type.getContext(), type.getElementType(),
                                                      type.getShape(), strides, 16));
  }

  kg::SizeAttr padded(kg::SizeAttr size, int64_t multiple) {
    kg::Symbols symbols(function);
    if (symbols.multipleOf(size) % multiple == 0)
      return size;
    int64_t vectors = llvm::divideCeilSigned(symbols.valueOf(size), multiple);
    Builder builder(function.getContext());
    if (size.isStatic())
      return builder.getAttr<kg::SizeAttr>(vectors * multiple);
    NamedAttrList table(function->getAttrOfType<DictionaryAttr>(kg::SymbolsKey));
    StringAttr name = builder.getStringAttr("pitch." + Twine(table.getAttrs().size()));
    table.set(name, builder.getAttr<kg::SymbolAttr>(vectors, 1));
    function->setAttr(kg::SymbolsKey, table.getDictionary(builder.getContext()));
    return builder.getAttr<kg::SizeAttr>(multiple, name);
  }

  func::FuncOp function;
  Settings settings;
  Problems problems;
  /// In the order of the kernels.
  DenseMap<Value, SmallVector<std::pair<Access, Problem *>, 2>> uses;
};

struct LayOutTemporaries : impl::LayOutTemporariesBase<LayOutTemporaries> {
  void runOnOperation() override {
    if (!getOperation()->hasAttr(kg::LiteralPlanKey))
      for (auto function : getOperation().getOps<func::FuncOp>())
        Arranger(function).run();
  }
};

} // namespace
} // namespace kgen
