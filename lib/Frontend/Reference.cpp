// Interprets the front end's IR. Each reduction is tabulated once over the axes that its result
// depends on. All else is computed a row at a time and never kept, so a GEMM needs no more memory
// than its result.
#include "kgen/Frontend/Reference.h"

#include "AxisOrder.h"
#include "ReferenceScalars.h"
#include "Sizes.h"

#include "kgen/Frontend/Instantiate.h"
#include "kgen/Gradient/Gradient.h"
#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

using namespace mlir;

namespace kgen::reference {
namespace {

constexpr int64_t RowLength = 256;

/// Calls `visit` with every point of a box, in row-major order.
template <typename Visit> void forEachPoint(ArrayRef<int64_t> extents, Visit visit) {
  if (llvm::any_of(extents, [](int64_t extent) { return extent <= 0; }))
    return;
  SmallVector<int64_t> point(extents.size());
  for (size_t carry = 1; carry > 0;) {
    visit(ArrayRef(point));
    for (carry = point.size(); carry > 0 && ++point[carry - 1] == extents[carry - 1]; --carry)
      point[carry - 1] = 0;
  }
}

int64_t volumeOf(ArrayRef<int64_t> shape) { return product({shape.begin(), shape.end()}).value; }

/// Strided cells: a tensor, or the table of a reduction.
struct Array {
  /// Returns null for subscripts that are out of range.
  Cell *find(const Cell *const *subscripts, size_t lane) const {
    int64_t offset = start;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      int64_t subscript = subscripts[axis][lane].integer;
      if (subscript < 0 || subscript >= shape[axis])
        return nullptr;
      offset += subscript * strides[axis];
    }
    return cells + offset;
  }

  Cell *cells;
  std::vector<int64_t> shape, strides;
  int64_t start = 0;
};

class Interpreter {
public:
  explicit Interpreter(func::FuncOp function) : function(function), symbols(function) {}

  /// The cells of an argument, a temporary or a reduction; one for a scalar.
  std::vector<Cell> &cellsOf(Value value) { return memory[value.getAsOpaquePointer()]; }

  void run() {
    for (kg::AllocOp alloc : function.getOps<kg::AllocOp>())
      cellsOf(alloc).resize(volumeOf(arrayOf(alloc).shape));
    for (kg::NestOp nest : function.getOps<kg::NestOp>()) {
      for (Operation &op : nest.getOps()) {
        findAxes(&op);
        if (auto reduce = dyn_cast<kg::ReduceOp>(op))
          tabulate(reduce);
        else if (auto store = dyn_cast<kg::StoreOp>(op))
          execute(store);
      }
      for (kg::ReduceOp reduce : nest.getOps<kg::ReduceOp>())
        memory.erase(reduce.getResult().getAsOpaquePointer());
    }
  }

private:
  /// The ops that some values need, each with a row of results. Rows run along the axis `inner`,
  /// and the other axes stay where they were last set.
  class Rows {
  public:
    Rows(Interpreter &owner, Value inner) : owner(owner), inner(inner) {}

    /// Where the row of `value` will be after each `compute`.
    Cell *need(Value value) {
      if (auto known = rows.find(value); known != rows.end())
        return known->second;
      Cell *row = rows[value] = storage.emplace_back(RowLength).data();
      Operation *op = value.getDefiningOp();
      if (!op)
        std::fill_n(row, RowLength, owner.cellsOf(value)[0]);
      if (!op || isa<kg::AxisOp>(op))
        return row;
      ValueRange operands = op->getOperands();
      Step step{.results = row, .varies = owner.axesOf(value).contains(inner)};
      if (auto load = dyn_cast<kg::LoadOp>(op)) {
        operands = load.getSubscripts();
        step.function =
            loadFrom(owner.arrayOf(load.getTensor()), value.getType(), load.getPadded());
      } else if (isa<kg::ReduceOp>(op)) {
        operands = owner.axesOf(value).getArrayRef();
        std::vector<int64_t> shape = owner.extentsOf(operands);
        step.function = loadFrom({owner.cellsOf(value).data(), shape, denseSpec({}, shape).strides},
                                 value.getType());
      } else {
        step.function = rowFunctionOf(op, owner.symbols);
      }
      for (Value operand : operands)
        step.operands.push_back(need(operand));
      steps.push_back(std::move(step));
      return row;
    }

