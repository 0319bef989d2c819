# Each target first installs what it needs, so a fresh machine needs only Python and make.
#   PYTHON=python3.13   the interpreter that makes .venv (`make clean` first, to change it)
#   VENV=path           an existing environment to install into and use instead
#   IMAGES=folder       for demo: a folder with a sub-folder of images for each class
#   PHOTOS=folder       for bench: a folder of JPEGs
#   ARGS="..."          passed to pytest, the demo, the soak or benchmarks/compare.py (which then runs alone)

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
RUN := PATH="$$(cd "$(BIN)" && pwd):$$PATH"

.PHONY: demo test test-integrations test-oldest lint docs bench bench-readers soak clean
.NOTPARALLEL:

demo: $(VENV)/.feedline-demo
	@"$(BIN)/python" examples/demo.py $(if $(IMAGES),--images "$(IMAGES)") $(ARGS)

test: $(VENV)/.feedline-torch $(VENV)/.feedline-dev
	@$(RUN) "$(BIN)/python" -m pytest $(or $(ARGS),--numprocesses 3 --dist worksteal)

# By default in an environment of its own, since transformers needs an older tokenizers than the other tests do.
ifeq ($(origin VENV),file)
test-integrations:
	@$(MAKE) --no-print-directory test-integrations VENV=$(VENV)/integrations
else
test-integrations: $(VENV)/.feedline-torch $(VENV)/.feedline-integrations
	@$(RUN) "$(BIN)/python" -m pytest tests/integrations $(ARGS)
endif

# Every dependency at its declared lower bound, with the tests that lean on them most.
test-oldest:
	$(PYTHON) -m venv "$(VENV)/oldest"
	"$(VENV)/oldest/bin/python" .ci/oldest.py > "$(VENV)/oldest/constraints.txt"
	"$(VENV)/oldest/bin/python" -m pip install --quiet --constraint "$(VENV)/oldest/constraints.txt" \
		--editable ".[demo,http,s3,tables,tfrecord,torch]" hypothesis pytest pytest-timeout pytest-xdist
	@PATH="$$(cd "$(VENV)/oldest/bin" && pwd):$$PATH" python -m pytest $(or $(ARGS),--numprocesses 3 -k "not s3" \
		tests/client/config tests/client/readers tests/client/torch tests/client/vision tests/protocol tests/server/test_cli.py)

lint: $(VENV)/.feedline-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: $(VENV)/.feedline-dev
	@$(RUN) "$(BIN)/mkdocs" build

bench: $(VENV)/.feedline-torch $(VENV)/.feedline-demo
	@"$(BIN)/python" benchmarks/compare.py $(ARGS)
	$(if $(ARGS),,@"$(BIN)/python" benchmarks/stages.py)
	$(if $(ARGS),,@"$(BIN)/python" benchmarks/trainers.py)
	$(if $(ARGS),,@"$(BIN)/python" benchmarks/sequences.py)
	$(if $(ARGS),,@"$(BIN)/python" benchmarks/pretraining.py)
	$(if $(ARGS),,@"$(BIN)/python" benchmarks/tuning.py)
	$(if $(ARGS),,@"$(BIN)/python" benchmarks/latency.py)
	$(if $(ARGS),,@"$(BIN)/python" benchmarks/scale.py)

bench-readers: $(VENV)/.feedline-dev
	@for format in parquet tar tfrecord many_files; do "$(BIN)/python" benchmarks/readers/$$format.py || exit; done

soak: $(VENV)/.feedline-torch $(VENV)/.feedline-dev
	@"$(BIN)/python" benchmarks/soak.py $(ARGS)

clean:
	rm -rf .venv build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Feedline needs Python 3.11 or later: pass PYTHON=python3.11")'
	$(PYTHON) -m venv "$(VENV)"

# Listed before the extras, so that nothing else chooses the version. An environment keeps a torch that it has.
$(VENV)/.feedline-torch: | $(BIN)/python
	"$(BIN)/python" -m pip show --quiet torch 2>/dev/null || $(INSTALL) torch==2.13.0
	@touch "$@"

$(VENV)/.feedline-demo $(VENV)/.feedline-dev $(VENV)/.feedline-integrations: $(VENV)/.feedline-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	@"$(BIN)/python" -m compileall -q protocol client server  # or with PYTHONDONTWRITEBYTECODE each worker would
	@touch "$@"
