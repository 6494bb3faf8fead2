// The ops that say what one GPU thread does.
#ifndef KGEN_SIMT_OPS
#define KGEN_SIMT_OPS

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Simt_Dialect : Dialect {
  let name = "simt";
  let cppNamespace = "::kgen::simt";
  let summary = "What one GPU thread does";
  let description = [{
    With upstream `arith`, `math` and `scf`, these ops make up a kernel after distribution to threads.
    Most print as a call to the one-instruction wrapper `kg_<mnemonic>` of the back end's prelude,
    with their attribute, if they have one, as its template argument.

    | attribute | on | holds |
    |---|---|---|
    | `simt.multiple` | an `index` argument | a number that divides it |
    | `simt.align` | a pointer argument | its alignment in bytes |
    | `simt.shared` | the function | bytes of shared memory |
    | `simt.min_blocks` | the function | blocks that must fit on a multiprocessor together |
    | `simt.waves` | the function | waves per execution unit to ask the compiler for |
    }];
  let useDefaultTypePrinterParser = 1;
}

def Simt_PointerType : TypeDef<Simt_Dialect, "Pointer"> {
  let mnemonic = "ptr";
  let summary = "An address in global or shared memory";
  let parameters = (ins "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $elementType `>`";
}

def Simt_RegistersType : TypeDef<Simt_Dialect, "Registers"> {
  let mnemonic = "registers";
  let summary = "A mutable array of accumulators, indexed only by constants";
  let parameters = (ins "int64_t":$count, "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $count `,` $elementType `>`";
}

class Simt_Op<string mnemonic, string text, dag operands, dag outputs, list<Trait> traits>
    : Op<Simt_Dialect, mnemonic, traits> {
  let summary = text;
  let arguments = operands;
  let results = outputs;
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}
class Simt_Query<string mnemonic, string text, dag operands, dag outputs, list<Trait> traits = []>
    : Simt_Op<mnemonic, text, operands, outputs, traits # [Pure]>;
class Simt_Action<string mnemonic, string text, dag operands>
    : Simt_Op<mnemonic, text, operands, (outs), []> {
  let assemblyFormat = "operands attr-dict `:` type(operands)";
}
class Simt_Signal<string mnemonic, string text, dag attributes = (ins)>
    : Simt_Op<mnemonic, text, attributes, (outs), []> {
  let assemblyFormat = "attr-dict";
}
class Simt_Id<string mnemonic, string text> : Simt_Query<mnemonic, text, (ins), (outs Index)> {
  let assemblyFormat = "attr-dict";
}
class Simt_Fast<string mnemonic, string text> : Simt_Query<mnemonic, text, (ins F32:$x), (outs F32)> {
  let assemblyFormat = "$x attr-dict";
}

def Simt_ThreadIdOp : Simt_Id<"thread_id", "The thread's place in its block">;
def Simt_BlockIdOp : Simt_Id<"block_id", "The block's place in the grid">;
def Simt_BlockCountOp : Simt_Id<"block_count", "The size of the grid">;

//===--- Memory ---===//

def Simt_SharedOp : Simt_Query<"shared", "Shared memory, from a multiple of 16 bytes on",
    (ins I64Attr:$bytes), (outs Simt_PointerType:$result)> {
  let assemblyFormat = "$bytes attr-dict `:` qualified(type($result))";
}
def Simt_AdvanceOp : Simt_Query<"advance", "A pointer moved by a number of elements",
    (ins Simt_PointerType:$pointer, Index:$offset), (outs Simt_PointerType:$result),
    [AllTypesMatch<["pointer", "result"]>]> {
  let assemblyFormat = "$pointer `[` $offset `]` attr-dict `:` qualified(type($result))";
}
def Simt_LoadOp : Simt_Op<"load", "An element or an aligned vector; zero if not live",
    (ins Arg<Simt_PointerType, "", [MemRead]>:$pointer, Index:$offset, I1:$live),
    (outs AnyType:$result), []> {
  let hasVerifier = 1;
  let assemblyFormat = [{
    $pointer `[` $offset `]` `if` $live attr-dict `:` qualified(type($pointer)) `->` type($result)
  }];
}
def Simt_LookUpOp : Simt_Op<"look_up", "Two elements of shared memory, 128 bytes on from `pointer` for each unit in a byte of `word`",
    (ins Arg<Simt_PointerType, "", [MemRead]>:$pointer, I32:$word, Index:$byte),
    (outs VectorOfLengthAndType<[2], [F16, BF16, F32]>:$result), []>;
def Simt_StoreOp : Simt_Action<"store", "Writes an element or an aligned vector, if live",
    (ins AnyType:$value, Arg<Simt_PointerType, "", [MemWrite]>:$pointer, Index:$offset, I1:$live)> {
  let hasVerifier = 1;
  let assemblyFormat = [{
    $value `,` $pointer `[` $offset `]` `if` $live attr-dict `:` type($value) `,`
    qualified(type($pointer))
  }];
}
def Simt_PrefetchOp : Simt_Action<"prefetch", "Prefetches into L2 the cache line that starts at an address, if live",
    (ins Simt_PointerType:$pointer, I1:$live)>;
def Simt_CopyAsyncOp : Simt_Action<"copy_async", "Starts to copy 16 bytes, or zeros, to shared memory",
    (ins Simt_PointerType:$to, Simt_PointerType:$from, I1:$live)>;
def Simt_CopyCommitOp : Simt_Signal<"copy_commit", "Closes a group of asynchronous copies">;
def Simt_CopyWaitOp : Simt_Signal<"copy_wait", "Waits for all but the latest groups of copies",
    (ins I64Attr:$pending)>;

//===--- Values ---===//

def Simt_ExtractOp : Simt_Query<"extract", "One element of a vector",
    (ins AnyVectorOfNonZeroRank:$vector, I64Attr:$position), (outs AnyType:$result)> {
  let hasVerifier = 1;
}
def Simt_PackOp : Simt_Query<"pack", "A vector of elements that fill whole words",
    (ins Variadic<AnyType>:$elements), (outs AnyVectorOfNonZeroRank:$result)> {
  let hasVerifier = 1;
}
def Simt_WidenOp : Simt_Query<"widen", "An 8- or 16-bit element as f32 or i32", (ins AnyType:$element),
    (outs AnyType:$result)> {
  let hasVerifier = 1;
}
def Simt_OpaqueOp : Simt_Query<"opaque",
    "Its operand, opaque to the vendor's compiler, which then cannot reuse values derived from it earlier",
    (ins AnyType:$value), (outs AnyType:$result), [AllTypesMatch<["value", "result"]>]>;
def Simt_NarrowOp : Simt_Query<"narrow", "An f32, rounded, or an i32 that is in range, as such an element",
    (ins AnyType:$number), (outs AnyType:$result)> {
  let hasVerifier = 1;
}
def Simt_PermuteOp : Simt_Query<"permute", "Four of the eight bytes of two words, each picked by 4 bits of `selector`",
    (ins I32:$low, I32:$high, I32:$selector), (outs I32)>;
def Simt_Pair : VectorOfLengthAndType<[2], [F16, BF16]>;
def Simt_AsPairOp : Simt_Query<"as_pair", "The bits of a word as two 16-bit floats", (ins I32:$word),
    (outs Simt_Pair:$result)>;
def Simt_PairFmaOp : Simt_Query<"pair_fma", "`a * b + c` in both halves, rounded once",
    (ins Simt_Pair:$a, Simt_Pair:$b, Simt_Pair:$c), (outs Simt_Pair:$result), [AllTypesMatch<["a", "b", "c", "result"]>]>;
def Simt_SettleOp : Simt_Op<"settle", "Its operand, which is computed before the next fence", (ins Simt_Pair:$value),
    (outs Simt_Pair:$result), [AllTypesMatch<["value", "result"]>]>;
def Simt_ToI32Op : Simt_Query<"to_i32", "Rounds and saturates", (ins F32:$x), (outs I32)>;
def Simt_ToI64Op : Simt_Query<"to_i64", "Rounds and saturates", (ins F32:$x), (outs I64)>;
def Simt_FastExp2Op : Simt_Fast<"fast_exp2", "2^x to two ulps, flushing subnormals">;
def Simt_FastReciprocalOp : Simt_Fast<"fast_reciprocal", "1/x to one ulp, flushing subnormals">;
def Simt_NearSinOp : Simt_Fast<"near_sin", "The sine from -pi to pi, to 2^-21 absolutely">;
def Simt_NearCosOp : Simt_Fast<"near_cos", "The cosine from -pi to pi, to 2^-21 absolutely">;

//===--- Working together ---===//

def Simt_ShuffleOp : Simt_Op<"shuffle", "The value in another lane", (ins AnyType:$value, Index:$lane),
    (outs AnyType:$result), [AllTypesMatch<["value", "result"]>]>;
def Simt_ShuffleXorOp : Simt_Op<"shuffle_xor", "The value in the lane whose number differs by a mask",
    (ins AnyType:$value, I64Attr:$mask), (outs AnyType:$result), [AllTypesMatch<["value", "result"]>]>;
def Simt_BarrierOp : Simt_Signal<"barrier", "Waits for the whole block">;
def Simt_SharedBarrierOp : Simt_Signal<"shared_barrier", "Waits for the whole block, and orders only accesses to shared memory">;
def Simt_WarpBarrierOp : Simt_Signal<"warp_barrier", "Waits for the whole warp">;
def Simt_StartedEarlyOp : Simt_Query<"started_early",
    "Whether this kernel was started by programmatic dependent launch", (ins), (outs I1)> {
  let assemblyFormat = "attr-dict";
}
def Simt_GridWaitOp : Simt_Signal<"grid_wait", "Waits until the previous kernel has finished">;
def Simt_GridReleaseOp : Simt_Signal<"grid_release", "Lets the next kernel start, by programmatic dependent launch">;
def Simt_ClusterArriveOp : Simt_Signal<"cluster_arrive", "The first half of a cluster's barrier">;
def Simt_ClusterWaitOp : Simt_Signal<"cluster_wait", "The second half of a cluster's barrier">;
def Simt_PeerStoreOp : Simt_Action<"peer_store", "Writes to another block, and counts the bytes on its barrier",
    (ins Simt_PointerType:$pointer, AnyType:$value, Simt_PointerType:$barrier, Index:$rank)>;

//===--- Transaction barriers and TMA ---===//

def Simt_MbarrierInitOp : Simt_Action<"mbarrier_init", "Sets the arrivals that end each phase",
    (ins Simt_PointerType:$barrier, Index:$count)>;
def Simt_MbarrierInitFenceOp : Simt_Signal<"mbarrier_init_fence", "Makes new barriers visible to the cluster">;
def Simt_MbarrierArriveOp : Simt_Action<"mbarrier_arrive", "Arrives", (ins Simt_PointerType:$barrier)>;
def Simt_MbarrierArrivePeerOp : Simt_Action<"mbarrier_arrive_peer", "Arrives in another block",
    (ins Simt_PointerType:$barrier, Index:$rank)>;
def Simt_MbarrierArriveLateOp : Simt_Action<"mbarrier_arrive_late", "Arrives once the thread's cp.async copies have landed",
    (ins Simt_PointerType:$barrier)>;
def Simt_MbarrierExpectOp : Simt_Action<"mbarrier_expect", "Arrives, and announces bytes to come",
    (ins Simt_PointerType:$barrier, Index:$bytes)>;
def Simt_MbarrierWaitOp : Simt_Action<"mbarrier_wait", "Waits for the end of a phase",
    (ins Simt_PointerType:$barrier, Index:$parity)>;
def Simt_TmaPrefetchOp : Simt_Action<"tma_prefetch", "Prefetches a tensor map", (ins AnyType:$map)>;
def Simt_TmaLoadOp : Simt_Action<"tma_load", "Starts a TMA copy of a box to shared memory",
    (ins Simt_PointerType:$to, AnyType:$map, Simt_PointerType:$barrier, Variadic<Index>:$at)>;
def Simt_TmaMulticastOp : Simt_Action<"tma_multicast", "Starts a TMA copy of a box to several blocks",
    (ins Simt_PointerType:$to, AnyType:$map, Simt_PointerType:$barrier, Index:$ranks,
         Variadic<Index>:$at)>;
def Simt_TmaIm2colOp : Simt_Action<"tma_im2col",
    "Starts an im2col TMA copy. `at` has the first pixel's coordinates, and then the window's offsets",
    (ins Simt_PointerType:$to, AnyType:$map, Simt_PointerType:$barrier, Variadic<Index>:$at)>;
def Simt_TmaIm2colMulticastOp : Simt_Action<"tma_im2col_multicast", "Starts an im2col TMA copy to several blocks",
    (ins Simt_PointerType:$to, AnyType:$map, Simt_PointerType:$barrier, Index:$ranks,
         Variadic<Index>:$at)>;
def Simt_TmaStoreOp : Simt_Action<"tma_store", "Starts a TMA copy of a box from shared memory",
    (ins Simt_PointerType:$from, AnyType:$map, Variadic<Index>:$at)>;
def Simt_TmaCommitOp : Simt_Signal<"tma_commit", "Closes a group of TMA stores">;
def Simt_TmaWaitOp : Simt_Signal<"tma_wait", "Waits until all but the latest groups of TMA stores have read their source",
    (ins I64Attr:$pending)>;
def Simt_AsyncFenceOp : Simt_Signal<"async_fence", "Makes writes to shared memory visible to TMA and wgmma">;

//===--- Tensor cores ---===//

def Simt_RegistersOp : Simt_Op<"registers", "New accumulators, all zero", (ins),
    (outs Res<Simt_RegistersType, "", [MemAlloc]>:$result), []>;
def Simt_GetOp : Simt_Op<"get", "Reads an accumulator",
    (ins Arg<Simt_RegistersType, "", [MemRead]>:$registers, I64Attr:$position), (outs AnyType:$result), []> {
  let hasVerifier = 1;
}
def Simt_SetOp : Simt_Action<"set", "Writes an accumulator",
    (ins AnyType:$value, Simt_RegistersType:$registers, I64Attr:$position)> {
  let hasVerifier = 1;
}
def Simt_LdmatrixOp : Simt_Op<"ldmatrix",
    "A warp reads 8 x 8 matrices of 16 bits, one for each word of the result. Lane 8j + i points to row i of matrix j",
    (ins Arg<Simt_PointerType, "", [MemRead]>:$pointer, UnitAttr:$transpose), (outs AnyVectorOfNonZeroRank:$result), []> {
  let hasVerifier = 1;
}
def Simt_MmaOp : Simt_Action<"mma", "One warp adds a * b to the accumulators from `position` on",
    (ins Simt_RegistersType:$registers, AnyVectorOfNonZeroRank:$a, AnyVectorOfNonZeroRank:$b,
         I64Attr:$position, StrAttr:$instruction)> {
  let hasVerifier = 1;
}
def Simt_DescriptorOp : Simt_Query<"descriptor", "Describes a matrix in shared memory to `simt.wgmma`",
    (ins Simt_PointerType:$start, I64:$fields), (outs I64)>;
def Simt_WgmmaOp : Simt_Action<"wgmma", "A warpgroup starts a * b, added to the accumulators if `keep`. `a` is a descriptor or a fragment",
    (ins Simt_RegistersType:$registers, AnyTypeOf<[I64, VectorOfLengthAndType<[8], [F16, BF16]>]>:$a, I64:$b, I1:$keep, I64Attr:$position,
         StrAttr:$instruction, I64Attr:$columns, UnitAttr:$transposeA, UnitAttr:$transposeB)> {
  let hasVerifier = 1;
}
def Simt_WgmmaFenceOp : Simt_Signal<"wgmma_fence", "Orders register accesses before the next wgmma">;
def Simt_WgmmaCommitOp : Simt_Signal<"wgmma_commit", "Closes a group of wgmma instructions">;
def Simt_WgmmaWaitOp : Simt_Signal<"wgmma_wait", "Waits for all but the latest groups of wgmma instructions",
    (ins I64Attr:$pending)>;
def Simt_PinOp : Simt_Action<"pin", "Keeps uses of the accumulators on their side of this point",
    (ins Simt_RegistersType:$registers)>;
def Simt_RegistersReleaseOp : Simt_Signal<"registers_release", "Lowers a warpgroup's registers",
    (ins I64Attr:$count)>;
def Simt_RegistersAcquireOp : Simt_Signal<"registers_acquire", "Raises a warpgroup's registers",
    (ins I64Attr:$count)>;

#endif
