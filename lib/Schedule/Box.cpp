#include "kgen/Schedule/Box.h"

#include "kgen/Analysis/Subscripts.h"
#include "kgen/Target/Launch.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen {
namespace {

constexpr size_t MostSides = 5;
constexpr int64_t LongestSide = 256;

/// Adds the runs of a dimension, so that a box covers `length` flat positions of it.
bool addSides(Box &box, const Layout &layout, GemmDim dim, int64_t length) {
  const Access &access = box.accesses.front();
  SmallVector<Run> runs = runsOf(access, layout[dim].axes);
  if (runs.empty() && dim != BatchDim) {
    auto one = kg::SizeAttr::get(access.op->getContext(), 1);
    runs.push_back({one, one * 16, one, true});
  }
  for (const Run &run : runs) {
    if (dim == BatchDim && run.stride.is(0))
      continue;
    int64_t side = length;
    if (!run.outermost && length > 1) {
      // A box must not run off the end of one step of an outer run.
      if (!run.extent.isStatic() || run.extent.is(0))
        return false;
      side = std::min(length, run.extent.getFactor());
      if (std::max(length, run.extent.getFactor()) % side != 0)
        return false;
    }
    box.sides.push_back({dim, run, side});
    length /= side;
  }
  return true;
}

/// The subscript of `load` that runs along `rows` from where a tensor says, or null.
Value slidingSubscriptOf(const Access &load, const Layout &layout, GemmDim rows) {
  FreeAxes free;
  const Axes &axes = layout[rows].axes;
  if ((rows != MDim && rows != NDim) || axes.size() != 1 || layout.size() > DDim)
    return {};
  auto moving = llvm::filter_to_vector(load.subscripts, [&](Value subscript) {
    return llvm::is_contained(free.of(subscript), axes[0]);
  });
  return moving.size() == 1 && !loadsBehind(moving[0]).empty() &&
                 stepAlong(moving[0], axes[0], free) == 1
             ? moving[0]
             : Value();
}

/// TMA reads 0 out of range, so a load with computed subscripts must be one that does too.
bool addComputedSides(Box &box, const Layout &layout, Value sliding, GemmDim rows) {
  const Access &load = box.accesses.front();
  FreeAxes free;
  for (auto [subscript, extent, stride] :
       llvm::zip(load.subscripts, load.type().getShape(), load.type().getStrides())) {
    if (subscript.getDefiningOp<kg::AxisOp>() && llvm::count(load.subscripts, subscript) > 1)
      return false;
    if (subscript.getType().isIndex())
      continue;
    if (!cast<kg::LoadOp>(load.op).getPadded() ||
        !subtract(free.of(subscript),
                  unite(layout[BatchDim].axes, subscript == sliding ? layout[rows].axes : Axes()))
             .empty())
      return false;
    if (subscript != sliding)
      box.sides.push_back(
          {std::nullopt, {extent, stride, kg::SizeAttr::get(extent.getContext(), 1), true}, 1});
  }
  return true;
}

/// Checks the rules that do not depend on dynamic sizes. The innermost side has stride `step`.
bool isWellFormed(const Box &box, int64_t step) {
  const Access &access = box.accesses.front();
  kg::Symbols symbols(access.op);
  int64_t bytes = access.type().getElementBytes();
  auto isAligned = [&](kg::SizeAttr stride) {
    return symbols.multipleOf(stride) * bytes % 16 == 0;
  };
  for (auto [subscript, stride] : llvm::zip(access.subscripts, access.type().getStrides()))
    if (!isAligned(stride * getConstantIntValue(subscript).value_or(0)))
      return false;
  return access.type().getAlignment() == 16 && !(access.writes() && access.isIrregular()) &&
         box.sides.size() <= MostSides && box.sides[0].run.stride.is(step) &&
         box.sides[0].length * step * bytes == box.rowBytes &&
         llvm::all_of(box.sides, [&](const Box::Side &side) {
           return side.length <= LongestSide && !side.run.stride.is(0) &&
                  (&side == box.sides.begin() || isAligned(side.run.stride));
         });
}

/// The stores that fill the gaps of `first`, whose neighbours along N are `step` elements apart.
SmallVector<Access, 2> interleavedWith(const Access &first, ArrayRef<Access> stores, int64_t step) {
  SmallVector<Access, 2> members = {first};
  for (int64_t i = 1; i < step; ++i) {
    const auto *next = llvm::find_if(stores, [&](const Access &other) {
      return other.tensor == first.tensor && first.constantOffset() &&
             other.constantOffset() == *first.constantOffset() + i && other.axes() == first.axes();
    });
    if (next == stores.end())
      return {};
    members.push_back(*next);
  }
  return members;
}

/// The tensor's size along a side, in this call.
int64_t sizeOf(const Box &box, const Box::Side &side) {
  const Access &access = box.accesses.front();
  return kg::Symbols(access.op).valueOf(side.step != 0 ? access.type().getShape()[side.place]
                                                       : side.run.extent);
}

/// The upper corner at which a window's side has as many steps as its run.
int64_t upperOf(const Box &box, const Box::Side &side) {
  int64_t steps = kg::Symbols(box.accesses.front().op).valueOf(side.run.extent);
  return side.lower + (steps - 1) * side.step + 1 - sizeOf(box, side);
}

} // namespace

bool Box::isAddressable() const {
  kg::Symbols symbols(accesses.front().op);
  return llvm::all_of(sides, [&](const Side &side) {
    if (side.step != 0) {
      int bits = im2colBits(std::ssize(sides) - 2);
      if (sizeOf(*this, side) == 0 || !llvm::isIntN(bits, side.lower) ||
          !llvm::isIntN(bits, upperOf(*this, side)))
        return false;
    }
    int64_t extent = symbols.valueOf(side.run.extent), stride = symbols.valueOf(side.run.stride);
    return extent > 0 && extent < (int64_t{1} << 30) && stride > 0 && stride < (int64_t{1} << 36);
  });
}

