#include "kgen/Target/TileLayout.h"

#include <algorithm>

namespace kgen {

TileLayout &TileLayout::add(Source source, Dimension dimension, int64_t radix, int64_t stride) {
  if (radix != 1)
    digits.insert(std::ranges::upper_bound(digits, source, {}, &Digit::source),
                  {source, dimension, radix, stride});
  return *this;
}

TileLayout TileLayout::transposed() const {
  TileLayout result = *this;
  for (Digit &digit : result.digits)
    if (digit.dimension != Neither)
      digit.dimension = digit.dimension == Rows ? Columns : Rows;
  return result;
}

int64_t TileLayout::sizeOf(Source source) const {
  int64_t size = 1;
  for (const Digit &digit : digits)
    size *= digit.source == source ? digit.radix : 1;
  return size;
}

bool TileLayout::covers(int64_t rows, int64_t columns) const {
  std::vector<Digit> ascending = digits;
  std::ranges::sort(ascending, {}, &Digit::stride);
  Position<int64_t> reached = {1, 1};
  for (const Digit &digit : ascending) {
    if (digit.dimension == Neither)
      continue;
    if (digit.stride != reached[digit.dimension])
      return false;
    reached[digit.dimension] *= digit.radix;
  }
  return reached == Position<int64_t>{rows, columns};
}

int64_t TileLayout::runAlong(Dimension dimension) const {
  for (const Digit &digit : digits)
    if (digit.source == Register && digit.dimension == dimension && digit.stride == 1)
      return digit.radix;
  return 1;
}

} // namespace kgen
