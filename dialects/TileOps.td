// The ops that say what a block of threads does with the tiles of a GEMM.
#ifndef KGEN_TILE_OPS
#define KGEN_TILE_OPS

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::kgen::tile";
  let summary = "What a block of threads does with the tiles of a GEMM";
  let description = [{
    A `tile.program` stands at the end of a `kg.nest`, and says how to compute one output tile. Its ops
    take the nest's scalars as operands: whatever a scalar is made of, a load or a dequantization, is
    evaluated at each position of the tile. An operand's tile has M or N along its rows and K along its
    columns. Barriers, commits and waits are the `simt` dialect's.

    A *step* is BK terms of the sum. An op works on step `step + ahead`, where a missing `step` is 0. A
    buffer holds that step in stage `(step + ahead) % stages`. Steps past the end of the sum read as 0.
    An op that is `late` works on the step before, or with no `step` on the last.

    In a chain of GEMMs, a step is BK keys. Its operands lie along other pairs of dimensions too, which their
    side names, rows first: attention with N along the values has `md` for Q, `kd` for K and `b` for V.
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let dependentDialects = ["::kgen::kg::KgDialect", "::kgen::simt::SimtDialect"];
}

def Tile_LayoutAttr : AttrDef<Tile_Dialect, "Layout"> {
  let mnemonic = "layout";
  let summary = "Where a tile's elements are: `#tile.layout<register [2 columns by 1], lane [32 rows by 1]>`";
  let description = [{ `include/kgen/Target/TileLayout.h` explains the digits and the swizzle. }];
  let parameters = (ins AttrParameter<"::kgen::TileLayout", "", "const ::kgen::TileLayout &">:$value);
  let hasCustomAssemblyFormat = 1;
}

class Tile_Type<string name, string word, string text> : TypeDef<Tile_Dialect, name> {
  let mnemonic = word;
  let summary = text;
  let parameters = (ins "int64_t":$rows, "int64_t":$columns, "::mlir::Type":$elementType,
                        OptionalParameter<"LayoutAttr">:$layout);
  let assemblyFormat = "`<` $rows `,` $columns `,` $elementType (`,` qualified($layout)^)? `>`";
  let genVerifyDecl = 1;
}
def Tile_SharedType : Tile_Type<"Shared", "shared", "A tile in shared memory, once for each stage">;
def Tile_RegistersType : Tile_Type<"Registers", "registers", "A tile spread over the threads' registers">;
def Tile_RingType : TypeDef<Tile_Dialect, "Ring"> {
  let mnemonic = "ring";
  let summary = "The mbarriers between a producer and its consumers";
}

class Tile_Enum<string name, string text, list<I32EnumAttrCase> cases> : I32EnumAttr<name, text, cases> {
  let cppNamespace = "::kgen::tile";
}
def Tile_Role : Tile_Enum<"Role", "who runs a program", [I32EnumAttrCase<"All", 0, "all">,
    I32EnumAttrCase<"Producer", 1, "producer">, I32EnumAttrCase<"Consumer", 2, "consumer">]>;
def Tile_Side : Tile_Enum<"Side", "which operand", [I32EnumAttrCase<"A", 0, "a">, I32EnumAttrCase<"B", 1, "b">,
    I32EnumAttrCase<"MN", 2, "mn">, I32EnumAttrCase<"MD", 3, "md">, I32EnumAttrCase<"KN", 4, "kn">,
    I32EnumAttrCase<"KD", 5, "kd">, I32EnumAttrCase<"DK", 6, "dk">]>;
def Tile_Steps : Tile_Enum<"Steps", "which steps a loop runs", [I32EnumAttrCase<"All", 0, "all">,
    I32EnumAttrCase<"Head", 1, "head">, I32EnumAttrCase<"Tail", 2, "tail">,
    I32EnumAttrCase<"First", 3, "first">, I32EnumAttrCase<"Rest", 4, "rest">]>;

class Tile_Op<string mnemonic, string text, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits> {
  let summary = text;
}
defvar Tile_Count = ConfinedAttr<DefaultValuedAttr<I64Attr, "0">, [IntNonNegative, IntMaxValue<1048576>]>;
defvar Tile_Positive = ConfinedAttr<DefaultValuedAttr<I64Attr, "1">, [IntPositive, IntMaxValue<1048576>]>;
defvar Tile_Step = (ins Optional<Index>:$step, Tile_Count:$ahead);
defvar Tile_Operand = (ins AnyTypeOf<[F32, I32]>:$value, Tile_Side:$side);

//===--- Structure ---===//

def Tile_ProgramOp : Tile_Op<"program", "Runs for each of the block's output tiles",
    [NoTerminator, SingleBlock, HasParent<"::kgen::kg::NestOp">]> {
  let description = [{
    With the role `all`, a block has one tile. A `producer` and a `consumer` make a persistent kernel
    with warp specialization: one thread runs the first, and the warpgroups the second. A producer that has
    a `tile.arrive` runs on a whole warpgroup, whose first thread starts the TMA loads.
  }];
  let arguments = (ins Tile_Role:$role);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$role attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
}

def Tile_LoopOp : Tile_Op<"loop", "Runs over the steps of the sum", [SingleBlock, HasParent<"ProgramOp">]> {
  let description = [{
    The body takes the step, and then the tiles that the step before yielded. `tail` is the last
    `peeled` steps, and `head` the others. There is always a `first` step, and `rest` is all others.
  }];
  let arguments = (ins Tile_Steps:$steps, Tile_Count:$peeled, Variadic<Tile_RegistersType>:$first);
  let results = (outs Variadic<Tile_RegistersType>:$last);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$steps (`(` $first^ `)`)? attr-dict-with-keyword `:` functional-type($first, $last) $region";
  let hasRegionVerifier = 1;
}

def Tile_YieldOp : Tile_Op<"yield", "Passes tiles on to the next step", [Terminator, HasParent<"LoopOp">]> {
  let arguments = (ins Variadic<Tile_RegistersType>:$next);
  let assemblyFormat = "attr-dict ($next^ `:` type($next))?";
}

def Tile_BufferOp : Tile_Op<"buffer", "Shared memory", [HasParent<"::kgen::kg::NestOp">]> {
  let description = [{
    Stage s starts at byte `offset + s * pitch`, once `kgen-allocate-shared` has set those. Buffers that
    are `per_warp` feed the epilogue's TMA stores. They share their memory, and each warp has two of the stages.
  }];
  let arguments = (ins Tile_Positive:$stages, UnitAttr:$per_warp, OptionalAttr<I64Attr>:$offset, Tile_Count:$pitch);
  let results = (outs Tile_SharedType:$result);
  let builders = [OpBuilder<(ins "SharedType":$type, CArg<"int64_t", "1">:$stages, CArg<"bool", "false">:$perWarp),
                            [{ build($_builder, $_state, type, stages, perWarp, ::mlir::IntegerAttr(), 0); }]>];
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
  let hasVerifier = 1;
  let extraClassDeclaration = [{ int64_t getEnd(); }];
}

def Tile_AccumulatorOp : Tile_Op<"accumulator", "New accumulators, all 0", [ParentOneOf<["ProgramOp", "LoopOp"]>]> {
  let results = (outs Tile_RegistersType:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
}

//===--- From global to shared memory ---===//

class Tile_Transfer<string mnemonic, string text, dag extra> : Tile_Op<mnemonic, text> {
  let arguments = !con(Tile_Operand, (ins Tile_SharedType:$buffer, Tile_Count:$row), Tile_Step, extra);
  let assemblyFormat = [{
    $side $value `into` $buffer (`step` $step^)? attr-dict `:` type($value) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Tile_StageOp : Tile_Transfer<"stage", "Brings an operand's tile to a buffer, from `row` on", (ins)> {
  let description = [{ `kgen-pipeline-tiles` picks a loader, and makes this one of the ops below. }];
}
def Tile_CopyOp : Tile_Transfer<"copy", "Starts one of `pieces` parts of that with cp.async",
    (ins Tile_LayoutAttr:$layout, Tile_Count:$piece, Tile_Positive:$pieces)>;
def Tile_TmaOp : Tile_Transfer<"tma", "Starts it with TMA, through the tensor map of its load",
    (ins Tile_RingType:$ring)> {
  let assemblyFormat = [{
    $side $value `into` $buffer `on` $ring (`step` $step^)? attr-dict `:` type($value) `,` qualified(type($buffer))
  }];
}

def Tile_FetchOp : Tile_Op<"fetch", "Evaluates an operand's tile in registers"> {
  let description = [{ A step that is `whole` does not reach the end of the sum, and needs no mask. }];
  let arguments = !con(Tile_Operand, Tile_Step, (ins UnitAttr:$whole));
  let results = (outs Tile_RegistersType:$result);
  let assemblyFormat = "$side $value (`step` $step^)? attr-dict `:` type($value) `->` qualified(type($result))";
  let hasVerifier = 1;
}

def Tile_PutOp : Tile_Op<"put", "Writes a fetched tile to a buffer, from `row` on"> {
  let arguments = !con((ins Tile_RegistersType:$tile, Tile_SharedType:$buffer, Tile_Count:$row), Tile_Step);
  let assemblyFormat = [{
    $tile `into` $buffer (`step` $step^)? attr-dict `:` qualified(type($tile)) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

//===--- Multiplying and storing ---===//

def Tile_ReadOp : Tile_Op<"read", "Reads fragments: all rows of a buffer, from `column` on"> {
  let description = [{ With `ldmatrix`, that instruction does it, transposing if the rows are contiguous. }];
  let arguments = !con((ins Tile_SharedType:$buffer, Tile_Count:$column), Tile_Step, (ins UnitAttr:$ldmatrix));
  let results = (outs Tile_RegistersType:$result);
  let assemblyFormat = "$buffer (`step` $step^)? attr-dict `:` qualified(type($buffer)) `->` qualified(type($result))";
  let hasVerifier = 1;
}

def Tile_DecodeOp : Tile_Op<"decode", "Computes fragments of a packed operand, from `column` on"> {
  let description = [{
    The buffer holds the tile of the integers that `value` unpacks. Its scales and zero points come from
    global memory, a step ahead. Codes that are not consecutive integers are looked up in `table`, which the
    kernel fills when it starts.
  }];
  let arguments = (ins F32:$value, Tile_SharedType:$buffer, Index:$step, Optional<Tile_SharedType>:$table,
                       Tile_Count:$column);
  let results = (outs Tile_RegistersType:$result);
  let assemblyFormat = [{
    $value `from` $buffer `step` $step (`with` $table^ `:` qualified(type($table)))? attr-dict `:`
    qualified(type($buffer)) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Tile_MmaOp : Tile_Op<"mma", "Adds the product of two tiles to accumulators"> {
  let description = [{
    `instruction` is a row of the table of matrix instructions, whose types and layouts the tiles must
    have. wgmma takes buffers, or for A also registers, and only starts the work. With `restart` it overwrites the
    accumulators. Any other instruction takes fragments. With `promote`, each of those starts from zero,
    and its result is added to the accumulators as by `tile.promote`. `column` says where in the step
    its terms start, if it does not take them all. If the accumulators have fewer rows than A's buffer,
    each warpgroup multiplies 64 rows, which start at `row` of its share.
  }];
  let arguments = (ins AnyTypeOf<[Tile_SharedType, Tile_RegistersType]>:$a,
                       AnyTypeOf<[Tile_SharedType, Tile_RegistersType]>:$b, Tile_RegistersType:$accumulator,
                       Optional<Index>:$step, OptionalAttr<StrAttr>:$instruction, UnitAttr:$restart,
                       UnitAttr:$promote, UnitAttr:$late, Tile_Count:$column, Tile_Count:$row);
  let assemblyFormat = [{
    $a `,` $b `into` $accumulator (`step` $step^)? (`using` $instruction^)? attr-dict `:` type($a) `,` type($b) `,`
    qualified(type($accumulator))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    bool isSelected() { return getInstruction() && getAccumulator().getType().getLayout(); }
    /// For a selected instruction on fragments.
    InstructionGrid getGrid();
  }];
}

def Tile_PinOp : Tile_Op<"pin", "Keeps uses of accumulators after the wait for wgmma"> {
  let arguments = (ins Tile_RegistersType:$accumulator);
  let assemblyFormat = "$accumulator attr-dict `:` qualified(type($accumulator))";
}

def Tile_PromoteOp : Tile_Op<"promote", "Adds the tensor cores' partial sums to f32 totals"> {
  let description = [{
    Their fp8 sums are short. If the nest's sums scale groups of terms, this first applies the scales
    of the term at `column` of the step. `row` is that of the `tile.mma` that made the partial sums.
  }];
  let arguments = (ins Tile_RegistersType:$partial, Tile_RegistersType:$total, Optional<Index>:$step,
                       Tile_Count:$column, Tile_Count:$row);
  let assemblyFormat = [{
    $partial `into` $total (`step` $step^)? attr-dict `:` qualified(type($partial)) `,` qualified(type($total))
  }];
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store", "The epilogue: carries out the nest's stores", [AttrSizedOperandSegments, HasParent<"ProgramOp">]> {
  let description = [{
    Each of `sums` is an equal part of the accumulator's columns. A store that has a tensor map goes
    through one of `buffers`, which are in the order of the maps. With `prefetch`, the first loads start
    before the main loop if the registers allow. In a chain, it carries out the stores that have its sum's axes.
    If the nest reduces the GEMM's rows, each warp reduces its columns and saves one partial.
  }];
  let arguments = (ins Tile_RegistersType:$accumulator, Variadic<AnyTypeOf<[F32, I32]>>:$sums,
                       Variadic<Tile_SharedType>:$buffers, UnitAttr:$prefetch);
  let assemblyFormat = [{
    $accumulator `as` $sums (`through` $buffers^ `:` type($buffers))? attr-dict `:`
    qualified(type($accumulator)) `,` type($sums)
  }];
  let hasVerifier = 1;
}

//===--- Chains of GEMMs ---===//

def Tile_KeysOp : Tile_Op<"keys", "Which keys each row of a chain sees",
    [AttrSizedOperandSegments, HasParent<"::kgen::kg::NestOp">]> {
  let description = [{
    No key outside `[from, below)` adds to the row's reductions, so a block takes only the steps that one of
    its rows sees. All keys in `[whole_from, whole_below)` are within the reductions' bounds and meet the
    conditions: those in `holds` are true there, and those in `fails` false. A step in which that is so for
    every row is not masked. Steps run from the last key to the first.
  }];
  let arguments = (ins I64:$from, I64:$below, I64:$whole_from, I64:$whole_below, Variadic<I1>:$holds,
                       Variadic<I1>:$fails);
  let assemblyFormat = [{
    `from` $from `below` $below `whole` `from` $whole_from `below` $whole_below `holds` `[` $holds `]`
    `fails` `[` $fails `]` attr-dict
  }];
}

def Tile_MapOp : Tile_Op<"map", "Turns a step's scores into the operands of the next GEMMs", [AttrSizedOperandSegments]> {
  let description = [{
    Each accumulator holds one of `scores`, and is overwritten with one of `weights`, not yet rounded. The op
    also adds the step to the chain's reductions of rows, which each lane keeps for itself, and moves the
    running maximum. It has a second version with no masks, for the steps that need none, unless it is `masked`.
  }];
  let arguments = (ins Variadic<Tile_RegistersType>:$accumulators, Variadic<F32>:$scores, Variadic<F32>:$weights,
                       Index:$step, UnitAttr:$masked);
  let assemblyFormat = "$accumulators `as` `[` $scores `]` `to` `[` $weights `]` `step` $step attr-dict `:` type($accumulators)";
}

def Tile_RescaleOp : Tile_Op<"rescale", "Repairs accumulators after `tile.map` has moved the running maximum"> {
  let arguments = (ins Tile_RegistersType:$accumulator);
  let assemblyFormat = "$accumulator attr-dict `:` qualified(type($accumulator))";
}

def Tile_ConvertOp : Tile_Op<"convert", "Rounds accumulators, from `column` on, to an operand's fragments"> {
  let description = [{ No element moves to another lane. }];
  let arguments = (ins Tile_RegistersType:$accumulator, Tile_Count:$column);
  let results = (outs Tile_RegistersType:$result);
  let assemblyFormat = "$accumulator attr-dict `:` qualified(type($accumulator)) `->` qualified(type($result))";
  let hasVerifier = 1;
}

def Tile_ClearOp : Tile_Op<"clear", "Zeroes the terms of a buffer that are outside the sum's range for all rows"> {
  let description = [{ TMA loads past a bound, and a weight of 0 would not hide a NaN there. }];
  let arguments = (ins Tile_SharedType:$buffer, Optional<Index>:$step, UnitAttr:$late);
  let assemblyFormat = "$buffer (`step` $step^)? attr-dict `:` qualified(type($buffer))";
}

def Tile_FinishOp : Tile_Op<"finish", "Combines the lanes' reductions of rows, and carries out the stores of rows",
    [HasParent<"ProgramOp">]> {
  let assemblyFormat = "attr-dict";
}

//===--- Producer and consumers ---===//

def Tile_RingOp : Tile_Op<"ring", "The mbarriers of a persistent kernel", [HasParent<"::kgen::kg::GroupOp">]> {
  let description = [{
    Each stage has a `full` barrier, which counts its bytes in, and an `empty` one, which counts the
    consumers out. Both sides number the steps on through all their tiles and nests. `groups`
    warpgroups either share each tile, or with `ping_pong` take whole tiles in turn, so that one runs
    its epilogue while the other multiplies. With `turns` they share each tile, but issue each step's wgmma
    in turn. A ring that is `per_tile` moves on once for each tile.
  }];
  let arguments = (ins Tile_Positive:$stages, Tile_Positive:$groups, UnitAttr:$ping_pong, OptionalAttr<I64Attr>:$offset,
                       UnitAttr:$turns, UnitAttr:$per_tile);
  let results = (outs Tile_RingType:$result);
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{ int64_t getEnd(); }];
}

class Tile_Signal<string mnemonic, string text, dag extra = (ins)> : Tile_Op<mnemonic, text> {
  let arguments = !con((ins Tile_RingType:$ring, Optional<Index>:$step), extra);
  let assemblyFormat = "$ring (`step` $step^)? attr-dict";
}
def Tile_AcquireOp : Tile_Signal<"acquire", "Waits until the step's stage is empty, and announces the bytes of the loads that follow">;
def Tile_ArriveOp : Tile_Signal<"arrive", "Holds the step's stage back until each thread's `tile.copy` loads have landed">;
def Tile_AwaitOp : Tile_Signal<"await", "Waits until the step's stage is full", (ins UnitAttr:$late)>;
def Tile_ReleaseOp : Tile_Signal<"release", "Hands back the stage of the step, of the one before if `late`, or with no step of the last",
    (ins UnitAttr:$late)>;
def Tile_AwaitTurnOp : Tile_Signal<"await_turn", "Waits until the warpgroup before has issued its tile's last wgmma, or that of the step">;
def Tile_PassTurnOp : Tile_Signal<"pass_turn", "Says that this one has">;

#endif
