PYTHON ?= python3
PYTEST = -m pytest -q -n 2 $(ARGS)

.PHONY: demo test lint bench bench-data bench-large accuracy test-long test-oldest test-newest test-extras test-ecosystem test-cuda
.PRECIOUS: .venv-%/ready

# One environment per file in requirements/.
.venv-%/ready: pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet -r requirements/$*.txt -e .
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv-dev/ready
	.venv-dev/bin/python $(PYTEST)

test-long: .venv-dev/ready
	.venv-dev/bin/python $(PYTEST) -m long

test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/python $(PYTEST)

# A process for each file, since libraries change global settings when they are imported.
test-ecosystem: .venv-ecosystem/ready
	status=0; for file in tests/ecosystem/test_*.py; do \
		.venv-ecosystem/bin/python -m pytest -q $(ARGS) $$file || status=1; \
	done; exit $$status

test-extras: export DS_BUILD_OPS = 0
test-extras: .venv-extras/ready
	.venv-extras/bin/python $(PYTEST) tests/extras

# Stops at once where there is no GPU, since the tests would only be skipped. A failed test does not cost the figures.
test-cuda: .venv-dev/ready
	.venv-dev/bin/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no GPU')"
	status=0; .venv-dev/bin/python -m pytest -q -m cuda $(ARGS) tests/device || status=1; \
	.venv-dev/bin/python -m benchmarks.gpu && exit $$status

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

bench: .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.overhead --workloads resnet transformer ddp validation many mlp
	.venv-dev/bin/python -m benchmarks.incidents
	.venv-dev/bin/python -m benchmarks.snapshots

bench-data: .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.dirty_data

bench-large: .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.overhead --workloads very-many
	.venv-dev/bin/python -m benchmarks.incidents --scale 10 --workloads resnet mlp
	.venv-dev/bin/python -m benchmarks.dirty_data --scale 10 --seeds 2
	.venv-dev/bin/python -m benchmarks.dirty_data --width 100 --seeds 2

accuracy: .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.accuracy
