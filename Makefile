# Each target sets up the environment it needs. Only python3 and make are assumed.
PYTHON ?= python3
SGLANG ?= 0.5.17
CORE := .venv
SERVING := .venv-sglang-$(SGLANG)
DEMO := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(SERVING),$(CORE))

.PHONY: demo test lint integration benchmarks

demo: $(DEMO)/installed
	. $(DEMO)/bin/activate && nsa-plugin demo

test: $(CORE)/installed
	$(CORE)/bin/pytest -q -n 2 tests

lint: $(CORE)/installed
	$(CORE)/bin/ruff check .
	$(CORE)/bin/ruff format --check .
	$(CORE)/bin/mypy

# Real SGLang: the wiring tests anywhere, and with a GPU the live servers too.
integration: $(SERVING)/installed
	. $(SERVING)/bin/activate && pytest -q -n 2 integration

benchmarks: $(SERVING)/installed
	. $(SERVING)/bin/activate && python -m benchmarks

$(SERVING)/installed: MORE := --prerelease=allow sglang==$(SGLANG)
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install -q uv
	$*/bin/uv pip install -q -p $*/bin/python -e '.[dev]' $(MORE)
	touch $@
