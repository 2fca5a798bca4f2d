"""Tiny embedding models and rerankers in the forms that real ones have, made from the qwen3 fixture."""

import json
import shutil

import ml_dtypes  # noqa: F401 (it gives numpy the bfloat16 of the fixture)
import numpy as np
from safetensors.numpy import load_file, save_file

from strata.convert.checkpoint import _plan
from strata.convert.writer import Target, write_gguf
from strata.formats.checkpoint import Checkpoint
from strata.formats.progress import silent
from strata.quant.types import WeightType
from tests.formats.samples import FIXTURES, edit_json

QWEN3 = FIXTURES / "qwen3/model.gguf"
YES, NO, END_OF_TEXT = 308, 309, 311
TEMPLATE = "<|im_start|>user\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"


def sentence_transformer(folder, modules=("Pooling", "Normalize"), **pooling):
    """As Qwen3-Embedding: no head, no "model." in the names, and a text ends in a token that is not the EOS."""
    shutil.copytree(FIXTURES / "qwen3/checkpoint", folder)
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file({name.removeprefix("model."): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    paths = {"Transformer": ""} | {kind: f"{index}_{kind}" for index, kind in enumerate(modules, 1)}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_max_tokens": False} | pooling))
    end = "<|endoftext|>"
    appending = {
        "type": "TemplateProcessing",
        "single": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": end, "type_id": 0}}],
        "special_tokens": {end: {"id": end, "ids": [END_OF_TEXT], "tokens": [end]}},
    }
    edit_json(folder / "tokenizer.json", post_processor=appending)
    return folder


def reranker_checkpoint(folder):
    """As Qwen3-Reranker: a plain language model. Its last three merges are replaced, to spell "yes" and "no"."""
    shutil.copytree(FIXTURES / "qwen3/checkpoint", folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["merges"][-3:] = [["e", "s"], ["y", "es"], ["n", "o"]]
    kept = {token: index for token, index in model["vocab"].items() if index < YES - 1}
    model["vocab"] = kept | {"es": YES - 1, "yes": YES, "no": NO}
    edit_json(folder / "tokenizer.json", model=model)
    return folder


def reranker_file(path, labels=("yes", "no"), template=TEMPLATE):
    """As llama.cpp converts that checkpoint: the head's rows for the labels become the tensor cls.output."""
    folder = reranker_checkpoint(path.with_suffix(""))
    architecture, keys, targets = _plan(Checkpoint(folder))
    head = load_file(folder / "model.safetensors")["lm_head.weight"].astype(np.float32)
    rows = head[[YES if label == "yes" else NO for label in labels]]
    targets = [typed for typed in targets if typed[0].name != "output.weight"]
    targets.append((Target("cls.output.weight", rows.shape, iter([rows])), WeightType.Q8_0))
    keys |= {
        "qwen3.pooling_type": 4,
        "qwen3.classifier.output_labels": list(labels),
        "tokenizer.chat_template.rerank": template,
    }
    write_gguf(path, architecture, keys, targets, "", silent)
    return path
