# make run     answer PROMPT (an empty one starts a chat); ARGS adds flags to `strata run`
# make test    run the tests; ARGS adds flags to pytest
# make test-gpus   compile the kernels for the other GPUs, NVIDIA's and AMD's, and audit the code
# make test-cluster   run the tests that start Ray, in a network namespace with no route out
# make lint    check style and types
# make bench   run the benchmarks; ARGS adds flags to pytest
# make bench-save    save the times of kernels, steps and the server as this machine's baseline
# make bench-check   fail if one is over 10% slower than that
#
# Each installs what it needs into .venv first.

PYTHON ?= python3
PROMPT = Explain in two sentences what a mixture-of-experts model is.
ARGS =

# The prompt travels in the environment, so that neither make nor the shell reads its quotes and dollars.
override PROMPT := $(value PROMPT)
export PROMPT

BIN := .venv/bin

.PHONY: run test test-gpus test-cluster lint bench bench-save bench-check
.NOTPARALLEL:

run: .venv/installed
	@exec $(BIN)/strata run $(ARGS) $${PROMPT:+-- "$$PROMPT"}

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Each audit takes minutes, so each has a worker of its own, and they end at about the same time.
test-gpus: .venv/installed-dev
	$(BIN)/pytest -n 6 --dist worksteal tests/other_gpus.py $(ARGS)

# Ray's tests spend much of their time waiting, so two halves run side by side, each in a namespace of its own.
test-cluster: .venv/installed-cluster
	printf '%s\n' 'tests/cluster/test_replicas.py' 'tests/cluster --ignore=tests/cluster/test_replicas.py' | \
		xargs -P 2 -L 1 $(BIN)/python -m tests.cluster.isolated -m pytest -q -m ray $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy strata

bench: .venv/installed-dev
	$(BIN)/pytest bench $(ARGS)

bench-save bench-check: bench-%: .venv/installed-dev
	$(BIN)/pytest bench --baseline=$* $(ARGS)

# Each stamp is written last, so an interrupted step runs again.
.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "error: Strata needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) -V 2>&1 | grep ^Python || echo missing)." \
	    "Install one and name it, as in: make run PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	@touch $@

.venv/installed: pyproject.toml .venv/created
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/installed-dev: pyproject.toml .venv/created
	$(BIN)/python -m pip install --editable '.[dev]'
	@touch .venv/installed $@

.venv/installed-cluster: pyproject.toml .venv/created
	$(BIN)/python -m pip install --editable '.[dev,cluster]'
	@touch .venv/installed .venv/installed-dev $@
