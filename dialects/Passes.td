// kgen's passes, in the order in which lib/Transforms/Pipeline.cpp runs them.
#ifndef KGEN_PASSES
#define KGEN_PASSES

include "mlir/Pass/PassBase.td"

class Kgen_Pass<string name> : Pass<"kgen-" # name, "::mlir::ModuleOp"> {
  let dependentDialects = ["::kgen::kg::KgDialect"];
}

def Differentiate : Kgen_Pass<"differentiate"> {
  let summary = "Replaces the forward statements of a gradient op by those that write its gradients";
  let description = [{
    Requires the front end's IR with the marks of `kgen/Gradient/Gradient.h`, and leaves a function
    with none alone. Each statement is reversed by itself, and gradients pass between statements through
    temporaries that forwarding removes. A gradient is summed where its value is broadcast, and is
    rounded to 16 bits where it enters a GEMM with 16-bit operands. Saved results are loaded; any other
    forward value that is needed is computed again. A maximum that only shifts an exponent, and cancels in
    every result, gets no gradient.
  }];
}

def LowerScatters : Kgen_Pass<"lower-scatters"> {
  let summary = "Turns each store that `sums` into statements in which every element gathers its own terms";
  let description = [{
    No atomics are needed, and the order of each sum is fixed. There are three ways:

    - A subscript such as `2 * p + r - 1` or `p // 2` is inverted: an element sums over `r` the terms at
      `p = (row + 1 - r) / 2`. Terms that are a GEMM become one over a window.
    - Otherwise an element compares its own position with the subscripts of every term.
    - Where that would take long, the terms are merge-sorted by the element that they go to, and an
      element sums its range of them. Whole chunks of one element's terms are summed beforehand, so many
      equal subscripts are not left to one block.
  }];
}

def ForwardStores : Kgen_Pass<"forward-stores"> {
  let summary = "Joins statements into one graph of values, over axes named across the function";
  let description = [{
    Replaces each load of a stored element by the value that was stored, and drops the temporaries
    that nothing reads any more. Index variables that run along the same axis of some tensor become
    one axis, so that CSE can merge what different statements compute alike.

    A new nest starts wherever memory is needed: at a gather from a temporary, a load through other
    axes than the store's, or an access that depends on a partial write to an `inout` tensor. Whether
    a value is worth computing again is left to `kgen-fuse`.
  }];
}

def MarkWindows : Kgen_Pass<"mark-windows"> {
  let summary = "Marks loads that are never out of range, and reductions over small windows";
  let description = [{
    If the sizes of this call keep `x[n, p + r, c]` in range, it becomes `padded`. It then needs no NaN, so
    cp.async can copy it as a GEMM's operand. A reduction over a window of up to 16 elements becomes
    `kg.unrolled`: one thread does all of it, since its neighbours' loads find the same cache lines.
  }];
}

def FactorSums : Kgen_Pass<"factor-sums"> {
  let summary = "Takes factors out of the sums that they do not vary in";
  let description = [{
    `sum(k: s[m] * a[m, k] * b[k, n])` becomes a scaled GEMM. A factor moves only if the types show
    that the rest of the sum stays within f32, as they do for f16, or if it scales a GEMM's finished
    products. A bf16 operand keeps its scale's power of two. A sum whose operand, apart from such
    factors, is also summed over some of its axes is computed from that smaller sum. One over `j` and `k`
    of `h[m, j, k] * w[e[m, j], n, k]` becomes two sums, so that rows pick the inner one's operand. Bounded sums are
    left alone.
  }];
}

def MergeSums : Kgen_Pass<"merge-sums"> {
  let summary = "Spells a sum over groups of scaled sums of products as one sum, which is a GEMM's";
  let description = [{
    `sum(g: sum(c: a[m, g, c] * b[n, g, c]) * s[n, g])` becomes `sum(g, c: a[m, g, c] * b[n, g, c] * s[n, g])`,
    whose kernel scales each group's partial sums. So does `sum(g, c: a[m, g, c] * (q[n, g, c] * s[n, g]))`,
    if `q` holds small codes, and so does a product of two narrow operands that each have scales. A group must have a multiple of 32 terms. An axis of a GEMM's sum that is divided
    in a subscript, as in `w[n, k // 8]`, is first split into its digits.
  }];
}

