"""What the benchmark measures: one `Case` for each row of its tables."""

import dataclasses
import functools
import importlib.util
import itertools
import re
from collections.abc import Callable

import contenders
import jax
import optax
import optax.contrib

import jaxopt_lessons as jl

RATE = 1e-3
# Each rule as a factory's name and the keywords that give both libraries the same mathematics.
# Muon has a table of its own, and optax has no SOAP.
RULES = {name: (name, {}) for name in jl.OPTIMIZERS if name != "soap"} | {
    "momentum": ("sgd", {"momentum": 0.9}),
    "adadelta": ("adadelta", {"rho": 0.9}),
}
TORCH = {"momentum": ("SGD", {"momentum": 0.9}), "adam": ("Adam", {}), "adagrad": ("Adagrad", {})}
TREES = ["mlp", "resnet50", "gpt2", "small"]
LARGE = ["resnet50", "gpt2"]


def build(library, rule, **options):
    name, shared = RULES[rule]
    if not hasattr(library, name):
        library = library.contrib
    return getattr(library, name)(RATE, **shared, **options)


@dataclasses.dataclass(frozen=True)
class Case:
    """Our step against its peers'. Each side is a function of the params and the gradients."""

    row: str
    tree: str
    ours: Callable
    peers: list[Callable]  # the fastest of them counts
    dtype: str = "float32"
    compiles: bool = False
    remark: Callable | None = None  # from the params to more text for the cell
    column: str | None = None  # if it is not the tree's name


def against_optax(row, tree, rule, interface=contenders.jitted, ours=None, peer=None, **details):
    sides = ours or build(jl, rule), peer or build(optax, rule)
    ours, peer = (functools.partial(interface, tx) for tx in sides)
    return Case(row, tree, ours, [peer], **details)


def rules():
    """Float32, jitted, against optax."""
    return [against_optax(rule, tree, rule) for tree in TREES for rule in RULES if rule != "muon"]


def floor():
    """Against the floor: a copy in place of the fewest bytes that the step must move."""
    for tree in LARGE:
        for rule in ("sgd", "momentum", "rmsprop", "adadelta", "adam"):
            ways = contenders.jitted, contenders.copying
            ours, copy = (functools.partial(way, build(jl, rule)) for way in ways)
            yield Case(rule, tree, ours, [copy])


def precision():
    """Half precision and 8 bits, against optax on the same weights with its default state."""
    for tree in TREES:
        for rule in ("momentum", "rmsprop", "adam"):
            yield against_optax(f"{rule}, bfloat16 weights", tree, rule, dtype="bfloat16")
        for dtype in ("bfloat16", "int8"):
            narrow = build(jl, "adam", state_dtype=dtype)
            yield against_optax(f"adam, {dtype} state", tree, "adam", ours=narrow)
        paired = jl.packed(build(jl, "adam", state_dtype="bfloat16"))
        yield against_optax("adam, bfloat16 state, packed", tree, "adam", ours=paired)


def interfaces():
    """Other ways to call a step, against optax called in the same way."""
    ways = {
        "un-jitted update": contenders.unjitted_update,
        "un-jitted whole step": contenders.unjitted,
        "in a scan": contenders.in_scan,
        "in a chain, after clipping": contenders.in_chain,
        "under nnx.Optimizer": contenders.in_nnx,
    }
    presets = {"torch": jl.presets.torch.Adam(), "Keras": jl.presets.keras.Adam()}
    for tree in ("mlp", "resnet50", "small"):
        for rule in ("momentum", "adam"):
            for name, way in ways.items():
                yield against_optax(f"{rule}, {name}", tree, rule, way)
        for name, preset in presets.items():
            yield against_optax(f"adam, as the {name} preset", tree, "adam", ours=preset)


def training():
    """Forward, backward and step on a batch of 32, against optax."""
    for tree in ("mlp", "wide_mlp"):
        for rule in ("momentum", "rmsprop", "adadelta", "adam"):
            yield against_optax(rule, tree, rule, contenders.training)


def clipped(library):
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(RATE))


RECIPES = {
    "clip, AdamW": clipped,
    "skip if not finite, clip, AdamW": lambda library: library.apply_if_finite(clipped(library), 5),
    "eight accumulated steps of clip, AdamW": lambda library: library.MultiSteps(
        clipped(library), 8
    ),
}


def recipe_cases(tree, suffix="", interface=contenders.jitted, **details):
    for row, recipe in RECIPES.items():
        way = contenders.eight_times(interface) if row.startswith("eight") else interface
        yield against_optax(row + suffix, tree, None, way, recipe(jl), recipe(optax), **details)


def recipes():
    """Whole recipes, against the same recipe in optax."""
    for tree in TREES:
        yield from recipe_cases(tree)
        yield from recipe_cases(tree, ", bfloat16 weights", dtype="bfloat16")


def recipes_in_training():
    """Forward, backward and recipe on a batch of 32, against optax. Peak memory follows."""

    def peaks(recipe, params):
        sizes = (contenders.peak_bytes_of_training(recipe(x), params) for x in (jl, optax))
        return "{:.0f} MB against {:.0f}".format(*(size / 1e6 for size in sizes))

    cases = recipe_cases("wide_mlp", interface=contenders.training)
    for case, recipe in zip(cases, RECIPES.values(), strict=True):
        yield dataclasses.replace(case, remark=functools.partial(peaks, recipe))


def matrices():
    """Muon, against optax's."""
    for tree in ("gpt2_matrices", "square", "small_matrices"):
        yield against_optax("muon", tree, "muon")


