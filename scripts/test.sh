#!/usr/bin/env bash
# Installs what the checks need, then runs ruff, mypy and pytest. Arguments go to pytest.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ -z $(type -P chromium chromium-browser google-chrome) ]]; then
    # Only as root, as in a container: a test script should not ask for a password.
    { ((EUID == 0)) && apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq chromium; } >/dev/null ||
        echo "Chromium is not installed, so the tests of the report pages will be skipped." >&2
fi &
# The two installs go side by side.
scripts/install.sh requirements-dev.txt
# Saved models must give the same scores there. The tests put this folder first on the path of a process of its own.
older="transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2"
if [[ $(cat .venv/transformers-4/pins 2>/dev/null) != "$older" ]]; then
    rm -rf .venv/transformers-4
    # shellcheck disable=SC2086
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --target .venv/transformers-4 $older
    echo "$older" >.venv/transformers-4/pins
fi
wait
export PATH=$PWD/.venv/bin:$PATH

ruff check .
ruff format --check .
mypy
# One thread a worker: the models are tiny, and more threads only compete.
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist worksteal "$@"