    void set(ArrayRef<Value> axes, ArrayRef<int64_t> point) {
      for (auto [axis, position] : llvm::zip(axes, point))
        if (Cell *row = rows.lookup(axis); row && row->integer != position)
          std::fill_n(row, RowLength, Cell{.integer = position});
    }

    void compute(int64_t first, int64_t count) {
      if (Cell *row = rows.lookup(inner))
        for (int64_t i = 0; i < count; ++i)
          row[i].integer = first + i;
      for (const Step &step : steps) {
        step.function(step.results, step.operands.data(), step.varies ? count : 1);
        if (!step.varies)
          std::fill_n(step.results + 1, count - 1, step.results[0]);
      }
    }

  private:
    struct Step {
      RowFunction function;
      SmallVector<const Cell *> operands;
      Cell *results;
      bool varies;
    };

    static RowFunction loadFrom(Array array, Type type, bool padded = false) {
      Cell missing = type.isF32() ? Cell{.real = padded ? 0 : std::nan("")} : Cell{.integer = 0};
      return
          [array = std::move(array), missing](Cell *results, const Cell *const *at, size_t count) {
            for (size_t i = 0; i < count; ++i) {
              const Cell *cell = array.find(at, i);
              results[i] = cell ? *cell : missing;
            }
          };
    }

    Interpreter &owner;
    Value inner;
    DenseMap<Value, Cell *> rows;
    std::deque<std::vector<Cell>> storage;
    std::vector<Step> steps;
  };

  using Axes = llvm::SmallSetVector<Value, 4>;

  const Axes &axesOf(Value value) { return dependence[value.getDefiningOp()]; }

  void findAxes(Operation *op) {
    Axes &axes = dependence[op];
    if (auto axis = dyn_cast<kg::AxisOp>(op))
      axes.insert(axis);
    for (Value operand : op->getOperands())
      axes.set_union(axesOf(operand));
    if (auto reduce = dyn_cast<kg::ReduceOp>(op))
      axes.set_subtract(reduce.getAxes());
  }

  std::vector<int64_t> extentsOf(ValueRange axes) const {
    std::vector<int64_t> extents;
    for (Value axis : axes)
      extents.push_back(symbols.valueOf(axis.getDefiningOp<kg::AxisOp>().getExtent()));
    return extents;
  }

  Array arrayOf(Value tensor) {
    auto type = cast<kg::TensorType>(tensor.getType());
    Array array{cellsOf(kg::rootOf(tensor)).data()};
    for (auto [extent, stride] : llvm::zip(type.getShape(), type.getStrides())) {
      array.shape.push_back(symbols.valueOf(extent));
      array.strides.push_back(symbols.valueOf(stride));
    }
    if (auto view = tensor.getDefiningOp<kg::ViewOp>())
      for (kg::SizeAttr term : view.getOffset().getAsRange<kg::SizeAttr>())
        array.start += symbols.valueOf(term);
    return array;
  }

  /// Computes every row of the box from `starts` to `ends`, and calls `visit` with its first point
  /// and its length.
  template <typename Visit>
  static void sweep(Rows &rows, ArrayRef<Value> axes, ArrayRef<int64_t> starts,
                    std::vector<int64_t> ends, size_t inner, Visit visit) {
    int64_t length = std::exchange(ends[inner], starts[inner] + 1);
    for (auto [end, start] : llvm::zip(ends, starts))
      end -= start;
    forEachPoint(ends, [&](ArrayRef<int64_t> offsets) {
      SmallVector<int64_t> point(offsets);
      for (auto [position, start] : llvm::zip(point, starts))
        position += start;
      rows.set(axes, point);
      for (; point[inner] < length; point[inner] += RowLength) {
        int64_t count = std::min(RowLength, length - point[inner]);
        rows.compute(point[inner], count);
        visit(ArrayRef(point), count);
      }
    });
  }

