// Joins statements into one graph of values.
#include "kgen/Analysis/Access.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/EquivalenceClasses.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_FORWARDSTORES
#include "kgen/Passes.h.inc"

namespace {

/// Axes of statements fall into classes: two are in one if they subscript the same place of a
/// tensor.
class AxisClasses {
public:
  explicit AxisClasses(func::FuncOp function) {
    DenseMap<std::pair<Value, size_t>, Operation *> firstUse;
    function.walk([&](Operation *op) {
      if (isa<kg::AxisOp>(op))
        classes.insert(op);
      if (std::optional<Access> access = Access::of(op))
        for (auto [place, subscript] : llvm::enumerate(access->subscripts))
          if (auto axis = subscript.getDefiningOp<kg::AxisOp>())
            classes.unionSets(firstUse.try_emplace({access->tensor, place}, axis).first->second,
                              axis);
    });
  }
  Operation *of(Value axis) const { return classes.getLeaderValue(axis.getDefiningOp()); }

private:
  llvm::EquivalenceClasses<Operation *> classes;
};

/// Axes, and what stands for each.
using Substitution = SmallVector<std::pair<Value, Value>>;

bool isAxis(Value value) { return value.getDefiningOp<kg::AxisOp>() != nullptr; }

/// Builds one joined nest from consecutive statements.
class Joiner {
public:
  Joiner(const AxisClasses &classes, kg::NestOp first) : classes(classes), builder(first) {
    nest = kg::NestOp::create(builder, first.getLoc());
    builder.setInsertionPointToEnd(nest.getBody());
  }

  /// Whether the statement can join without seeing this nest's stores in memory.
  bool accepts(kg::NestOp statement) {
    return llvm::all_of(accessesOf(statement), [&](const Access &access) {
      Value root = kg::rootOf(access.tensor);
      if (!written.contains(root))
        return true;
      if (!access.writes())
        return canForward(access);
      return !isInout(root) || llvm::all_of(written[root], [&](kg::StoreOp store) {
        return store.getTensor() == access.tensor && isDisjoint(store, access.subscripts);
      });
    });
  }

  void add(kg::NestOp statement) {
    SmallVector<kg::StoreOp> added;
    clause = statement.getClauseAttr() ? statement : kg::NestOp();
    for (auto store : statement.getOps<kg::StoreOp>())
      for (Substitution &axes : instancesOf(store)) {
        SmallVector<Value> operands;
        for (Value operand : store->getOperands())
          operands.push_back(rebuild(operand, axes));
        added.push_back(cast<kg::StoreOp>(cloneWith(store, operands)));
      }
    for (kg::StoreOp store : added)
      written[kg::rootOf(store.getTensor())].push_back(store);
  }

private:
  static bool isDisjoint(kg::StoreOp store, ValueRange subscripts) {
    return llvm::any_of(llvm::zip(store.getSubscripts(), subscripts), [](auto pair) {
      auto a = getConstantIntValue(std::get<0>(pair)), b = getConstantIntValue(std::get<1>(pair));
      return a && b && a != b;
    });
  }

  /// The stores of this nest that write some of the elements that `subscripts` name.
  SmallVector<kg::StoreOp> sourcesOf(Value tensor, ValueRange subscripts) {
    return llvm::filter_to_vector(written.lookup(kg::rootOf(tensor)), [&](kg::StoreOp store) {
      return store.getTensor() == tensor && !isDisjoint(store, subscripts);
    });
  }

  bool canForward(const Access &load) {
    constexpr size_t MostSources = 16;
    SmallVector<kg::StoreOp> sources = sourcesOf(load.tensor, load.subscripts);
    Value root = kg::rootOf(load.tensor);
    bool gathers = llvm::any_of(load.subscripts, [](Value v) { return !v.getType().isIndex(); });
    bool otherViews = llvm::any_of(
        written[root], [&](kg::StoreOp store) { return store.getTensor() != load.tensor; });
    if (gathers || sources.size() > MostSources || (otherViews && isInout(root)))
      return false;

    // Stores in one nest are disjoint, so they cover the load if their shares add up to one.
    double covered = 0;
    for (kg::StoreOp store : sources) {
      if (Access::of(store.getOperation())->isIrregular())
        return false;
      double share = 1;
      for (auto [stored, loaded] : llvm::zip(store.getSubscripts(), load.subscripts)) {
        if (isAxis(stored) || !isAxis(loaded))
          continue;
        if (!extentOf(loaded).isStatic() || load.isIrregular())
          return false;
        share /= static_cast<double>(extentOf(loaded).getFactor());
      }
      covered += share;
    }
    return covered > 1 - 1e-9;
  }

