# PYTHON only installs uv, which then finds or downloads the version in .python-version.
PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv
INSTALL := $(UV) pip install --quiet --constraints constraints.txt
# uv installs no bytecode. Unless Python may cache it, every process compiles the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint bench upgrade

demo: .venv/train.installed
	$(BIN)/vedette demo

test: .venv/all.installed
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# Three workers fill two cores, since many tests wait for other processes. Reordering would leave
# the files with few, slow tests for last.
pytest: .venv/bytecode.cached
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# Otherwise each worker compiles the same libraries at the same time. The tests report any error.
.venv/bytecode.cached: .venv/all.installed
	-$(BIN)/pytest --collect-only >/dev/null
	touch $@

lint: .venv/all.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench NAMES="scoring rounds"` runs only those.
bench: .venv/all.installed .venv-bench/installed
	$(BIN)/python -m benchmarks $(NAMES)

# Pins every dependency, direct or transitive, to its latest release that resolves.
upgrade: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-annotate \
		--custom-compile-command "make upgrade" --output-file constraints.txt pyproject.toml

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

# Recreated when the Python version changes.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/train.installed: EXTRAS = train
.venv/all.installed: EXTRAS = all,dev
.venv/%.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --python .venv --editable ".[$(EXTRAS)]"
	touch $@

# Peers that fail to install are skipped in this run and retried in the next.
.venv-bench/installed: benchmarks/peers/requirements.txt constraints.txt | $(UV)
	$(UV) venv --quiet --clear .venv-bench
	-$(UV) pip install --quiet --python .venv-bench --requirements $< \
		$$(grep -o '^torch==[^ ]*' constraints.txt) && touch $@
