# Every target sets up .venv by itself. See docs/development.md.
PYTHON ?= $(shell python3 -c 'import tomllib' 2>/dev/null && echo python3 || echo python3.11)
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
SCRIPTS = .ci/run testbed/grid packaging/build packaging/bundle packaging/pilot-broker packaging/*.sh packaging/deb/p* \
  $(shell find broker etc -name '*.sh' -not -path '*/payloads/script/*')
# More than there are cores, since most tests wait for a daemon.
WORKERS ?= 8
DIST ?= dist
# Every start of the broker would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run quick test kubernetes floors lint format pins wheel packages

run: .venv/has-broker
	@printf '%s\n' \
	  'Starting the demo: harmless pilots on this machine. Ctrl-C stops it. In another terminal, try:' \
	  '' \
	  '  cd $(CURDIR) && . $(BIN)/activate && export PILOT_BROKER_CONFIG=etc/demo.toml' \
	  '  pilot-broker status       # what is queued and running' \
	  '  pilot-broker why south    # which limit holds that entry back' \
	  '  pilot-broker reload       # after you have changed etc/demo.toml' \
	  '' \
	  'The dashboard is at http://127.0.0.1:8618/' \
	  ''
	@exec $(BIN)/pilot-broker run --config etc/demo.toml

quick: lint
	$(BIN)/pytest -q -n 3 --dist worksteal -m 'not grid and not slow' $(ARGS)

# The grid's account cannot write bytecode here, so it is compiled first.
test: .venv/has-tools kubernetes
	$(BIN)/python -m compileall -q broker
	$(BIN)/pytest -n $(WORKERS) --maxschedchunk 1 $(ARGS)

# The servers of tests/kubernetes.py, outside the checkout so that clones share them. Its tests need root, and
# are skipped without the servers, so a failure here does not stop the others.
KUBERNETES := /var/tmp/pilot-kubernetes
KUBERNETES_PINS := kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16
kubernetes:
	-@[ "$$(id -u)" = 0 ] && command -v micromamba >/dev/null || exit 0; \
	command -v kube-apiserver >/dev/null && command -v etcd >/dev/null && exit 0; \
	ls $(patsubst %,$(KUBERNETES)/conda-meta/%-*,$(subst =,-,$(KUBERNETES_PINS))) >/dev/null 2>&1 || \
	  micromamba create -qy -p $(KUBERNETES) -c conda-forge $(KUBERNETES_PINS)

# The oldest versions that pyproject.toml allows, on tests that between them use every dependency.
FLOOR_TESTS = tests/end_to_end/test_schedds.py::test_a_pilot_goes_through_the_factory_to_the_ce_and_its_end_is_recorded \
  tests/web/test_controls.py::test_a_limit_binds_at_each_of_the_six_scopes_until_it_is_reset \
  tests/engine/test_simulate.py::test_the_seed_decides tests/store/test_statements.py tests/config/test_commands.py \
  tests/glideinwms/test_inbox.py tests/glideinwms/test_import.py tests/dashboard/test_metrics.py \
  tests/orders/test_collector.py tests/tokens/test_issuer.py tests/backends/kubernetes/test_login.py
floors: .venv/has-tools
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/floors
	$(BIN)/uv pip install --python .venv/floors --resolution lowest-direct --editable '.[kubernetes,postgresql]'
	$(BIN)/uv pip install --python .venv/floors --quiet --constraint constraints.txt \
	  hypothesis playwright pytest pytest-asyncio pytest-timeout pytest-xdist
	.venv/floors/bin/pytest -q -n 3 --dist worksteal $(FLOOR_TESTS) $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck $(SCRIPTS)
	$(BIN)/shellcheck --shell=bash --exclude=SC2034,SC2154 broker/payloads/script/*.sh  # The parts share variables.

format: .venv/has-tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

wheel: .venv/has-builders
	$(BIN)/python -m hatchling build --directory '$(DIST)'

packages: wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" packaging/build '$(DIST)'

# The newest versions that pyproject.toml allows.
pins:
	set -e; fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; \
	$(PYTHON) -m venv "$$fresh"; \
	"$$fresh/bin/python" $(INSTALL) --editable '.[dev]'; \
	"$$fresh/bin/python" -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
	  --disable-pip-version-check >"$$fresh/pins"; \
	{ echo '# Development versions, written by `make pins`.'; cat "$$fresh/pins"; } >constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-broker: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing pilot-broker in .venv'
	@$(BIN)/python $(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/has-builders: constraints.txt | $(BIN)/pip
	@$(BIN)/python $(INSTALL) --constraint constraints.txt hatchling
	@touch $@

.venv/has-tools: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing pilot-broker and the development tools in .venv'
	@$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/has-broker
