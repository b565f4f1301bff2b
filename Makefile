PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

# The tests start hundreds of daemons, and each would compile the whole source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dist dist-lock loadtest bench docs chaos fuzz lint
.PHONY: test test-ansible test-clients test-cluster test-dist test-hosted test-issuers
.PHONY: test-login test-pythons test-released test-rollout test-shapes test-tarball
.PHONY: test-versions test-view

demo: $(VENV)/.runtime
	@$(BIN)/kubegate demo $(ARGS)

dist: $(VENV)/.dev
	$(BIN)/python -m distribution $(ARGS)

dist-lock: $(VENV)/.dev
	$(BIN)/python -m distribution.inputs

test: $(VENV)/.dev
	$(BIN)/pytest --ignore=tests/cluster --ignore=tests/pythons --numprocesses=4 --dist=loadfile \
		--ignore=tests/packaging/test_tarball.py --ignore=tests/packaging/test_image.py $(ARGS)

test-cluster: $(VENV)/.dev
	tests/lab/setup
	$(BIN)/pytest tests/cluster --numprocesses=3 --dist=loadfile --no-loadscope-reorder \
		--ignore-glob='*/test_package_*' -m "not slow" $(ARGS)

test-view: $(VENV)/.dev
	KUBE_LAB_DISCOVERY=1 tests/lab/setup
	$(BIN)/pytest tests/cluster/test_view.py tests/cluster/test_view_page.py $(ARGS)

test-rollout: $(VENV)/.dev
	tests/lab/setup
	$(BIN)/pytest $(patsubst %,tests/cluster/test_%.py,rollout floating_endpoint stacked_balancer) \
		--numprocesses=3 --dist=loadfile $(ARGS)

test-shapes: $(VENV)/.dev
	tests/lab/setup
	$(BIN)/pytest tests/cluster/test_shapes.py --numprocesses=2 $(ARGS)
	$(BIN)/pytest tests/cluster/test_joining.py tests/cluster/test_operations.py $(ARGS)

# The lab's own version is test-cluster's. The upgrade runs on the version before it.
VERSIONS ?= 1.30.3 1.31.4 1.32.3 1.33.4
test-versions: $(VENV)/.dev
	@failed=; for version in $(VERSIONS); do \
		echo "Kubernetes $$version"; export KUBE_LAB_KUBERNETES=$$version; \
		tests/lab/setup && $(BIN)/pytest $(ARGS) \
			$(patsubst %,tests/cluster/test_%.py,end_to_end install versions) \
			|| failed="$$failed $$version"; \
	done; [ -z "$$failed" ] || { echo "Failed on$$failed"; exit 1; }

test-clients: $(VENV)/.dev
	tests/lab/setup
	PYTHON=$(PYTHON) tests/clients/setup
	$(BIN)/pytest tests/cluster/test_clients.py $(ARGS)

test-ansible: $(VENV)/.dev
	KUBE_LAB_SSH=1 tests/lab/setup
	$(BIN)/pytest tests/cluster/test_ansible.py $(ARGS)

test-hosted: $(VENV)/.dev
	tests/lab/setup
	$(BIN)/pytest tests/cluster/test_hosted*.py $(ARGS)

test-login: $(VENV)/.dev
	tests/lab/setup
	tests/login/setup
	$(BIN)/pytest tests/cluster/test_login.py $(ARGS)

test-issuers: $(VENV)/.dev
	tests/lab/setup
	$(BIN)/pytest tests/cluster/test_issuers.py $(ARGS)

test-tarball: $(VENV)/.dev
	$(BIN)/pytest tests/packaging/test_tarball.py tests/packaging/test_image.py $(ARGS)

test-dist: $(VENV)/.dev
	tests/lab/setup
	$(BIN)/pytest tests/packaging/test_tarball.py tests/cluster/test_package_*.py $(ARGS)

test-pythons: $(VENV)/.dev
	$(BIN)/pytest tests/pythons $(ARGS)

test-released: $(VENV)/.dev
	$(BIN)/python -m tests.compat.released --numprocesses=4 --dist=loadfile $(ARGS)

loadtest: $(VENV)/.dev
	$(BIN)/python -m loadtest.scenarios $(ARGS)

bench: $(VENV)/.dev
	@[ "$$(id -u)" != 0 ] || tests/lab/setup >&2 || true  # Without the lab, the benchmark says so.
	@$(BIN)/python -m loadtest.bench $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m tests.cli.reference

chaos: $(VENV)/.dev
	tests/lab/setup
	$(BIN)/python -m tests.chaos $(ARGS)

# atheris has wheels for few platforms, so only this target asks for it.
fuzz: $(VENV)/.dev
	$(PIP) install atheris==3.0.0
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.runtime: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --requirement requirements.txt --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime requirements-dev.txt requirements-login.txt
	$(PIP) install --requirement requirements-dev.txt
	@touch $@
