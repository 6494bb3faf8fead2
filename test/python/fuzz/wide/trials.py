"""Runs a wide program, its gradient, or two batches of it, and judges the results."""

import copy

import numpy as np

import kgen

from ..calls import Call
from .data import Data
from .derivative import Derivative, allowance
from .evaluation import VARIATIONS, Evaluation, Variation
from .formats import FORMATS
from .judge import Verdict
from .nodes import VARIABLES, ordered
from .programs import Program


def declared(tensor, x):
    """From three axes to the tensor's own."""
    own = ordered(tensor.variables)
    x = x[(*(slice(None) if v in own else 0 for v in VARIABLES), ...)]
    return x.transpose([own.index(v) for v in tensor.variables])


def spread(tensor, array):
    """From the tensor's own axes to three."""
    own = ordered(tensor.variables)
    x = array.astype(np.float64).transpose([tensor.variables.index(v) for v in own])
    return x[tuple(slice(None) if v in own else None for v in VARIABLES)]


class WideTrial(Call):
    def __init__(self, seed, device=None):
        super().__init__(seed, device)
        # Its matrix cores flush subnormal operands, which no compiler can square with the rule.
        if self.target == "gfx90a" and not device:
            self.target = "gfx942"
        self.tensors = [tensor for tensor in self.program.inputs if not tensor.scalar]
        self.inputs, self.scalars, self.wrt, self.gradients = {}, {}, [], ()
        # The share of the results' elements that were judged.
        self.share = 0

    def __str__(self):
        notes = [f"scalars {self.scalars}"] * bool(self.scalars)
        notes += [f"vjp, wrt {[tensor.name for tensor in self.wrt]}"] * self.program.gradient
        return "\n".join([super().__str__(), *notes, *["batch_invariant"] * self.program.invariant])

    def write(self, seed):
        return Program(seed)

    def configs(self):
        """Batch invariance is a promise about the compiler's own choices."""
        return [None] if self.program.invariant else super().configs()

    def invoke(self, op, arguments, out):
        if self.program.gradient:
            found = op.vjp(*arguments, **self.scalars, wrt=[tensor.name for tensor in self.wrt])
            found = found if isinstance(found, tuple) else (found,)
            self.gradients = [each.numpy() if self.device else each for each in found]
        else:
            op(*arguments, **self.scalars, out=tuple(out))

    def place(self, tensor, x):
        array = self.arrays[tensor.name] = self.allocate(tensor)
        array[...] = declared(tensor, x)
        return array

    def evaluations(self):
        sizes = self.program.sizes
        variations = (Variation(sizes, self.inputs, number) for number in range(VARIATIONS))
        return Evaluation(sizes, self.inputs), variations

    def judge(self, verdicts, results):
        judged = np.concatenate([verdict.judged.ravel() for verdict in verdicts])
        self.share = judged.mean()
        for verdict, found in zip(verdicts, results, strict=True):
            verdict.check(found)

    @np.errstate(all="ignore")
    def run(self):
        program = self.program
        self.inputs = Data(program, self.rng).inputs
        self.scalars = {t.name: self.inputs[t.name].item() for t in program.inputs if t.scalar}
        op = kgen.jit(program.source).with_options(batch_invariant=program.invariant)
        if program.gradient:
            self.run_gradient(op)
        elif program.invariant:
            self.run_batches(op)
        else:
            self.judge_forward(self.forward(op, self.inputs))
        self.check_gaps()

    def forward(self, op, inputs):
        arguments = [self.place(tensor, inputs[tensor.name]) for tensor in self.tensors]
        output = self.program.output
        self.arrays[output.name] = self.allocate(output)
        self.call(op, arguments, [self.arrays[output.name]])
        return spread(output, self.arrays[output.name])

    def judge_forward(self, found):
        root, output = self.program.root, self.program.output
        (exact, variations), kind = self.evaluations(), FORMATS[output.kind]
        results = [values.floats(values(root)) for values in variations]
        verdict = Verdict(output.name, kind, exact.floats(exact(root)), results)
        if self.program.rounds_once:
            verdict.demand_one_rounding(kind.round(exact(root)))
        self.judge([verdict], [found])

    def run_batches(self, op):
        """Both calls draw the same orders, steps and paddings."""
        sizes, again, self.permuted = self.program.sizes, copy.deepcopy(self.rng), 0.8
        whole = self.forward(op, self.inputs)
        self.judge_forward(whole)
        # A single row would not show the layout of the others.
        least = 1 if all(array.flags.c_contiguous for array in self.arrays.values()) else 2
        rows, before = int(self.rng.integers(least, sizes["M"])), sizes["M"]
        self.rng, sizes["M"], self.sizes["M"] = again, rows, rows
        part = self.forward(op, {name: x[:rows] for name, x in self.inputs.items()})
        same = (part.view(np.int64) == whole[:rows].view(np.int64)) | (
            np.isnan(part) & np.isnan(whole[:rows])
        )
        assert same.all(), f"{(~same).sum()} elements differ between {before} rows and {rows}"

    def run_gradient(self, op):
        program, kinds = self.program, {t.name: t.kind for t in self.program.inputs}
        exact, variations = self.evaluations()
        seed = self.rng.standard_normal(exact(program.root).shape)
        seed = FORMATS[program.output.kind].round(seed)
        wanted = Derivative(exact, exact, kinds).of(program.root, seed)
        others = [Derivative(values, exact, kinds).of(program.root, seed) for values in variations]
        floats = [tensor for tensor in self.tensors if tensor.name in wanted]
        self.wrt = [tensor for tensor in floats if self.rng.random() < 0.8] or floats
        arguments = [self.place(tensor, self.inputs[tensor.name]) for tensor in self.tensors]
        self.call(op, [*arguments, self.place(program.output, seed)], [])
        verdicts = []
        for tensor in self.wrt:
            g, results = wanted[tensor.name], [each[tensor.name].value for each in others]
            name, kind = f"the gradient of {tensor.name}", FORMATS[tensor.kind]
            verdicts.append(Verdict(name, kind, g.value, results, g.size, allowance(g)))
        self.judge(verdicts, map(spread, self.wrt, self.gradients))
