// The kg dialect, and its types and attributes.
#ifndef KGEN_KG_TYPES
#define KGEN_KG_TYPES

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Kg_Dialect : Dialect {
  let name = "kg";
  let cppNamespace = "::kgen::kg";
  let summary = "What an operator computes, in index notation";
  let description = [{
    An operator, bound to the arguments of one call, is a `func.func` with no results. Its arguments
    are the tensors and scalars of the call, and its body is a list of `kg.nest`s that run in order.

    A nest has no loops. A scalar in it stands for one value at each point of the `kg.axis` ops that
    it depends on, so broadcasting is implicit and upstream `arith`, `math` and CSE apply as they
    are. Scalars are `f32`, `i32`, `i64` or `i1`; narrower types exist only in memory.

    | attribute | on | holds |
    |---|---|---|
    | `kg.symbols` | the function | a `#kg.symbol` for each name that a `#kg.size` uses |
    | `kg.name` | an argument | its name in the source |
    | `kg.slot` | an argument | its position among the call's parameters and then results |
    | `kg.output` | an argument | unit: each element is written exactly once |
    | `kg.inout` | an argument or `kg.alloc` | unit: it may be read and written in any order |
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
}

def Kg_SizeAttr : AttrDef<Kg_Dialect, "Size"> {
  let mnemonic = "size";
  let summary = "An extent, stride or offset: a constant times symbols, such as `384 * S`";
  let parameters = (ins "int64_t":$factor, ArrayRefParameter<"::mlir::StringAttr">:$symbols);
  let skipDefaultBuilders = 1;
  let builders = [AttrBuilder<(ins "int64_t":$factor,
                                   CArg<"::llvm::ArrayRef<::mlir::StringAttr>", "{}">:$symbols)>];
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    bool isStatic() const { return getSymbols().empty(); }
    bool is(int64_t value) const { return isStatic() && getFactor() == value; }
    SizeAttr operator*(SizeAttr other) const;
    SizeAttr operator*(int64_t other) const;
  }];
}

def Kg_SymbolAttr : AttrDef<Kg_Dialect, "Symbol"> {
  let mnemonic = "symbol";
  let summary = "A size or stride that reaches kernels as an argument";
  let description = [{
    `value` is what it is in this call, and steers the schedule and the launch. Kernel code may rely
    only on its being a multiple of `multiple`.
  }];
  let parameters = (ins "int64_t":$value, DefaultValuedParameter<"int64_t", "1">:$multiple);
  let assemblyFormat = "`<` $value (`multiple` $multiple^)? `>`";
}

def Kg_TensorType : TypeDef<Kg_Dialect, "Tensor"> {
  let mnemonic = "tensor";
  let summary = "Strided memory: `!kg.tensor<f16[M, 64] strides [64, 1] align 16>`";
  let description = [{
    Strides count elements. `alignment` is in bytes, at most 16, and holds for the first element.
  }];
  let parameters = (ins "::mlir::Type":$elementType, ArrayRefParameter<"SizeAttr">:$shape,
                        ArrayRefParameter<"SizeAttr">:$strides, "int64_t":$alignment);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// A row-major tensor with full alignment.
    static TensorType getDense(::mlir::Type elementType, ::llvm::ArrayRef<SizeAttr> shape);
    unsigned getRank() const { return getShape().size(); }
    int64_t getElementBytes() const { return getElementType().getIntOrFloatBitWidth() / 8; }
  }];
}

def Kg_Reduction : I32EnumAttr<"Reduction", "a way to reduce", [
    I32EnumAttrCase<"Sum", 0, "sum">, I32EnumAttrCase<"Mean", 1, "mean">,
    I32EnumAttrCase<"Var", 2, "var">, I32EnumAttrCase<"Max", 3, "max">,
    I32EnumAttrCase<"Min", 4, "min">, I32EnumAttrCase<"ArgMax", 5, "argmax">]> {
  let cppNamespace = "::kgen::kg";
}

def Kg_Role : I32EnumAttr<"Role", "what a tiled dimension is for", [
    I32EnumAttrCase<"Parallel", 0, "parallel">, I32EnumAttrCase<"Swept", 1, "swept">,
    I32EnumAttrCase<"Slab", 2, "slab">, I32EnumAttrCase<"Batch", 3, "batch">,
    I32EnumAttrCase<"M", 4, "m">, I32EnumAttrCase<"N", 5, "n">, I32EnumAttrCase<"K", 6, "k">,
    I32EnumAttrCase<"D", 7, "d">]> {
  let cppNamespace = "::kgen::kg";
}

def Kg_ScheduleAttr : AttrDef<Kg_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "A schedule, written as its config string: `#kg.schedule<V8_U2_nW4_map>`";
  let parameters = (ins AttrParameter<"::kgen::Schedule", "", "const ::kgen::Schedule &">:$value);
  let hasCustomAssemblyFormat = 1;
}

def Kg_SideAttr : AttrDef<Kg_Dialect, "Side"> {
  let attrName = "kg.side";
  let summary = "One axis of a tensor map, such as `m 128 of S` or `batch 1 of 8 by S wraps`";
  let description = [{
    A box has `length` of its `extent` steps. One step is `inner` flat positions along the GEMM's
    dimension `role`. A side that `wraps` has another outside it. One that is `parallel` takes its
    coordinate from the load's next computed subscript.

    In an im2col map, a side such as `m 1 of 64 by 64 wraps window 1 from -1 step 2` is a window's.
    Its i-th step starts at `lower + step * i` along the tensor's axis `place`, and TMA adds the rest
    of that subscript as an offset. The first of them has the length of the whole box along `role`.
  }];
  let parameters = (ins "Role":$role, "int64_t":$length, "SizeAttr":$extent, "SizeAttr":$inner, "bool":$wraps,
                        "int64_t":$place, "int64_t":$lower, "int64_t":$step);
  let extraClassDeclaration = [{
    bool isWindow() const { return getStep() != 0; }
  }];
}

def Kg_TensorMapType : TypeDef<Kg_Dialect, "TensorMap"> {
  let mnemonic = "tensor_map";
  let summary = "A TMA descriptor, with the sides of its box from the innermost: `!kg.tensor_map<k 64 of K, m 128 of M>`";
  let parameters = (ins ArrayRefParameter<"SideAttr">:$sides);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    /// The flat positions along one of the GEMM's dimensions that a box covers.
    int64_t lengthAlong(Role role) const;
    bool isIm2col() const { return getSides().size() > 2 && getSides()[1].isWindow(); }
  }];
}

#endif
