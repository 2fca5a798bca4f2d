"""What all families share: layers between an embedding and an output head, which can be cut into pipeline stages."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from strata.formats.checkpoint import Chunks, Conversion
from strata.formats.hf_config import HfConfig
from strata.layers.reader import Reader
from strata.layers.rope import read_yarn
from strata.numerics import MAX_CONTEXT
from strata.ops import Inventory, Network
from strata.vision.encoder import VisionEncoder

Unsupported = Mapping[str, Mapping[str, tuple[Any, ...]]]
"""For each feature that Strata lacks: its keys, and the values that leave it off."""

Names = Mapping[str, str]
"""For each tensor's name in GGUF, its name in a Hugging Face checkpoint.

" or " separates other spellings, and "{expert}" stands for the number of an expert that has tensors of its own.
"""

Keys = dict[str, int | float | list[int] | list[bool]]  # of a GGUF file, without the architecture's prefix


class Model(Network, ABC):
    """The base of every family. Its class attributes and methods describe the family, and an instance is one model."""

    # The GGUF keys that the family reads, as shell patterns. A family adds its own to these.
    keys: ClassVar[str] = """
        block_count context_length embedding_length feed_forward_length nextn_predict_layers
        attention.head_count attention.head_count_kv attention.key_length attention.layer_norm_rms_epsilon
        attention.scale rope.dimension_count rope.freq_base rope.scale_linear rope.scaling.factor
        rope.scaling.original_context_length rope.scaling.yarn_beta_* rope.scaling.yarn_truncate
        expert_count expert_used_count expert_feed_forward_length expert_shared_feed_forward_length
    """
    unsupported: ClassVar[Unsupported] = {}  # beyond those that models/keys.py refuses in all families
    # The model card's sampling settings for answers without reasoning. A file has room for only one set.
    sampling_without_thinking: ClassVar[Mapping[str, float]] = {}

    model_type: ClassVar[str | None] = None  # in config.json, if the family's checkpoints can be converted
    other_model_types: ClassVar[tuple[str, ...]] = ()  # such as that of a multimodal model which contains this one
    config_defaults: ClassVar[Mapping[str, Any]] = {}  # transformers' defaults, where they are not those of Llama
    skipped_tensors: ClassVar[tuple[str, ...]] = ()  # how the names begin of those that conversion leaves out
    config_settings: ClassVar[tuple[str, ...]] = ()  # settings that it supports, which convert/checkpoint.py refuses

    draft_head: ClassVar[Any] = None  # the class of its MTP head
    draft_names: ClassVar[Names] = {}  # the head's tensors, under "blk.N." and "mtp.", both without ".weight"
    draft_aliases: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # what other GGUF writers call some of them

    drafter: Any = None
    encoder: VisionEncoder | None = None

    def __init__(self, reader: Reader, *, drafting: bool = False) -> None:
        trained, yarn = reader.count("context_length", most=MAX_CONTEXT), read_yarn(reader)
        # A file with YaRN may state either the original context or the stretched one.
        self.trained_context = max(trained, yarn.context) if yarn else trained
        self.yarn_suffix = yarn.suffix if yarn else ""
        self.residual_width = reader.width
        self.embedding = self.head = reader.embedding  # tied, unless the file has `output`
        if reader.has("output"):
            self.head = reader.unlisted_matrix(reader.width, {"output": self.embedding.outputs})
        self.classifier = None
        if reader.has("cls.output"):
            labels = reader.strings("classifier.output_labels")
            self.classifier = reader.unlisted_matrix(reader.width, {"cls.output": len(labels) or 1})

        blocks = reader.count("block_count")  # which counts the draft layers too
        self.layers = range(blocks - reader.count("nextn_predict_layers", 0, least=0, most=blocks - 1))
        for draft in map(reader.at, range(len(self.layers), blocks)):
            if reader.skip(draft.prefix) and not draft.has("nextn.enorm"):
                reader.damaged(f"counts block {draft.layer} as a draft layer, but it is an ordinary one")

        readers = [reader.at(layer) for layer in self.layers]
        draft = reader.at(len(readers))
        draft_head = self.draft_head if drafting and draft.has("nextn.enorm") else None
        readers[-1].final = not draft_head  # a draft head reads every row
        self.blocks = [self.read_block(layer) for layer in readers]
        if draft_head:
            self.drafter = draft_head(draft, type(self))
        self._layer_parts = [layer.inventory for layer in readers]
        self.draft_inventory = draft.inventory
        self._final_parts = reader.inventory  # the subclass goes on to read its final norm into this

    @classmethod
    @abstractmethod
    def read_block(cls, reader: Reader) -> Any:
        """One layer of the model."""

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        """With a `model_type`: the GGUF keys for a config.json, which is refused if the keys cannot express it."""
        raise NotImplementedError

    @classmethod
    def checkpoint_names(cls, config: HfConfig) -> Iterator[tuple[str, str]]:
        """With a `model_type`: the `Names` of all tensors, in the order of the converted file."""
        raise NotImplementedError

    @classmethod
    def convert_tensor(cls, tensor: Conversion, config: HfConfig) -> Chunks | None:
        """The rows of a tensor that the checkpoint holds in another form than GGUF does, or else None."""
        return None

    @classmethod
    def computed_tensors(cls, config: HfConfig) -> dict[str, NDArray[np.float32]]:
        """The tensors that conversion derives from config.json."""
        return {}

    @property
    def opens(self) -> bool:
        return self.layers.start == 0

    @property
    def closes(self) -> bool:
        return self.layers.stop == len(self.blocks)

    def stage(self, layers: range) -> Self:
        stage = copy.copy(self)
        stage.layers = layers
        stage.encoder = self.encoder if stage.opens else None
        vars(stage).pop("inventory", None)
        return stage

    @cached_property
    def inventory(self) -> Inventory:
        """The parts of this stage's layers in order, with the embedding and the heads where it needs them."""
        parts = [self._layer_parts[layer] for layer in self.layers]
        if self.closes:
            parts = [Inventory(matrices=[self.head]), *parts, self._final_parts, self.draft_inventory]
        else:
            parts.append(Inventory(vectors=self._final_parts.vectors))  # `carry` may use the final norm
        if self.opens or (self.closes and self.drafter):
            parts.append(Inventory(tables=[self.embedding]))
        kinds = [kind.name for kind in fields(Inventory)]
        return Inventory(**{kind: [part for group in parts for part in getattr(group, kind)] for kind in kinds})
