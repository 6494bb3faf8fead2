"""Calls a program with random layouts, target and config, on the emulator or a device."""

import warnings

import ml_dtypes
import numpy as np

from .mirror import Mirror

TARGETS = ["sm_90"] * 5 + ["sm_75", "sm_80", "sm_89", "gfx90a", "gfx942", "gfx942", "gfx950"]
TARGETS += ["gfx1100", "gfx1201"]
DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "i8": np.int8,
    "u8": np.uint8,
    "bool": np.bool_,
    "i32": np.int32,
    "i64": np.int64,
}
REDUCE = {"V": [1, 2, 4, 8], "U": [1, 2, 3], "TX": [1, 4, 6, 32, 64], "TY": [1, 2, 5]}
GEMM = {
    "BM": [16, 32, 64],
    "BN": [16, 32, 64],
    "BK": [32, 64],
    "nS": [1, 2, 3],
    "SK": [1, 2, 3],
}
FIELDS = [
    ("plain", {}),
    ("map", {"V": [1, 2, 4, 8, 16], "U": [1, 2, 3], "nW": [1, 3, 8], "PDL": [0]}),
    *[(kind, REDUCE | {spread: [2, 3]}) for kind in ("rows", "columns") for spread in ("SP", "CL")],
    *[
        (kind, GEMM | {"nW": [1, 2, 4], "GM": [1, 3]})
        for kind in ("fma", "mma", "mfma16", "mfma32", "wmma")
    ],
    ("wgmma", GEMM | {"BM": [64, 128], "nW": [4, 8], "CL": [1, 2], "PP": [0, 1]}),
]
FILLER = 7


class Call:
    """A subclass gives `write(seed)`, which returns the program."""

    # How often an array's axes are in a random order.
    permuted = 0.25

    def __init__(self, seed, device=None):
        """With a device, the arrays are copied to it, and it decides the target."""
        self.rng, self.device = np.random.default_rng(seed), device
        drawn = str(self.rng.choice(TARGETS))
        self.target = device.target if device else drawn
        self.program = self.write(seed)
        self.sizes = {name: self.program.sizes[name] for name in self.program.declared_sizes()}
        self.config, self.margin = None, 0
        self.arrays = {}
        # Each array that may be written, with the whole allocation that it is a view of.
        self.padded = []

    def __str__(self):
        layouts = [
            f"{name}: {array.shape} strides {tuple(s // array.itemsize for s in array.strides)}"
            f" at {array.ctypes.data % 16}"
            for name, array in self.arrays.items()
        ]
        call = f"{self.target}, config {self.config}, sm_margin {self.margin}, {self.sizes}"
        return "\n".join([self.program.source + call, *layouts])

    def allocate(self, tensor):
        """Dense as a rule; else permuted, padded, stepped, reversed or misaligned."""
        rng, shape = self.rng, self.program.shape_of(tensor)
        odd = rng.random() < (0.1 if self.program.matrices else 0.35)
        order = (
            rng.permutation(len(shape)) if rng.random() < self.permuted else np.arange(len(shape))
        )
        steps = [int(rng.choice([1, 1, 1, 2, -1])) if odd else 1 for _ in shape]
        pads = [
            int(rng.choice([0, 0, 1, 8])) if odd and i + 2 >= len(shape) else 0
            for i in range(len(shape))
        ]
        outer = [shape[axis] * abs(steps[i]) + pads[i] for i, axis in enumerate(order)]
        start, count = int(odd and rng.choice([0, 1, 2])), int(np.prod(outer))
        memory = np.full(start + count, FILLER, DTYPES[tensor.kind])
        view = memory[start:].reshape(outer)[(*(slice(None, None, s) for s in steps), ...)]
        view = view[(*(slice(shape[axis]) for axis in order), ...)].transpose(np.argsort(order))
        self.padded.append((view, memory))
        return view

    def configs(self):
        """Some to try in turn. The compiler refuses those that do not suit the program."""
        rows = FIELDS[-6:] * 2 if self.program.matrices and self.rng.random() < 0.8 else FIELDS
        for index in self.rng.permutation(len(rows))[: self.rng.choice([0, 3, 8, 8])]:
            kind, fields = rows[index]
            chosen = [f"{name}{self.rng.choice(row)}" for name, row in fields.items()]
            yield "_".join([*(word for word in chosen if self.rng.random() < 0.7), kind])
        yield None

    def call(self, op, arguments, out):
        if not self.device:
            return self.try_configs(op.with_options(target=f"emu:{self.target}"), arguments, out)
        mirror = Mirror(self.device, [memory for _, memory in self.padded])
        self.try_configs(op, *([mirror.view(it) for it in arrays] for arrays in (arguments, out)))
        return mirror.copy_back()

    def try_configs(self, op, arguments, out):
        # The blocks of a persistent kernel take several tiles only on a small chip.
        self.margin = int(self.rng.choice([0, 0, 1000]))
        for config in self.configs():
            self.config = config
            chosen = op.with_options(config=config, sm_margin=self.margin)
            try:
                self.invoke(chosen, arguments, out)
                return
            except ValueError as error:
                if config is None or not str(error).startswith("config '"):
                    raise

    def invoke(self, op, arguments, out):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*where subscripts repeat")
            op(*arguments, **self.sizes, **({"out": tuple(out)} if out else {}))

    def check_gaps(self):
        """Overwrites the arrays."""
        for view, memory in self.padded:
            view[...] = FILLER
            assert (memory == memory.dtype.type(FILLER)).all(), (
                "a kernel wrote between the elements of an array"
            )
