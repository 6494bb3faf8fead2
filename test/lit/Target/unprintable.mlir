// RUN: kgen-opt %s --verify-diagnostics --kgen-vectorize --emit=source

func.func @f(%x: f32, %p: !simt.ptr<f32>, %i: index, %live: i1) attributes {kg.threads = 32, simt.shared = 0} {
  // expected-error @+1 {{cannot be printed as GPU source}}
  %y = math.atan %x : f32
  simt.store %y, %p[%i] if %live : f32, !simt.ptr<f32>
  return
}
