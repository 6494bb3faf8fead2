// Reads a load's subscripts as an im2col tensor map: channels, one to three windows, and images.
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Schedule/Box.h"
#include "kgen/Target/Launch.h"

using namespace mlir;

namespace kgen {
namespace {

/// The side for the subscript at `place`, which must be a multiple of `pixel` plus any multiples of
/// the `taps`. `reach` grows to the largest offset that those add.
std::optional<Box::Side> sideFor(const Access &load, size_t place, Value pixel,
                                 ArrayRef<Value> taps, int64_t &reach) {
  FreeAxes free;
  Value subscript = load.subscripts[place];
  Interval range = intervalOf(subscript);
  int64_t step = stepAlong(subscript, pixel, free).value_or(0);
  if (!range || step < 1 || step > LongestIm2colStep ||
      llvm::any_of(subtract(free.of(subscript), pixel), [&](Value axis) {
        return !llvm::is_contained(taps, axis) || !stepAlong(subscript, axis, free);
      }))
    return std::nullopt;
  reach = std::max(reach, range->second - range->first - step * (countOf(pixel) - 1));
  return Box::Side{.run = {extentOf(pixel), load.type().getStrides()[place]},
                   .length = 1,
                   .place = static_cast<int64_t>(place),
                   .lower = range->first,
                   .step = step};
}

} // namespace

std::optional<Box> windowBox(const Access &load, const Layout &layout, GemmDim rows,
                             GemmDim columns, int64_t rowBytes, int64_t height) {
  MLIRContext *context = load.op->getContext();
  FreeAxes free;
  auto placesOf = [&](Value axis) {
    return llvm::filter_to_vector(llvm::seq(load.subscripts.size()), [&](size_t place) {
      return llvm::is_contained(free.of(load.subscripts[place]), axis);
    });
  };
  Axes computed;
  for (Value subscript : load.subscripts)
    if (!subscript.getType().isIndex()) {
      if (intersect(free.of(subscript), layout[rows].axes).empty())
        return std::nullopt;
      computed = unite(computed, free.of(subscript));
    }
  if (computed.empty() || !cast<kg::LoadOp>(load.op).getPadded() ||
      llvm::any_of(load.axes(), [&](Value axis) {
        return placesOf(axis).size() > 1 ||
               (!extentOf(axis).is(1) && llvm::is_contained(layout[BatchDim].axes, axis));
      }))
    return std::nullopt;

  // The channels are the innermost columns. A box must not run on into the next tap's.
  ArrayRef<Value> across = layout[columns].axes;
  Axes taps = intersect(across, computed);
  SmallVector<Run> channels = runsOf(load, across);
  int64_t width = rowBytes / load.type().getElementBytes();
  if (channels.empty() ||
      llvm::any_of(llvm::drop_begin(channels), [](const Run &run) { return !run.stride.is(0); }))
    return std::nullopt;
  if (!channels[0].outermost && kg::Symbols(load.op).multipleOf(channels[0].extent) % width != 0)
    return std::nullopt;
  Box box{.accesses = {load}, .sides = {{columns, channels[0], width}}, .rowBytes = rowBytes};

  ArrayRef<Value> pixels = layout[rows].axes;
  auto inner = kg::SizeAttr::get(context, 1);
  int64_t reach = 0;
  for (; !intersect(pixels, computed).empty(); pixels = pixels.drop_back()) {
    SmallVector<size_t> places = placesOf(pixels.back());
    std::optional<Box::Side> side =
        places.size() == 1 ? sideFor(load, places[0], pixels.back(), taps, reach) : std::nullopt;
    if (!side)
      return std::nullopt;
    side->dim = rows;
    side->run.inner = std::exchange(inner, inner * side->run.extent);
    box.sides.push_back(*side);
  }
  box.sides[1].length = height;

  SmallVector<Run> images = runsOf(load, pixels);
  int64_t windows = std::ssize(box.sides) - 1;
  if (images.size() > 1 || windows > 3 || reach >> im2colBits(windows) != 0)
    return std::nullopt;
  const Box::Side &outermost = box.sides.back();
  Run image = images.empty() ? Run{kg::SizeAttr::get(context, 1),
                                   outermost.run.stride * load.type().getShape()[outermost.place]}
                             : images[0];
  box.sides.push_back({rows, {image.extent, image.stride, inner, true}, 1});
  return box;
}

} // namespace kgen
