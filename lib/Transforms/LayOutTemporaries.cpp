// Gives each temporary the layout that the kernels on its two sides want.
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_LAYOUTTEMPORARIES
#include "kgen/Passes.h.inc"

namespace {

/// Numbers of runs, outermost first.
using Order = SmallVector<size_t>;

/// The elements that the last 0, 1, 2, ... axes hold. Empty unless the tensor is row-major.
SmallVector<kg::SizeAttr> innerSizesOf(Value tensor) {
  auto type = cast<kg::TensorType>(tensor.getType());
  SmallVector<kg::SizeAttr> sizes{kg::SizeAttr::get(type.getContext(), 1)};
  for (size_t place = type.getRank(); place-- > 0;) {
    if (type.getStrides()[place] != sizes.back() && !type.getShape()[place].is(1))
      return {};
    sizes.push_back(sizes.back() * type.getShape()[place]);
  }
  return sizes;
}

/// A temporary's axes, in the runs that must stay together because a view merges them. A layout is
/// an order of the runs.
class Runs {
public:
  /// There are none if a view does more than split and merge axes.
  explicit Runs(kg::AllocOp temporary) : temporary(temporary) {
    SmallVector<Value> tensors{temporary};
    SmallVector<kg::SizeAttr> ends = innerSizesOf(temporary);
    for (Operation *user : temporary->getUsers())
      if (auto view = dyn_cast<kg::ViewOp>(user)) {
        SmallVector<kg::SizeAttr> sizes = innerSizesOf(view);
        if (!view.getOffset().empty() || sizes.empty() || ends.empty() ||
            sizes.back() != ends.back())
          return;
        llvm::erase_if(ends, [&](kg::SizeAttr end) { return !llvm::is_contained(sizes, end); });
        tensors.push_back(view);
      }
    if (tensors.size() == 1) {
      count = temporary.getType().getRank();
      runs[temporary] = rowMajor();
      return;
    }
    ends.erase(llvm::unique(ends), ends.end());
    count = ends.size() - 1;
    for (Value tensor : tensors) {
      Order &own = runs[tensor];
      size_t inner = 0;
      SmallVector<kg::SizeAttr> sizes = innerSizesOf(tensor);
      for (kg::SizeAttr size : llvm::drop_begin(sizes)) {
        own.insert(own.begin(), count - 1 - inner);
        inner += inner + 1 < count && size == ends[inner + 1];
      }
    }
  }

  Order rowMajor() const { return llvm::to_vector(llvm::seq(count)); }

  /// Whether `access` subscripts `run` by one of `axes`.
  bool moves(const Access &access, size_t run, ArrayRef<Value> axes) const {
    return llvm::any_of(llvm::zip(runs.find(access.tensor)->second, access.subscripts),
                        [&](auto each) {
                          auto [own, subscript] = each;
                          return own == run && llvm::is_contained(axes, subscript);
                        });
  }

  /// Row-major order, with the runs that `access` subscripts by `axes` moved to its end in theirs.
  Order withInnermost(const Access &access, ArrayRef<Value> axes) const {
    Order order = rowMajor();
    for (Value axis : axes)
      std::stable_partition(order.begin(), order.end(),
                            [&](size_t run) { return !moves(access, run, axis); });
    return order;
  }

  /// Retypes the temporary and its views. `pitch` may round up the stride of a run.
  void assign(const Order &order, function_ref<kg::SizeAttr(size_t, kg::SizeAttr)> pitch) {
    MLIRContext *context = temporary.getContext();
    SmallVector<kg::SizeAttr> starts(count);
    auto stride = kg::SizeAttr::get(context, 1);
    for (size_t run : llvm::reverse(order)) {
      stride = starts[run] = pitch(run, stride);
      for (auto [own, extent] : llvm::zip(runs[temporary], temporary.getType().getShape()))
        if (own == run)
          stride = stride * extent;
    }
    for (auto &[tensor, own] : runs) {
      auto type = cast<kg::TensorType>(tensor.getType());
      SmallVector<kg::SizeAttr> strides(type.getRank()), next = starts;
      for (size_t place = type.getRank(); place-- > 0;)
        strides[place] = std::exchange(next[own[place]], next[own[place]] * type.getShape()[place]);
      tensor.setType(
          kg::TensorType::get(context, type.getElementType(), type.getShape(), strides, 16));
    }
  }

private:
  kg::AllocOp temporary;
  size_t count = 0;
  /// For the temporary and each view, the run of each axis.
  llvm::MapVector<Value, Order> runs;
};

class Arranger {
public:
  explicit Arranger(func::FuncOp function) : function(function), settings(function) {}

