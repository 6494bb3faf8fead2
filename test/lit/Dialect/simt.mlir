// Every simt op prints as it parses.
// RUN: kgen-opt %s -o %t.mlir && kgen-opt %t.mlir --mlir-print-op-generic | kgen-opt | diff - %t.mlir
// RUN: grep -o 'simt\.[a-z_0-9]*' %t.mlir | sort -u > %t.printed
// RUN: grep -v RUN %s | grep -o 'simt\.[a-z_0-9]*' | sort -u | diff - %t.printed
!p = !simt.ptr<f16>
!r = !simt.registers<4, f32>
!v = vector<2xf16>

func.func @all(%p: !p, %map: !kg.tensor_map, %live: i1, %x: f32, %bits: i64)
    attributes {kg.threads = 32, simt.shared = 64} {
  %i = simt.thread_id
  %block = simt.block_id
  %blocks = simt.block_count
  %s = simt.shared 16 : !p
  %q = simt.advance %p[%i] : !p
  %v = simt.load %p[%i] if %live : !p -> !v
  simt.store %v, %s[%i] if %live : !v, !p
  simt.prefetch %q, %live : !p, i1
  simt.copy_async %s, %p, %live : !p, !p, i1
  simt.copy_commit
  simt.copy_wait {pending = 1}
  %h = simt.extract %v {position = 1} : (!v) -> f16
  %packed = simt.pack %h, %h : (f16, f16) -> !v
  %wide = simt.widen %h : (f16) -> f32
  %opaque = simt.opaque %v : (!v) -> !v
  %narrow = simt.narrow %x : (f32) -> f16
  %i32 = simt.to_i32 %x : (f32) -> i32
  %i64 = simt.to_i64 %x : (f32) -> i64
  %exp = simt.fast_exp2 %x
  %inverse = simt.fast_reciprocal %x
  %sin = simt.near_sin %x
  %cos = simt.near_cos %x
  %other = simt.shuffle %x, %i : (f32, index) -> f32
  %partner = simt.shuffle_xor %x {mask = 1} : (f32) -> f32
  simt.barrier
  simt.warp_barrier
  simt.grid_wait
  simt.grid_release
  simt.cluster_arrive
  simt.cluster_wait
  simt.peer_store %s, %h, %s, %i : !p, f16, !p, index
  simt.mbarrier_init %s, %i : !p, index
  simt.mbarrier_init_fence
  simt.mbarrier_arrive %s : !p
  simt.mbarrier_arrive_peer %s, %i : !p, index
  simt.mbarrier_expect %s, %i : !p, index
  simt.mbarrier_wait %s, %i : !p, index
  simt.tma_prefetch %map : !kg.tensor_map
  simt.tma_load %s, %map, %s, %i : !p, !kg.tensor_map, !p, index
  simt.tma_multicast %s, %map, %s, %i, %i : !p, !kg.tensor_map, !p, index, index
  simt.tma_store %s, %map, %i : !p, !kg.tensor_map, index
  simt.tma_commit
  simt.tma_wait {pending = 0}
  simt.async_fence
  %r = simt.registers : () -> !r
  %sum = simt.get %r {position = 0} : (!r) -> f32
  simt.set %x, %r {position = 0} : f32, !r
  %half = simt.shared 0 : !simt.ptr<f16>
  %a = simt.ldmatrix %half {transpose} : (!simt.ptr<f16>) -> vector<8xf16>
  %b = simt.ldmatrix %half : (!simt.ptr<f16>) -> vector<4xf16>
  simt.mma %r, %a, %b {instruction = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", position = 0} : !r, vector<8xf16>, vector<4xf16>
  %d = simt.descriptor %s, %bits : (!p, i64) -> i64
  simt.wgmma %r, %d, %d, %live {columns = 8, instruction = "wgmma.mma_async.sync.aligned.m64nNk16.f32.f16.f16", position = 0} : !r, i64, i64, i1
  simt.wgmma_fence
  simt.wgmma_commit
  simt.wgmma_wait {pending = 0}
  simt.pin %r : !r
  simt.registers_release {count = 40}
  simt.registers_acquire {count = 232}
  return
}