def NarrowOperands : Kgen_Pass<"narrow-operands"> {
  let summary = "Gives both operands of a GEMM one type that the tensor cores take";
  let description = [{
    Casts them to f16 or bf16 if both are exact in it: `x[m, k] * w[n, k]` with a bf16 `x` and an i8 `w`
    becomes `x[m, k] * bf16(w[n, k])`. No value changes. Where the tensor cores' fp8 sums are short, fp8
    operands are cast too if the result is stored in 32 bits.
  }];
}

def FormChains : Kgen_Pass<"form-chains"> {
  let summary = "Decides which GEMMs never store their results, since only reductions read them";
  let description = [{
    In `o[i, e] = sum(j: f16(relu(sum(d: q[i, d] * k[j, d]))) * v[j, e])`, marks the inner sum as `kg.scores` and
    the outer one as `kg.chained`. A GEMM is marked only if every path from it ends in a reduction that a
    chain's kernel can do. Each kernel that needs such scores computes them again. A GEMM that is reduced, but
    cannot be marked, gets a `kg.reason`. Where that lets a chain form, a reduction over several axes is split in
    two, or a GEMM's summed axis is replaced by another of the same length.
  }];
}

def OnlineReductions : Kgen_Pass<"online-reductions"> {
  let summary = "Lets a chain's sums run in the same loop as the maximum that they wait for";
  let description = [{
    Rewrites `sum(j: exp(x - c) * v)`, where `c` needs a reduction over `j`, as
    `sum(j: weight(x, top) * v) * exp(top - c)` with `top = max(j: x)`. Other factors that need such a
    reduction leave the sum too, even from inside a cast: `sum(j: f16(p / total) * v)` becomes
    `sum(j: f16(p) * v) / total`. A constant scale of `x` becomes the weight's rate. A sum with a mask
    outside the exponential is rewritten only if the text takes the maximum of `x`, with that mask or none.
  }];
}

def RelaxMath : Kgen_Pass<"relax-math"> {
  let summary = "Allows fast functions where the result is rounded to 16 bits or fewer";
  let description = [{
    Marks `exp`, `sin`, `cos`, `tanh` and division as `afn` if every path from them ends in a narrow
    float and magnifies no error: `y = exp(x) * w` is marked, and `y = exp(x) - 1` is not. A division whose
    error something may magnify is marked `arcp`, which is exact for exact quotients. A sigmoid is
    marked if f16 rounds its subnormal results to 0 anyway.
    `(x * a) * b` becomes `x * (a * b)` if that product varies along fewer axes and cannot leave f32.
  }];
}

def FormFma : Kgen_Pass<"form-fma"> {
  let summary = "Decides where a multiply and an add fuse";
  let description = [{
    Makes `x * w + bias` a `math.fma`, and marks a product that is only summed as `contract`. A product
    stays rounded if anything else uses it, or if the addend's own rounding could have cancelled it, as
    in `a * b - c * d`. The vendors' compilers and the emulator fuse nothing else.
  }];
}

def Fuse : Kgen_Pass<"fuse"> {
  let summary = "Cuts each nest into kernels";
  let description = [{
    Requires forwarded stores. Produces `kg.group`s whose nests each fit one schedule family. A
    reduction that its consumer's family refuses, or that two kernels would both compute, goes through
    a new temporary, and so does the end of a chain of some hundreds of operations, which keeps planning
    linear. Other elementwise values are computed again wherever they are needed. Independent nests
    of one family share a group, and so a launch. A temporary that is read only below a bound is marked
    with `kg.needed`.

    First, a sum, max or min along one axis becomes a `kg.scan` if it has one bound, which varies along axes that
    the terms lack. For a sum the bound may also be a mask, `where(s <= t, x[s], 0)`.
  }];
  let options = [Option<"explain", "explain", "bool", "false", "Give the reason for each cut as a remark">];
}

def ElideCopies : Kgen_Pass<"elide-copies"> {
  let summary = "Removes the nests that only copy a tensor";
  let description = [{
    Requires groups. A copy of a temporary is stored by the kernel that makes the temporary, as when a
    GEMM's result is both returned and used. The readers of a copy of an input read the input, unless a
    result has the input's type and may therefore be the same memory.
  }];
}

