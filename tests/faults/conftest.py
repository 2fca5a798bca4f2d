from tests.spec.conftest import _loaded, engines, place  # noqa: F401
