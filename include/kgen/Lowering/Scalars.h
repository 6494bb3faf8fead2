// The language's conversions and functions, in terms of what a thread can execute.
#pragma once

#include "kgen/Analysis/Range.h"
#include "kgen/Lowering/Builder.h"

namespace kgen {

/// An element of a tensor, in the type that it computes in.
Value widen(Builder &builder, Value element);
/// A number as an element of type `to`: rounded to nearest even, and saturated for fp8 and
/// integers.
Value narrow(Builder &builder, Value number, Type to);

/// What a `kg.weight` computes.
Value weigh(Builder &builder, Value value, Value top, double rate);

/// What an elementwise op of a nest computes from `operands`.
Value applyScalarOp(Builder &builder, Operation *op, ValueRange operands, Ranges &ranges);

} // namespace kgen
