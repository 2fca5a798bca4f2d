"""A setting is declared once: its check, its flag and its help follow from that line."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from strata import Config, ConfigError, RequestError, Sampling
from strata.cli.flags import flag_group, with_flag_groups
from strata.config import SamplingSettings
from strata.serve.config import ServerConfig
from strata.settings import check_settings, checked, setting, settings_of


@dataclass(frozen=True, kw_only=True)
class Extended(Config):
    rope_scale: float = setting(1.0, "F", "Stretch the context.", (1, 64))

    def __post_init__(self):
        check_settings(self, ConfigError, by_flag=True)


def test_one_line_gives_a_setting_its_flag_help_default_and_check():
    app, seen = typer.Typer(), []

    @app.command()
    @with_flag_groups
    def command(config: Annotated[Extended, flag_group(Extended, "Engine")]):
        seen.append(config)

    for line in ("", "--rope-scale 4 --spec-fixed --ram 1GiB"):
        assert CliRunner().invoke(app, line).exit_code == 0
    assert seen == [Extended(), Extended(rope_scale=4.0, spec_fixed=True, ram="1GiB")]
    assert "Stretch the context." in CliRunner().invoke(app, "--help").output
    refusal = CliRunner().invoke(app, "--rope-scale 0.5").exception
    assert str(refusal) == "--rope-scale is 0.5; choose a number from 1 to 64."


@pytest.mark.parametrize("owner", [Config, SamplingSettings, ServerConfig])
def test_every_default_passes_its_own_check(owner):
    for member, declared in settings_of(owner):
        assert checked(member.name, member.default, member.type, declared.bounds, ConfigError) == member.default


@pytest.mark.parametrize(
    ("owner", "given", "error", "message"),
    [
        (Config, {"kv": "f16"}, ConfigError, "--kv is 'f16'; choose one of int8, int16."),
        (Config, {"kv": "\udce9"}, ConfigError, r"--kv is '\udce9'; choose one of int8, int16."),
        (Config, {"threads": True}, ConfigError, "--threads is True; choose a whole number from 1 to 1024."),
        (Config, {"spec_min_p": -1}, ConfigError, "--spec-min-p is -1; choose a number from 0 up."),
        (Config, {"spec_fixed": "yes"}, ConfigError, "--spec-fixed is 'yes'; give True or False."),
        (Config, {"mtp": 3}, ConfigError, "--mtp is 3; give a string or a Path or None."),
        (ServerConfig, {"cors_origins": "*"}, ConfigError, "--cors-origin is '*'; give a list of strings."),
        (Sampling, {"top_p": float("nan")}, RequestError, "top_p is nan; choose a number from 0 to 1."),
    ],
)
def test_an_error_names_the_setting_its_value_and_what_to_do(owner, given, error, message):
    for make in (lambda: owner(**given), lambda: replace(owner(), **given)):
        with pytest.raises(error) as caught:
            make()
        assert str(caught.value) == message


def test_numpy_numbers_and_any_path_are_taken():
    sampling = Sampling(top_k=np.int32(5), temperature=np.float32(0.5), seed=np.uint64(2**64 - 1))
    assert (sampling.top_k, sampling.temperature, sampling.seed) == (5, 0.5, 2**64 - 1)
    for head in ("caf\udce9.gguf", Path("head.gguf")):
        assert Config(mtp=head).mtp == head
