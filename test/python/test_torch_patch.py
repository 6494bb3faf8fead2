"""kgen.nn.patch: what it takes, and what its modules hand back to the originals."""

import copy
import io
import pickle

import pytest
from hugging_face import model_code  # noqa: F401

import kgen


def patched(torch, original):
    torch.manual_seed(0)
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter)
    return kgen.nn.patch(copy.deepcopy(original))


def by_kgen(y):
    return "Kgen" in type(y.grad_fn).__name__


def assert_served(torch, original, x):
    module = patched(torch, original)
    y = module(x.requires_grad_())
    assert by_kgen(y) and y.stride() == original(x).stride()
    torch.testing.assert_close(y, original.double()(x.double()).float())
    assert isinstance(module, type(original)) and repr(module) == repr(original)


def test_torchs_norms(torch):
    x = torch.randn(2, 4, 3)
    assert_served(torch, torch.nn.LayerNorm(4, eps=0.1, bias=False), x.mT)
    assert_served(torch, torch.nn.LayerNorm((4, 3), elementwise_affine=False), x)
    assert_served(torch, torch.nn.RMSNorm(3, eps=0.1), x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_default_eps_is_torchs(torch, dtype):
    original = torch.nn.RMSNorm(8, dtype=getattr(torch, dtype))
    x = torch.full((2, 8), 3e-4, dtype=original.weight.dtype)
    y = patched(torch, original)(x)
    assert by_kgen(y)
    torch.testing.assert_close(y, original(x), rtol=0.02, atol=0)


def test_transformers_norms_go_by_what_they_compute(torch, model_code):  # noqa: F811
    x = torch.randn(2, 3, 8)
    for model, name in [
        ("llama", "LlamaRMSNorm"),
        ("gemma", "GemmaRMSNorm"),
        ("t5", "T5LayerNorm"),
    ]:
        assert_served(torch, getattr(model_code(model), name)(8, eps=0.1), x)
    llama = model_code("llama").LlamaRMSNorm
    names = {"__module__": llama.__module__, "forward": lambda self, x: x - x.mean(-1, True)}
    others = [type("OtherRMSNorm", (llama,), names), model_code("cohere").CohereLayerNorm]
    for other in [*others, type("MyRMSNorm", (llama,), {})]:
        assert type(kgen.nn.patch(other(8))) is other
    # It promotes its result to the weight's type.
    assert patched(torch, llama(8))(x.bfloat16()).dtype == torch.float32


def test_a_model_with_no_memory_is_patched_too(torch, model_code):  # noqa: F811
    from torch._subclasses import FakeTensorMode

    gemma = model_code("gemma").GemmaRMSNorm
    for mode in (torch.device("meta"), FakeTensorMode()):
        with mode:
            module = kgen.nn.patch(gemma(8))
            assert type(module) is not gemma and module(torch.empty(2, 8)).shape == (2, 8)


def test_a_whole_llama(torch, model_code):  # noqa: F811
    code = model_code("llama")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9, "num_attention_heads": 2}
    original = code.LlamaModel(code.LlamaConfig(**sizes, num_hidden_layers=1))
    model, tokens = patched(torch, original), torch.tensor([[1, 5, 2]])
    y = model(tokens).last_hidden_state
    assert by_kgen(y) and model.state_dict().keys() == original.state_dict().keys()
    torch.testing.assert_close(y, original(tokens).last_hidden_state, rtol=1e-4, atol=1e-4)


@pytest.fixture
def original(torch):
    return torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(3), torch.nn.RMSNorm(3))


@pytest.mark.filterwarnings("ignore")
def test_calls_that_kgen_cannot_serve_go_to_the_original(torch, original):
    model, x = patched(torch, original), torch.randn(2, 4, 3)
    ways = [
        lambda it: torch.func.grad(lambda x: it(x).sin().sum())(x),
        lambda it: torch.func.vmap(it)(x[None]),
        lambda it: torch.jit.trace(it, x, check_trace=False)(x + 1),
        lambda it: it[1](
            torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
        ).values(),
        lambda it: torch.fx.symbolic_trace(it[0])(x),
        lambda it: torch.jit.script(copy.deepcopy(it))(x),
        lambda it: it.double()(x.double()),
        lambda it: torch.compile(it, backend="eager", fullgraph=True)(x.double()),
    ]
    for way in ways:
        assert torch.equal(way(model), way(original))
    assert kgen.cache.stats().compiles == 0
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model[1](x.double().mT)


def test_an_activation_follows_the_original_too(torch):
    x = torch.randn(2, 4, 3, dtype=torch.float64)
    z = torch.nn.functional.group_norm(x, 2)
    module = kgen.nn.GroupNorm(2, 4, affine=False, act="swish")
    torch.testing.assert_close(module(x), z * z.sigmoid())
    with pytest.raises(ValueError, match="'act' is 'mish'"):
        kgen.nn.GroupNorm(2, 4, act="mish")(x.float())


def test_with_no_compiler_the_original_serves(torch, original, monkeypatch):
    model, x = patched(torch, original), torch.randn(2, 4, 3)
    monkeypatch.setenv("KGEN_HOST_CXX", "no-such-compiler")
    monkeypatch.setattr("kgen._modules._unusable", set())
    kgen._core.reset()
    with pytest.warns(RuntimeWarning, match="leave their work on cpu to torch") as caught:
        assert torch.equal(model(x), original(x))
    assert len(caught) == 1


def test_patched_modules_are_copied_saved_and_compiled(torch, original):
    model, x = patched(torch, original), torch.empty(2, 4, 3, device="meta")
    kinds, file = list(map(type, model)), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for same in (*copies, torch.load(file, weights_only=False), kgen.nn.patch(model)):
        assert list(map(type, same)) == kinds
        torch.testing.assert_close(same.state_dict(), original.state_dict())

    def backend(graph, inputs):
        targets.extend(str(it.target) for it in graph.graph.nodes)
        return graph

    from torch._dynamo.backends.common import aot_autograd

    targets = []
    torch.compiler.reset()
    with torch.no_grad():
        fast = torch.compile(
            model.to("meta"),
            backend=aot_autograd(fw_compiler=backend),
            dynamic=True,
            fullgraph=True,
        )
        fast(x)
    assert targets.count("kgen.call.default") == 3
