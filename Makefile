# `make run` shows Hearth at work; `make run MODEL=ID|DIR` does so with another model.
# `make test` runs the tests. Both first install whatever is missing.

export PATH := $(HOME)/.cargo/bin:$(PATH)

# Through the shell, because some versions of make ignore their own PATH when they look for a command.
CARGO := env cargo

.PHONY: run test setup

run: setup
	$(CARGO) run --release --locked -p hearth -- demo $(if $(MODEL),--model "$(MODEL)")

test: setup
	$(CARGO) test --workspace --locked

setup:
	deploy/setup.sh
