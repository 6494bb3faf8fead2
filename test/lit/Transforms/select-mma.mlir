// RUN: kgen-opt %s --kgen-select-mma -o %t.mlir && FileCheck %s < %t.mlir

// Four instructions take interleaved rows of B, so each lane ends up with 8 neighbouring columns.
// CHECK-DAG: #tile.layout<address [32 columns by 1, 32 rows by 1], swizzle 4 of 8 every 64>
// CHECK-DAG: #tile.layout<register [2 columns by 1, 2 rows by 8, 2 rows by 16, 4 columns by 2], lane [4 columns by 8, 8 rows by 1]>
//      CHECK: %[[A:.*]] = tile.read {{.*}} {ldmatrix}
// CHECK-NEXT: %[[B:.*]] = tile.read {{.*}} {ldmatrix}
// CHECK-NEXT: tile.mma %[[A]], %[[B]] into {{.*}} using "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
// CHECK-NEXT: tile.read {{.*}} {column = 16 : i64, ldmatrix}

// Another instruction, named before the pass, changes the source.
// RUN: kgen-opt %s --kgen-lower --emit=source | FileCheck %s --check-prefix=F16 --implicit-check-not=m16n8k8
// RUN: sed 's/into %%c step %%s/& using "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"/' %s \
// RUN:   | kgen-opt --kgen-lower --emit=source | FileCheck %s --check-prefix=TF32 --implicit-check-not=m16n8k16
//  F16: asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
// TF32: asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32

// One that would change the result is refused.
// RUN: sed 's/into %%c step %%s/& using "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"/' %s \
// RUN:   | not kgen-opt --kgen-select-mma 2>&1 | FileCheck %s --check-prefix=LOSSY
// LOSSY: <stdin>:{{[0-9]+}}:{{.*}} suits neither its schedule's kind nor its operands' types

// After the pass, the tiles are laid out for one instruction, and the verifier holds them to it.
// RUN: sed 's/f32.f16.f16.f32/f32.bf16.bf16.f32/' %t.mlir | not kgen-opt 2>&1 | FileCheck %s --check-prefix=TYPES
// TYPES: <stdin>:{{[0-9]+}}:{{.*}} has other element types than its instruction
// RUN: sed 's/using "mma[^"]*"/using "mfma_f32_16x16x16f16"/' %t.mlir | not kgen-opt 2>&1 | FileCheck %s --check-prefix=CHIP
// CHIP: uses an instruction that sm_80 does not have
// RUN: sed 's/lane .4 columns by 8, 8 rows by 1./lane [8 rows by 1, 4 columns by 8]/' %t.mlir \
// RUN:   | not kgen-opt 2>&1 | FileCheck %s --check-prefix=LAYOUT
// LAYOUT: has other layouts than its instruction
// RUN: sed 's/using "mma[^"]*"//' %t.mlir | not kgen-opt --kgen-distribute 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: has no instruction; run kgen-select-mma first

!t = !kg.tensor<f16[256, 256] strides [256, 1] align 16>
!s = !tile.shared<32, 32, f16>
!c = !tile.registers<32, 32, f32>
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
          tile.mma %a, %b into %c step %s : !s, !s, !c
          tile.yield
        }
        tile.store %c as %sum : !c, f32
      }
    }
  }
  return
}
}