  /// Names the axes of a store. Where it reads a tensor that was stored one constant subscript at a
  /// time, it is repeated for each, so that every copy needs only one of those stores.
  SmallVector<Substitution> instancesOf(kg::StoreOp store) {
    constexpr int64_t MostCopies = 16;
    Axes unrolled;
    for (const Access &load : accessesOf(sliceOf(store.getOperation())))
      if (!load.writes())
        for (kg::StoreOp source : sourcesOf(load.tensor, load.subscripts))
          for (auto [stored, loaded] : llvm::zip(source.getSubscripts(), load.subscripts))
            if (isAxis(loaded) && !isAxis(stored))
              unrolled = unite(unrolled, loaded);

    SmallVector<Substitution> instances(1);
    Axes taken;
    for (Value axis : free.domainOf(store)) {
      int64_t copies = extentOf(axis).getFactor();
      if (!llvm::is_contained(unrolled, axis) || std::ssize(instances) * copies > MostCopies) {
        taken.push_back(unusedAxisLike(axis, taken));
        for (Substitution &instance : instances)
          instance.emplace_back(axis, taken.back());
        continue;
      }
      SmallVector<Substitution> repeated;
      for (const Substitution &instance : instances)
        for (int64_t i = 0; i < copies; ++i)
          repeated.emplace_back(instance).emplace_back(axis, constant(i));
      instances = std::move(repeated);
    }
    return instances;
  }

  Value constant(int64_t value) {
    Value &known = constants[value];
    if (!known)
      known = arith::ConstantIndexOp::create(builder, nest.getLoc(), value);
    return known;
  }

  /// The first axis of this nest that is in the class of `axis` and not among `taken`.
  Value unusedAxisLike(Value axis, ArrayRef<Value> taken) {
    Operation *leader = classOf.contains(axis) ? classOf[axis] : classes.of(axis);
    Axes &members = axesByClass[{leader, extentOf(axis)}];
    if (Axes unused = subtract(members, taken); !unused.empty())
      return unused.front();
    std::string name = axis.getDefiningOp<kg::AxisOp>().getName().str();
    while (!names.insert(name).second)
      name += "_";
    members.push_back(kg::AxisOp::create(builder, axis.getLoc(), name, extentOf(axis)));
    classOf[members.back()] = leader;
    return members.back();
  }

  Operation *cloneWith(Operation *op, ValueRange operands) {
    Operation *copy = builder.clone(*op);
    copy->setOperands(operands);
    if (clause && isa<kg::StoreOp, kg::ReduceOp>(op)) {
      copy->setAttr(kg::ClauseKey, clause.getClauseAttr());
      if (LocationAttr loc = clause.getClauseLocAttr())
        copy->setAttr(kg::ClauseLocKey, loc);
    }
    return copy;
  }

  /// The result of a new op, or of an equal one before it. Otherwise renaming axes back and forth
  /// would copy all the statements so far each time.
  Value intern(Operation *op) {
    std::vector<const void *> key = {op->getName().getAsOpaquePointer(),
                                     op->getAttrDictionary().getAsOpaquePointer(),
                                     op->getResult(0).getType().getAsOpaquePointer()};
    for (Value operand : op->getOperands())
      key.push_back(operand.getAsOpaquePointer());
    auto [known, isNew] = interned.try_emplace(std::move(key), op->getResult(0));
    if (!isNew)
      op->erase();
    return known->second;
  }

