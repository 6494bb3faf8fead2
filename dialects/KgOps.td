// The ops that say what an operator computes.
#ifndef KGEN_KG_OPS
#define KGEN_KG_OPS

include "KgTypes.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Kg_Op<string mnemonic, list<Trait> traits = []> : Op<Kg_Dialect, mnemonic, traits>;

def Kg_Number : AnyTypeOf<[F32, I32, I64]>;
def Kg_Subscript : AnyTypeOf<[Index, I32, I64]>;
def Kg_NamesResult : DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>;

def Kg_AllocOp : Kg_Op<"alloc", [Kg_NamesResult]> {
  let summary = "A dense temporary, each element of which is written exactly once, unless it is `kg.inout`";
  let arguments = (ins StrAttr:$name);
  let results = (outs Res<Kg_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = "$name attr-dict `:` qualified(type($result))";
}

def Kg_ViewOp : Kg_Op<"view", [Pure]> {
  let summary = "Other axes over the memory of an argument or a temporary";
  let description = [{
    The view starts at the sum of `offset`, in elements. Segments and the axes that a callee declares
    become views. The source is never a view itself.
  }];
  let arguments = (ins Kg_TensorType:$source, TypedArrayAttrBase<Kg_SizeAttr, "sizes">:$offset);
  let results = (outs Kg_TensorType:$result);
  let assemblyFormat = [{
    $source `at` $offset attr-dict `:` qualified(type($source)) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Kg_NestOp : Kg_Op<"nest", [NoTerminator, SingleBlock, RecursiveMemoryEffects]> {
  let summary = "A set of stores, with the graph of values that they depend on";
  let description = [{
    Every load sees memory as it was before the nest. The front end makes one nest per statement.
    `clause` holds the fields of the `schedule` clause that governs it, written at `clauseLoc`.
  }];
  let arguments = (ins OptionalAttr<DictionaryAttr>:$clause, OptionalAttr<LocationAttr>:$clauseLoc);
  let regions = (region SizedRegion<1>:$region);
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins), [{ $_state.addRegion()->emplaceBlock(); }]>];
  let assemblyFormat = "attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
}

def Kg_AxisOp : Kg_Op<"axis", [Pure, Kg_NamesResult, HasParent<"NestOp">]> {
  let summary = "An index variable. Within a nest, different axes have different names";
  let arguments = (ins StrAttr:$name, Kg_SizeAttr:$extent);
  let results = (outs Index:$result);
  let assemblyFormat = "$name $extent attr-dict";
}

def Kg_ExtentOp : Kg_Op<"extent", [Pure]> {
  let summary = "A size as a value";
  let arguments = (ins Kg_SizeAttr:$size);
  let results = (outs Index:$result);
  let assemblyFormat = "$size attr-dict";
  let hasFolder = 1;
}

def Kg_LiteralOp : Kg_Op<"literal", [Pure]> {
  let summary = "A float constant that keeps all its digits for the float64 reference";
  let arguments = (ins F64Attr:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$value attr-dict";
  let hasFolder = 1;
}

def Kg_LoadOp : Kg_Op<"load", [Pure, AttrSizedOperandSegments, InferTypeOpAdaptor, HasParent<"NestOp">]> {
  let summary = "An element, widened to the type that it computes in";
  let description = [{
    An `index` subscript is an axis or a constant, and is in range. An `i32` or `i64` subscript is a
    gather or a window: out of range, the result is NaN, or 0 for integers and if it is `padded`. It
    is pure, since no store of its nest affects it. In a kernel, TMA may carry it out through `map`.
  }];
  let arguments = (ins Kg_TensorType:$tensor, Variadic<Kg_Subscript>:$subscripts, Optional<Kg_TensorMapType>:$map,
                       UnitAttr:$padded);
  let builders = [OpBuilder<(ins "::mlir::Value":$tensor, "::mlir::ValueRange":$subscripts),
                            [{ build($_builder, $_state, tensor, subscripts, ::mlir::Value()); }]>];
  let results = (outs Kg_Number:$result);
  let assemblyFormat = [{
    $tensor `[` custom<Subscripts>($subscripts, type($subscripts)) `]`
    (`through` $map^ `:` qualified(type($map)))? attr-dict `:` qualified(type($tensor))
  }];
  let hasVerifier = 1;
}

def Kg_StoreOp : Kg_Op<"store", [AttrSizedOperandSegments]> {
  let summary = "Rounds a value to the tensor's type and writes it, at every point of its subscripts";
  let description = [{
    Subscripts and `map` are as for `kg.load`. A store that is out of range is skipped. Stores that
    share a map interleave their columns in one box.

    One that `sums` is a scatter: it is the only store to its temporary, and each element becomes the
    sum of the values that go to it, or 0. `kgen-lower-scatters` removes these.
  }];
  let arguments = (ins Kg_Number:$value, Arg<Kg_TensorType, "", [MemWrite]>:$tensor,
                       Variadic<Kg_Subscript>:$subscripts, Optional<Kg_TensorMapType>:$map, UnitAttr:$sums);
  let builders = [OpBuilder<(ins "::mlir::Value":$value, "::mlir::Value":$tensor, "::mlir::ValueRange":$subscripts),
                            [{ build($_builder, $_state, value, tensor, subscripts, ::mlir::Value()); }]>];
  let assemblyFormat = [{
    $value `,` $tensor `[` custom<Subscripts>($subscripts, type($subscripts)) `]`
    (`through` $map^ `:` qualified(type($map)))? attr-dict `:`
    type($value) `,` qualified(type($tensor))
  }];
  let hasVerifier = 1;
}

def Kg_RoundOp : Kg_Op<"round", [Pure, InferTypeOpAdaptor]> {
  let summary = "The value that a store to a tensor of type `to` would read back as";
  let description = [{
    Rounds to nearest even. fp8 and integers saturate, and NaN becomes the integer 0. This is also
    how an integer becomes a float; an `index` goes through `arith.index_cast` first.
  }];
  let arguments = (ins Kg_Number:$value, TypeAttr:$to);
  let results = (outs Kg_Number:$result);
  let assemblyFormat = "$value `:` type($value) `to` $to attr-dict";
  let hasFolder = 1;
}

def Kg_SigmoidOp : Kg_Op<"sigmoid", [Pure]> {
  let summary = "1 / (1 + exp(-x))";
  let arguments = (ins F32:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$value attr-dict";
}

def Kg_WeightOp : Kg_Op<"weight", [Pure]> {
  let summary = "exp(rate * (value - top)), where a `top` of -inf counts as 0";
  let description = [{
    `top` is the maximum of `value`, and `rate` is positive. A sum whose terms are proportional to a weight
    need not wait for `top`: it can use the maximum so far, and be multiplied by the weight of the old
    maximum whenever that grows. Subnormal results are 0.
  }];
  let arguments = (ins F32:$value, F32:$top, F64Attr:$rate);
  let results = (outs F32:$result);
  let assemblyFormat = "$value `below` $top `rate` $rate attr-dict";
  let hasVerifier = 1;
}

def Kg_ReduceOp : Kg_Op<"reduce", [Pure, AttrSizedOperandSegments, InferTypeOpAdaptor]> {
  let summary = "Reduces a value over axes; the result no longer depends on them";
  let description = [{
    `bounds` is empty or has one integer per axis, at which that axis stops early. With bounds,
    `starts` may likewise say where each begins. Neither depends on the axes reduced here. `mean` and `var` take `f32`. `argmax` counts in row-major order
    of the axes' extents. Over no elements, `sum` and `argmax` are 0, `mean` and `var` NaN, and `max`
    and `min` the type's lowest and highest value.
  }];
  let arguments = (ins Kg_Reduction:$kind, Kg_Number:$value, Variadic<Index>:$axes,
                       Variadic<I64>:$bounds, Variadic<I64>:$starts);
  let results = (outs Kg_Number:$result);
  let assemblyFormat = [{
    $kind $value `over` `[` $axes `]` (`from` `[` $starts^ `]`)? (`below` `[` $bounds^ `]`)?
    attr-dict `:` type($value)
  }];
  let hasVerifier = 1;
}

//===--- Kernels and their schedules ---===//

def Kg_ScanOp : Kg_Op<"scan", [Pure, AllTypesMatch<["value", "result"]>, HasParent<"NestOp">]> {
  let summary = "The running sum, max or min of a value along an axis";
  let description = [{
    `kgen-fuse` makes it. The result at a position reduces the values up to there, or with `reverse` from
    there on. `exclusive` leaves the position's own out. A `segment` cuts the axis into pieces of that length.
    Each is scanned by itself, from what `start` is at its first position. With `total`, the result is that of
    the whole segment, and is stored for its first position only.
  }];
  let arguments = (ins Kg_Reduction:$kind, Kg_Number:$value, Index:$axis, Optional<Kg_Number>:$start,
                       ConfinedAttr<I64Attr, [IntNonNegative]>:$segment, UnitAttr:$reverse,
                       UnitAttr:$exclusive, UnitAttr:$total);
  let results = (outs Kg_Number:$result);
  let assemblyFormat = [{
    $kind $value `along` $axis (`from` $start^ `:` type($start))? attr-dict `:` type($value)
  }];
}

def Kg_PoolOp : Kg_Op<"pool", [Pure, AttrSizedOperandSegments, HasParent<"NestOp">]> {
  let summary = "Reduces small blocks of a GEMM's result, in its epilogue";
  let description = [{
    The flattened `rows` and `columns` are cut into blocks of `height` by `width`, and the result at a point
    is the reduction of its block. It is only stored, and at the same place for all of a block's points.
  }];
  let arguments = (ins Kg_Reduction:$kind, F32:$value, Variadic<Index>:$rows, I64Attr:$height,
                       Variadic<Index>:$columns, I64Attr:$width);
  let results = (outs F32:$result);
  let assemblyFormat = "$kind $value `over` $height `of` `[` $rows `]` `by` $width `of` `[` $columns `]` attr-dict";
}

def Kg_NeededOp : Kg_Op<"needed", [Pure, AllTypesMatch<["value", "result"]>, HasParent<"NestOp">]> {
  let summary = "`value` where `axis` is below `bound`, and anything elsewhere";
  let description = [{
    Says that a value need not be computed past a bound, like attention's scores past the filled part
    of a cache. `kgen-fuse` puts it on a temporary whose readers are all reductions with that bound. A
    `rows` kernel that stores nothing else skips the other points, and so does a GEMM whose batch the axis is. The bound does not depend on the
    axis, or on a reduction.
  }];
  let arguments = (ins Kg_Number:$value, Index:$axis, I64:$bound);
  let results = (outs Kg_Number:$result);
  let assemblyFormat = "$value `where` $axis `below` $bound attr-dict `:` type($value)";
}

def Kg_GroupOp : Kg_Op<"group", [NoTerminator, SingleBlock, RecursiveMemoryEffects]> {
  let summary = "Independent nests that share one launch";
  let description = [{
    `schedule` governs the first nest and those of the same family; any other
    nest is small, and runs under the `plain` schedule in extra blocks.
  }];
  let arguments = (ins OptionalAttr<Kg_ScheduleAttr>:$schedule);
  let regions = (region SizedRegion<1>:$region);
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins), [{ $_state.addRegion()->emplaceBlock(); }]>];
  let assemblyFormat = "(`schedule` `` $schedule^)? attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ::llvm::SmallVector<NestOp, 2> getNests();
  }];
}

