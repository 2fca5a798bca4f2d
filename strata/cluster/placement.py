"""How many GPUs and cores each replica asks Ray for."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from strata.config import Config
from strata.errors import ConfigError


class Share(NamedTuple):
    cpus: int
    gpus: int


class Node(NamedTuple):
    cpus: int
    gpus: int
    ram: int

    def room_for(self, share: Share) -> int:
        """How many replicas fit."""
        limits = [have // need for have, need in ((self.cpus, share.cpus), (self.gpus, share.gpus)) if need]
        return min(limits, default=sys.maxsize)


def share_out(config: Config, count: int, nodes: Sequence[Node]) -> tuple[Share, Config]:
    """A replica's share, and its settings. It has GPUs to itself, and as many cores as every replica can have."""
    gpus = _gpus_for_one(config, nodes)
    if (room := sum(node.room_for(Share(0, gpus)) for node in nodes)) < count:
        raise ConfigError(
            f"--replicas is {count}, but the cluster's GPUs suffice for {room}, at {gpus} of one machine for each. "
            "Ask for fewer, add a machine, or pass --device cpu."
        )
    most = config.threads or max(node.cpus for node in nodes)
    shares = (Share(cpus, gpus) for cpus in range(most, -1, -1))
    share = next(share for share in shares if sum(node.room_for(share) for node in nodes) >= count)
    if gpus:
        return share, config
    return share, replace(config, device="auto" if config.devices else "cpu", threads=config.threads or share.cpus or 1)


def _gpus_for_one(config: Config, nodes: Sequence[Node]) -> int:
    if names := config.device_names():  # Ray numbers a replica's own GPUs from 0
        return max((int(name.removeprefix("cuda:")) + 1 for name in names if name != "cpu"), default=0)
    return int(config.device == "cuda" or (config.device == "auto" and any(node.gpus for node in nodes)))
