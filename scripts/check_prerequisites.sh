#!/bin/sh
# Exits with an instruction unless the Python in $1 has the project's version, and a C++ compiler is installed.
python="$1"
required="$(cat "$(dirname "$0")/../.python-version")"
actual="$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2> /dev/null)"
if [ "$actual" != "$required" ]; then
  echo "error: Python $required is required, and '$python' is ${actual:-not installed}." >&2
  echo "Install Python $required (for example: uv python install $required), then run: make PYTHON=python$required ..." >&2
  exit 1
fi
if ! command -v "${CXX:-c++}" > /dev/null; then
  echo "error: a C++ compiler is required to build pyjpegls, and '${CXX:-c++}' is not on the PATH." >&2
  echo "Install g++ (Debian, Ubuntu: apt install g++) or Xcode's tools (macOS: xcode-select --install)." >&2
  exit 1
fi
