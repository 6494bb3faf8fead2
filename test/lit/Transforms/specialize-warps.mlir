// RUN: kgen-opt %s --kgen-pipeline-tiles -o %t.mlir && FileCheck %s < %t.mlir

//      CHECK: %[[RING:.*]] = tile.ring {stages = 3 : i64}
//      CHECK: %[[STAGING:.*]] = tile.buffer {per_warp, stages = 8 : i64}
// CHECK-NEXT: tile.program producer
//      CHECK:     tile.acquire %[[RING]]
// CHECK-NEXT:     tile.tma a
// CHECK-NEXT:     tile.tma b
//      CHECK: tile.program consumer
//      CHECK:     tile.await %[[RING]]
// CHECK-NEXT:     simt.wgmma_fence
// CHECK-NEXT:     tile.mma
// CHECK-NEXT:     simt.wgmma_commit
// CHECK-NEXT:     simt.wgmma_wait {pending = 1 : i64}
// CHECK-NEXT:     tile.release %[[RING]] step {{.*}} {late}
//      CHECK:   tile.store {{.*}} through %[[STAGING]]

// RUN: kgen-opt %t.mlir --kgen-allocate-shared | FileCheck %s --check-prefix=PLACED
// PLACED: tile.ring {offset = 65536 : i64
// PLACED: tile.buffer {offset = 49152 : i64, per_warp, pitch = 2048 : i64

// RUN: kgen-opt %t.mlir --kgen-allocate-shared --kgen-distribute | FileCheck %s --check-prefix=THREAD
//         THREAD: simt.mbarrier_wait
// THREAD-COUNT-4: simt.wgmma %
//         THREAD: simt.tma_store
//         THREAD: simt.mbarrier_expect
// THREAD-COUNT-2: simt.tma_load

// RUN: sed 's/k 64 of 256, m 64/k 32 of 256, m 64/' %t.mlir | not kgen-opt 2>&1 | FileCheck %s --check-prefix=BOX
// BOX: has a tensor map whose boxes do not make up its buffer's layout
// RUN: sed 's/tile.ring {stages = 3/tile.ring {stages = 4/' %t.mlir | not kgen-opt 2>&1 | FileCheck %s --check-prefix=STAGES
// STAGES: needs as many stages as the ring
// RUN: sed 's/tile.await/tile.acquire/' %t.mlir | not kgen-opt 2>&1 | FileCheck %s --check-prefix=ROLE
// ROLE: 'tile.acquire' op cannot be in a program with the role consumer

!t = !kg.tensor<f16[256, 256] strides [256, 1] align 16>
!mx = !kg.tensor_map<k 64 of 256, m 64 of 256>
!mw = !kg.tensor_map<k 64 of 256, n 64 of 256>
!my = !kg.tensor_map<n 64 of 256, m 16 of 256>
!s = !tile.shared<64, 64, f16, #tile.layout<address [64 columns by 1, 64 rows by 1], swizzle 8 of 8 every 64>>
!c = !tile.registers<64, 64, f32, #tile.layout<register [2 columns by 1, 2 rows by 8, 8 columns by 8], lane [4 columns by 2, 8 rows by 1], warp [4 rows by 16]>>
module attributes {kg.target = "sm_90"} {
func.func @kernel(%x: !t, %w: !t, %y: !t, %mx: !mx, %mw: !mw, %my: !my) attributes {kg.threads = 256} {
  kg.group schedule<BM64_BN64_BK64_GM8_SK1_nW4_nS3_CL1_PP0_wgmma> {
    kg.nest {
      %m = kg.axis "m" <256>
      %n = kg.axis "n" <256>
      %k = kg.axis "k" <256>
      %left = kg.load %x[%m, %k] through %mx : !mx : !t
      %right = kg.load %w[%n, %k] through %mw : !mw : !t
      %term = arith.mulf %left, %right : f32
      %sum = kg.reduce sum %term over[%k] : f32
      kg.store %sum, %y[%m, %n] through %my : !my : f32, !t
      kg.gemm %left by[%right] as[%sum] : f32, [f32] -> f32
      kg.tile batch[]
      kg.tile m[%m] {vector = 64}
      kg.tile n[%n] {vector = 64}
      kg.tile k[%k] {blocks = 1, vector = 64}
      %a = tile.buffer : !s
      %b = tile.buffer : !s
      tile.program all {
        %c = tile.accumulator : !c
        tile.loop all : () -> () {
        ^bb0(%s: index):
          tile.stage a %left into %a step %s : f32, !s
          tile.stage b %right into %b step %s : f32, !s
          tile.mma %a, %b into %c step %s using "wgmma.mma_async.sync.aligned.m64nNk16.f32.f16.f16" : !s, !s, !c
          tile.yield
        }
        tile.store %c as %sum : !c, f32
      }
    }
  }
  return
}
}
