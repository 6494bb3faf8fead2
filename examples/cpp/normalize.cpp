// Compiles an op and its gradient and runs both, on a GPU if there is one, with no Python.
#include <kgen/kgen.h>

#include <cmath>
#include <iostream>

namespace {

constexpr int64_t Rows = 4, Columns = 256;

constexpr const char *Source = R"(
import rows
op normalize(x: f32[M, N], gain: f32) -> (y: f32[M, N]) dynamic(M) {
  unit = rms_norm(x, eps = 0)
  y[m, n] = unit[m, n] * gain
})";

double rootMeanSquare(const kgen::Tensor &tensor) {
  std::vector<float> values(Rows * Columns);
  tensor.copyToHost(values.data());
  double sum = 0;
  for (double value : values)
    sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

} // namespace

int main() try {
  int device = kgen::hasGpu() ? 0 : kgen::Host;
  std::vector<float> values(Rows * Columns);
  for (size_t index = 0; index < values.size(); ++index)
    values[index] = std::sin(static_cast<float>(index));
  kgen::Tensor x = kgen::Tensor::allocate(kgen::DType::F32, {Rows, Columns}, device);
  x.copyFromHost(values.data());

  kgen::Operator normalize = kgen::Operator::jit(Source);
  kgen::Tensor y = normalize({x, 3.0})[0];
  // The length of y does not depend on x, so the gradient along y itself is zero.
  kgen::Tensor dx = normalize.gradient({"x"})({x, 3.0, y})[0];

  double size = rootMeanSquare(y), slope = rootMeanSquare(dx);
  std::cout << "on " << (device == kgen::Host ? "the emulator" : "the GPU") << ": y of "
            << kgen::nameOf(y.type) << " has size " << size << ", and dx " << slope << "\n";
  return std::abs(size - 3) < 1e-4 && slope < 1e-4 ? 0 : 1;
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 1;
}
