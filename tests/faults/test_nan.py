"""A NaN fails its request alone, and leaves nothing that a later one would see."""

import numpy as np
import pytest

from strata import Config, Engine, NumericsError
from strata.cpu.ngrams import table_rows
from tests.faults.support import TABLE, every_device, every_model, failure, old_copy, overwrite
from tests.spec.support import CONTEXT, SEEDED, TRAINED, ask, assert_plain, noise, plain, said, together


@every_model
@pytest.mark.parametrize("when", [32, 101], ids=["in the prompt", "in the answer"])
def test_a_passing_fault_in_a_requests_state(engines, model, when):
    """Its state and its last page turn to NaN once. Checkpoints are taken before the logits show it."""
    engine, spoiled = engines(model, prefill=32, spec=2), []
    victim, mate = ask(noise(100, 6), 6, SEEDED, ignore_eos=True), ask(noise(9, 1), 12, SEEDED, ignore_eos=True)

    def spoil():
        for seq in engine._allocator.running:
            if seq.request is victim and seq.confirmed >= when and not spoiled:
                spoiled.append(seq)
                for store, index in ((engine._backend.states, seq.slot), (engine._backend.pages, seq.confirmed // 64)):
                    index = int(seq.pages[index]) if store is engine._backend.pages else index
                    store.load(index, np.full_like(store.save(index), 0xFF))

    unharmed, failed = together(engine, [mate, victim], spoil)
    assert failure(failed, NumericsError, "not finite") and said(unharmed) == said(plain(mate, model))
    assert_plain(engine, [victim, mate], model)


@every_device
def test_a_damaged_row_of_the_n_gram_table(tmp_path, device):
    path, victim, mate = old_copy(TRAINED, tmp_path), ask(noise(9, 5), 2), ask(noise(3, 1), 2)
    config = Config(device=device, max_context=CONTEXT, threads=1, spec=0)
    engine = Engine(path, config)
    (ngrams,) = engine._network.inventory.ngrams
    rows = set(table_rows(ngrams, [], victim.prompt).ravel())
    rows -= set(table_rows(ngrams, [], mate.prompt + plain(mate).token_ids).ravel())
    row = engine.file.tensor(TABLE).data[min(rows)]
    overwrite(row, b"\xff" * row.size)
    with Engine(path, config) as engine:
        failed, unharmed = together(engine, [victim, mate])
        assert failure(failed, NumericsError, "damaged") and said(unharmed) == said(plain(mate))
        assert_plain(engine, [mate])
