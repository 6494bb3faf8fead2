"""A program at each limit runs, on a small stack, and one just past it is refused."""

import pytest

import kgen

HEAD = "op f(x: f32[N]) -> (y: f32[N])"


def with_value(value, definitions=()):
    return "\n".join([*definitions, f"{HEAD} {{ y[n] = {value} }}"])


def bytes_long(count):
    return with_value("x[n]").ljust(count, "#")


def parentheses(count):
    return with_value("(" * count + "x[n]" + ")" * count)


def terms(count):
    return with_value("x[n]" + " + 1" * count)


def expanded_terms(count):
    fns = [f"fn g{i}(a) = g{i + 1}(a)" + " + 1" * len(range(i, count, 8)) for i in range(8)]
    return with_value("g0(x[n])", [*fns, "fn g8(a) = a"])


def arguments(count):
    names = ", ".join(f"a{i}" for i in range(count))
    return with_value("g(" + "1, " * (count - 1) + "x[n])", [f"fn g({names}) = a0 + a{count - 1}"])


def nested_fns(count):
    fns = [f"fn g{i}(a) = g{i + 1}(a) + 1" for i in range(1, count)]
    return with_value("g1(x[n])", [*fns, f"fn g{count}(a) = a + 1"])


def nested_ops(count):
    head = HEAD.replace(" f(", " g{}(")
    ops = [f"{head.format(i)} {{ t = g{i + 1}(x); y[n] = t[n] + 1 }}" for i in range(1, count)]
    return "\n".join(
        [*ops, f"{head.format(count)} {{ y[n] = x[n] + 1 }}", f"{HEAD} {{ y = g1(x) }}"]
    )


def statements(count):
    steps = "".join(f"t{i}[n] = t{i - 1}[n] + 1\n" for i in range(1, count - 1))
    return f"{HEAD} {{ t0[n] = x[n]\n{steps} y[n] = t{count - 2}[n] }}"


def axes(count):
    return f"{HEAD} {{ t[{'0, ' * (count - 1)}n] = x[n]; y[n] = t[{'0, ' * (count - 1)}n] }}"


# The largest count that is taken, what that program adds to x, and the refusal of one more.
LIMITS = [
    (bytes_long, 1 << 20, 0, "a file may have at most 1048576 bytes"),
    (parentheses, 198, 0, "nested more than 200 deep"),
    (terms, 198, 198, "nested more than 200 deep"),
    (expanded_terms, 990, 990, "nested more than 1000 deep"),
    (arguments, 256, 1, "a list may have at most 256 items"),
    (nested_fns, 32, 32, "calls are nested more than 32 deep"),
    (nested_ops, 32, 32, "calls are nested more than 32 deep"),
    (statements, 1000, 998, "at most 1000 statements"),
    (axes, 16, 0, "more than 16 axes"),
]


@pytest.mark.parametrize(("write", "most", "added", "refusal"), LIMITS)
def test_at_a_limit_and_past_it(run_python, tmp_path, write, most, added, refusal):
    (tmp_path / "a.kg").write_text(write(most))
    printed = run_python(f"""
import concurrent.futures, threading, numpy as np, kgen
def work():
    op, x = kgen.load("{tmp_path}/a.kg").f, np.float32([0, 1])
    print(op.reference(x).tolist(), op(x).tolist(), op.vjp.reference(x, x + 1).tolist())
threading.stack_size(1 << 20)
concurrent.futures.ThreadPoolExecutor(1).submit(work).result()
""")
    y = [added + 0.0, added + 1.0]
    assert printed == f"{y} {y} [1.0, 2.0]\n"
    with pytest.raises(kgen.CompileError, match=refusal):
        kgen.jit(write(most + 1)).compile(kgen.spec((2,), "f32"))


def test_an_endless_file_is_refused():
    with pytest.raises(kgen.CompileError, match="a file may have at most 1048576 bytes"):
        kgen.load("/dev/zero")


def test_imports_at_their_limit_and_past_it(tmp_path):
    for depth in range(33):
        (tmp_path / f"f{depth}.kg").write_text(f"import f{depth + 1}\n{with_value('g(x[n])')}")
    (tmp_path / "f33.kg").write_text("fn g(a) = a")
    assert kgen.load(tmp_path / "f1.kg").f
    with pytest.raises(kgen.CompileError, match="imports are nested more than 32 deep"):
        kgen.load(tmp_path / "f0.kg")


def test_a_file_that_many_import_is_read_once(tmp_path):
    """There are 2^30 ways from the first file to the last."""
    for depth in range(30):
        for side in "ab":
            (tmp_path / f"{side}{depth}.kg").write_text(f"import a{depth + 1}\nimport b{depth + 1}")
    (tmp_path / "a30.kg").write_text("fn g(a) = a")
    (tmp_path / "b30.kg").write_text("")
    (tmp_path / "top.kg").write_text("import a0\n" + with_value("g(x[n])"))
    assert kgen.load(tmp_path / "top.kg").f


def test_an_op_passed_to_itself_is_refused():
    text = "op g(x: f32[N], act: fn) -> (y: f32[N]) { y[n] = act(x[n]) }"
    with pytest.raises(ValueError, match="'act' is 'g', which is neither"):
        kgen.jit(text).compile(kgen.spec((2,), "f32"), "g")