kg::SideAttr shrinkingSideOf(kg::TensorMapType map) {
  ArrayRef<kg::SideAttr> sides = map.getSides();
  const auto *rows =
      llvm::find_if(sides, [](kg::SideAttr side) { return side.getRole() == kg::Role::M; });
  return rows != sides.end() && rows != sides.begin() && !rows->getWraps() &&
                 sides[0].getRole() == kg::Role::K
             ? *rows
             : kg::SideAttr();
}

kg::TensorMapOp Box::describe(OpBuilder &builder) const {
  const Access &access = accesses.front();
  kg::Symbols symbols(access.op);
  int64_t bytes = access.type().getElementBytes(), offset = 0;
  for (auto [subscript, stride] : llvm::zip(access.subscripts, access.type().getStrides()))
    offset += getConstantIntValue(subscript).value_or(0) * symbols.valueOf(stride) * bytes;
  SmallVector<int64_t> shape, strides, lengths, upper;
  auto type = builder.getType<kg::TensorMapType>(llvm::map_to_vector(sides, [&](const Side &side) {
    return builder.getAttr<kg::SideAttr>(side.dim ? roleOf(*side.dim) : kg::Role::Parallel,
                                         side.length, side.run.extent, side.run.inner,
                                         !side.run.outermost, side.place, side.lower, side.step);
  }));
  kg::SideAttr shrinking = access.writes() ? kg::SideAttr() : shrinkingSideOf(type);
  for (auto [side, described] : llvm::zip(sides, type.getSides())) {
    int64_t members = shape.empty() ? std::ssize(accesses) : 1;
    if (!shape.empty())
      strides.push_back(symbols.valueOf(side.run.stride) * bytes);
    shape.push_back(sizeOf(*this, side) * members);
    if (side.step != 0)
      upper.push_back(upperOf(*this, side));
    lengths.push_back(described == shrinking ? std::min(side.length, shape.back())
                                             : side.length * members);
  }
  return kg::TensorMapOp::create(builder, access.op->getLoc(), type, access.tensor, offset, shape,
                                 strides, lengths, rowBytes,
                                 upper.empty() ? nullptr : builder.getDenseI64ArrayAttr(upper));
}

std::optional<Box> boxOf(Value operand, const Layout &layout, GemmDim rows, GemmDim columns,
                         int64_t rowBytes, int64_t pieces) {
  if (!operand.getDefiningOp<kg::LoadOp>())
    return std::nullopt;
  Access load = *Access::of(operand);
  Box box{.accesses = {load}, .rowBytes = rowBytes};
  int64_t height = layout[rows].tile();
  Value sliding = slidingSubscriptOf(load, layout, rows);
  auto addRows = [&] {
    if (!sliding)
      return addSides(box, layout, rows, height / pieces);
    size_t place = llvm::find(load.subscripts, sliding) - load.subscripts.begin();
    box.sides.push_back({rows,
                         {load.type().getShape()[place], load.type().getStrides()[place],
                          kg::SizeAttr::get(operand.getContext(), 1), false},
                         height / pieces});
    return true;
  };
  if (height % (8 * pieces) == 0 &&
      addSides(box, layout, columns, rowBytes / load.type().getElementBytes()) && addRows() &&
      addSides(box, layout, BatchDim, 1) && addComputedSides(box, layout, sliding, rows) &&
      isWellFormed(box, 1))
    return box;
  std::optional<Box> window =
      height % (8 * pieces) == 0 ? windowBox(load, layout, rows, columns, rowBytes, height / pieces)
                                 : std::nullopt;
  return window && isWellFormed(*window, 1) ? window : std::nullopt;
}

std::optional<Box> operandBox(Value operand, const Layout &layout, GemmDim rows, int64_t rowBytes,
                              int64_t pieces) {
  if (std::optional<Box> box = boxOf(operand, layout, rows, KDim, rowBytes, pieces))
    return box;
  if (storageTypeOf(operand).getIntOrFloatBitWidth() != 16 || layout[rows].tile() % 64 != 0)
    return std::nullopt;
  std::optional<Box> box = boxOf(operand, layout, KDim, rows, 128, pieces);
  if (box)
    box->transposed = true;
  return box;
}

SmallVector<Box> storeBoxes(ArrayRef<Operation *> stores, const Layout &layout) {
  SmallVector<Access> all = accessesOf(llvm::filter_to_vector(stores, llvm::IsaPred<kg::StoreOp>));
  SmallVector<Box> boxes;
  for (const Access &store : all) {
    SmallVector<Run> runs = runsOf(store, layout[NDim].axes);
    if (runs.empty() || !runs[0].stride.isStatic())
      continue;
    int64_t step = runs[0].stride.getFactor();
    int64_t columnBytes = step * store.type().getElementBytes();
    if ((step != 1 && step != 2) ||
        kg::Symbols(store.op).multipleOf(runs[0].extent) * columnBytes % 16 != 0)
      continue;
    for (int64_t rowBytes : {128, 64, 32}) {
      Box box{.accesses = interleavedWith(store, all, step), .rowBytes = rowBytes};
      int64_t columns = rowBytes / columnBytes;
      if (!box.accesses.empty() && columns >= 8 && layout[NDim].tile() % columns == 0 &&
          addSides(box, layout, NDim, columns) && addSides(box, layout, MDim, 16) &&
          addSides(box, layout, BatchDim, 1) && isWellFormed(box, step)) {
        boxes.push_back(box);
        break;
      }
    }
  }
  return boxes;
}

} // namespace kgen