def Kg_GemmOp : Kg_Op<"gemm", [SameVariadicOperandSize, HasParent<"NestOp">]> {
  let summary = "Records that the nest's sums run as GEMMs: each of `sums` multiplies `a` by one of `b`";
  let description = [{ The kept axes of `a` alone are the rows, and those of `b` alone the columns. }];
  let arguments = (ins AnyTypeOf<[F32, I32]>:$a, Variadic<AnyTypeOf<[F32, I32]>>:$b,
                       Variadic<AnyTypeOf<[F32, I32]>>:$sums);
  let assemblyFormat = "$a `by` `[` $b `]` `as` `[` $sums `]` attr-dict `:` type($a) `,` `[` type($b) `]` `->` type($sums)";
  let hasVerifier = 1;
}

def Kg_PartialOp : Kg_Op<"partial", [AttrSizedOperandSegments]> {
  let summary = "Saves each block's partial result of a reduction that is split between blocks";
  let description = [{
    There is one tensor for each field of the reduction's state. Their last axis, which has no
    subscript, counts the partials.
  }];
  let arguments = (ins Kg_Number:$value, Arg<Variadic<Kg_TensorType>, "", [MemWrite]>:$fields,
                       Variadic<Index>:$subscripts);
  let assemblyFormat = [{
    $value `into` `(` $fields `)` `[` $subscripts `]` attr-dict `:` type($value) `,`
    qualified(type($fields))
  }];
  let hasVerifier = 1;
}