def is_matrix(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def packing():
    """`jl.packed`, against optax's same optimizer unless the row names another peer."""
    masked = functools.partial(build, rule="adamw", mask=is_matrix)
    adam = jl.packed(build(jl, "adam"))
    pairs = {
        "momentum, packed": (jl.packed(build(jl, "momentum")), build(optax, "momentum")),
        "adam, packed": (adam, build(optax, "adam")),
        "adamw with a mask, packed": (jl.packed(masked(jl)), masked(optax)),
        "the same in a chain, after clipping": (
            jl.chain(jl.clip_by_global_norm(1.0), jl.packed(masked(jl))),
            optax.chain(optax.clip_by_global_norm(1.0), masked(optax)),
        ),
        "adam, packed, against optax.flatten": (adam, optax.flatten(build(optax, "adam"))),
        "adam, packed, against SGD with no state": (adam, build(optax, "sgd")),
    }
    for row, (ours, peer) in pairs.items():
        yield against_optax(row, "small", None, ours=ours, peer=peer)
    yield against_optax(
        "adam, packed, bfloat16 weights", "small", "adam", ours=adam, dtype="bfloat16"
    )


def features():
    """Each feature through each interface, against optax called in the same way."""
    rate = optax.cosine_decay_schedule(RATE, 10**6)
    adam, rules = build(optax, "adam"), ("lamb", "adafactor", "schedule_free_adamw", "prodigy")
    pairs = {
        **{row: (recipe(jl), recipe(optax)) for row, recipe in RECIPES.items()},
        **{rule: (build(jl, rule), build(optax, rule)) for rule in rules},
        "adam, packed": (jl.packed(build(jl, "adam")), adam),
        "adam, int8 state": (build(jl, "adam", state_dtype="int8"), adam),
        "torch preset, scheduled": (
            jl.presets.torch.AdamW(jl.presets.torch.CosineAnnealingLR(RATE, 10**6)),
            optax.adamw(rate),
        ),
        "Keras preset, clipped": (jl.presets.keras.AdamW(global_clipnorm=1.0), clipped(optax)),
    }
    ways = {"jit": contenders.jitted, "scan": contenders.in_scan, "un-jitted": contenders.unjitted}
    ways |= {"NNX": contenders.in_nnx}
    for tree, (name, way), row in itertools.product(("lenet", "vit_blocks"), ways.items(), pairs):
        timed = contenders.eight_times(way) if row.startswith("eight") else way
        yield against_optax(row, tree, None, timed, *pairs[row], column=f"{tree}, {name}")


def torch():
    """Against the faster of torch's fused and foreach steps, on the CPU."""
    for tree in TREES:
        for rule, (name, options) in TORCH.items():
            peers = [
                functools.partial(contenders.in_torch, name, {"lr": RATE, kernel: True, **options})
                for kernel in ("fused", "foreach")
            ]
            yield Case(rule, tree, functools.partial(contenders.jitted, build(jl, rule)), peers)
        peer = functools.partial(contenders.in_torch, "AdamW", {"fused": True}, max_norm=1.0)
        yield Case("clip, AdamW", tree, functools.partial(contenders.jitted, clipped(jl)), [peer])
    ours = functools.partial(contenders.jitted, build(jl, "muon"))
    yield Case("muon", "gpt2_matrices", ours, [functools.partial(contenders.in_torch, "Muon", {})])
    if importlib.util.find_spec("torchao"):
        ours = functools.partial(contenders.jitted, build(jl, "adam", state_dtype="int8"))
        peer = functools.partial(contenders.in_torch, "Adam8bit", {}, module="torchao.optim")
        yield Case("adam, int8 state, against torchao's", "gpt2_matrices", ours, [peer])


def compiling():
    """Tracing and compiling a step, against optax."""
    case = functools.partial(against_optax, interface=contenders.compiling, compiles=True)
    for tree in ("mlp", "resnet50", "small"):
        for rule in ("momentum", "rmsprop", "adam"):
            yield case(f"compiling {rule}", tree, rule)
        yield case("compiling lamb", tree, "lamb")
        yield case("compiling adam, bfloat16 weights", tree, "adam", dtype="bfloat16")
        yield case("compiling adam, packed", tree, "adam", ours=jl.packed(build(jl, "adam")))
        narrow, wide = build(jl, "adam", state_dtype="bfloat16"), build(jl, "adam")
        yield case("with bfloat16 state, against our float32", tree, None, ours=narrow, peer=wide)


def headline():
    """The main rows of the other tables, against optax."""
    chosen = {
        rules: "adam|momentum|lamb|adafactor",
        precision: "adam, (bfloat16 weights|int8 state)",
        recipes: "[^,]*(, clip)?, AdamW",
        packing: "adam, packed",
        matrices: "muon",
        compiling: "compiling adam",
    }
    cases = (x for table, rows in chosen.items() for x in table() if re.fullmatch(rows, x.row))
    columns = {"gpt2_blocks": "large", "gpt2_matrices": "large", "small": "1,000 small leaves"}
    for case in cases:
        tree = "gpt2_blocks" if case.tree == "gpt2" else case.tree
        is_slow_to_build = tree == "small" and re.search("lamb|adafactor|int8|skip|accum", case.row)
        if tree in columns and not is_slow_to_build:
            yield dataclasses.replace(case, tree=tree, column=columns[tree])


TABLES = {
    table.__name__: table
    for table in (
        headline,
        rules,
        floor,
        precision,
        interfaces,
        recipes,
        recipes_in_training,
        matrices,
        training,
        packing,
        features,
        torch,
        compiling,
    )
}
