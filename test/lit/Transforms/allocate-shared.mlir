// RUN: kgen-opt %s --kgen-allocate-shared | FileCheck %s
// CHECK: tile.buffer {offset = 0 : i64, pitch = 4096 : i64, stages = 2 : i64}
// CHECK: tile.buffer {offset = 2048 : i64, pitch = 4096 : i64, stages = 2 : i64}

// RUN: sed 's/{stages = 2}/{stages = 50}/' %s | not kgen-opt --kgen-allocate-shared 2>&1 | FileCheck %s --check-prefix=FULL
// FULL: needs 204800 bytes of shared memory; sm_80 has 166912

// RUN: not kgen-opt %s --kgen-distribute 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: has no offset; run kgen-allocate-shared first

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
      %a = tile.buffer {stages = 2} : !s
      %b = tile.buffer {stages = 2} : !s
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
