// RUN: kgen-opt %s --kgen-pipeline-tiles | FileCheck %s

// Two steps are under way before the loop, and fragments are read one slice ahead.
// CHECK-COUNT-2: tile.buffer {stages = 3 : i64}
// CHECK-COUNT-2: simt.copy_commit
// CHECK-NEXT: simt.copy_wait {pending = 1 : i64}
// CHECK-NEXT: simt.shared_barrier
//      CHECK: ^bb0(%[[S:.*]]: index, %[[A0:.*]]: {{.*}}, %[[B0:.*]]: {{.*}}):
// CHECK-NEXT:   %[[A1:.*]] = tile.read {{.*}} step %[[S]] {column = 16
// CHECK-NEXT:   %[[B1:.*]] = tile.read
// CHECK-NEXT:   tile.copy a {{.*}} step %[[S]] {ahead = 2
// CHECK-NEXT:   tile.copy b
// CHECK-NEXT:   simt.copy_commit
// CHECK-NEXT:   tile.mma %[[A0]], %[[B0]]
// CHECK-NEXT:   simt.copy_wait {pending = 1 : i64}
// CHECK-NEXT:   simt.shared_barrier
// CHECK-NEXT:   %[[A2:.*]] = tile.read {{.*}} step %[[S]] {ahead = 1
// CHECK-NEXT:   %[[B2:.*]] = tile.read
// CHECK-NEXT:   tile.mma %[[A1]], %[[B1]]
// CHECK-NEXT:   tile.yield %[[A2]], %[[B2]]

// An operand that cp.async cannot load goes through registers.
// RUN: sed 's/align 16/align 2/' %s | kgen-opt --kgen-pipeline-tiles | FileCheck %s --check-prefix=FETCH --implicit-check-not=copy
//      FETCH: ^bb0
// FETCH-NEXT:   %[[NEXT:.*]] = tile.fetch a {{.*}} {ahead = 2
//      FETCH:   tile.mma
// FETCH-NEXT:   tile.put %[[NEXT]] {{.*}} {ahead = 2
//      FETCH:   simt.shared_barrier

// RUN: not kgen-opt %s --kgen-distribute 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: has no loader; run kgen-pipeline-tiles first

!t = !kg.tensor<f16[256, 256] strides [256, 1] align 16>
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
      %a = tile.buffer : !s
      %b = tile.buffer : !s
      tile.program all {
        %c = tile.accumulator : !c
        tile.loop all : () -> () {
        ^bb0(%s: index):
          tile.stage a %left into %a step %s : f32, !s
          tile.stage b %right into %b step %s : f32, !s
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