def Kg_MergeOp : Kg_Op<"merge", [AttrSizedOperandSegments]> {
  let summary = "Finishes a reduction from the partials that `kg.partial` saved, in a fixed order";
  let description = [{
    For `mean` and `var`, `gaps` says that an empty partial may come before one that is not, and
    `overflow` that the data may be near the top of f32's range.
  }];
  let arguments = (ins Kg_Reduction:$kind, Arg<Variadic<Kg_TensorType>, "", [MemRead]>:$fields,
                       Variadic<Index>:$subscripts, UnitAttr:$gaps, UnitAttr:$overflow);
  let results = (outs Kg_Number:$result);
  let assemblyFormat = [{
    $kind `(` $fields `)` `[` $subscripts `]` attr-dict `:` qualified(type($fields)) `->`
    type($result)
  }];
  let hasVerifier = 1;
}

def Kg_TileOp : Kg_Op<"tile", [HasParent<"NestOp">]> {
  let summary = "Flattens axes, outermost first, and maps the points to blocks and threads";
  let description = [{
    A flat position has the mixed-radix digits (step, block, unroll, thread, vector). `blocks` = 0
    stands for as many blocks as leave one loop step. The dimensions of a GEMM have only a tile size,
    in `vector`: the matrix instruction decides the rest.
  }];
  let arguments = (ins Kg_Role:$role, Variadic<Index>:$axes, DefaultValuedAttr<I64Attr, "0">:$blocks,
                       DefaultValuedAttr<I64Attr, "1">:$unroll, DefaultValuedAttr<I64Attr, "1">:$threads,
                       DefaultValuedAttr<I64Attr, "1">:$vector);
  let assemblyFormat = "$role `[` $axes `]` attr-dict";
  let hasVerifier = 1;
}

