"""Writes a random valid program, and picks the sizes of one call to it.

A size is a capital letter, and its index variables are that letter in lower case and a digit. `S`
stands for `*S`, and `J` for the constant 2.
"""

import math
import random
from dataclasses import dataclass, field, replace

from . import values
from .values import Value

EXTENTS = [1, 2, 3, 4, 5, 8, 8, 9, 12, 16, 16, 17, 24, 32, 40, 64, 72, 130]
TESTS = ["{} < {}", "{} >= {}", "{} == {}", "not {} != 1 or {} > 0", "{} and {} <= 1"]
SUBSCRIPTS = [
    *("({a} + 1)", "({a} - 2)", "({a} + {b} - 1)", "(2 * {a} + {b})", "(7 - {a})", "({a} // 2)"),
    *("(({a} - {b}) // 3)", "(({a} + 3) % 5)", "({a} * {b})", "({a} * 1073741824 + {b})"),
    *("({a} * 4294967296 - {b})", "({a} + 2147483647)", "(minimum({a}, 3))"),
]


@dataclass
class Tensor:
    name: str
    kind: str
    # Each axis is a list of segments, and each segment a string of sizes.
    axes: list
    role: str
    # For subscripts and bounds, the size that the elements point into.
    points_into: str = ""
    content: Value = field(default_factory=lambda: Value("", 3))

    def views(self):
        """The name and the sizes of each segment."""
        count = max(map(len, self.axes), default=1)
        return [
            (
                f"{self.name}.{i}" if count > 1 else self.name,
                "".join(axis[i % len(axis)] for axis in self.axes),
            )
            for i in range(count)
        ]

    def declaration(self):
        def spell(part):
            names = [{"S": "*S", "J": "2"}.get(size, size) for size in part]
            return names[0] if len(names) == 1 else f"({', '.join(names)})"

        axes = ", ".join(" + ".join(map(spell, axis)) for axis in self.axes)
        return f"{self.name}: {'inout ' * (self.role == 'inout')}{self.kind}[{axes}]"


def size_of(variable):
    return variable[0].upper()


