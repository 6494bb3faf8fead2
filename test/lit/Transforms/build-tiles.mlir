// RUN: kgen-opt %s --kgen-build-tiles --kgen-build-tiles | FileCheck %s

//      CHECK: kg.gemm %[[LEFT:.*]] by[%[[RIGHT:.*]]] as[%[[SUM:.*]]] :
//      CHECK: %[[A:.*]] = tile.buffer : !shared
// CHECK-NEXT: %[[B:.*]] = tile.buffer : !shared
// CHECK-NEXT: tile.program all
// CHECK-NEXT:   %[[C:.*]] = tile.accumulator
// CHECK-NEXT:   tile.loop all
// CHECK-NEXT:   ^bb0(%[[S:.*]]: index):
// CHECK-NEXT:     tile.stage a %[[LEFT]] into %[[A]] step %[[S]]
// CHECK-NEXT:     tile.stage b %[[RIGHT]] into %[[B]] step %[[S]]
// CHECK-NEXT:     tile.mma %[[A]], %[[B]] into %[[C]] step %[[S]] :
//      CHECK:   tile.store %[[C]] as %[[SUM]]
//  CHECK-NOT: tile.program

// RUN: not kgen-opt %s --kgen-distribute 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: has no tile.program; run kgen-build-tiles first

!t = !kg.tensor<f16[256, 256] strides [256, 1] align 16>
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
    }
  }
  return
}
}
