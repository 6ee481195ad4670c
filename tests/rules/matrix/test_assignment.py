"""Which leaves Muon and SOAP update as matrices, and along which axes."""

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers as Numbers

import jaxopt_lessons as jl

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(
    ("name", "shape", "rule"),
    [
        *(
            (name, (50, 8), "AdamW")
            for name in (
                *("params.Embed_0.embedding", "embed/embeddings", "transformer.wte.weight"),
                *("model.embed_tokens.weight", "tok_emb.weight", "shared.weight", "lm_head.weight"),
                *("head.kernel", "classifier.1.weight", "fc.weight", "output.weight"),
                *("attention.query.bias", "blocks.LayerNorm_0.scale", "h.ln_1.weight"),
            )
        ),
        ("conv.bias", (8, 1, 1), "AdamW"),
        ("vit.pos_embedding", (1, 50, 8), "AdamW"),
        ("Dense_0.kernel", (4, 8), "Muon, 4 inputs × 8 outputs"),
        ("mlp/~/linear_0.w", (4, 8), "Muon, 4 inputs × 8 outputs"),
        ("layer.0.output.dense.weight", (4, 8), "Muon, 8 inputs × 4 outputs"),
        ("mlp.fc.weight", (4, 8), "Muon, 8 inputs × 4 outputs"),
        ("multi_head_attention/query.w", (4, 8), "Muon, 4 inputs × 8 outputs"),
        ("MultiHeadAttention_0.query.kernel", (8, 2, 4), "Muon, 8 inputs × 8 outputs"),
        ("attention.out.kernel", (2, 4, 8), "Muon, 8 inputs × 8 outputs"),
        ("Conv_0.kernel", (5, 4, 8), "Muon, 20 inputs × 8 outputs"),
        ("stem.kernel", (3, 3, 4, 8), "Muon, 36 inputs × 8 outputs"),
        ("features.0.weight", (8, 4, 3, 3), "Muon, 36 inputs × 8 outputs"),
        ("downsample.0.weight", (8, 4, 1, 1), "Muon, 4 inputs × 8 outputs"),
    ],
)
def test_the_path_and_shape_select_the_rule(name, shape, rule):
    table = jl.describe(jl.muon(0.1), {name: jax.ShapeDtypeStruct(shape, "float32")})
    assert table.endswith(f"  {rule}")


def get_muon_paths(params, **options):
    rows = jl.describe(jl.chain(jl.muon(0.1, **options)), params).splitlines()
    return {row.split()[0] for row in rows if "Muon" in row}


def test_assignment_in_flax_and_equinox_models():
    key = jax.random.key(0)
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        tokens=nnx.Embed(9, 8, rngs=rngs),
        attend=nnx.MultiHeadAttention(2, 8, rngs=rngs),
        head=nnx.Linear(8, 9, rngs=rngs),
    )
    kernels = {f"attend.{name}.kernel" for name in ("query", "key", "value", "out")}
    assert get_muon_paths(nnx.state(model)) == kernels
    model = {"embedding": eqx.nn.Embedding(9, 8, key=key), "conv": eqx.nn.Conv2d(3, 4, 3, key=key)}
    assert get_muon_paths(eqx.filter(model, eqx.is_array)) == {"conv.weight"}


@pytest.mark.parametrize(
    "assign",
    [
        {"head.*": "muon", "a.*": "adamw"},
        lambda name, leaf: {"head.kernel": Numbers(0, 1), "a.kernel": "adamw"}.get(name),
    ],
)
def test_assign_overrides_the_default(assign):
    params = {name: {"kernel": jnp.ones((2, 3))} for name in ("a", "b", "head")}
    assert get_muon_paths(params, assign=assign) == {"b.kernel", "head.kernel"}


@pytest.mark.parametrize("optimizer", [jl.muon, jl.soap])
@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("blocks.kernel", (4, 32, 32), {}, r"'blocks.kernel'.*layer_axis=\{'blocks.kernel': 0\}"),
        ("blocks.query.kernel", (4, 32, 32), {}, "ambiguous"),
        ("blocks.query.kernel", (4, 32, 4, 8), {}, "ambiguous"),
        ("blocks.conv.kernel", (4, 3, 3, 8, 8), {}, "ambiguous"),
        ("experts.weight", (4, 8, 8), {}, "ambiguous"),
        ("w", (4, 4), {"assign": {"typo": "adamw"}}, "'typo' matches none of 'w'"),
        ("w", (4, 4), {"assign": "sgd"}, "gives 'sgd' for 'w'"),
        ("w", (4, 4), {"assign": Numbers(0, 2)}, "output_axis=2 must be disjoint axes"),
        ("w", (4, 4), {"layer_axis": 2}, "layer_axis is 2 for 'w'"),
    ],
)
def test_ambiguous_or_invalid_axes_raise_at_init(optimizer, name, shape, options, message):
    with pytest.raises(ValueError, match=message):
        optimizer(0.1, **options).init({name: jnp.ones(shape)})
    with pytest.raises(TypeError, match="takes real matrices, but 'w' is complex64"):
        optimizer(0.1).init({"w": jnp.ones((2, 2), "complex64")})
