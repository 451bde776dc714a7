# Each target sets up the environment it needs. Only python3 and make are assumed.
PYTHON ?= python3
SGLANG ?= 0.5.17
CORE := .venv
# OVER names an older release, whose libraries SGLANG is then laid over in place of its own.
OVER ?=
SERVING := .venv-sglang-$(SGLANG)$(if $(OVER),-over-$(OVER))
DEMO := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(SERVING),$(CORE))
IMPORTED_BY_1_0 := sgl-flash-mla==1.0.0 transformers==5.19.0 tokenizers==0.23.2 meteorjson==3.13.0 blake3==1.0.12
# The tests import torch and SGLang many times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint integration seams benchmarks

demo: $(DEMO)/installed
	. $(DEMO)/bin/activate && nsa-plugin demo

test: $(CORE)/installed
	$(CORE)/bin/pytest -q -n 2 -m "not slow" tests

# The tests that run a compiler.
test-slow: $(CORE)/installed
	$(CORE)/bin/pytest -q -n 2 -m slow tests

lint: $(CORE)/installed
	$(CORE)/bin/ruff check .
	$(CORE)/bin/ruff format --check .
	$(CORE)/bin/mypy

# Real SGLang: the wiring tests anywhere, and with a GPU the live servers too.
integration: $(SERVING)/installed
	. $(SERVING)/bin/activate && pytest -q -n 2 integration

# Whether our seams fit each of RELEASES, laid over SGLANG's libraries.
seams: $(SERVING)/installed
	. $(SERVING)/bin/activate && for release in $(RELEASES); do \
	    uv pip install -q --no-deps --target $(SERVING)/$$release sglang==$$release && \
	    PYTHONPATH=$(SERVING)/$$release pytest -q integration/wiring/test_seams.py || exit; \
	done

benchmarks: $(SERVING)/installed
	. $(SERVING)/bin/activate && python -m benchmarks

$(SERVING)/installed: MORE := --prerelease=allow sglang==$(or $(OVER),$(SGLANG))
$(SERVING)/installed: ON_TOP := $(if $(OVER),sglang==$(SGLANG) $(IMPORTED_BY_1_0))
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install -q uv
	$*/bin/uv pip install -q -p $*/bin/python -e '.[dev]' $(MORE)
	$(if $(ON_TOP),$*/bin/uv pip install -q -p $*/bin/python --no-deps $(ON_TOP))
	touch $@
