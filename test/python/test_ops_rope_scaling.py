"""Hugging Face's dict of RoPE parameters, against transformers' own rotary modules."""

import copy
import re

import numpy as np
import pytest
from evaluators import library, replace_ops, wide
from formulas import frequencies, rotated, tables
from hugging_face import model_code  # noqa: F401

import kgen

HEAD, LIMIT = 32, 64
CONTEXT = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, **CONTEXT}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, **CONTEXT}
DYNAMIC = {"rope_type": "dynamic", "factor": 3.0}


def longrope(pairs):
    short, long = (np.linspace(1, end, pairs).tolist() for end in (1.5, 9))
    return {"rope_type": "longrope", "short_factor": short, "long_factor": long, **CONTEXT}


@pytest.fixture
def ops(monkeypatch):
    return library("reference", monkeypatch)


@pytest.fixture
def theirs(torch, model_code):  # noqa: F811
    """Gives the dict that a model's config holds, and the tables that its module computes."""

    def compute(parameters, positions, model="gpt_neox", prefix="GPTNeoX"):
        code = model_code(model)
        config = getattr(code, f"{prefix}Config")(
            hidden_size=2 * HEAD,
            num_attention_heads=2,
            head_dim=HEAD,
            max_position_embeddings=LIMIT,
            rope_parameters={"rope_theta": 300.0, "partial_rotary_factor": 1.0}
            | copy.deepcopy(parameters),
        )
        name = next(it for it in vars(code) if "RotaryEmb" in it and "Vision" not in it)
        found = getattr(code, name)(config)(torch.zeros(1), torch.from_numpy(positions))
        scaling = config.rope_parameters | {"max_position_embeddings": LIMIT}
        return scaling, [it.numpy()[:, :, None] for it in found]

    return compute


def assert_rotated(found, x, cos, sin):
    expected = rotated(x, cos, sin, width=cos.shape[-1])
    np.testing.assert_allclose(wide(found), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "default"},
        {"rope_type": "default", "partial_rotary_factor": 0.25},
        {"rope_type": "default", "partial_rotary_factor": 0.35},
        {"type": "linear", "factor": 0.5, "partial_rotary_factor": 0.5, "beta_fast": 2.0},
        DYNAMIC,
        DYNAMIC | {"partial_rotary_factor": 0.35},
        LLAMA3 | {"high_freq_factor": 4.0},
        LLAMA3 | {"high_freq_factor": 1.0},
        LLAMA3 | {"high_freq_factor": 0.25},
        longrope(16),
        longrope(12) | {"partial_rotary_factor": 0.75, "factor": 0.5},
        longrope(16) | {"attention_factor": 1.3},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3},
        {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
        YARN,
        YARN | {"factor": None, "partial_rotary_factor": 0.5, "beta_fast": 0, "beta_slow": None},
        YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
        YARN | {"beta_fast": 0.1, "beta_slow": 2.0},
        YARN | {"mscale": 0.7, "mscale_all_dim": -1.0, "llama_4_scaling_beta": 0.1},
        YARN | {"mscale": 0.7, "mscale_all_dim": 0, "factor": 0.5},
        YARN | {"attention_factor": 0.0},
    ],
    ids=lambda it: "-".join(str(value) for value in it.values() if type(value) is not list),
)
def test_each_kind_on_both_sides_of_each_length(ops, theirs, rng, parameters):
    x = rng.uniform(-1, 1, (2, 3, 1, HEAD)).astype(np.float32)
    for largest in (15, 16, LIMIT - 1, LIMIT, 150):
        positions = np.array([[0, 5, 9], [1, largest, 2]])
        scaling, found = theirs(parameters, positions)
        assert_rotated(ops.rope(x, positions=positions, scaling=scaling), x, *found)


@pytest.mark.parametrize("parameters", [DYNAMIC, longrope(16)], ids=["dynamic", "longrope"])
def test_with_no_positions_the_sequence_gives_the_length(ops, theirs, rng, parameters):
    for length in (16, 17, 80):
        x = rng.uniform(-1, 1, (1, length, 1, HEAD)).astype(np.float32)
        scaling, found = theirs(parameters, np.arange(length)[None])
        assert_rotated(ops.rope(x, scaling=scaling), x, *found)


def test_hunyuans_alpha(ops, theirs, rng):
    x, positions = rng.uniform(-1, 1, (1, 2, 1, HEAD)).astype(np.float32), np.array([[3, 200]])
    scaling, found = theirs(
        DYNAMIC | {"alpha": 50.0}, positions, "hunyuan_v1_dense", "HunYuanDenseV1"
    )
    assert_rotated(ops.rope(x, positions=positions, scaling=scaling), x, *found)


@pytest.mark.parametrize(
    ("model", "prefix", "more"),
    [
        ("qwen2_vl", "Qwen2VLText", {"type": "mrope"}),
        ("qwen2_vl", "Qwen2VLText", DYNAMIC),
        ("qwen3_vl", "Qwen3VLText", {"rope_type": "default", "mrope_interleaved": True}),
    ],
)
def test_sections(ops, theirs, rng, model, prefix, more):
    x, rows = rng.uniform(-1, 1, (2, 3, 1, HEAD)).astype(np.float32), rng.integers(0, 99, (3, 2, 3))
    parameters = more | {"mrope_section": [7, 5, 4]}
    for positions, given in ((rows, rows), (rows[:1], rows[:1]), (rows[:1], rows[0])):
        scaling, found = theirs(parameters, positions, model, prefix)
        assert_rotated(ops.rope(x, positions=given, scaling=scaling), x, *found)
    scaling, (cos, sin) = theirs(parameters, rows[:, :1], model, prefix)
    assert_rotated(ops.rope(x[0], positions=rows[:, 0], scaling=scaling), x[0], cos[0], sin[0])


