PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Public data that the benchmarks read. docs/performance.md lists it.
DATA ?= ../shared/data
PEERS := $(VENV)/peers
RELEASE := $(PEERS)/ef4046f
BENCHMARKS := $(addprefix bench-,demo accept training experts gpu eval data parity memory checks continued screen faults launcher slow-files verdicts import plans calibration goodput scaling forecast)

.PHONY: accept run test suite soak lint quick messages docs install bench $(BENCHMARKS)

run: install  ## the demo trial; add overrides with ARGS="train.lr=3e-3"
	$(BIN)/seatrial run $(ARGS)

accept: install  ## judges this machine by an example contract
	$(BIN)/seatrial accept contracts/this-machine.yaml $(ARGS)

test: lint suite  ## everything that CI runs

suite: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not soak" $(ARGS)

soak: install  ## the slow tests that CI has no time for
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m soak $(ARGS)

quick: install  ## the tests that are not marked slow
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

messages: install  ## names what conf/locale/zh_CN.po lacks or no longer needs
	$(BIN)/pytest -vv tests/report/test_translation.py -k "every_message or entry"

docs: install
	$(BIN)/python scripts/config_reference.py > docs/config.md

bench:  ## each headline figure, one at a time, since they are timed
	$(MAKE) --jobs 1 --keep-going $(BENCHMARKS)

bench-demo: install
	home=$$(mktemp -d) && bash -c "time $(BIN)/seatrial run home=$$home" && rm -r "$$home"

bench-accept: install  ## the second line needs root, for network namespaces
	home=$$(mktemp -d) && bash -c "time $(BIN)/seatrial accept contracts/this-machine.yaml home=$$home" && rm -r "$$home"
	$(BIN)/python benchmarks/acceptance.py $(ARGS)

bench-training: $(VENV)/.bench $(PEERS)/litgpt/.installed $(RELEASE)
	$(BIN)/python benchmarks/training_speed.py --release $(RELEASE) \
		--litgpt-python $(PEERS)/litgpt/bin/python $(ARGS)

bench-experts: $(VENV)/.bench $(RELEASE)
	$(BIN)/python benchmarks/training_speed.py --release $(RELEASE) model.experts=64 $(ARGS)

bench-gpu: $(VENV)/.bench
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-eval: install $(PEERS)/lm-eval/.installed | $(DATA)/ceval
	$(BIN)/python benchmarks/eval_speed.py $(DATA)/ceval --shots 5 --batch-sizes 1 2 4 \
		--lm-eval-python $(PEERS)/lm-eval/bin/python $(ARGS)

bench-data: install $(PEERS)/datatrove/.installed | $(DATA)/corpus $(DATA)/corpus_json
	$(BIN)/python benchmarks/data_prep.py $(DATA)/corpus $(DATA)/corpus_json --parts speed \
		--datatrove-python $(PEERS)/datatrove/bin/python

bench-parity: install
	$(BIN)/python benchmarks/parity.py --ranks 2

bench-memory: install
	$(BIN)/python benchmarks/rank_memory.py $(ARGS)

bench-checks: install
	$(BIN)/python benchmarks/corruption_checks.py

bench-continued: install | $(DATA)/corpus  ## downloads SmolLM2-135M
	$(BIN)/python benchmarks/continued_training.py $(DATA)/corpus $(ARGS)

bench-screen: install | $(DATA)/field  ## needs root, for network namespaces
	$(BIN)/python benchmarks/screen.py simulated sound planted --logs $(DATA)/field/trainer_logs/pairs $(ARGS)

bench-faults: install
	$(BIN)/python benchmarks/faults.py soak

bench-launcher: install
	$(BIN)/python benchmarks/launcher_load.py $(ARGS)

bench-slow-files: install  ## needs root, for network namespaces and FUSE
	$(BIN)/python benchmarks/slow_files.py $(ARGS)

bench-verdicts: install | $(DATA)/field
	$(BIN)/python benchmarks/verdicts.py --pairs $(DATA)/field/trainer_logs/pairs $(ARGS)

bench-import: install
	$(BIN)/python benchmarks/log_import.py $(ARGS)

bench-plans: install | $(DATA)/published
	$(BIN)/python benchmarks/published_runs.py $(DATA)/published/runs.csv \
		$(DATA)/field/baselines/published_throughput.csv

bench-calibration: install
	$(BIN)/python benchmarks/calibration.py layouts
	$(BIN)/python benchmarks/calibration.py trials $(ARGS)

bench-goodput: install | $(DATA)/field
	$(BIN)/python benchmarks/goodput.py $(DATA)/field/failure_traces/infinitehbd_fault_trace.json
	$(BIN)/python benchmarks/goodput.py

bench-scaling: install | $(DATA)/scaling
	$(BIN)/python benchmarks/scaling_laws.py $(DATA)/scaling/chinchilla_epoch.csv --trials 0

bench-forecast: install | $(DATA)/corpus $(DATA)/ceval
	$(BIN)/seatrial run preset=small data.path=$(DATA)/corpus eval.path=$(DATA)/ceval $(ARGS)

$(DATA)/%:
	@echo "$@ is absent. Set DATA to a folder like that in docs/performance.md." >&2; exit 2

# Each peer has an environment of its own, since their pins and ours conflict.
$(PEERS)/%/.installed: benchmarks/requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

$(RELEASE):
	mkdir -p $@
	git archive $(@F) | tar -x -C $@

$(VENV)/.bench: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt --editable '.[bench]'
	touch $@

install: $(VENV)/.installed

# Compiling every installed file takes longer than compiling those that are imported, where Python
# may keep what it compiles.
COMPILE := $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)

# torch goes first: asked for by another package, it would arrive unpinned and gigabytes large.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "The pinned versions need Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(COMPILE) -c constraints.txt torch
	$(BIN)/pip install --quiet $(COMPILE) -c constraints.txt --editable '.[dev]'
	touch $@