  /// `value`, which is in a statement or in this nest, with its axes replaced.
  Value rebuild(Value value, const Substitution &all) {
    Operation *op = value.getDefiningOp();
    if (!op || !isa<kg::NestOp>(op->getParentOp()))
      return value;
    Substitution axes;
    std::vector<const void *> key = {op};
    for (Value axis : free.of(value)) {
      axes.push_back(*llvm::find_if(all, [&](auto &entry) { return entry.first == axis; }));
      key.push_back(axes.back().second.getAsOpaquePointer());
    }
    bool joined = op->getParentOp() == nest;
    if (isAxis(value))
      return axes.front().second;
    if (joined && llvm::all_of(axes, [](auto &entry) { return entry.first == entry.second; }))
      return value;
    if (auto found = rebuilt.find(key); found != rebuilt.end())
      return found->second;

    if (auto reduce = dyn_cast<kg::ReduceOp>(op))
      for (Value axis : reduce.getAxes())
        axes.emplace_back(axis, unusedAxisLike(axis, Axes(llvm::make_second_range(axes))));
    SmallVector<Value> operands;
    for (Value operand : op->getOperands())
      operands.push_back(rebuild(operand, axes));
    // A load that has joined already reads memory as it was before this nest.
    auto load = dyn_cast<kg::LoadOp>(op);
    if (load && !joined && written.contains(kg::rootOf(load.getTensor())))
      return rebuilt[key] = forward(load, ArrayRef(operands).drop_front());
    llvm::SaveAndRestore keep(clause, joined ? kg::NestOp() : clause);
    return rebuilt[key] = intern(cloneWith(op, operands));
  }

  /// What a load of stored elements would read.
  Value forward(kg::LoadOp load, ArrayRef<Value> subscripts) {
    Location loc = load.getLoc();
    Value result;
    for (kg::StoreOp store : sourcesOf(load.getTensor(), subscripts)) {
      Substitution axes;
      Value applies = arith::ConstantIntOp::create(builder, loc, 1, 1);
      for (auto [stored, loaded] : llvm::zip(store.getSubscripts(), subscripts)) {
        if (isAxis(stored))
          axes.emplace_back(stored, loaded);
        else if (isAxis(loaded))
          applies = arith::AndIOp::create(
              builder, loc, applies,
              arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::eq, stored, loaded));
      }
      Value value = builder.createOrFold<kg::RoundOp>(loc, rebuild(store.getValue(), axes),
                                                      load.getTensor().getType().getElementType());
      result = result ? arith::SelectOp::create(builder, loc, applies, value, result) : value;
    }
    return result;
  }

  const AxisClasses &classes;
  OpBuilder builder;
  kg::NestOp nest;
  /// The statement being added, if it has a schedule clause.
  kg::NestOp clause;
  FreeAxes free;
  DenseMap<Value, SmallVector<kg::StoreOp>> written;
  DenseMap<std::pair<Operation *, Attribute>, Axes> axesByClass;
  DenseMap<Value, Operation *> classOf;
  DenseMap<int64_t, Value> constants;
  llvm::StringSet<> names;
  std::map<std::vector<const void *>, Value> rebuilt, interned;
};

struct ForwardStores : impl::ForwardStoresBase<ForwardStores> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      SmallVector<kg::NestOp> statements = llvm::to_vector(function.getOps<kg::NestOp>());
      if (statements.empty())
        continue;
      // A joined nest stands where its first statement did, and needs all its tensors before it.
      for (Operation &op : llvm::make_early_inc_range(
               llvm::make_range(statements[0]->getIterator(), function.front().end())))
        if (!isa<kg::NestOp, func::ReturnOp>(op))
          op.moveBefore(statements[0]);

      AxisClasses classes(function);
      std::optional<Joiner> joiner;
      for (kg::NestOp statement : statements) {
        if (!joiner || !joiner->accepts(statement))
          joiner.emplace(classes, statement);
        joiner->add(statement);
      }
      for (kg::NestOp statement : statements)
        statement.erase();
      eraseUnreadStores(function);
    }
  }
};

} // namespace
} // namespace kgen