  void tabulate(kg::ReduceOp reduce) {
    SmallVector<Value> over(reduce.getAxes());
    ArrayRef<Value> kept = axesOf(reduce).getArrayRef();
    std::vector<int64_t> extents = extentsOf(over), strides = denseSpec({}, extents).strides;
    size_t inner = std::ranges::max_element(extents) - extents.begin();
    Rows body(*this, over[inner]), limits(*this, {});
    const Cell *values = body.need(reduce.getValue());
    auto bounds = llvm::map_to_vector(reduce.getBounds(), [&](Value b) { return limits.need(b); });
    auto starts = llvm::map_to_vector(reduce.getStarts(), [&](Value s) { return limits.need(s); });

    std::vector<Cell> &table = cellsOf(reduce);
    table.reserve(volumeOf(extentsOf(kept)));
    forEachPoint(extentsOf(kept), [&](ArrayRef<int64_t> outer) {
      limits.set(kept, outer);
      limits.compute(0, 1);
      std::vector<int64_t> box = extents, first(extents.size());
      for (auto [extent, bound] : llvm::zip(box, bounds))
        extent = std::clamp<int64_t>(bound->integer, 0, extent);
      for (auto [position, start, end] : llvm::zip(first, starts, box))
        position = std::clamp<int64_t>(start->integer, 0, end);
      body.set(kept, outer);
      Accumulator total(reduce);
      sweep(body, over, first, std::move(box), inner, [&](ArrayRef<int64_t> point, int64_t count) {
        int64_t position = 0;
        for (auto [subscript, stride] : llvm::zip(point, strides))
          position += subscript * stride;
        total.add(ArrayRef(values, count), position, strides[inner]);
      });
      table.push_back(total.result());
    });
  }

  void execute(kg::StoreOp store) {
    // Loads must see memory as it was, so the store goes to a copy.
    std::vector<Cell> updated = cellsOf(kg::rootOf(store.getTensor()));
    Array target = arrayOf(store.getTensor());
    target.cells = updated.data();
    SmallVector<Value> axes(dependence[store].getArrayRef());
    std::vector<int64_t> extents = extentsOf(axes);
    if (axes.empty()) {
      axes.emplace_back();
      extents.push_back(1);
    }
    size_t inner = std::ranges::max_element(extents) - extents.begin();
    Rows rows(*this, axes[inner]);
    const Cell *values = rows.need(store.getValue());
    auto subscripts =
        llvm::map_to_vector(store.getSubscripts(),
                            [&](Value subscript) -> const Cell * { return rows.need(subscript); });
    Type storage = store.getTensor().getType().getElementType();
    bool saturates = storage.isInteger();
    auto write = [&](Cell &cell, Cell value) {
      if (!store.getSums())
        cell = saturates ? Cell{.integer = saturate(value.integer, storage)} : value;
      else if (saturates)
        cell.integer = llvm::SignExtend64(static_cast<uint64_t>(cell.integer) + value.integer,
                                          storage.getIntOrFloatBitWidth());
      else
        cell.real += value.real;
    };
    sweep(rows, axes, std::vector<int64_t>(axes.size()), extents, inner,
          [&](ArrayRef<int64_t>, int64_t count) {
            for (int64_t i = 0; i < count; ++i)
              if (Cell *cell = target.find(subscripts.data(), i))
                write(*cell, values[i]);
          });
    cellsOf(kg::rootOf(store.getTensor())) = std::move(updated);
  }