def test_the_kernels_of_all_three_functions(theirs, rng):
    x, rows = rng.uniform(-1, 1, (2, 3, 1, HEAD)).astype(np.float32), rng.integers(0, 99, (3, 2, 3))
    parameters = longrope(16) | {"mrope_section": [7, 5, 4]}
    scaling, found = theirs(parameters, rows, "qwen2_vl", "Qwen2VLText")
    assert_rotated(kgen.ops.rope(x, positions=rows, scaling=scaling), x, *found)
    scaling, found = theirs(DYNAMIC, rows[0])
    for y in kgen.ops.rope_qk(x, x, positions=rows[0], scaling=scaling):
        assert_rotated(y, x, *found)
    scaling, found = theirs({"rope_type": "proportional", "partial_rotary_factor": 0.5}, rows[0])
    weight = np.tile(np.eye(HEAD, dtype=np.float32), (3, 1))
    q, _, v = kgen.ops.qkv_rope(x[:, :, 0], weight, heads=1, positions=rows[0], scaling=scaling)
    assert_rotated(q, x, *found)
    np.testing.assert_array_equal(v, x)


def test_one_kernel_searches_the_positions_for_all_blocks(monkeypatch):
    replace_ops(monkeypatch, lambda op: op.compile)
    x, positions = kgen.spec((1, 32768, 8, HEAD), "f16"), kgen.spec((32768,), "i32")
    plan = kgen.ops.rope(x, positions=positions, scaling=DYNAMIC | CONTEXT)
    _, search, rotation = plan.explain().split("\nkernel ")
    assert "max(s: positions" in search and "max(s: positions" not in rotation


def test_neighbours_pair_up_under_a_list_of_factors(ops, rng):
    x, scaling = rng.uniform(-1, 1, (1, 20, 1, 8)).astype(np.float32), longrope(4) | {"factor": 1}
    angles = tables(range(20), frequencies(8) / scaling["long_factor"])
    found = ops.rope(x, interleaved=True, scaling=scaling)
    np.testing.assert_allclose(found, rotated(x, *angles, interleaved=True), atol=1e-5)


def test_the_defaults_of_every_config(ops, model_code):  # noqa: F811
    from transformers import CONFIG_MAPPING

    distinct = {}
    for name, kind in CONFIG_MAPPING.items():
        parameters = hasattr(kind, "rope_parameters") and kind().rope_parameters
        layers = [it for it in (parameters or {}).values() if isinstance(it, dict)]
        for each in layers or [parameters] * bool(parameters):
            distinct[repr(each)] = name, each
    x, refused = np.ones((1, 1, 1, 128), np.float32), set()
    for name, scaling in distinct.values():
        try:
            assert np.isfinite(ops.rope(x, positions=np.array([9]), scaling=scaling)).all()
        except ValueError as error:
            refused.add("axial" if "axial RoPE" in str(error) else name)
    # EfficientLoFTR rotates across heads, by a factor of 4.
    assert len(distinct) > 40 and refused == {"axial", "efficientloftr"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scaling": {"rope_theta": 5}, "theta": 7}, ValueError, "has a 'rope_theta' of 5.0"),
        ({"scaling": {"partial_rotary_factor": 0.5}, "rotary_dim": 2}, ValueError, "makes it 4"),
        ({"scaling": {"partial_rotary_factor": 2}}, ValueError, "must be from 0 to 1, not 2"),
        ({"scaling": {"factor": 2}}, ValueError, "the 'rope_type' of 'scaling' must be one of"),
        ({"scaling": {"sliding": {}}}, ValueError, "pass one, such as scaling['sliding']"),
        ({"scaling": DYNAMIC}, ValueError, "needs the key 'max_position_embeddings'"),
        ({"scaling": longrope(4)}, ValueError, "'factor', or the config's 'max_position_"),
        ({"scaling": longrope(3)}, ValueError, "'short_factor' has 3 entries, but there are 4"),
        ({"scaling": longrope(4) | {"long_factor": 2}}, TypeError, "must be a list, not int"),
        ({"scaling": longrope(4) | {"long_factor": [0] * 4}}, ValueError, "must be positive"),
        ({"scaling": {"mrope_section": [1, 1, 1]}}, ValueError, "adds up to 3, but there are 4"),
        ({"scaling": {"mrope_section": [2, 2]}}, ValueError, "must list 3 numbers of pairs"),
        ({"scaling": {}}, ValueError, "[3, 1, 2], which does not broadcast to [1, 2]"),
    ],
)
def test_bad_arguments(changes, error, message):
    shape = (3, 1, 2) if changes["scaling"].keys() <= {"mrope_section"} else (2,)
    with pytest.raises(error, match=re.escape(message)):
        kgen.ops.rope(np.ones((1, 2, 1, 8), np.float32), positions=np.ones(shape, int), **changes)
