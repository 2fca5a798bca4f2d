"""An encoder's kernels against numpy, byte for byte, and numpy against the functions that it approximates."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from strata.cpu import vision as on_numpy
from strata.cpu.workers import Workers
from strata.errors import NumericsError
from strata.formats.gguf import ModelFile
from strata.formats.progress import silent
from strata.gpu.check import check_encoder
from strata.gpu.pinned import PinnedAllocator
from strata.gpu.vision import GpuEncoder
from strata.kernels.launch import INTERPRETED, _form
from strata.kernels.vision import attention, rows
from strata.layers.rope import rotation_rates
from strata.ops import Vector, vision
from strata.ops.vision import Heads, LayerNorm
from strata.quant.types import WeightType
from strata.vision.families import read_encoder
from tests.test_workspace import Allocations
from tests.vision.support import FIXTURES, TINY, QwenEncoder, noise

WORKERS = Workers(1)
NUMPY = on_numpy.CpuVisionOps(WORKERS)


def load(gpu, path, architecture="qwen35", width=64):
    encoder = read_encoder(ModelFile.open(path), architecture, width)
    return GpuEncoder(encoder, PinnedAllocator(gpu, WORKERS), WORKERS, silent)


def attention_inputs(heads, tiles, count, turned):
    """Some keys and some columns are far larger than the others, as in trained encoders."""
    random, width = np.random.default_rng(count), 3 * heads.count * heads.width
    qkv = random.standard_normal((tiles * count, width), np.float32)
    qkv[::7] *= 3
    qkv[:, ::11] *= 2
    places = np.stack(np.divmod(np.arange(count, dtype=np.int32), 13), axis=1)
    rope = (places, rotation_rates(10000.0, (1.0,) * (heads.width // 4))) if turned else None
    return qkv, random.standard_normal(width, np.float32), rope


def attend_on_both(gpu, qkv, bias, heads, tiles, rope):
    def sent(values):
        return torch.tensor(values, device=gpu.device)

    got = attention.attend(sent(qkv), sent(bias), heads, tiles, rope and tuple(map(sent, rope)))
    with WORKERS.engaged():
        return got.cpu().numpy(), NUMPY.attend(qkv, Vector(bias), heads, tiles, rope)


@pytest.mark.parametrize(
    ("width", "tiles", "count", "turned"), [(72, 1, 300, True), (64, 2, 128, False), (96, 1, 1, True)]
)
def test_attention_has_numpys_bytes(gpu, width, tiles, count, turned):
    heads = Heads(2, width)
    qkv, bias, rope = attention_inputs(heads, tiles, count, turned)
    got, wanted = attend_on_both(gpu, qkv, bias, heads, tiles, rope)
    assert np.isfinite(wanted).all() and got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("role", range(3))
def test_an_infinity_in_a_query_a_key_or_a_value_reaches_the_output(gpu, role):
    qkv, bias, _ = attention_inputs(heads := Heads(1, 16), 1, 5, False)
    qkv[3, 16 * role] = np.inf
    assert not any(np.isfinite(result[3]).all() for result in attend_on_both(gpu, qkv, bias, heads, 1, None))


def test_attention_is_closer_to_float64_than_bfloat16_inputs_are():
    def exact(qkv):
        queries, keys, values = torch.from_numpy(qkv).double().chunk(3, dim=1)
        return ((queries @ keys.T / math.sqrt(72)).softmax(1) @ values).numpy()

    qkv, bias, _ = attention_inputs(heads := Heads(1, 72), 1, 1000, False)
    wanted, rounded = exact(qkv + bias), exact(torch.from_numpy(qkv + bias).bfloat16().float().numpy())
    got = NUMPY.attend(qkv, Vector(bias), heads, 1, None)
    assert np.linalg.norm(got - wanted) < np.linalg.norm(rounded - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("form", "torchs"), [("tanh", "tanh"), ("erf", "none")])
def test_gelu_is_torchs(form, torchs):
    x = np.linspace(-12, 12, 10001, dtype=np.float32)
    wanted = torch.nn.functional.gelu(torch.from_numpy(x).double(), approximate=torchs).numpy()
    with WORKERS.engaged():
        assert np.abs(on_numpy.gelu(x, form) - wanted).max() < 2e-6


def test_layer_norm_is_torchs_at_any_scale():
    random = np.random.default_rng(0)
    x = (random.standard_normal((4, 1152)) + 3) * [[1e-9], [1e-3], [1], [1e12]]
    x, weight, bias = (values.astype(np.float32) for values in (x, *random.standard_normal((2, 1152))))
    doubles = [torch.from_numpy(values).double() for values in (x, weight, bias)]
    wanted = torch.nn.functional.layer_norm(doubles[0], (1152,), *doubles[1:], 1e-6).numpy()
    assert np.abs(on_numpy.layer_norm(x, LayerNorm(Vector(weight), Vector(bias), 1e-6)) - wanted).max() < 5e-6


@pytest.mark.parametrize("case", ["qwen35", "idefics3", "Q8_0"])
def test_a_whole_encoder_has_numpys_bytes(gpu, tmp_path, case):
    if case == "idefics3":
        loaded, tiles = load(gpu, FIXTURES / case / "mmproj.gguf", "llama"), noise(24, 24).reshape(2, 12, 24, 3)
    elif case == "Q8_0":
        path = dataclasses.replace(TINY, kind=WeightType.Q8_0).write(tmp_path / "mmproj.gguf")
        loaded, tiles = load(gpu, path), noise(8, 16)[None]
    else:
        loaded, tiles = load(gpu, FIXTURES / case / "mmproj.gguf"), noise(16, 24)[None]
    assert len(loaded.bundles) > 2  # so each slot is used again
    assert loaded.encode(tiles).tobytes() == loaded.encoder.encode(NUMPY, tiles).tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [WeightType.BF16, WeightType.Q8_0])
def test_blocks_of_the_real_size_have_numpys_bytes(gpu, tmp_path, kind):
    loaded = load(gpu, QwenEncoder(kind=kind, layers=3).write(tmp_path / "mmproj.gguf"), width=2560)
    tiles = noise(224, 352)[None]
    wanted = loaded.encoder.encode(NUMPY, tiles).tobytes()
    assert [loaded.encode(tiles).tobytes() == wanted for _ in range(3)] == [True] * 3


def test_the_first_start_check_passes_right_kernels_and_names_a_wrong_one(gpu, tmp_path, monkeypatch):
    loaded, gelu = load(gpu, TINY.write(tmp_path / "mmproj.gguf")), rows.gelu
    monkeypatch.setattr(loaded, "sample_image", lambda: noise(8, 8)[None])  # the interpreter is slow
    check_encoder(loaded, gpu, WORKERS)
    monkeypatch.setattr(
        rows, "gelu", lambda x, bias, form, forms: gelu(x, bias, "tanh", forms)._replace(units=x[:, :2])
    )
    with pytest.raises(NumericsError, match=r"vision encoder's operation gelu \(kernels: _gelu\) differs from numpy"):
        check_encoder(loaded, gpu, WORKERS)


@pytest.mark.parametrize("kind", [WeightType.BF16, WeightType.Q8_0])
def test_any_image_stays_within_the_plans_bound_and_the_warm_ups_kernels(gpu, tmp_path, monkeypatch, kind):
    """At a quarter of the real width. No kernel runs."""
    compiled = set()

    def note(kernel, *args, grid, **options):
        free = (kernel.kwargs["do_not_specialize"] if INTERPRETED else kernel.do_not_specialize) or ()
        given = dict(zip(kernel.arg_names, args, strict=False))
        compiled.add(_form(kernel, tuple(value for name, value in given.items() if name not in free), options))

    monkeypatch.setattr(type(rows._gelu), "run", note)
    monkeypatch.setattr("strata.gpu.weights.WeightLoader.flush", lambda loader: None)
    encoder = QwenEncoder(kind=kind, layers=2, width=288, hidden=1076, heads=4, patch=8, model_width=640)
    loaded = load(gpu, encoder.write(tmp_path / "mmproj.gguf"), width=640)
    loaded.encode(loaded.sample_image())
    warmed = compiled.copy()
    for height, width in [(16, 16), (16, 256), (48, 80), (352, 640)]:
        tiles = noise(height, width)[None]
        with Allocations() as allocations:
            loaded.encode(tiles)
        assert compiled == warmed
        assert allocations.peak <= loaded.scratch_bytes(tiles)
    bound = vision.activation_bytes(loaded.encoder, 3520)
    assert 0.5 * bound < allocations.peak - (loaded.scratch_bytes(tiles) - bound) <= 0.8 * bound