  func::FuncOp function;
  kg::Symbols symbols;
  std::map<void *, std::vector<Cell>> memory;
  /// The axes that each op's result varies along.
  std::map<Operation *, Axes> dependence;
};

std::vector<Cell> readTensor(const std::string &name, const TensorSpec &spec, Type storage,
                             const HostArgument &argument) {
  const auto *data = std::get_if<const void *>(&argument);
  if (!data || (!*data && volumeOf(spec.shape) > 0))
    throw TypeError("the reference needs the data of " + ast::quote(name));
  std::vector<Cell> cells;
  cells.reserve(volumeOf(spec.shape));
  forEachPoint(spec.shape, [&](ArrayRef<int64_t> point) {
    int64_t offset = 0;
    for (auto [subscript, stride] : llvm::zip(point, spec.strides))
      offset += subscript * stride;
    cells.push_back(
        decode(static_cast<const char *>(*data) + offset * bytesOf(spec.type), storage));
  });
  return cells;
}

Cell readScalar(const Parameter &parameter, Type type, const HostArgument &argument) {
  std::variant<double, int64_t> value = parameter.scalarDefault;
  if (const auto *real = std::get_if<double>(&argument))
    value = *real;
  else if (const auto *integer = std::get_if<int64_t>(&argument))
    value = *integer;
  if (type.isF32())
    return {.real = std::visit([](auto number) { return static_cast<double>(number); }, value)};
  const auto *integer = std::get_if<int64_t>(&value);
  if (!integer || saturate(*integer, type) != *integer)
    throw TypeError(ast::quote(parameter.name) + " must be an integer that fits i" +
                    std::to_string(type.getIntOrFloatBitWidth()));
  return {.integer = *integer};
}

ReferenceArray publish(const TensorSpec &spec, ArrayRef<Cell> cells) {
  auto column = [&]<typename Number>(Number Cell::*member) {
    std::vector<Number> values(cells.size());
    std::ranges::transform(cells, values.begin(), member);
    return ReferenceArray{spec.shape, std::move(values)};
  };
  return isInteger(spec.type) ? column(&Cell::integer) : column(&Cell::real);
}

} // namespace
} // namespace kgen::reference

namespace kgen {

ReferenceResults evaluateReference(const Op &op, const Binding &binding,
                                   const std::vector<HostArgument> &arguments) {
  const std::vector<Parameter> &parameters = op.parameters();
  if (arguments.size() != parameters.size())
    throw TypeError(ast::quote(op.name()) + " takes " + ast::count(parameters.size(), "argument") +
                    ", not " + std::to_string(arguments.size()));

  // Working on dense copies keeps the reference independent of how layouts are analysed.
  Binding dense = binding;
  for (ArgumentSpec &argument : dense.arguments)
    if (auto *spec = std::get_if<TensorSpec>(&argument))
      *spec = denseSpec(spec->type, spec->shape);
  for (TensorSpec &spec : dense.results)
    spec = denseSpec(spec.type, spec.shape);
  Busy busy;
  MLIRContext context(MLIRContext::Threading::DISABLED);
  OwningOpRef<ModuleOp> module = instantiate(context, op, dense);
  func::FuncOp function = *module->getOps<func::FuncOp>().begin();
  differentiate(function, GemmPrecision::Exact);

  reference::Interpreter interpreter(function);
  std::map<size_t, std::vector<reference::Cell> *> bySlot;
  for (BlockArgument argument : function.getArguments()) {
    size_t slot =
        function.getArgAttrOfType<IntegerAttr>(argument.getArgNumber(), kg::SlotKey).getInt();
    std::vector<reference::Cell> &cells = *(bySlot[slot] = &interpreter.cellsOf(argument));
    if (slot >= parameters.size())
      cells.resize(reference::volumeOf(binding.results[slot - parameters.size()].shape));
    else if (auto tensor = dyn_cast<kg::TensorType>(argument.getType()))
      cells = reference::readTensor(parameters[slot].name,
                                    std::get<TensorSpec>(binding.arguments[slot]),
                                    tensor.getElementType(), arguments[slot]);
    else
      cells = {reference::readScalar(parameters[slot], argument.getType(), arguments[slot])};
  }
  {
    Idle idle;
    interpreter.run();
  }

  ReferenceResults results;
  for (const auto &[slot, cells] : bySlot) {
    if (slot >= parameters.size())
      results.results.push_back(
          reference::publish(binding.results[slot - parameters.size()], *cells));
    else if (parameters[slot].inout)
      results.inouts[slot] =
          reference::publish(std::get<TensorSpec>(binding.arguments[slot]), *cells);
  }
  return results;
}

} // namespace kgen
