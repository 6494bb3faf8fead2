// IR that the verifiers of single ops accept, but that no pass could work on.
// RUN: kgen-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{is outside a function}}
%c = arith.constant 1 : i32
// -----
// expected-error @+1 {{needs kg.multiprocessors from 1 to 65536}}
module attributes {kg.multiprocessors = 0} {}
// -----
// expected-error @+1 {{needs a body of one block, and no results}}
func.func private @f()
// -----
// expected-error @+1 {{has the type 'f64', which kgen does not know}}
func.func @f(%x: f64) { return }
// -----
// expected-error @+1 {{needs kg.threads from 1 to 1024}}
func.func @f() attributes {kg.threads = 0} { return }
// -----
// expected-error @+1 {{is a kernel, and needs exactly one kg.group}}
func.func @f() attributes {kg.threads = 32} { return }
// -----
// expected-error @+1 {{must pass "M" as an index, and declare it}}
func.func @f(%m: index {kg.symbol = "M"}) attributes {kg.threads = 32} {
  kg.group {^bb0:}
  return
}
// -----
func.func @f() {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{uses the symbol "M", which kg.symbols does not declare}}
    %m = kg.axis "m" <M>
  }
  return
}
// -----
// expected-error @+1 {{uses the symbol "S", which kg.symbols does not declare}}
func.func @f(%t: !kg.tensor<f32[4] strides [S] align 4>) { return }
// -----
func.func @f() {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{has a negative extent}}
    %m = kg.axis "m" <-1>
  }
  return
}
// -----
func.func @f() {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{cannot be in this kg.nest}}
    simt.barrier
  }
  return
}
// -----
func.func @f(%x: f32) {
  // expected-error @+1 {{cannot be in this func.func}}
  %y = math.exp %x : f32
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  kg.nest {
    %n = kg.axis "n" <16>
    %m = kg.axis "m" <17>
    // expected-error @+1 {{has a subscript that is not an axis within the tensor's extent}}
    %x = kg.load %t[%m] : !t
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  kg.nest {
    %n = kg.axis "n" <16>
    %m = kg.axis "m" <16>
    %x = kg.load %t[%n] : !t
    // expected-error @+1 {{writes a value that varies along an axis that its subscripts lack}}
    kg.store %x, %t[%m] : f32, !t
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t, %i: i32) {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{needs a value of type 'f32'}}
    kg.store %i, %t[%n] : i32, !t
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  kg.nest {
    %n = kg.axis "n" <16>
    %x = kg.load %t[%n] : !t
    // expected-error @+1 {{must run over different axes, on which its bounds do not depend}}
    %r = kg.reduce sum %x over[%n, %n] : f32
  }
  return
}
// -----
func.func @f(%x: f16) attributes {kg.threads = 32, simt.shared = 0} {
  // expected-error @+1 {{needs one operand for each element, and whole words of them}}
  %v = simt.pack %x : (f16) -> vector<1xf16>
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  kg.group {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      // expected-error @+1 {{must save the result of a kg.reduce}}
      kg.partial %x into(%t) [] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  kg.group {
    kg.nest {
      %n = kg.axis "n" <16>
      // expected-error @+1 {{needs 3 tensors, each with a last, static axis for the partials}}
      %v = kg.merge var(%t) [] : !t -> f32
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{needs a nest, and a store in each}}
  kg.group {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
!u = !kg.tensor<f16[16, 16] strides [16, 1] align 16>
func.func @f(%t: !t, %u: !u) {
  // expected-error @+1 {{starts with a GEMM, and so can hold only GEMMs}}
  kg.group {
    kg.nest {
      %n = kg.axis "n" <16>
      %m = kg.axis "m" <16>
      %k = kg.axis "k" <16>
      %a = kg.load %u[%m, %k] : !u
      %b = kg.load %u[%n, %k] : !u
      %p = arith.mulf %a, %b : f32
      %s = kg.reduce sum %p over[%k] : f32
      kg.store %s, %u[%m, %n] : f32, !u
    }
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      kg.store %x, %t[%n] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{V needs a number}}
  kg.group schedule<V_map> {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      kg.store %x, %t[%n] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{cannot have this schedule: rows is for nests of another family}}
  kg.group schedule<rows> {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      kg.store %x, %t[%n] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{cannot have this schedule: plain has no field V}}
  kg.group schedule<V2_plain> {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      kg.store %x, %t[%n] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{cannot have this schedule: U is missing}}
  kg.group schedule<V2_nW1_map> {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      kg.store %x, %t[%n] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{cannot have this schedule: V must be a power of two, not 3}}
  kg.group schedule<V3_U1_nW1_map> {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      kg.store %x, %t[%n] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{cannot have this schedule: SK needs kg.partial, and kg.partial needs SK or SP}}
  kg.group schedule<plain> {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      %r = kg.reduce sum %x over[%n] : f32
      kg.partial %r into(%t) [] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
!u = !kg.tensor<f16[16, 16] strides [16, 1] align 16>
func.func @f(%t: !t, %u: !u) attributes {kg.threads = 128} {
  // expected-error @+1 {{cannot have this schedule: sm_90 has no mfma for these types}}
  kg.group schedule<BM16_BN16_BK16_GM1_SK1_nW1_nS1_EU0_kP1_mfma16> {
    kg.nest {
      %n = kg.axis "n" <16>
      %m = kg.axis "m" <16>
      %k = kg.axis "k" <16>
      %a = kg.load %u[%m, %k] : !u
      %b = kg.load %u[%n, %k] : !u
      %p = arith.mulf %a, %b : f32
      %s = kg.reduce sum %p over[%k] : f32
      kg.store %s, %u[%m, %n] : f32, !u
      kg.gemm %a by[%b] as[%s] : f32, [f32] -> f32
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) attributes {kg.threads = 128} {
  kg.group schedule<plain> {
    // expected-error @+1 {{lacks the kg.tile ops that kgen-tile gives its schedule}}
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      kg.store %x, %t[%n] : f32, !t
    }
  }
  return
}
// -----
!t = !kg.tensor<f32[] strides [] align 16>
func.func @f() {
  %t = kg.alloc "t" : !t
  kg.nest {
    // expected-error @+1 {{reads a temporary before its nest has written it}}
    %x = kg.load %t[] : !t
    kg.store %x, %t[] : f32, !t
  }
  return
}
// -----
!t = !kg.tensor<i64[16] strides [1] align 16>
func.func @f(%t: !t, %out: !t) {
  kg.group {
    kg.nest {
      %n = kg.axis "n" <16>
      %x = kg.load %t[%n] : !t
      // expected-error @+1 {{needs an axis of its value, and a bound that is known beforehand}}
      %y = kg.needed %x where %n below %x : i64
      kg.store %y, %out[%n] : i64, !t
    }
  }
  return
}
