import os
from pathlib import Path

import pytest
from huggingface_hub import constants

from strata.formats.hub import client
from tests.formats.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub and empty caches, for this process and for those that it starts. Retries do not wait long."""
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with MockHub(tmp_path / "hub").serving() as hub:
        url = hub.urls["hub"]
        environment = {"HF_ENDPOINT": url, "HF_HOME": tmp_path, "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_TELEMETRY": 1}
        environment |= {"STRATA_CACHE": tmp_path / "cache", "PYTHONPATH": Path(__file__).parents[2]}
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.folder),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(client, "_PATIENCE_SECONDS", 0.05)
        monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)
        monkeypatch.chdir(tmp_path)
        yield hub