  void run() {
    for (auto group : function.getOps<kg::GroupOp>())
      for (kg::NestOp nest : group.getNests()) {
        problems.push_back(std::make_unique<Problem>(nest));
        for (const Access &access : accessesOf(nest))
          uses[kg::rootOf(access.tensor)].emplace_back(access, problems.back().get());
      }
    // From the last, so that a reader's other temporaries have their layouts already.
    auto temporaries = llvm::to_vector(function.getOps<kg::AllocOp>());
    for (kg::AllocOp temporary : llvm::reverse(temporaries))
      if (!isInout(temporary))
        arrange(temporary);
  }

private:
  void arrange(kg::AllocOp temporary) {
    Runs runs(temporary);
    Order order = runs.rowMajor();
    auto &all = uses[temporary];
    // A scan's segments were chosen for the layout that it reads.
    if (all.size() < 2 || order.empty() || llvm::any_of(all, [](auto &use) {
          return !use.first.writes() && use.second->structure.scan;
        }))
      return;
    // The innermost run of a GEMM's dimension is padded to the 16 bytes that TMA and cp.async need.
    auto assign = [&](const Access &access, ArrayRef<Value> depth) {
      runs.assign(order, [&](size_t run, kg::SizeAttr stride) {
        return runs.moves(access, run, depth) == runs.moves(access, order.back(), depth)
                   ? stride
                   : padded(stride, 16 / access.type().getElementBytes());
      });
      arranged.insert(temporary);
    };
    // A chain moves tiles that are contiguous along the head.
    for (auto &[access, problem] : llvm::reverse(all))
      if (Axes head = headOf(access, problem->structure.chain); !head.empty()) {
        order = runs.withInnermost(access, head);
        return assign(access, head);
      }
    for (auto &[load, reader] : all)
      if (Axes channels = channelsOf(load, *reader); !channels.empty()) {
        order = runs.withInnermost(load, channels);
        return assign(load, channels);
      }
    auto &[store, writer] = all.front();
    bool fromGemm = writer->structure.family == Family::Gemm;
    for (auto &[load, reader] : all) {
      // Tiles of such rows will start anywhere, which TMA allows only along an outer axis.
      if (std::optional<Pick> pick = pickOf(*reader);
          pick && !load.writes() && pick->gemm.a == load.op->getResult(0)) {
        order = runs.withInnermost(load, depthOrderFor(pick->gemm, load));
        return assign(load, pick->gemm.k);
      }
      if (!isOperand(load, *reader))
        continue;
      const Gemm &gemm = reader->structure.gemm;
      // TMA transposes 16-bit operands, which spares an elementwise writer that work.
      Value last = load.subscripts.back();
      // A range of terms starts anywhere too.
      if (gemm.isRanged())
        order = runs.withInnermost(load, subtract(load.axes(), gemm.k));
      else if (fromGemm || load.type().getElementBytes() != 2 || settings.batchInvariant ||
               !llvm::is_contained(unite(gemm.m, gemm.n), last))
        order = runs.withInnermost(load, depthOrderFor(gemm, load));
      return assign(load, gemm.k);
    }
    if (all.back().first.writes())
      return;
    auto &[load, reader] = *llvm::find_if(all, [](auto &use) { return !use.first.writes(); });
    if (Axes wanted = orderBeside(*reader, load); !wanted.empty())
      order = runs.withInnermost(load, wanted);
    else if (fromGemm)
      order = runs.withInnermost(load, subtract(load.axes(), reader->structure.kept));
    else
      order = runs.withInnermost(store, orderBeside(*writer, store));
    // A GEMM stores vectors along its rows or its columns, but not along its batch.
    if (order != runs.rowMajor() &&
        !(fromGemm && runs.moves(store, order.back(), writer->structure.gemm.batch)))
      assign(store, {});
  }

  static std::optional<Pick> pickOf(Problem &problem) {
    ArrayRef<Operation *> major = problem.structure.major;
    return major.empty() ? std::nullopt : Pick::match(major.front(), problem.free);
  }

  /// Whether `access` is an operand of the GEMM that `problem` is.
  static bool isOperand(const Access &access, const Problem &problem) {
    const Gemm &gemm = problem.structure.gemm;
    return problem.structure.family == Family::Gemm && !access.writes() &&
           (gemm.a == access.op->getResult(0) ||
            llvm::is_contained(gemm.b, access.op->getResult(0)));
  }

  /// Empty unless `access` is an operand of one of the chain's GEMMs, or stores a second one.
  static Axes headOf(const Access &access, const Chain &chain) {
    Value value = access.writes() ? Value() : access.op->getResult(0);
    for (const Chain::Link &link : llvm::concat<const Chain::Link>(chain.firsts, chain.seconds))
      if (value ? value == link.a || value == link.b : subtract(link.own, access.axes()).empty())
        return link.own;
    return {};
  }

  /// If `load` is a window of a GEMM's operand, the plain axes that its taps share a dimension
  /// with.
  Axes channelsOf(const Access &load, Problem &reader) const {
    if (!isOperand(load, reader))
      return {};
    const Gemm &gemm = reader.structure.gemm;
    Axes sliding = subtract(load.walkingOrder(), load.axes());
    Axes summed = intersect(sliding, gemm.k), kept = subtract(sliding, gemm.k);
    if (summed.empty() || kept.empty())
      return {};
    // There are fewer taps than pixels. A weight's gradient keeps its taps, and sums over pixels.
    return intersect(countOf(summed) <= countOf(kept) ? depthOrderFor(gemm, load)
                                                      : unite(gemm.m, gemm.n),
                     load.axes());
  }

  /// The axes of the sum, as the other operand has them in memory.
  Axes depthOrderFor(const Gemm &gemm, const Access &load) const {
    std::optional<Access> other = Access::of(gemm.a == load.op->getResult(0) ? gemm.b[0] : gemm.a);
    return other && !settings.batchInvariant ? sortLike(*other, gemm.k) : gemm.k;
  }

  /// The memory order of another access over the same points, whose layout is settled, if there is
  /// one.
  Axes orderBeside(Problem &problem, const Access &access) const {
    for (const Access &other : accessesOf(problem.nest))
      if (Value root = kg::rootOf(other.tensor);
          sameSet(other.memoryOrder(), access.memoryOrder()) &&
          (!root.getDefiningOp<kg::AllocOp>() || arranged.contains(root)))
        return other.memoryOrder();
    return {};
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
  DenseSet<Value> arranged;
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
