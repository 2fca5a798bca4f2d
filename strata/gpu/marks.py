"""Waiting for part of the work that the card has been given."""

import torch

from strata.gpu.card import Card


class Mark:
    def __init__(self, card: Card) -> None:
        self._device = card.device
        self._event = torch.cuda.Event() if card.real else None

    def set(self) -> None:
        """After all the work so far."""
        if self._event:
            self._event.record(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
