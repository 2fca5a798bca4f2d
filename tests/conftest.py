"""Kernels run compiled where there is a GPU, and in Triton's interpreter where there is none."""

import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from strata.gpu.driver import can_build_launchers

if not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0) and can_build_launchers()):
    os.environ.setdefault("TRITON_INTERPRET", "1")
COMPILED = os.environ.get("TRITON_INTERPRET") != "1"

settings.register_profile("quick", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=1000)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.name != "test_on_kernels")  # the longest by far, so it must not start last
    for item in items:
        if item.get_closest_marker("gpu") and not COMPILED:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _imports_stay_frozen():
    """Or each full collection walks all of torch, Triton and transformers. A server would thaw them when it stops."""
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Engines leave records in Strata's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRATA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _gpu_counts_as_checked():
    """Hundreds of tiny models would each be checked at their start. test_check.py turns that on again."""
    with pytest.MonkeyPatch.context() as patch:
        if COMPILED:
            patch.setattr("strata.gpu.check.Record.exists", lambda self: True)
        yield


@pytest.fixture
def cluster(monkeypatch):
    """Stages run in this process, where a test can reach them, and need no time to start."""
    from tests.hosts import Cluster

    return Cluster(monkeypatch)


@pytest.fixture(scope="session")
def gpu():
    """The GPU, or the interpreter in its place. Every test that launches a kernel asks for this."""
    from strata.gpu.device import GpuDevice
    from tests.interpreter import tune_interpreter
    from tests.tiles import repack_on_numpy

    with pytest.MonkeyPatch.context() as patch:
        if not COMPILED:
            tune_interpreter(patch)
            patch.setattr("strata.kernels.repack.Repacker.__call__", repack_on_numpy)  # see property/test_repack.py
        yield GpuDevice.open()
