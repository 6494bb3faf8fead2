// RUN: kgen-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{a tensor cannot hold}}
!t = !kg.tensor<f64[4] strides [1] align 16>
// -----
// expected-error @+1 {{has 1 sizes but 2 strides}}
!t = !kg.tensor<f32[4] strides [1, 1] align 16>
// -----
// expected-error @+1 {{alignment must be 1, 2, 4, 8 or 16, not 3}}
!t = !kg.tensor<f32[4] strides [1] align 3>
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  %v = kg.view %t at [] : !t -> !t
  // expected-error @+1 {{cannot view a view}}
  %w = kg.view %v at [] : !t -> !t
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  // expected-error @+1 {{cannot change the element type}}
  %v = kg.view %t at [] : !t -> !kg.tensor<i32[] strides [] align 4>
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{has 2 subscripts for a tensor of rank 1}}
    %x = kg.load %t[%n, %n] : !t
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t, %i: index) {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{has an index subscript that is neither an axis nor a constant}}
    %x = kg.load %t[%i] : !t
  }
  return
}
// -----
!t = !kg.tensor<f32[16] strides [1] align 16>
func.func @f(%t: !t) {
  kg.nest {
    %n = kg.axis "n" <16>
    %x = kg.load %t[%n] : !t
    // expected-error @+1 {{cannot round to 'f64'}}
    %r = kg.round %x : f32 to f64
  }
  return
}
// -----
func.func @f(%x: f32, %i: index) {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{can only reduce over axes}}
    %r = kg.reduce sum %x over[%i] : f32
  }
  return
}
// -----
func.func @f(%b: i64) {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{needs no bounds or one for each axis}}
    %r = kg.reduce sum %b over[%n] below[%b, %b] : i64
  }
  return
}
// -----
func.func @f(%b: i64) {
  kg.nest {
    %n = kg.axis "n" <16>
    // expected-error @+1 {{takes the mean and variance of f32 only}}
    %r = kg.reduce mean %b over[%n] : i64
  }
  return
}
