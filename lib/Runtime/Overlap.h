// Whether strided views share memory.
//
// Comparing the lowest and highest addresses is not enough: q and k cut from one packed tensor
// interleave without touching. Two views share a byte exactly when
//
//   a + sum(i: strideA[i] * x[i]) + byteA = b + sum(j: strideB[j] * y[j]) + byteB
//
// has a solution with every index in range. Counting y and byteB down from their largest values
// makes every coefficient positive, which leaves a bounded subset sum. Take f32 views
// packed[:, 0:2] and packed[:, 2:4] of a [3, 6] tensor: the sum is 24 * [0..4] + 4 * [0..2] +
// [0..6] = 63. Only 2 rows of 24 can fit, and the rest reach 14, short of the 15 that is needed.
// Real layouts leave one or two candidates for each stride, like this one.
#pragma once

#include "kgen/Runtime/Plan.h"

namespace kgen {

/// Whether a byte belongs to both tensors, when `b` starts `distance` bytes after `a`. Layouts too
/// tangled to decide quickly count as overlapping.
bool overlap(const TensorSpec &a, const TensorSpec &b, int64_t distance);

/// Whether two of its elements are at one address.
bool overlapsItself(const TensorSpec &tensor);

/// Whether the two would be the same elements in the same order, if they started together.
bool haveSameLayout(const TensorSpec &a, const TensorSpec &b);

} // namespace kgen
