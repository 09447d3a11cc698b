#!/usr/bin/env bash
# Creates .venv in the checkout and installs the pinned requirements, unless they are there already.
#
#   scripts/install.sh [requirements-dev.txt]     PYTHON names the interpreter to build it from (default: python3)

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
requirements=${1:-requirements.txt}

if [[ ! -x .venv/bin/pip ]]; then
    if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: polarkit needs Python 3.11 or later. Name one, as in PYTHON=python3.12." >&2
        exit 1
    fi
    "${PYTHON:-python3}" -m venv .venv
fi

# The stamp is written last, so an interrupted install is taken up again.
stamp=.venv/installed-$requirements
pins=$(cat requirements.txt "$requirements")
if [[ ! -f $stamp || $(<"$stamp") != "$pins" ]]; then
    echo "== Installing $requirements into .venv. The first time takes a few minutes."
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -r "$requirements"
    # pip would compile on one core. A few packages ship files that are not meant to compile, and that is no fault.
    .venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib || true
    echo "$pins" >"$stamp"
fi

# Lets `import polarkit` find this checkout from any folder.
pwd >"$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/polarkit.pth"
