BIN := .venv/bin

.PHONY: help setup demo test lint test-slow chaos simulate bench lock dist
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

setup: ## Install what is missing: uv, the Python packages, nats-server and Postgres
	@scripts/setup

demo: setup ## Run the support example on the whole stack
	@$(BIN)/python examples/support/demo.py

test: lint ## Run the linters and the tests
	@scripts/setup --for-tests
	$(BIN)/pytest -n 5 --dist loadfile --no-loadscope-reorder

lint: setup ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: setup ## Run the tests that need a large download or many minutes
	$(BIN)/pytest -m slow

chaos: setup ## Kill and freeze real processes at full size, and print each audit
	for suite in trixie sid; do \
		server=$$(scripts/debian-nats $$suite) && \
		TAILRACE_NATS_SERVER=$$server $(BIN)/pytest -q -n 2 -m "" tests/bus tests/erasure/test_cluster.py || exit; \
	done
	$(BIN)/pytest -q -n 2 -rP --show-capture=stdout -m "" -k "not (short or trixie or sid)" tests/chaos
	$(BIN)/pytest -q -s -m "" -k "trixie or sid" tests/chaos

simulate: setup ## Check the promises on 100,000 seeded schedules; ARGS="--seed N --jobs J"
	$(BIN)/python -m tests.simulation --schedules 100000 $(ARGS)

bench: setup ## Measure the whole path; ARGS="--scripts FOLDER" names the peers' scripts
	$(BIN)/python -m bench $(ARGS)

dist: setup ## Build the wheel, the source archive and an SBOM in dist/
	@scripts/dist

lock: ## Pin the dependencies in constraints.txt; ARGS=--upgrade moves them on
	@scripts/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.12 \
		--no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)
