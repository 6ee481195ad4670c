"""The GPU benchmark's code, on a CPU with tiny trees."""

import re
import subprocess
import sys

import gpu
import jax
import offline
import pytest

from examples.train_transformer import ModelSize

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

SHAPES = [(64, 64), (8,)]


def get_cells(output, row):
    """The cells of each line of `output` that starts with `row`."""
    lines = re.findall(rf"^\| {row} \|(.*)\|$", output, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


@pytest.mark.slow
def test_timings_have_milliseconds_bandwidth_memory_and_a_training_step(capsys):
    gpu.report_timings(
        {"tiny": SHAPES}, gpu.STEP_RECIPES, ModelSize(16, 1, 8, 16), 2, 2**20, duration=0
    )
    output = capsys.readouterr().out
    for row in gpu.STEP_RECIPES:
        actual, bandwidth, peer, *_ = get_cells(output, row)[0]
        assert re.fullmatch(r"[\d.]+ ms, [\d.]+ GB", actual)
        assert re.fullmatch(r"\d+%", bandwidth) or "accumulated" in row
        assert re.fullmatch(r"[\d.]+ ms, [\d.]+ GB; [\d.]+x", peer)
    for row in "clip, AdamW", "optax: clip, AdamW":
        training, speed = get_cells(output, row)[-1]
        tokens_per_second = 2 * 8 / float(training.split()[0]) * 1e3
        assert float(speed.replace(",", "")) == pytest.approx(tokens_per_second, rel=0.1)


@pytest.mark.offline
def test_counts_are_printed_for_both_libraries(capsys):
    gpu.report_counts([(1024, 1024)], SHAPES, {"AdamW": gpu.STEP_RECIPES["AdamW"]})
    cells = get_cells(capsys.readouterr().out, "AdamW")[0]
    assert cells[0] == cells[4] == "28.0"  # four arrays are read, and three written


def test_the_counts_of_a_module_with_a_fusion_and_a_branch():
    module = """
%add (a: f32[8], b: bf16[100]) -> f32[8] {
  %a = f32[8]{0} parameter(0)
  %b = bf16[100]{0} parameter(1)
  %part = bf16[8]{0} slice(%b), slice={[0:8]}
  ROOT %sum = f32[8]{0} add(%a, %part)
}
%cheap (x: f32[8]) -> f32[8] {
  ROOT %x = f32[8]{0} parameter(0)
}
%costly (y: f32[8]) -> f32[8] {
  %y = f32[8]{0} parameter(0)
  ROOT %copy = f32[8]{0} copy(%y)
}
ENTRY %main (p: f32[8], q: bf16[100], i: s32[]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  %q = bf16[100]{0} parameter(1)
  %i = s32[] parameter(2)
  %f = f32[8]{0} fusion(%p, %q), kind=kLoop, calls=%add
  ROOT %c = f32[8]{0} conditional(%i, %f, %f), branch_computations={%costly, %cheap}
}
"""
    assert offline.count_module_costs(module) == {
        "kernels": 1,
        "bytes": 32 + 16 + 32,
        "branches": 1,
    }


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="it would run the whole benchmark")
def test_without_a_gpu_it_names_the_offline_option():
    result = subprocess.run([sys.executable, gpu.__file__], capture_output=True, text=True)
    assert (result.returncode, "pass --offline" in result.stderr) == (2, True)
