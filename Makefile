PYTHON ?= python3
CLIS := @anthropic-ai/claude-code@2.1.361 @openai/codex@0.182.0 \
	@github/copilot@1.0.102 @google/gemini-cli@0.72.0
PEERS := hcom==0.7.31 cli-agent-orchestrator==2.5.4
PEER_SECTIONS := hcom cao
TMUX_TESTS := tests/integration/test_tmux.py tests/integration/test_window_size.py \
	tests/fuzz/test_control.py tests/faults/test_hazards.py tests/faults/test_leader_hazards.py \
	tests/faults/test_process_cleanup.py
LONG_TESTS := tests/faults tests/simulation tests/chat tests/top tests/fuzz tests/soak
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge

BIN := .venv/bin
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo -n)
AGENT_PYTEST := unshare --net $(if $(AS_ROOT),--map-root-user) $(BIN)/pytest tests/agents

.PHONY: demo test test-unit test-long test-agents test-agents-short test-postgres test-versions simulate soak check docs bench bench-own bench-peers bench-postgres tmux postgres agents-wheel
.NOTPARALLEL:

demo: $(BIN)/teamlog tmux
	@$(BIN)/teamlog demo

test: .venv/dev tmux
	$(BIN)/pytest -n 3 $(ARGS)

test-unit: .venv/dev
	$(BIN)/pytest tests/unit tests/providers $(ARGS)

test-long: .venv/dev tmux
	$(BIN)/pytest -n 3 $(LONG_TESTS) $(ARGS)

# The real CLIs, from an installed wheel, in a network namespace that has only loopback.
test-agents: .venv/dev .agents/clis agents-wheel tmux
	$(AGENT_PYTEST) -n 2 $(ARGS)

# Copilot and Gemini take three times as long as the others, so each runs one test, by itself.
test-agents-short: .venv/dev .agents/clis agents-wheel tmux
	$(AGENT_PYTEST) -n 2 -k "not copilot and not gemini and not overnight and (not codex or test_outcomes or test_merges)" $(ARGS)
	$(AGENT_PYTEST) -k "(copilot or gemini) and each_become_the_outcome" $(ARGS)

agents-wheel: .venv/dev
	rm -rf .agents/wheel
	$(BIN)/pip wheel -q --no-deps -w .agents/wheel .
	test -d .agents/venv || $(PYTHON) -m venv .agents/venv
	.agents/venv/bin/pip install -q "$$(ls .agents/wheel/*.whl)[telegram,wecom]"
	.agents/venv/bin/pip install -q --force-reinstall --no-deps .agents/wheel/*.whl

# Each pytest worker has a network namespace of its own, with a private server and its hosts.
test-postgres: .venv/dev .agents/clis agents-wheel tmux postgres
	PATH="$$PATH:/usr/sbin" $(BIN)/pytest tests/postgres --dist load \
		--tx '3*popen//python=unshare --net --uts $(if $(AS_ROOT),--map-root-user) $(CURDIR)/$(BIN)/python' $(ARGS)

# The oldest supported tmux, and conda-forge's newest tmux and Python. Delete .versions to update.
test-versions: .venv/dev .versions/installed
	for version in oldest newest; do \
		( PATH="$(CURDIR)/.versions/tmux-$$version/bin:$$PATH"; tmux -V && $(BIN)/pytest $(TMUX_TESTS) $(ARGS) ) || exit; \
	done
	.versions/venv/bin/pytest tests/unit tests/providers $(ARGS)

simulate: .venv/dev
	$(BIN)/python -m tests.simulation $(ARGS)

soak: .venv/dev tmux
	$(BIN)/python -m tests.soak $(ARGS)

check: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(BIN)/teamlog
	$(BIN)/python -m teamlog.tools.event_docs > docs/events.md

# ARGS names sections. A step runs if one of its own is named, or if none is named at all.
OWN_ARGS := $(filter-out $(PEER_SECTIONS),$(ARGS))
PEER_ARGS := $(filter $(PEER_SECTIONS),$(ARGS))
bench: $(if $(ARGS),$(if $(OWN_ARGS),bench-own) $(if $(PEER_ARGS),bench-peers),bench-own bench-peers)

bench-own: $(BIN)/teamlog tmux
	$(BIN)/python -m compileall -q domain projections infra tools
	$(BIN)/python -m tests.benchmarks $(OWN_ARGS)

bench-peers: .venv/dev .agents/clis agents-wheel .peers/installed tmux
	$(BIN)/python -m compileall -q domain projections infra tools
	unshare --net $(if $(AS_ROOT),--map-root-user) $(BIN)/python -m tests.benchmarks.peers $(PEER_ARGS)

bench-postgres: .venv/dev tmux postgres
	$(BIN)/python -m compileall -q domain projections infra tools
	PATH="$$PATH:/usr/sbin" unshare --net --uts $(if $(AS_ROOT),--map-root-user) $(BIN)/python -m tests.benchmarks.postgres $(ARGS)

$(BIN)/teamlog: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("teamlog needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	@touch $@

.venv/dev: $(BIN)/teamlog
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@

.agents/clis: Makefile
	npm install --prefix .agents --no-save --no-package-lock --no-audit --no-fund $(CLIS)
	@touch $@

.peers/installed: Makefile
	$(PYTHON) -m venv .peers
	.peers/bin/pip install -q $(PEERS)
	@touch $@

.versions/installed: pyproject.toml
	@command -v micromamba >/dev/null || { echo "Install micromamba, then run make again."; exit 1; }
	rm -rf .versions
	$(CONDA_CREATE) --prefix "$(CURDIR)/.versions/tmux-oldest" tmux=3.2a
	$(CONDA_CREATE) --prefix "$(CURDIR)/.versions/tmux-newest" tmux
	$(CONDA_CREATE) --prefix "$(CURDIR)/.versions/python-newest" python
	.versions/python-newest/bin/python -m venv .versions/venv
	.versions/venv/bin/pip install -q -e '.[dev]'
	@touch $@

postgres:
	@ls /usr/lib/postgresql/*/bin/initdb /usr/sbin/nft /usr/sbin/ip >/dev/null 2>&1 \
	|| { $(AS_ROOT) apt-get update -q && $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get install -qy postgresql nftables iproute2; }

tmux:
	@command -v tmux >/dev/null \
	|| { command -v brew >/dev/null && brew install tmux; } \
	|| { command -v apt-get >/dev/null && $(AS_ROOT) apt-get update -q && $(AS_ROOT) apt-get install -qy tmux; } \
	|| { echo "Install tmux 3.2 or newer (sudo apt install tmux, sudo dnf install tmux or brew install tmux), then run make again."; exit 1; }
