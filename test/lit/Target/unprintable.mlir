// RUN: kgen-opt %s --split-input-file --verify-diagnostics --kgen-vectorize --emit=source

func.func @f(%x: f32, %p: !simt.ptr<f32>, %i: index, %live: i1) attributes {kg.threads = 32, simt.shared = 0} {
  // expected-error @+1 {{cannot be printed as GPU source}}
  %y = math.atan %x : f32
  simt.store %y, %p[%i] if %live : f32, !simt.ptr<f32>
  return
}
// -----
func.func @f(%v: vector<2xf16>) attributes {kg.threads = 32, simt.shared = 0} {
  %r = simt.registers : () -> !simt.registers<4, f32>
  // expected-error @+1 {{cannot be printed as GPU source}}
  simt.mma %r, %v, %v {instruction = "none", position = 0} : !simt.registers<4, f32>, vector<2xf16>, vector<2xf16>
  return
}
