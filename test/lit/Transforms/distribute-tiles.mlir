// A tile program that no pass would write, with no overlap of loads and products, is lowered as it stands.
// RUN: kgen-opt %s | kgen-opt --kgen-distribute | FileCheck %s
//         CHECK: simt.shared = 8192
//         CHECK: simt.registers : () -> !simt.registers<32, f32>
//         CHECK: scf.for
// CHECK-COUNT-8:   simt.copy_async
//         CHECK:   simt.shared_barrier
// CHECK-COUNT-4:   simt.ldmatrix
// CHECK-COUNT-8:   simt.mma
// CHECK-COUNT-4:   simt.ldmatrix
// CHECK-COUNT-8:   simt.mma
// CHECK-COUNT-32: simt.store

// Each of these edits breaks an invariant.
// DEFINE: %{refuse} = not kgen-opt --kgen-distribute 2>>%t
// RUN: rm -f %t
// RUN: sed 's/offset = 2048/offset = 1024/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} overlaps another buffer
// RUN: sed 's/offset = 2048/offset = 2056/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} needs an offset and a pitch that are multiples of 16
// RUN: sed 's/offset = 2048/offset = 204800/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} of shared memory; sm_80 has 166912
// RUN: sed 's/copy a %%left/copy a %%right/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} moves another value than the kg.gemm has in this place
// RUN: sed 's/8 columns by 1, 4 rows by 8., thread .4 columns by 8, 8 rows/8 columns by 1], thread [4 columns by 8, 32 rows/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} has a layout for other threads than the kernel's 32
// RUN: sed 's/32 columns by 1, 32 rows by 1/32 columns by 1, 16 rows by 1/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} the layout does not reach each of 32 x 32 positions once
// RUN: sed 's/swizzle 4 of 8/swizzle 3 of 8/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} a swizzle needs powers of two
// RUN: sed 's/swizzle 4 of 8/swizzle 4 of 2/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} whose swizzle breaks up runs of 16 bytes
// RUN: sed 's/column = 16/column = 24/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} must read aligned columns
// RUN: sed 's/as %%sum : !c/as %%term : !c/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} with a tile of the nest's extents for each kg.reduce
// RUN: sed 's/simt.shared_barrier/%%z = simt.thread_id/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} cannot be in a tile.program
// RUN: sed 's/align 16/align 2/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} needs a load that is contiguous and aligned in runs of 16 bytes
// RUN: sed 's/kg.threads = 32/kg.threads = 64/' %s | %{refuse}
// BAD: <stdin>:{{[0-9]+}}:{{.*}} its kernel has 64 threads
// RUN: FileCheck %s --check-prefix=BAD < %t

!t = !kg.tensor<f16[256, 256] strides [256, 1] align 16>
#runs = #tile.layout<register [8 columns by 1, 4 rows by 8], thread [4 columns by 8, 8 rows by 1]>
!s = !tile.shared<32, 32, f16, #tile.layout<address [32 columns by 1, 32 rows by 1], swizzle 4 of 8 every 64>>
!fa = !tile.registers<32, 16, f16, #tile.layout<register [2 columns by 1, 2 rows by 8, 2 columns by 8, 2 rows by 16], lane [4 columns by 2, 8 rows by 1]>>
!fb = !tile.registers<32, 16, f16, #tile.layout<register [2 columns by 1, 2 columns by 8, 4 rows by 8], lane [4 columns by 2, 8 rows by 1]>>
!c = !tile.registers<32, 32, f32, #tile.layout<register [2 columns by 1, 2 rows by 8, 2 rows by 16, 4 columns by 8], lane [4 columns by 2, 8 rows by 1]>>
module attributes {kg.target = "sm_80"} {
func.func @kernel(%x: !t, %w: !t, %y: !t) attributes {kg.threads = 32} {
  kg.group schedule<BM32_BN32_BK32_GM8_SK1_nW1_nS3_kP1_mma> {
    kg.nest {
      %m = kg.axis "m" <256>
      %n = kg.axis "n" <256>
      %k = kg.axis "k" <256>
      %left = kg.load %x[%m, %k] : !t
      %right = kg.load %w[%n, %k] : !t
      %term = arith.mulf %left, %right : f32
      %sum = kg.reduce sum %term over[%k] : f32
      kg.store %sum, %y[%m, %n] : f32, !t
      kg.gemm %left by[%right] as[%sum] : f32, [f32] -> f32
      kg.tile batch[]
      kg.tile m[%m] {vector = 32}
      kg.tile n[%n] {vector = 32}
      kg.tile k[%k] {blocks = 1, vector = 32}
      %a = tile.buffer {stages = 2, offset = 0, pitch = 4096} : !s
      %b = tile.buffer {stages = 2, offset = 2048, pitch = 4096} : !s
      tile.program all {
        %c = tile.accumulator : !c
        tile.loop all : () -> () {
        ^bb0(%s: index):
          tile.copy a %left into %a step %s {layout = #runs} : f32, !s
          tile.copy b %right into %b step %s {layout = #runs} : f32, !s
          simt.copy_commit
          simt.copy_wait {pending = 0}
          simt.shared_barrier
          %a0 = tile.read %a step %s {column = 0, ldmatrix} : !s -> !fa
          %b0 = tile.read %b step %s {column = 0, ldmatrix} : !s -> !fb
          tile.mma %a0, %b0 into %c using "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" : !fa, !fb, !c
          %a1 = tile.read %a step %s {column = 16, ldmatrix} : !s -> !fa
          %b1 = tile.read %b step %s {column = 16, ldmatrix} : !s -> !fb
          tile.mma %a1, %b1 into %c using "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" : !fa, !fb, !c
          tile.yield
        }
        tile.store %c as %sum : !c, f32
      }
    }
  }
  return
}
}
