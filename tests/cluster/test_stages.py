"""One model over the nodes of a real Ray cluster."""

import functools
import shutil

import pytest

from strata import Config, ConfigError, Engine, ModelError, StrataError
from strata.models import FAMILIES
from tests.serve.support import eventually, serving
from tests.spec.support import CONTEXT, LOOP, SEEDED, STATELESS, TRAINED, ask, assert_plain, code, together
from tests.test_devices import converse, engine_for, on_one_device
from tests.test_families import FIXTURES

pytestmark = pytest.mark.ray


def opened(nodes, devices, model=TRAINED):
    settings = {"max_context": CONTEXT, "prefill": 16, "threads": 1, "spec_fixed": True}
    return Engine(model, Config(devices=devices, ray_address=nodes.address, **settings))


@pytest.fixture(scope="module")
def lasting_actors(nodes):
    """One for each node, which loads model after model. New ones would take most of the tests' time."""
    from strata.cluster.connection import connect

    connect(nodes.address)
    from strata.cluster.stages import ActorHost

    class Lasting(ActorHost):
        def close(self):
            pass

    return functools.cache(Lasting)


@pytest.fixture
def quickly(lasting_actors, monkeypatch):
    monkeypatch.setattr("strata.cluster.stages.ActorHost", lasting_actors)


def node_of(server):
    import ray

    return ray.util.get_node_ip_address()


@pytest.mark.parametrize("family", FAMILIES)
def test_two_nodes_equal_one_device(nodes, quickly, family):
    devices = ",".join(f"cpu@{address}" for address in nodes.workers)
    with engine_for(family, devices=devices, ray_address=nodes.address) as engine:
        assert converse(engine) == on_one_device(family)
        assert [stage.site.name for stage in engine.stages] == devices.split(",")


def test_another_nodes_errors_name_it(nodes, quickly, tmp_path):
    with pytest.raises(ConfigError, match=r"no node at 127\.0\.0\.77, only at .*127\.0\.0\.2, 127\.0\.0\.3"):
        opened(nodes, "cpu,cpu@127.0.0.77")
    with opened(nodes, f"cpu@{nodes.workers[0]}", path := shutil.copy(STATELESS, tmp_path)) as engine:
        (tmp_path / "model.gguf").unlink()
        with pytest.raises(ModelError, match=r"^For layers 0-\d on cpu@127\.0\.0\.2: .* cannot be read"):
            engine.load()
        shutil.copy(FIXTURES / "qwen3/model.gguf", path)
        with pytest.raises(ModelError, match="is not the model that the engine opened"):
            engine.load()


def test_a_lost_actor_resumes_and_a_lost_machine_fails_until_it_is_back(nodes):
    address = nodes.workers[1]
    requests, steps = [ask(code(40), 8, SEEDED, logits=True), ask(LOOP, 8)], iter(range(1000))
    with opened(nodes, f"cpu,cpu@{address}") as engine:
        here, there = engine._loaded().processes.hosts()
        assert engine.device == f"cpu (layers 0-1) + cpu at {address} (layer 2)"
        assert there.submit(node_of).result() == address != here.submit(node_of).result()
        assert_plain(engine, requests, between=lambda: next(steps) == 6 and there.close())
        assert engine._backend.processes.hosts()[0] is here and engine._backend.processes.hosts()[1] is not there
        engine.submit(ask(LOOP, 100))
        updates = engine.step()
        nodes.stop(address)
        try:
            while engine.busy:
                updates += engine.step()
            error = updates[-1].finish.error
            assert isinstance(error, StrataError) and f"layer 2 on cpu@{address}" in str(error)
            (refused,) = together(engine, requests[1:])
            assert f"has no node at {address}" in str(refused.finish.error)
            with serving(engine) as client:
                eventually(lambda: client.call("/health").json["status"] != "loading")
                assert client.call("/health").refused(503, "has left the Ray cluster")
                nodes.start_workers()
                assert client.call("/health").status == 200
        finally:
            nodes.start_workers()
        assert_plain(engine, requests)