def Kg_TensorMapOp : Kg_Op<"tensor_map", [Pure]> {
  let summary = "The descriptor with which TMA copies boxes (tiles) of a tensor";
  let description = [{
    Axes run from the innermost. `offset` and `strides` are in bytes. The attributes hold this call's
    numbers, and the type what the kernel needs to know. An im2col map's `upper` has, for each side of a
    window, how far past the tensor's end the last step may start.
  }];
  let arguments = (ins Kg_TensorType:$tensor, I64Attr:$offset, DenseI64ArrayAttr:$shape,
                       DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$box, I64Attr:$swizzle,
                       OptionalAttr<DenseI64ArrayAttr>:$upper);
  let results = (outs Kg_TensorMapType:$result);
  let assemblyFormat = [{
    $tensor `at` $offset `shape` $shape `strides` $strides `box` $box `swizzle` $swizzle attr-dict
    `:` qualified(type($tensor)) `->` qualified(type($result))
  }];
}

def Kg_LaunchOp : Kg_Op<"launch"> {
  let summary = "Runs a kernel";
  let description = [{
    Everything that depends on this call's dynamic sizes is here, so the kernel's function serves
    other calls too. That function has these attributes:

    | attribute | holds |
    |---|---|
    | `kg.threads` | threads per block |
    | `kg.wide` | unit: indices need 64 bits |
    | `kg.least_shared` | bytes of shared memory to take at least, so that few blocks share a multiprocessor |
    | `kg.followed` | unit: the next kernel reads its `kg.independent` arguments before it waits for this one |
    | `kg.reversed` | unit: blocks run in reverse order, to find what the previous kernel left in L2 |
    | `kg.symbol` | on an `index` argument: the symbol that it passes |
    | `kg.independent` | on a tensor argument, unit: the previous kernel does not write it |
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel, I64Attr:$blocks, Variadic<AnyType>:$arguments);
  let assemblyFormat = "$kernel `blocks` $blocks `(` $arguments `)` attr-dict `:` type($arguments)";
}

#endif
