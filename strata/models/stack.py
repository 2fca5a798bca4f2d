"""What all families share: layers between an embedding and a head, which can be cut into stages."""

import copy
from dataclasses import fields
from typing import Self

from strata.models.reader import Reader
from strata.ops import Inventory


class Stack:
    """A family calls `_mark` before it reads each layer, and once more after the last."""

    drafter: object

    def __init__(self, reader: Reader, width: int, streams: int = 1) -> None:
        self.inventory = self._whole = reader.inventory
        self.trained_context = reader.count("context_length", most=2**31 - 1)
        self.embedding, self.head = reader.vocabulary(width)
        self.residual_width = streams * width
        self.layers = range(0)
        self._marks: list[dict[str, int]] = []

    @property
    def opens(self) -> bool:
        return self.layers.start == 0

    @property
    def closes(self) -> bool:
        return self.layers.stop == len(self._marks) - 1

    def stage(self, layers: range) -> Self:
        stage = copy.copy(self)
        stage.layers = layers
        starts, stops = self._marks[layers.start], {} if stage.closes else self._marks[layers.stop]
        own = stage.inventory = Inventory(
            **{kind: getattr(self._whole, kind)[start : stops.get(kind)] for kind, start in starts.items()}
        )
        own.vectors = self._whole.vectors  # they are small, and the norm at a cut serves both sides
        if stage.opens or (stage.closes and self.drafter):
            own.tables.append(self.embedding)
        if stage.closes:
            own.matrices.append(self.head)
        return stage

    def _mark(self) -> None:
        self.layers = range(len(self._marks))
        self._marks.append({kind.name: len(getattr(self._whole, kind.name)) for kind in fields(Inventory)})