def LayOutTemporaries : Kgen_Pass<"lay-out-temporaries"> {
  let summary = "Gives each temporary the layout that the kernels on its two sides want";
  let description = [{
    Requires groups. An operand of a GEMM gets rows that are padded to 16 bytes, and is made contiguous
    along K if a GEMM writes it or TMA could not transpose it. Any other temporary follows the
    tensors of the kernel that reads it, or else of the one that writes it. Axes that a view merges stay together.
  }];
}

def StackReductions : Kgen_Pass<"stack-reductions"> {
  let summary = "Joins a kernel that sums columns with the next, which reduces those sums further";
  let description = [{
    Requires groups. Where one kernel reduces each column of a slab (the adjacent columns that a block
    takes), and the next reduces short runs of
    those results and then sweeps the same data again, one kernel does both and finds the data in its
    registers. The gradient of a normalization over groups of channels has this shape. The
    pair is left alone if a slab is too large for a few blocks to hold, or if the module's config or
    tuned result fits only the two kernels.
  }];
}

def TileGathers : Kgen_Pass<"tile-gathers"> {
  let summary = "Lets TMA and cp.async load a GEMM's gathered operands, such as an expert's weights";
  let description = [{
    Requires groups. `sum(k: x[m, k] * w[e[m], n, k])` is no GEMM, since `w` changes with the row. Two scans
    cut the runs of equal `e` into pieces of up to 128 rows, and those become the batch of a GEMM, which a
    `kg.needed` stops at the last piece. If `e` has several axes, the rows are sorted by it first. An operand
    that is gathered for each batch entry or row becomes `padded`, and its sums are made NaN where it is out of range.
  }];
}

def ChunkTemporaries : Kgen_Pass<"chunk-temporaries"> {
  let summary = "Runs the kernels around a huge temporary on one chunk of an axis at a time";
  let description = [{
    Requires groups. A temporary of over 1 GiB shrinks to about 192 MiB if it has a static axis that each
    of its kernels either keeps or only sums over. Those kernels are repeated for each chunk, on views of
    their other tensors. A sum over the axis adds its chunks up in an f32 temporary. The pass acts only if
    that leaves a quarter of the memory or less. So the gradient of a linear layer with a cross entropy
    holds the logits of a few thousand classes at a time.
  }];
}

def ChooseSchedule : Kgen_Pass<"choose-schedule"> {
  let summary = "Gives each group a complete schedule";
  let description = [{
    Each field comes from the first of: the module's `kg.config`, the nest's clause, a tuned result in
    `kg.tuned`, the cost model. With `kg.candidates`, it also lists all that the model considered.
    A schedule that cannot run on the module's `kg.target` is refused with the limit that it breaks.
    One that splits a reduction between launches leaves `kg.partial` in its group, and adds a group
    with `kg.merge` that gets a schedule of its own.
  }];
}

def Tile : Kgen_Pass<"tile"> {
  let summary = "Applies schedules: orders, merges and tiles axes, and makes each group a kernel";
  let description = [{
    Adds `kg.tile` ops to each nest, moves each group into a function of its own, and leaves a
    `kg.launch` with the grid and the tensor maps of this call. The function holds no dynamic size, so
    its text can key the cache. Groups with nothing to store are dropped.
  }];
}

class Kgen_TilePass<string name> : Kgen_Pass<name> {
  let dependentDialects = ["::kgen::tile::TileDialect"];
}

def BuildTiles : Kgen_TilePass<"build-tiles"> {
  let summary = "Gives each GEMM the simplest tile program that computes it";
  let description = [{
    Requires tiled kernels. The program says what is moved and multiplied, and nothing yet of how. For
    `kg.gemm %x by [%w] as [%y]`, with tiles of 128 x 128 x 32:

    ```mlir
    %a = tile.buffer : !tile.shared<128, 32, f16>
    %b = tile.buffer : !tile.shared<128, 32, f16>
    tile.program all {
      %c = tile.accumulator : !tile.registers<128, 128, f32>
      tile.loop all {
      ^bb0(%s: index):
        tile.stage a %x into %a step %s
        tile.stage b %w into %b step %s
        tile.mma %a, %b into %c step %s
      }
      tile.store %c as %y
    }
    ```

    This example and those below leave out most types.
  }];
}

