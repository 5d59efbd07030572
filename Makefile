PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
KERNELS := $(wildcard agentspec/engine/kernels/csrc/*)
EVERYTHING := --constraint constraints.txt --editable '.[local,dev]'
PACKAGE := build/lint/agentspec
# The agents that write actions as text. Their many dependencies stay out of .venv.
MINI := build/clients/mini

# Read from the environment by the recipe, so that they reach it as text.
export FOLDER QUESTION EPISODES
# Without cached bytecode, each process that a test starts would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-clients test-gpu test-installs test-slow fuzz soak docs programs lint install clean

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py $${FOLDER:+--folder "$$FOLDER"} $${QUESTION:+--question "$$QUESTION"}

# Four workers keep two cores busy while tests wait. Each loads models of its own, so more would need much memory.
test: $(INSTALLED) programs
	$(BIN)/pytest -q --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-slow: $(INSTALLED) programs
	$(BIN)/pytest -q --numprocesses 2 -m slow

# Real agents against a scripted upstream. Needs npm.
test-clients: $(INSTALLED)
	npm install --prefix build/clients --no-save --no-fund --no-audit @anthropic-ai/claude-code @openai/codex
	test -x $(MINI)/bin/python || $(BIN)/uv venv --python $(BIN)/python $(MINI)
	$(BIN)/uv pip install --python $(MINI)/bin/python --system-certs mini-swe-agent langchain-classic langchain-openai
	$(BIN)/pytest -q tests/clients

# On an NVIDIA card, with no network: the GPU tests, and the benchmark on random weights.
test-gpu: $(INSTALLED)
	$(BIN)/python -m tests.gpu $${EPISODES:+"$$EPISODES"}

# The installs that include torch, which download several GB.
test-installs: $(INSTALLED) programs
	$(BIN)/pytest -q -m installs_torch

fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $${SECONDS_EACH:-60}

soak: $(INSTALLED) programs
	$(BIN)/python -m tests.soak

docs: $(INSTALLED)
	$(BIN)/python -m tests.reference

programs:
	@missing=$$(for one in redis-server prometheus chromium jq $$([ "$$(uname)" = Linux ] && echo valgrind); do command -v $$one >/dev/null || printf '%s ' $$one; done); \
	[ -z "$$missing" ] || { \
	  command -v apt-get >/dev/null || { echo "The tests need these on PATH: $$missing"; exit 1; }; \
	  sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	  $$sudo apt-get update && $$sudo apt-get install --yes --no-install-recommends $$missing; }

# mypy and import-linter need the source trees under the one package that they install as.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(PACKAGE) && mkdir -p $(PACKAGE)
	ln -s "$(CURDIR)"/agentspec/* "$(CURDIR)/adapters" "$(CURDIR)/policies" $(PACKAGE)/
	cd build/lint && ../../$(BIN)/mypy --strict --config-file ../../pyproject.toml -p agentspec
	cd build/lint && ../../$(BIN)/lint-imports --no-logo ../../pyproject.toml

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(KERNELS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@# uv is much quicker, but does not read pip's settings, which may name a mirror or a CPU build of torch.
	$(BIN)/pip install --no-compile --no-deps --constraint constraints.txt torch uv
	$(BIN)/uv pip install --python $(BIN)/python --system-certs $(EVERYTHING) || $(BIN)/pip install $(EVERYTHING)
	touch $@

clean:
	rm -rf .venv build *.egg-info agentspec/engine/kernels/*.so
