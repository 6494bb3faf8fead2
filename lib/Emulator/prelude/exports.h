// Follows the body, and describes `kgen_kernel` to the library.
template <class T> constexpr kg_parameter kg_kind = T::is_no_type_of_kernel_parameter;
template <class T> constexpr kg_parameter kg_kind<T *> = kg_parameter::Pointer;
template <> constexpr kg_parameter kg_kind<float> = kg_parameter::F32;
template <> constexpr kg_parameter kg_kind<int> = kg_parameter::I32;
template <> constexpr kg_parameter kg_kind<long long> = kg_parameter::I64;
template <> constexpr kg_parameter kg_kind<const kg_tensor_map &> = kg_parameter::TensorMap;

// Braces evaluate in order, where the arguments of a call would not.
template <class... P> struct kg_call {
  kg_call(P... arguments) { kgen_kernel(arguments...); }
};
template <class T> struct kg_stored {
  using Type = T;
};
template <class T> struct kg_stored<T &> {
  using Type = T;
};

template <class F> struct kg_signature;
template <class... P> struct kg_signature<void(P...)> {
  static constexpr kg_parameter Parameters[] = {kg_kind<P>..., kg_parameter::End};
  static void invoke(void *const *arguments) {
    kg_call<P...>{*static_cast<typename kg_stored<P>::Type *>(*arguments++)...};
  }
};

extern "C" __attribute__((visibility("default")))
const kg_exports kgen_exports = {&kg_host,
                                 kg_signature<decltype(kgen_kernel)>::invoke,
                                 kg_signature<decltype(kgen_kernel)>::Parameters,
                                 KG_LANES,
                                 kg_bound_threads,
                                 kg_bound_resident};