def SelectMma : Kgen_TilePass<"select-mma"> {
  let summary = "Picks each GEMM's matrix instruction, and lays its tiles out for that instruction";
  let description = [{
    The schedule names a kind of instruction; the operands' types and the target decide the row of the
    table, unless the `tile.mma` names one already. The buffers get the instruction's element types and
    a swizzle, and the accumulators are divided between the warps. wgmma reads the buffers. Any other
    instruction takes fragments, one slice of the K step at a time:

    ```mlir
    %a0 = tile.read %a step %s {ldmatrix}
    %b0 = tile.read %b step %s {ldmatrix}
    tile.mma %a0, %b0 into %c using "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
    %a1 = tile.read %a step %s {column = 16, ldmatrix}
    ...
    ```
  }];
}

def PipelineTiles : Kgen_TilePass<"pipeline-tiles"> {
  let summary = "Picks a loader for each operand, and overlaps the loads with the matrix instructions";
  let description = [{
    A plain load that is contiguous as its buffer is becomes cp.async, where the target has that. Any
    other operand is fetched into registers and put in its buffer a step later. With three stages:

    ```mlir
    tile.loop all (%a0, %b0) {
    ^bb0(%s: index, %p, %q):
      %a1 = tile.read %a step %s {column = 16, ldmatrix}
      tile.copy a %x into %a step %s {ahead = 2}
      simt.copy_commit
      tile.mma %p, %q into %c
      simt.copy_wait {pending = 1}
      simt.shared_barrier
      %a2 = tile.read %a step %s {ahead = 1, ldmatrix}
      tile.mma %a1, %b1 into %c
      tile.yield %a2, %b2
    }
    ```

    For wgmma, the program splits in two around a `tile.ring`. The producer's loop is `tile.acquire` and
    a `tile.tma` for each operand; the consumer's is `tile.await`, `tile.mma` and `tile.release`. Gathered rows
    get a `tile.copy` instead, and then every step of the producer ends in `tile.arrive`.
  }];
}

def AllocateShared : Kgen_TilePass<"allocate-shared"> {
  let summary = "Places a kernel's buffers and mbarriers in shared memory";
  let description = [{
    The operands' stages are interleaved. The epilogue's buffers and the ring's mbarriers follow them.

    ```mlir
    %a = tile.buffer {stages = 3, offset = 0, pitch = 16384}
    %b = tile.buffer {stages = 3, offset = 8192, pitch = 16384}
    ```
  }];
}

def Distribute : Kgen_Pass<"distribute"> {
  let summary = "Rewrites each kernel as the program of one thread";
  let description = [{
    Requires tiled kernels, and finished tile programs for GEMMs. Builds loops, masks and barriers in
    `simt` and `scf`, with one scalar access per element. A value is computed once for all the points that
    share it, unless holding it from one sweep to the next would take too many registers. The operator's
    own function, whose launches have been read by now, is dropped.

    A tile program is lowered op by op, by its layouts. A `tile.read {ldmatrix}` of a warp's 32 x 16 becomes

    ```mlir
    %0 = simt.ldmatrix %row0 : (!simt.ptr<f16>) -> vector<8xf16>
    %1 = simt.ldmatrix %row16 : (!simt.ptr<f16>) -> vector<8xf16>
    ```
  }];
  let dependentDialects = ["::kgen::kg::KgDialect", "::kgen::simt::SimtDialect", "::mlir::scf::SCFDialect"];
}

def Vectorize : Kgen_Pass<"vectorize"> {
  let summary = "Merges neighbouring scalar accesses into vectors of up to 16 bytes";
  let description = [{
    Accesses merge if they share a pointer, a mask and an index up to a constant, the first is
    provably aligned, and no barrier or conflicting access lies between them. Different pointers are
    taken not to overlap: distribution has put each load before the stores that could change it.
    A `simt.opaque` moves from the elements of a vector to the whole.
  }];
  let dependentDialects = ["::kgen::simt::SimtDialect"];
}

#endif
