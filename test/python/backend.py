"""Runs functions through torch.compile's kgen back end, and compares them with eager torch."""

import re
import warnings

import pytest

TOLERANCES = {"torch.float32": 2e-5, "torch.float16": 2e-3, "torch.bfloat16": 1.6e-2}


class Backend:
    def __init__(self, torch, capsys):
        self.torch, self._capsys, self._text = torch, capsys, ""

    def compile(self, function, **keywords):
        return self.torch.compile(function, backend="kgen", options={"report": True}, **keywords)

    @property
    def report(self):
        self._text += self._capsys.readouterr().err
        return self._text

    @property
    def counts(self):
        """For each graph so far: kgen's kernels, the calls of kgen, and those of torch."""
        pattern = r"graph: (\d+) kernels in (\d+) calls of kgen, and (\d+) calls of torch"
        return [tuple(map(int, it)) for it in re.findall(pattern, self.report)]

    @property
    def left(self):
        """The operators that stayed with torch."""
        return set(re.findall(r"^torch, \d+ x (\w+)", self.report, re.MULTILINE))

    def outcome(self, function, arguments, wide=False):
        """The results, and then the gradients of the arguments that need one."""
        torch = self.torch

        def own(it):
            if not torch.is_tensor(it):
                return it
            if wide and it.is_floating_point():
                return it.detach().double().requires_grad_(it.requires_grad)
            return it.detach().requires_grad_(it.requires_grad)

        arguments = [own(it) for it in arguments]
        results = torch.utils._pytree.tree_leaves(function(*arguments))
        sources = [it for it in arguments if torch.is_tensor(it) and it.requires_grad]
        ends = [it for it in results if it.requires_grad]
        seeds = [torch.arange(it.numel()).cos().half().view(it.shape).to(it) for it in ends]
        return results + list(torch.autograd.grad(ends, sources, seeds) if ends else ())

    def check(self, function, *arguments, compiled=None, left=(), wide=True):
        """Types and strides must be eager's, and values float64's unless `wide` is off."""
        found = self.outcome(compiled or self.compile(function, fullgraph=True), arguments)
        eager = self.outcome(function, arguments)
        exact = self.outcome(function, arguments, wide)
        results = len(self.torch.utils._pytree.tree_leaves(function(*arguments)))
        for at, (a, b, c) in enumerate(zip(found, eager, exact, strict=True)):
            assert (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device), at
            assert at >= results or strides_of(a) == strides_of(b), at
            if not a.is_floating_point():
                assert a.equal(b), at
                continue
            finite = c.isfinite()
            assert a.isfinite().equal(finite) and a.isnan().equal(c.isnan()), at
            wrong = (a.double() - c)[finite].norm()
            assert wrong <= TOLERANCES.get(str(a.dtype), 1e-12) * c[finite].double().norm(), at
        assert self.left == set(left), self.report
        assert self.counts


def strides_of(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.fixture
def backend(torch, capsys):
    """A graph that falls back on torch as a whole gives a warning, which fails the test."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kgen")
        yield Backend(torch, capsys)
    torch.compiler.reset()
