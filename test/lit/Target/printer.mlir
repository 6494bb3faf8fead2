// RUN: kgen-opt %s --cse --emit=body | FileCheck %s

//      CHECK: KG_KERNEL(64, 0) void {{.*}}(float *v0, int v1, int v2) {
// CHECK-NEXT:   int v3 = kg_thread_id();
// CHECK-NEXT:   bool v4 = v3 < v1;
// CHECK-NEXT:   int v5 = (int)((unsigned)v2 + (unsigned)(-2147483647 - 1));
// CHECK-NEXT:   float v6 = (float)v5;
// CHECK-NEXT:   float v7 = v6;
// CHECK-NEXT:   #pragma unroll 1
// CHECK-NEXT:   for (int v8 = v3; v8 < v1; v8 += v1) {
// CHECK-NEXT:     float v9 = kg_load<float>(v0 + v8, v4);
// CHECK-NEXT:     float v10 = kg_maximum(v7, v9);
// CHECK-NEXT:     v7 = v10;
// CHECK-NEXT:   }
// CHECK-NEXT:   if (v4) {
// CHECK-NEXT:     kg_store(v0 + v3, v7, v4);
// CHECK-NEXT:   } else {
// CHECK-NEXT:     kg_store(v0 + v3, kg_bitcast<float>(0xff800000u), v4);
func.func @kernel(%p: !simt.ptr<f32>, %n: index, %a: i32) attributes {kg.threads = 64, simt.shared = 0} {
  %i = simt.thread_id
  %live = arith.cmpi slt, %i, %n : index
  %lowest = arith.constant -2147483648 : i32
  %wrapped = arith.addi %a, %lowest : i32
  %first = arith.sitofp %wrapped : i32 to f32
  %top = scf.for %j = %i to %n step %n iter_args(%most = %first) -> f32 {
    %x = simt.load %p[%j] if %live : !simt.ptr<f32> -> f32
    %more = arith.maximumf %most, %x : f32
    scf.yield %more : f32
  }
  scf.if %live {
    simt.store %top, %p[%i] if %live : f32, !simt.ptr<f32>
  } else {
    %none = arith.constant 0xFF800000 : f32
    simt.store %none, %p[%i] if %live : f32, !simt.ptr<f32>
  }
  return
}

// CHECK: KG_WAVES(2) void {{.*}}(long long v0) {
func.func @wide(%n: index) attributes {kg.threads = 64, kg.wide, simt.shared = 0, simt.waves = 2} {
  return
}