class Program:
    def __init__(self, seed, fp8="f8e4m3"):
        self.random = pick = random.Random(seed)
        # Tensor cores need shapes, types and layouts that chance alone seldom gives.
        self.matrices = self.chance(0.35)
        extents = [8, 16, 16, 24, 32, 48, 80, 9, 33] if self.matrices else EXTENTS
        self.sizes = {name: pick.choice(extents) for name in "ABCD"} | {"J": 2}
        if pick.random() < 0.08:
            self.sizes[pick.choice("ABCD")] = 0
        self.star = [pick.choice([1, 2, 3, 8]) for _ in range(pick.randrange(3))]
        self.sizes["S"] = math.prod(self.star)
        self.names = pick.sample("ABCD", pick.randint(2, 4)) + pick.sample("JS", pick.randrange(3))
        self.floats = ["f32", "f16", "f16", "bf16"]
        self.kinds = [*self.floats, *self.floats, "i8", "i32", "i64", "u8", "bool", fp8]
        self.most_points = 150_000 if self.matrices else 12_000
        self.factor = pick.choice(["f16", "f16", "bf16", "f32", "i8", fp8])
        if self.matrices:
            self.names, self.kinds = [*"ABCD", *self.names[-1:]], self.kinds + [self.factor] * 12
            self.names = list(dict.fromkeys(self.names))
        self.tensors, self.lines, self.callees = [], [], []
        self.domain = ""
        self.smooth = pick.random() < 0.4
        self.bounded = pick.choice([0.1, 0.1, 0.1, 0.9])
        # With few types and sizes, statements meet in memory, and results can take that of inputs.
        crowded = not self.matrices and self.chance(0.4)
        if crowded:
            self.kinds, self.names = ["f32"], self.names[:2] + ["J"] * self.chance(0.3)
            self.sizes[self.names[0]] = pick.choice([12, 40, 130, 300])
        forms = [self.define] * 4 + [self.update] * (8 if crowded else 2) + [self.call]
        forms += [self.ride, self.score, self.add, self.slide, self.scan]
        for _ in range(pick.randrange(9 if crowded else 6)):
            pick.choice(forms)()
        pick.choice([lambda: self.define("output")] * 3 + [self.update])()
        if "S" in self.names:
            self.declare("f32", [["S"]], "input")
        self.source = self.text()

    def chance(self, probability):
        return self.random.random() < probability

    def having(self, *roles):
        return [tensor for tensor in self.tensors if tensor.role in roles]

    def declared_sizes(self):
        declared = self.having("input", "inout", "output")
        return sorted({s for t in declared for _, sizes in t.views() for s in sizes} - set("JS"))

    def text(self):
        parameters = [each.declaration() for each in self.having("input", "inout")]
        results = ", ".join(each.declaration() for each in self.having("output"))
        dynamic = ", ".join(size for size in self.declared_sizes() if self.chance(0.3))
        head = f"op main({', '.join([*parameters, 'scale: f32 = 2'])})"
        head += f" -> ({results})" * bool(results) + f" dynamic({dynamic})" * bool(dynamic)
        body = "".join(f"  {line}\n" for line in self.lines)
        return "".join(["fn less(p, q) = p - q\n", *self.callees, f"{head} {{\n{body}}}\n"])

    def shape_of(self, tensor):
        shape = []
        for axis in tensor.axes:
            shape += self.star if axis == ["S"] else [sum(map(self.count, axis))]
        return tuple(shape)

    def count(self, sizes, least=0):
        return math.prod(max(self.sizes[size_of(each)], least) for each in sizes)

    # Tensors and variables.

    def declare(self, kind, axes, role, **more):
        tensor = Tensor(f"{role[:3]}{len(self.tensors)}", kind, axes, role, **more)
        tensor.content = replace(tensor.content, integer=kind[0] == "i")
        self.tensors.append(tensor)
        return tensor

    def group(self, sizes, segments=True):
        """Axes whose first segments have these sizes."""
        axes = []
        for size in sizes:
            if axes and "S" not in size + axes[-1][0] and self.chance(0.2):
                axes[-1][0] += size
            else:
                axes.append([size])
        plain = [axis for axis in axes if axis != ["S"]]
        if segments and plain and self.chance(0.12):
            axis = self.random.choice(plain)
            axis.append(min(self.random.sample("ABCD", 2), key=self.sizes.get))
        return axes

    def pick_sizes(self, most, scope=()):
        sizes = ""
        for size in self.random.choices(self.names, k=most):
            known = sizes + "".join(map(size_of, scope))
            repeats = size in known and (size == "S" or self.chance(0.6))
            if not repeats and self.count(known + size, 1) <= self.most_points:
                sizes += size
        return sizes

    @staticmethod
    def variables(sizes, scope=()):
        named = list(scope)
        for size in sizes:
            named.append(f"{size.lower()}{sum(size_of(each) == size for each in named)}")
        return named[len(scope) :]

    # Values.

    def read(self, tensor, name, subscripts, scope):
        plain = [each for each in subscripts if each[0] != "("]
        bound = {v for v in scope if any(v in each for each in plain)}
        text, size = f"{name}[{', '.join(subscripts)}]", tensor.content.size
        if plain != subscripts and self.chance(0.85):
            text, size = f"pad({text}, {self.random.choice('001')})", max(size, 1)
        return replace(tensor.content, text=text, size=size, bound=frozenset(bound))

    def computed(self, scope):
        """A subscript in parentheses. Some run out of range, and some wrap round."""
        a, b = (self.random.choice([*scope, "1"]) for _ in "ab")
        return self.random.choice(SUBSCRIPTS).format(a=a, b=b)

    def pointer(self, size, scope):
        """An element of a new tensor of different subscripts, some of them out of range."""
        used = self.random.sample(scope, min(len(scope), self.random.randrange(3)))
        axes = [[size_of(each)] for each in used]
        kind = self.random.choice(["i32", "i64"])
        tensor = self.declare(kind, axes, "input", points_into=size)
        tensor.content = replace(tensor.content, size=self.count(used) + self.sizes[size] + 2)
        return self.read(tensor, tensor.name, used, scope)

    def bound(self, size, scope):
        """Reductions often stop at the same place."""
        earlier = [t for t in self.tensors if t.points_into == size and not t.axes]
        if earlier and self.chance(0.7):
            return f"{earlier[0].name}[]"
        return self.pointer(size, scope if self.chance(0.5) else []).text

    def header(self, variable, scope):
        def bound():
            if scope and self.chance(0.3):
                return self.computed(scope)
            return self.bound(size_of(variable), scope)

        lower, upper = (self.random.choice(["<", "<="]) for _ in "lu")
        if self.chance(0.4):
            variable_text = f"{bound()} {lower} {variable}"
            return variable_text + (f" {upper} {bound()}" if self.chance(0.7) else "")
        return f"{variable} {upper} {bound()}"

    def subscript(self, size, scope, gathers):
        if gathers and size != "S" and self.chance(0.4):
            return self.computed(scope)
        fitting = [each for each in scope if size_of(each) == size]
        if fitting and (size == "S" or self.chance(0.88)):
            return self.random.choice(fitting)
        if size == "S":
            return None
        if self.sizes[size] and self.chance(0.9 if size == "J" else 0.5):
            return str(self.random.randrange(self.sizes[size]))
        return self.pointer(size, scope).text if gathers else None

    def load(self, scope, needed=(), exact=False, kind=None):
        """Prefers what was written last, so that statements depend on each other."""
        for tensor in self.tensors[::-1] * 3:
            if tensor.points_into or (exact and not tensor.content.exact) or self.chance(0.55):
                continue
            name, sizes = self.random.choice(tensor.views())
            wanted = [size_of(each) for each in needed]
            if any(wanted.count(size) > sizes.count(size) for size in wanted):
                continue
            subscripts, left = [], self.random.sample(list(needed), len(needed))
            for size in sizes:
                own = next((each for each in left if size_of(each) == size), None)
                left = [each for each in left if each != own]
                subscripts.append(own or self.subscript(size, scope, self.chance(0.25)))
            if None not in subscripts and kind in (None, tensor.kind):
                return self.read(tensor, name, subscripts, scope)
        used = [each for each in scope if each in needed or (not kind and self.chance(0.6))]
        if self.chance(0.4):
            self.random.shuffle(used)
        axes = self.group([size_of(each) for each in used])
        tensor = self.declare(kind or self.random.choice(self.kinds), axes, "input")
        return self.read(tensor, tensor.views()[0][0], used, scope)

    def covering(self, scope, needed, depth, exact=False):
        """A value that gives each needed variable its extent."""
        value = self.value(scope, depth, exact)
        if set(needed) <= value.bound:
            return value
        load = self.load(scope, needed, exact)
        return load if depth == 0 else values.binary(self.random.choice("+*"), load, value)

    def value(self, scope, depth, exact=False):
        pick = self.random

        def part(exact=exact):
            return self.value(scope, depth - 1, exact)

        if depth <= 0:
            if self.chance(0.85):
                return self.load(scope, exact=exact)
            leaves = [Value("scale", 2), Value("2", 2, True), Value("1.0", 1)]
            return pick.choice(leaves + [Value(v, self.count([v]), True) for v in scope])
        form = pick.choices(
            ["binary", "unary", "where", "cast", "smooth", "reduce", "product", "integers", "step"],
            [
                5,
                1,
                1,
                1,
                3 * (self.smooth and not exact),
                4,
                (3 + 20 * self.matrices) * (len(scope) > 1),
                1.5,
                0.7,
            ],
        )[0]
        if form == "binary":
            return values.binary(pick.choice([*"++-**", "maximum", "minimum"]), part(), part())
        if form == "integers":
            name = pick.choice(["//", "%", "<<", ">>", "&", "|", "^"])
            return values.on_integers(name, part(True), part(True))
        if form == "step":
            return values.step(pick.choice(["floor", "round", "isnan", "e2m1"]), part(True))
        if form == "unary":
            x = part()
            text = pick.choice(["(-{})", "abs({})", "relu({})", "less(0, {})", "clamp({}, -1, 2)"])
            return replace(x, text=text.format(x.text))
        if form == "where":
            return values.where(pick.choice(TESTS), part(True), part(True), part(), part())
        if form == "cast":
            x = part()
            return values.cast(pick.choice(self.kinds if x.exact else self.floats), x)
        if form == "smooth":
            name = pick.choice([*values.SMOOTH, "sin", "cos", "exp", "rsqrt", "/", "exp2", "log1p"])
            return values.smooth(name, part())
        own = self.variables(self.pick_sizes(pick.choice([1, 1, 2]), scope), scope)
        if not own:
            return part()
        if form == "product" and not set(own) & set(scope):
            return self.product(scope, own, depth, exact)
        return self.reduction(scope, own, depth, exact)

    def reduction(self, scope, own, depth, exact):
        names = ["sum", "sum", "max", "min", "argmax", "argmin"] + ["mean", "var", "logsumexp"] * (
            self.smooth and not exact
        )
        name = self.random.choice(names)
        # Dropping variables gives reductions that keep fewer axes than their statement.
        kept = [each for each in scope if each not in own and self.chance(0.8)]
        x = self.covering(
            kept + own, own, self.random.randrange(depth), exact or name.startswith("arg")
        )
        header = [
            self.header(v, kept) if v[0] != "s" and self.chance(self.bounded) else v for v in own
        ]
        text, count = ", ".join(header), self.count(own)
        return values.reduce(name, text, own, count, count == 0 or "<" in text, x)

    def product(self, scope, own, depth, exact):
        pick = self.random
        kept, kind = pick.sample(scope, len(scope)), self.factor
        sides = [[kept[0]], [kept[1]]]
        for variable in kept[2:]:
            for side in pick.choice([sides[:1], sides[1:], sides]):
                side.append(variable)
        factors = []
        for side in sides:
            used = [each for each in scope if each in side] + own
            factor = self.load(used, used, exact, kind if self.chance(0.85) else None)
            if self.chance(0.25):
                factor = self.covering(used, used, depth - 1, exact)
                factor = values.cast(kind if factor.exact else "f16", values.clamp(factor, 100))
            factors.append(factor)
        term = values.binary("*", *factors)
        if self.chance(0.2):
            term = values.binary("*", self.load(scope, exact=exact), term)
        return values.reduce("sum", ", ".join(own), own, self.count(own), False, term)

    # Statements.

    def next_domain(self):
        ranks = [2, 2, 3] if self.matrices else [0, 1, 2, 2, 3, 3, 3, 4]
        if not self.domain or self.chance(0.45):
            self.domain = self.pick_sizes(self.random.choice(ranks))
        return self.domain

    def define(self, role=None):
        role = role or self.random.choice(["temporary", "temporary", "output"])
        sizes = self.next_domain()
        if role == "output" and self.chance(0.2):
            sizes = self.random.sample(sizes, len(sizes))
        axes = self.group(sizes) if role == "output" else [[size] for size in sizes]
        kind = self.random.choice(self.kinds)
        tensor = Tensor(f"{role[:3]}_{len(self.lines)}", kind, axes, role)
        written = []
        for name, own in tensor.views():
            scope = self.variables(own)
            for j in "01" if "j0" in scope and self.chance(0.7) else ["j0"]:
                free = [each for each in scope if each != "j0" or j == "j0"]
                needed = free if role == "temporary" else []
                exact = role == "output" and kind not in self.floats
                x = self.covering(free, needed, self.random.choice([0, 1, 1, 2, 2, 3]), exact)
                if role == "output":
                    x = values.stored(kind, x)
                elif j != "j0":
                    x = values.cast("f32", x)
                written.append(x)
                self.lines.append(f"{name}[{', '.join(scope).replace('j0', j)}] = {x.text}")
        tensor.kind = kind if role == "output" else ""
        tensor.content = worst(written)
        self.tensors.append(tensor)

    def assign(self, role, scope, x):
        """A new tensor over `scope`, and its element there."""
        kind = "f32" if role == "output" else ""
        x = values.stored("f32", x) if kind else x
        axes = [[size_of(each)] for each in scope]
        tensor = Tensor(f"{role[:3]}_{len(self.lines)}", kind, axes, role, content=worst([x]))
        self.tensors.append(tensor)
        self.lines.append(f"{tensor.name}[{', '.join(scope)}] = {x.text}")
        return self.read(tensor, tensor.name, scope, scope)

    def reduce(self, variable, x, bound=None):
        names = ["sum", "max", "min"] + ["argmax"] * x.exact + ["mean", "var"] * self.smooth
        header, count = f"{variable} < {bound}" if bound else variable, self.count([variable])
        name = self.random.choice(names)
        return values.reduce(name, header, [variable], count, bool(bound) or count == 0, x)

    def ride(self):
        """Two reductions of one sweep, of which one keeps fewer axes and reads nothing more."""
        scope = self.variables(self.pick_sizes(3))
        if len(scope) < 2:
            return
        *kept, swept = scope
        fewer = [each for each in kept if self.chance(0.3)]
        bound = self.bound(size_of(swept), []) if swept[0] != "s" and self.chance(0.3) else None
        x, w = (self.load([*axes, swept], [*axes, swept]) for axes in (fewer, kept))
        small = self.reduce(swept, x, bound)
        if self.chance(0.6):
            small = self.assign("temporary", fewer, small)
        large = self.reduce(swept, values.binary("*", w, x), bound)
        self.assign("output", kept, values.binary("+", *self.random.sample([small, large], 2)))

    def score(self):
        """A value that is read only below a bound."""
        scope = self.variables(self.pick_sizes(self.random.choice([1, 2, 3])))
        own = self.variables(self.pick_sizes(1, scope), scope)
        if not own or not scope or scope[-1][0] == "s":
            return
        *kept, swept = scope
        x = self.reduce(own[0], self.load(scope + own, scope + own))
        for _ in range(self.random.randrange(3) if kept else 0):
            x = values.binary("+", x, self.product(scope, own, 1, False))
        if self.chance(0.4):
            x = values.cast(self.random.choice(self.floats), x)
        x, bound = self.assign("temporary", scope, x), self.bound(size_of(swept), kept)
        self.assign(
            "output", kept, values.binary("+", *(self.reduce(swept, x, bound) for _ in "ab"))
        )

    def update(self):
        pick = self.random
        if not self.having("inout") or self.chance(0.35):
            self.declare(pick.choice(self.kinds), self.group(self.next_domain()), "inout")
        tensor = pick.choice(self.having("inout"))
        name, sizes = pick.choice(tensor.views())
        subscripts = self.variables(sizes)
        scope = list(subscripts)
        places = [i for i, size in enumerate(sizes) if size != "S"]
        if places and self.chance(0.5):
            place = pick.choice(places)
            size, variable = sizes[place], subscripts[place]
            if self.sizes[size] and self.chance(0.5):
                scope.remove(variable)
                subscripts[place] = str(pick.randrange(self.sizes[size]))
            else:
                at = self.declare("i32", [[size]], "input", points_into=size)
                subscripts[place] = f"{at.name}[{variable}]"
        exact = tensor.kind not in self.floats
        x = self.value(scope, pick.randrange(3), exact)
        if self.chance(0.5):
            x = values.binary(pick.choice("+*"), self.read(tensor, name, subscripts, scope), x)
        x = values.stored(tensor.kind, x)
        self.lines.append(f"{name}[{', '.join(subscripts)}] = {x.text}")
        tensor.content = worst([tensor.content, x])

    def add(self):
        """`+=`, at subscripts that may repeat."""
        pick = self.random
        written = [t for t in self.having("inout", "output") if t.kind in ("f32", "i32", "i64")]
        if not written or self.chance(0.2):
            written = [self.declare("f32", self.group(self.next_domain()), "inout")]
        tensor = pick.choice(written)
        name, sizes = pick.choice(tensor.views())
        subscripts = self.variables(sizes)
        scope, picking = list(subscripts), set()
        for place, size in enumerate(sizes):
            if size != "S" and self.chance(0.4):
                scope.remove(subscripts[place])
                if self.sizes[size] and self.chance(0.3):
                    subscripts[place] = str(pick.randrange(self.sizes[size]))
                    continue
                own = [f"{each.lower()}9" for each in self.pick_sizes(1, scope).replace("S", "")]
                used = list(dict.fromkeys(own + [v for v in scope if self.chance(0.3)]))
                at = self.declare("i32", [[size_of(v)] for v in used], "input", points_into=size)
                subscripts[place] = f"{at.name}[{', '.join(used)}]"
                scope += [v for v in own if v not in scope]
                picking.update(used)
        count = self.count(picking - set(subscripts), 1)
        x = values.cast("i8", values.clamp(self.value(scope, pick.randrange(3), True), 20))
        if tensor.content.exact and tensor.content.size < 2**20 and count < 2**14:
            self.lines.append(f"{name}[{', '.join(subscripts)}] += {x.text}")
            tensor.content = replace(tensor.content, size=tensor.content.size + count * 20)

    def slide(self):
        """A window along some axes, as in pooling or, with a weight, convolution."""
        pick, scope = self.random, self.variables(self.next_domain())
        kind = self.factor if self.matrices else pick.choice(self.floats)
        own = self.variables(self.pick_sizes(1, scope).replace("S", ""), scope)
        weighted = own and scope and "s0" not in scope[-1:] and self.chance(0.6)
        rows = scope[:-1] if weighted else scope
        x = self.declare(kind, [[size_of(v)] for v in rows + own], "input")
        step, start = pick.choice([1, 1, 2, 3]), pick.choice([0, -1, 2])
        moved = [v if v == "s0" or self.chance(0.4) else f"({step} * {v} + r)" for v in rows]
        term = self.read(x, x.name, moved + own, rows + own)
        if weighted:
            weight = self.declare(kind, [[size_of(v)] for v in scope[-1:] + own], "input")
            term = values.binary("*", term, self.read(weight, weight.name, scope[-1:] + own, scope))
        header = ", ".join([f"{start} <= r < {start + 3}", *own])
        name = "sum" if weighted else pick.choice(["sum", "max", "min"])
        count = 3 * self.count(own)
        self.assign("output", scope, values.reduce(name, header, own, count, count == 0, term))

    def scan(self):
        """The prefixes or suffixes along one axis, perhaps with a further bound."""
        pick, scope = self.random, self.variables(self.next_domain())
        along = [each for each in scope if size_of(each) not in "JS"]
        if not along:
            return
        edge = pick.choice(along)
        (own,) = self.variables(size_of(edge), scope)
        others = [each for each in scope if each != edge]
        term = self.covering([*others, own], [own], pick.randrange(3))
        test, bound = pick.choice(["<", "<="]), self.bound(size_of(edge), others)
        header = pick.choice(
            [f"{own} {test} {edge}", f"{edge} {test} {own}"] * 2
            + [f"{bound} <= {own} {test} {edge}", f"{edge} {test} {own} < {bound}"]
        )
        name = pick.choice(["sum", "sum", "max", "min"])
        x = values.reduce(name, header, [own], self.count([own]), True, term)
        x = values.binary("+", x, self.load(scope, scope))
        self.assign(pick.choice(["temporary", "output"]), scope, x)

    def call(self):
        """The callee sees each axis whole, and the target splits it another way."""
        whole = [
            t
            for t in self.tensors
            if t.axes and len(t.views()) == 1 and ["S"] not in t.axes and not t.points_into
        ]
        if not whole:
            return self.define()
        source, kind = self.random.choice(whole[-3:]), self.random.choice(self.floats)
        scope = [f"i{i}" for i in range(len(source.axes))]
        swept = self.random.randrange(len(scope))
        count = self.count(source.axes[swept][0])
        x = replace(source.content, text=f"x[{', '.join(scope)}]")
        name = self.random.choice(["sum", "max"])
        other = values.reduce(name, scope[swept], [], count, count == 0, x)
        other = self.random.choice([other, Value(scope[swept], count, True)])
        y = values.stored(kind, values.binary("-", x, other))
        axes, callee = ", ".join(scope).upper(), f"f{len(self.callees)}"
        body = f"y[{', '.join(scope)}] = {y.text}"
        self.callees.append(f"op {callee}(x: T[{axes}]) -> (y: {kind}[{axes}]) {{ {body} }}\n")
        split = any(len(axis[0]) > 1 for axis in source.axes)
        role = "output" if split or self.chance(0.3) else "temporary"
        target = self.declare(
            kind, [[axis[0][::-1]] for axis in source.axes], role, content=worst([y])
        )
        self.lines.append(f"{target.name} = {callee}({source.name})")
        return None


def worst(written):
    return Value(
        "",
        max(x.size for x in written),
        all(x.integer for x in written),
        max(x.error for x in written),
    )
