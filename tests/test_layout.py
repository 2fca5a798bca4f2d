"""The rules of the source tree."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "strata"
LAYERS = """
    cli verify serve engine memory cache spec convert models vision layers gpu cpu kernels ops text formats quant
    mapping config settings sizes version numerics errors
""".split()  # noqa: SIM905
ENTRY_POINTS = ("formats/locate.py", "formats/heads.py")  # of `convert`, at the paths that the user docs give
MODULES = [path for path in sorted(SOURCE.rglob("*.py")) if path.parent != SOURCE or not path.stem.startswith("__")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    name = path.relative_to(SOURCE)
    if name.parts[0] == "cluster":  # it holds an engine, and the stages of one
        return "engine"
    return "convert" if name.as_posix() in ENTRY_POINTS else name.parts[0].removesuffix(".py")


def test_imports_point_down():
    for path in MODULES:
        for name in imports(path):
            if name[0] == "strata" and name[1:]:
                module = SOURCE.joinpath(*name[1:3]).with_suffix(".py")
                target = layer_of(module) if name[1] in LAYERS else "engine"  # the public names are the engine's
                assert LAYERS.index(target) >= LAYERS.index(layer_of(path)), f"{path} imports {'.'.join(name)}"


@pytest.mark.parametrize(
    ("layer", "barred"),
    [("models", {"gpu", "cpu", "kernels"}), ("layers", {"gpu", "cpu", "kernels"}), ("cpu", {"kernels"})],
)
def test_models_know_no_back_end_and_the_oracle_no_kernel(layer, barred):
    used = {name[1] for path in MODULES if layer_of(path) == layer for name in imports(path) if name[0] == "strata"}
    assert used and not used & barred


def test_only_the_gpu_path_needs_torch_and_triton():
    assert {layer_of(path) for path in MODULES for name in imports(path) if name[0] in ("torch", "triton")} == {
        "gpu",
        "kernels",
    }


def test_kernels_are_launched_and_ptx_is_written_in_one_place_each():
    assert [path.name for path in MODULES if "num_warps" in path.read_text()] == ["launch.py"]
    assert [path.name for path in MODULES if "inline_asm" in path.read_text()] == ["ptx.py"]
