#!/usr/bin/env bash
# Creates .venv in the checkout and installs the pinned requirements, unless they are there already.
#
#   scripts/install.sh [requirements-dev.txt]
#
# PYTHON names the interpreter to build it from. The default is the one in .python-version, or else python3.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
requirements=${1:-requirements.txt}

# torch has no wheels for these.
case "$(uname -sm) $(sw_vers -productVersion 2>/dev/null || true)" in
"Darwin x86_64"* | "Darwin arm64 1"[1-3].* | MINGW* | MSYS* | CYGWIN*)
    echo "error: polarkit needs Linux, Windows with WSL, or macOS 14 or later on Apple silicon." >&2
    exit 1
    ;;
esac

if [[ ! -x .venv/bin/pip ]]; then
    preferred=python$(<.python-version)
    python=${PYTHON:-$(type -P "$preferred" || echo python3)}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
        echo "error: polarkit needs Python 3.12 or later. Name one, as in PYTHON=$preferred." >&2
        exit 1
    fi
    "$python" -m venv --without-pip .venv
    # Colab's Python has pip but no ensurepip. Some others have only ensurepip.
    .venv/bin/python -m ensurepip --default-pip &>/dev/null || "$python" -m pip --python .venv/bin/python install --quiet pip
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
