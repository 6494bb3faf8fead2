"""Runs a random program on small whole numbers, and checks all that it writes."""

import numpy as np

import kgen

from .calls import Call
from .programs import Program


class Trial(Call):
    def write(self, seed):
        return Program(
            seed, "f8e4m3fnuz" if self.target.startswith(("gfx90a", "gfx942")) else "f8e4m3"
        )

    def fill(self, tensor):
        array, rng = self.allocate(tensor), self.rng
        if tensor.points_into:
            # All different, since two stores to one element have no defined winner.
            span, stray = self.program.sizes[tensor.points_into], int(rng.random() < 0.3)
            pool = rng.permutation(span + 2 * stray) - stray if span else [0]
            array[...] = np.resize(pool, array.shape)
            return array
        array[...] = rng.integers(0 if array.dtype.kind in "ub" else -3, 4, array.shape)
        if tensor.role == "input" and array.ndim and array.size and rng.random() < 0.05:
            return np.broadcast_to(array[:1], array.shape)
        return array

    def run(self):
        program = self.program
        op = kgen.jit(program.source)
        parameters, results = program.having("input", "inout"), program.having("output")
        self.arrays = {tensor.name: self.fill(tensor) for tensor in parameters}
        arguments = list(self.arrays.values())
        wanted, expected = op._reference(tuple(arguments), dict(self.sizes))
        expected.update(zip((tensor.name for tensor in results), wanted, strict=True))

        # An input of the result's shape and type serves as its memory, unless the op refuses that.
        spare = [self.arrays[tensor.name] for tensor in program.having("input")]
        apart, shared = [self.allocate(tensor) for tensor in results], []
        for array in apart:
            alike = [a for a in spare if (a.shape, a.dtype) == (array.shape, array.dtype)]
            shared.append(next((a for a in alike if a.flags.writeable), array))
            spare = [a for a in spare if a is not shared[-1]]
        for out in (shared, apart):
            self.arrays.update(zip((tensor.name for tensor in results), out, strict=True))
            try:
                self.call(op, arguments, out)
                break
            except ValueError as error:
                if out is apart or "in place" not in str(error):
                    raise

        for tensor in program.having("inout", "output"):
            found = self.arrays[tensor.name].astype(np.float64)
            np.testing.assert_allclose(
                found, expected[tensor.name], rtol=0, atol=tensor.content.error, err_msg=tensor.name
            )
        self.check_gaps()
