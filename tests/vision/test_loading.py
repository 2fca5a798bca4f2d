"""Finding an encoder, refusing the wrong one, and giving it memory."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest

from strata import Config, ConfigError, Engine, ModelError, Request
from strata.cli import pasted
from strata.formats.gguf import ModelFile
from strata.memory.plan import make_plan
from strata.models import read_network
from strata.ops import vision
from strata.quant.types import StoredTensor, WeightType
from tests import flagship
from tests.formats.conftest import hub  # noqa: F401
from tests.vision.support import FIXTURES, TINY, QwenEncoder, noise, seeing

MODEL, ENCODER = FIXTURES / "qwen35/model.gguf", FIXTURES / "qwen35/mmproj.gguf"
GIB = 1 << 30


def opened(model=MODEL, **settings):
    return Engine(model, Config(device="cpu", threads=1, **settings))


def folder_with(folder, model, *encoders):
    for name, source in [(model, MODEL), *((name, ENCODER) for name in encoders)]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(source)
    return folder / model


@pytest.mark.parametrize(
    ("model", "encoders"),
    [
        ("Tiny-Q4_K_M.gguf", ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf"]),
        ("Tiny-2-IQ3_S.gguf", ["Tiny-2.mmproj-f16.gguf", "mmproj-Tiny-2-Q8_0.gguf", "mmproj-Tiny-BF16.gguf"]),
        ("UD-Q4_K_XL/Tiny-UD-Q4_K_XL.gguf", ["mmproj-F16.gguf"]),
    ],
)
def test_vision_takes_the_models_most_precise_encoder(tmp_path, model, encoders):
    path = folder_with(tmp_path, model, *encoders)
    assert opened(path, vision=True).encoder_file.paths == (tmp_path / encoders[0],)
    assert opened(path).image_processor is None


@pytest.mark.parametrize(
    ("encoders", "message"),
    [
        ([], "has no vision encoder"),
        (["mmproj-A-F16.gguf", "mmproj-B-F16.gguf"], "Give --mmproj one of mmproj-A-F16.gguf, mmproj-B-F16.gguf"),
    ],
)
def test_vision_without_one_clear_encoder_says_so_and_reads_text(tmp_path, encoders, message):
    with pytest.warns(UserWarning, match=f"--vision has no effect, and only text is read. .*{message}"):
        assert opened(folder_with(tmp_path, "Tiny-Q8_0.gguf", *encoders), vision=True).image_processor is None
    with pytest.raises(ModelError, match=message):
        opened(mmproj=tmp_path)


def test_an_encoder_comes_from_the_models_repository_once(hub):  # noqa: F811
    encoder = ENCODER.read_bytes()
    hub.files = {
        "Q8_0/m-Q8_0.gguf": MODEL.read_bytes(),
        "mmproj-BF16.gguf": encoder,
        "mmproj-F16.gguf": encoder + b"\0",
    }
    assert opened("owner/repo:Q8_0", vision=True).encoder_file.paths[0].name == "mmproj-BF16.gguf"
    assert (hub.sent_bytes("mmproj-BF16.gguf"), hub.sent_bytes("mmproj-F16.gguf")) == (len(encoder), 0)
    hub.calls.clear()
    assert opened("owner/repo:Q8_0", vision=True).image_processor and hub.calls == []
    for source in ("owner/repo:f16", "owner/repo/mmproj-F16.gguf"):
        assert opened(mmproj=source).encoder_file.paths[0].name == "mmproj-F16.gguf"


def test_pasted_lines():
    line = "-mm e.gguf --image-min-tokens 1024 --image-max-tokens -1 --no-mmproj-offload"
    assert pasted.translate(line.split(), {})[0] == ["--mmproj", "e.gguf", "--image-min-tokens", "1024"]
    assert pasted.translate(["--vision"], {"LLAMA_ARG_MMPROJ": "e.gguf"})[0] == ["--mmproj", "e.gguf", "--vision"]


def with_tensor(name):
    return lambda tensors: [*tensors, StoredTensor(name, WeightType.F32, (8,), np.zeros(32, np.uint8))]


@pytest.mark.parametrize(
    ("edit", "keys", "message"),
    [
        (list, {"clip.vision.projection_dim": 128}, "model of width 128, but the model is a qwen35 of width 64"),
        (list, {"clip.projector_type": "idefics3"}, "is an encoder for a llama model"),
        (list, {"clip.projector_type": "gemma3"}, "sets clip.projector_type to 'gemma3'"),
        (list, {"clip.has_vision_encoder": False}, "holds no vision encoder"),
        (list, {"clip.use_gelu": False}, "does not set clip.use_gelu"),
        (list, {"clip.vision.attention.head_count": 3}, "has 3 heads in a width of 32"),
        (list, {"clip.vision.image_std": [0.5, 0.0, 0.5]}, "does not give clip.vision.image_std"),
        (list, {"clip.vision.block_count": 2}, "lacks the tensor v.blk.1."),
        (with_tensor("v.deepstack.0.norm.weight"), {}, "is an encoder of Qwen3-VL"),
        (with_tensor("v.pre_ln.weight"), {}, "has the tensor 'v.pre_ln.weight'"),
    ],
)
def test_a_wrong_encoder_is_refused_with_the_cause(tmp_path, edit, keys, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        opened(mmproj=TINY.write(tmp_path / "mmproj.gguf", edit, **keys))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (ENCODER, {}, "is a vision encoder. Give it to --mmproj"),
        (MODEL, {"mmproj": MODEL}, "holds no vision encoder"),
        (MODEL, {"mmproj": "absent.gguf"}, "There is no file or folder 'absent.gguf'"),
        (FIXTURES.parent / "qwen35/model.gguf", {"mmproj": ENCODER}, "vocabulary lacks <|vision_start|>"),
        (MODEL, {"mmproj": ENCODER, "image_min_tokens": 5000}, "--image-min-tokens is 5000, but --image-max-tokens is"),
        (FIXTURES / "idefics3/model.gguf", {"vision": True, "image_max_tokens": 3}, "this model needs 4 or more"),
    ],
)
def test_wrong_flags_are_refused_with_the_cause(model, settings, message):
    with pytest.raises((ModelError, ConfigError), match=re.escape(message)):
        opened(model, **settings)


def test_a_files_limits_hold_unless_flags_replace_them(tmp_path):
    keys = {"clip.vision.image_min_pixels": 4 * 64, "clip.vision.image_max_pixels": 16 * 64}
    path = TINY.write(tmp_path / "mmproj.gguf", **keys)
    for settings, wanted in [({}, [4, 16]), ({"image_min_tokens": 9, "image_max_tokens": 25}, [9, 25])]:
        processor = opened(mmproj=path, **settings).image_processor
        assert [processor.rows(side, side) for side in (8, 800)] == wanted


def test_llama_cpps_first_idefics3_files_have_the_mlps_names_swapped():
    model, file = (ModelFile.open(FIXTURES / "idefics3" / name) for name in ("model.gguf", "mmproj.gguf"))
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    swapped = {
        re.sub("ffn_up|ffn_down", lambda name: other[name[0]], key): value for key, value in file.tensors.items()
    }
    new, old = (
        [matrix.parts for matrix in read_network(model, encoder_file=each).encoder.inventory.matrices[1:]]
        for each in (file, dataclasses.replace(file, tensors=swapped))
    )
    assert [[part.name for part in parts] for parts in old] == [[part.name for part in parts] for parts in new]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("preprocessor_config.json", {"resample": 3}, "resample = 3"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 12}}, "tiles of another size"),
        ("config.json", {"scale_factor": 2}, "modality_projection.proj.weight in the shape"),
    ],
)
def test_an_idefics3_that_would_see_otherwise_is_not_converted(tmp_path, name, change, message):
    path = shutil.copytree(FIXTURES / "idefics3/checkpoint", tmp_path / "checkpoint") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        opened(path.parent)


def test_an_idefics3_converts_as_transformers_5_saves_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "idefics3/checkpoint", tmp_path / "checkpoint")
    wanted, old = opened(folder).file.metadata, folder / "preprocessor_config.json"
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": json.loads(old.read_text())}))
    old.unlink()
    assert opened(folder).file.metadata == wanted


@pytest.fixture(scope="module")
def flagships(tmp_path_factory):
    """Qwen3.8-Flash-Next's sizes, without an encoder and with one. Its 27 blocks share the first one's tensors."""
    folder = tmp_path_factory.mktemp("flagship")
    metadata = {f"qwen4exp.{name}": value for name, value in flagship.SETTINGS.items()}
    tensors = flagship.typed(flagship.shapes(), {"conv1d": "F32", "exps": "IQ4_NL", "": "Q8_0"})
    paths = flagship.write_pack(folder, metadata | {"general.architecture": "qwen4exp"}, [tensors[:-1], tensors[-1:]])
    file = ModelFile.open(QwenEncoder(layers=1).write(folder / "mmproj.gguf", **{"clip.vision.block_count": 27}))
    blocks = {
        name.replace(".0.", f".{n}."): file.tensors[name] for name in file.tensors if "blk" in name for n in range(27)
    }
    file = dataclasses.replace(file, tensors={**file.tensors, **blocks})
    assert file.weight_bytes == 907_523_008  # that of the published file
    return [read_network(ModelFile.open(paths[0]), encoder_file=encoder) for encoder in (None, file)]


@pytest.mark.parametrize("settings", [{}, {"prefill": 512}, {"image_max_tokens": 16384}, {"vram": "9GiB"}])
def test_a_small_card_keeps_its_experts_and_its_steps_beside_an_encoder(flagships, settings):
    text, both = (make_plan(each, Config(**{"vram": "11GiB"} | settings), 200 * GIB, 24 * GIB) for each in flagships)
    capacity, encoder = both.capacity, flagships[1].encoder
    assert both.total <= both.budget and 0.89e9 < both.encoder < 0.91e9
    assert capacity.step_rows == text.capacity.step_rows and both.expert_slots >= text.expert_slots - 7
    for patches in (4, 3520, capacity.image_patches):
        needed = vision.scratch_bytes(encoder, patches)
        power = (capacity.rows_with_scratch(needed) - 1).bit_length()
        assert capacity.scratch_bytes - capacity.idle_scratch[power] >= needed


def test_an_encoder_that_ram_cannot_hold_is_refused(flagships):
    with pytest.raises(ConfigError, match=r"The vision encoder needs 8.* MiB of RAM, but the budget is 512"):
        make_plan(flagships[1], Config(ram="512MiB"), 200 * GIB, 24 * GIB)


@pytest.mark.filterwarnings("ignore:Of the experts")
def test_the_largest_image_gets_all_the_scratch_memory_and_the_expert_cache_then_returns(gpu, tmp_path, monkeypatch):
    settings = {"mmproj": TINY.write(tmp_path / "mmproj.gguf"), "image_min_tokens": 1, "prefill": 64, "spec": 0}
    with (
        seeing("qwen35moe", device="cuda", expert_cache=8, **settings) as engine,
        seeing("qwen35moe", **settings) as cpu,
    ):
        backend, tiles = engine._loaded(), noise(8, 8)[None]
        experts = backend._state.experts
        usual = experts._division
        monkeypatch.setattr(backend._encoder, "scratch_bytes", lambda tiles: engine.plan.capacity.scratch_bytes)
        assert backend.encode(tiles).tobytes() == cpu._loaded().encode(tiles).tobytes()
        assert experts._division.scratch >= engine.plan.capacity.scratch_bytes
        experts.make_room(1)
        experts.make_room(1)
        assert experts._division == usual


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen4exp", "idefics3"])
@pytest.mark.filterwarnings("ignore:Of the experts")
def test_a_gpu_gives_numpys_logits_with_images(gpu, family):
    def logits(**settings):
        with seeing(family, **settings) as engine:
            images = [engine.read_image(noise(*size)) for size in ((50, 77), (128, 128), (16, 16))]
            prompt = [1, 2, engine.image_processor.placeholder] * 3 + [3]
            return engine.generate(Request(prompt=prompt, images=images, max_new=0, logits=True)).logits.tobytes()

    assert logits(device="cuda", expert_cache=8 if family == "qwen4exp" else "auto") == logits()
