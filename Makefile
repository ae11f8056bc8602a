# Each target installs what it needs into .venv. To use an environment of your own: make VENV=/path/to/it
# PYTHON can be any version: it installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
UV ?= .uv/bin/uv
VENV ?= .venv
BIN := $(VENV)/bin
V2G ?= $(BIN)/v2g
INSTALLED := $(VENV)/.v2g-installed
DEVELOPING := $(VENV)/.v2g-developing
BENCHMARKS ?= interfaces prepare formats students teacher primitives pruning reuse predict render contention
DEVICE ?= cuda

SHELL := bash
.SHELLFLAGS := -o pipefail -c
.DELETE_ON_ERROR:
.PHONY: encoder help install develop demo test test-quick lint docs bench bench-scale gpu-check offline-bundle

help:
	@echo "make demo         the whole job on generated shapes; ends with a score and out/demo.png"
	@echo "make test         the tests (make test-quick skips the slow ones; make lint runs ruff and mypy)"
	@echo "make encoder      pretrains the packaged encoder again, in about an hour on one core"
	@echo "make docs         the API reference, and the results page and the README's figures from docs/results.toml"
	@echo "make bench        every command's time, and speed against the usual code (make bench-scale for 120,000 shapes)"
	@echo "make gpu-check    tests, stages and benchmarks on a GPU (make offline-bundle for one with no network)"
	@echo "make papers       both papers' tables, at SCALE=smoke, small or paper; or one of:"
	@echo "$(TABLES)" | fold -s -w 80 | sed 's/^/                  /'

# Outside the checkout, since a pyenv shim fails here if pyenv lacks the version in .python-version.
.uv/bin/uv:
	cd / && $(if $(findstring /,$(PYTHON)),"$(abspath $(PYTHON))",$(PYTHON)) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# Naming an existing environment's interpreter makes uv refuse a wrong version instead of deleting the environment.
SYNC = UV_PROJECT_ENVIRONMENT="$(VENV)" $(UV) sync --quiet --frozen --inexact \
  $(if $(wildcard $(BIN)/python),--python "$(BIN)/python")
BOOTSTRAP := $(filter .uv/bin/uv,$(UV))

$(INSTALLED): pyproject.toml uv.lock | $(BOOTSTRAP)
	$(SYNC)
	touch $@

$(DEVELOPING): pyproject.toml uv.lock | $(BOOTSTRAP)
	$(SYNC) --extra dev
	touch $@ $(INSTALLED)

install: $(INSTALLED)

develop: $(DEVELOPING)

demo: $(INSTALLED)
	$(V2G) render demo --size 112 --views 6 | $(V2G) distill --epochs 6 --out out/demo.jsonl >/dev/null
	$(V2G) show out/demo.jsonl --out out/demo.png >/dev/null
	$(V2G) eval out/demo.jsonl
	@echo "The figure is out/demo.png"

encoder: $(INSTALLED)
	$(V2G) gen-primitives --style manmade --count 60000 \
	  | $(V2G) pretrain --tasks teacher --student-arg drop_path=0 --epochs 8 --out out/encoder.jsonl >/dev/null
	tail -n 1 out/encoder.jsonl | $(BIN)/python pipelines/pack_encoder.py

# One thread a test process; the processes fill the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(DEVELOPING)
	$(PYTEST)

test-quick: $(DEVELOPING)
	$(PYTEST) -m "not slow"

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python -m docs.generate

bench: $(DEVELOPING)
	for name in $(BENCHMARKS); do $(BIN)/python -m tests.benchmarks.bench_$$name || exit; done

bench-scale: $(DEVELOPING)
	$(BIN)/python -m tests.benchmarks.bench_scale

# It installs nothing, since a GPU machine may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu.check --device $(DEVICE) $(if $(DATA),--data "$(DATA)") \
	  $(if $(MINUTES),--minutes $(MINUTES))

offline-bundle: $(DEVELOPING)
	$(BIN)/python -m tests.gpu.bundle $(if $(DATA),--data "$(DATA)") $(BUNDLE_FOR)

include pipelines/common.mk
