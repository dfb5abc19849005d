#!/bin/sh
# Installs what is missing on Debian or Ubuntu, or prints the one line that does.
#   scripts/setup.sh [lint] [models]      always: what building and `make test` need
set -eu

missing=
need_program() { command -v "$1" > /dev/null || missing="$missing $2"; }
need_header() { echo "#include <$1>" | "${CC:-cc}" -E - > /dev/null 2>&1 || missing="$missing $2"; }

need_program cc gcc
need_program c++ g++
need_header stdio.h libc6-dev
need_header cjson/cJSON.h libcjson-dev
need_header yaml.h libyaml-dev
for group in "$@"; do
    python3 -c 'import ensurepip' 2> /dev/null || missing="$missing python3-venv"
    need_program git git
    case $group in
    lint)
        need_program clang clang
        need_program clang-format clang-format
        need_program clang-tidy clang-tidy
        need_program shellcheck shellcheck
        [ -n "$(find "$(clang --print-runtime-dir 2> /dev/null)" -name '*fuzzer*' 2> /dev/null)" ] ||
            missing="$missing libclang-rt-dev"
        ;;
    models)
        need_program cmake cmake
        need_program pkg-config pkg-config
        need_program mpirun openmpi-bin
        [ -e /usr/share/doc/libopenblas-dev ] || missing="$missing libopenblas-dev"
        ;;
    *) echo "setup: no group '$group'; expected lint or models" >&2 && exit 2 ;;
    esac
done
[ -n "$missing" ] || exit 0

line="apt-get update && apt-get install -y --no-install-recommends$missing"
if ! command -v apt-get > /dev/null; then
    echo "setup: install your system's equivalents of these Debian packages:$missing" >&2
    exit 1
elif [ "$(id -u)" = 0 ]; then
    DEBIAN_FRONTEND=noninteractive sh -c "$line"
elif sudo -n true 2> /dev/null; then
    sudo sh -c "export DEBIAN_FRONTEND=noninteractive; $line"
else
    printf "setup: some packages are missing. Run this line, then try again:\n\n  sudo sh -c '%s'\n\n" "$line" >&2
    exit 1
fi
