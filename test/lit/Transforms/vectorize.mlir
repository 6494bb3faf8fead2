// RUN: kgen-opt %s --kgen-vectorize | FileCheck %s
!p = !simt.ptr<f32>

// CHECK-LABEL: func @neighbours
// CHECK: simt.load {{.*}} -> vector<2xf32>
// CHECK-NOT: simt.load
// CHECK: simt.store {{.*}} : vector<2xf32>
// CHECK-NEXT: return
func.func @neighbours(%p: !p {simt.align = 16}, %i: index {simt.multiple = 4}, %a: i1, %b: i1, %x: f32)
    attributes {kg.threads = 32, simt.shared = 0} {
  %c1 = arith.constant 1 : index
  %j = arith.addi %i, %c1 : index
  %u = simt.load %p[%j] if %a : !p -> f32
  %v = simt.load %p[%i] if %a : !p -> f32
  simt.store %u, %p[%i] if %a : f32, !p
  simt.store %v, %p[%j] if %a : f32, !p
  return
}

// CHECK-LABEL: func @unaligned_pointer
// CHECK-NOT: vector
func.func @unaligned_pointer(%p: !p {simt.align = 4}, %i: index {simt.multiple = 4}, %a: i1, %b: i1, %x: f32)
    attributes {kg.threads = 32, simt.shared = 0} {
  %c1 = arith.constant 1 : index
  %j = arith.addi %i, %c1 : index
  simt.store %x, %p[%i] if %a : f32, !p
  simt.store %x, %p[%j] if %a : f32, !p
  return
}

// CHECK-LABEL: func @unaligned_index
// CHECK-NOT: vector
func.func @unaligned_index(%p: !p {simt.align = 16}, %i: index {simt.multiple = 1}, %a: i1, %b: i1, %x: f32)
    attributes {kg.threads = 32, simt.shared = 0} {
  %c1 = arith.constant 1 : index
  %j = arith.addi %i, %c1 : index
  simt.store %x, %p[%i] if %a : f32, !p
  simt.store %x, %p[%j] if %a : f32, !p
  return
}

// CHECK-LABEL: func @other_masks
// CHECK-NOT: vector
func.func @other_masks(%p: !p {simt.align = 16}, %i: index {simt.multiple = 4}, %a: i1, %b: i1, %x: f32)
    attributes {kg.threads = 32, simt.shared = 0} {
  %c1 = arith.constant 1 : index
  %j = arith.addi %i, %c1 : index
  simt.store %x, %p[%i] if %a : f32, !p
  simt.store %x, %p[%j] if %b : f32, !p
  return
}

// CHECK-LABEL: func @barrier
// CHECK-NOT: vector
func.func @barrier(%p: !p {simt.align = 16}, %i: index {simt.multiple = 4}, %a: i1, %b: i1, %x: f32)
    attributes {kg.threads = 32, simt.shared = 0} {
  %c1 = arith.constant 1 : index
  %j = arith.addi %i, %c1 : index
  simt.store %x, %p[%i] if %a : f32, !p
  simt.barrier
  simt.store %x, %p[%j] if %a : f32, !p
  return
}

// CHECK-LABEL: func @read_back
// CHECK-NOT: vector
func.func @read_back(%p: !p {simt.align = 16}, %i: index {simt.multiple = 4}, %a: i1, %b: i1, %x: f32)
    attributes {kg.threads = 32, simt.shared = 0} {
  %c1 = arith.constant 1 : index
  %j = arith.addi %i, %c1 : index
  simt.store %x, %p[%i] if %a : f32, !p
  %u = simt.load %p[%i] if %a : !p -> f32
  simt.store %u, %p[%j] if %a : f32, !p
  return
}

// CHECK-LABEL: func @opaque
// CHECK: %[[PAIR:.*]] = simt.load {{.*}} -> vector<2xf16>
// CHECK-NEXT: simt.opaque %[[PAIR]]
// CHECK-NOT: simt.opaque
func.func @opaque(%p: !simt.ptr<f16> {simt.align = 16}, %i: index {simt.multiple = 4}, %a: i1)
    attributes {kg.threads = 32, simt.shared = 0} {
  %c1 = arith.constant 1 : index
  %j = arith.addi %i, %c1 : index
  %u = simt.load %p[%i] if %a : !simt.ptr<f16> -> f16
  %v = simt.load %p[%j] if %a : !simt.ptr<f16> -> f16
  %x = simt.opaque %u : (f16) -> f16
  %y = simt.opaque %v : (f16) -> f16
  simt.store %y, %p[%i] if %a : f16, !simt.ptr<f16>
  simt.store %x, %p[%j] if %a : f16, !simt.ptr<f16>
  return
}
