#!/bin/bash
# Lints the files that are named, or else every file. With TCC_FORMAT set, formats them instead.
set -u
[ $# -gt 0 ] || mapfile -t files < <(git ls-files --cached --others --exclude-standard | grep -v '^testdata/golden/')
[ $# = 0 ] || files=("$@")
status=0

# over PATTERN COMMAND...: runs the command on the files that match.
over() {
    local pattern=$1
    shift
    printf '%s\n' "${files[@]}" | grep -E "$pattern" | xargs -r "$@" || status=1
}

python='\.py$'
bin=
if printf '%s\n' "${files[@]}" | grep -qE "$python"; then bin=$(scripts/venv.sh) || exit 1; fi
if [ -n "${TCC_FORMAT:-}" ]; then
    over '\.(c|h|cu|cuh)$' clang-format -i
    over "$python" "$bin/ruff" format --config scripts/ruff.toml --quiet
    exit $status
fi

over '\.(c|h|cu|cuh)$' clang-format --dry-run --Werror
over '\.sh$|^\.ci/run$' shellcheck -x
over "$python" "$bin/ruff" check --config scripts/ruff.toml --quiet
over "$python" "$bin/ruff" format --config scripts/ruff.toml --quiet --check
mapfile -t typed < <(printf '%s\n' "${files[@]}" | grep -E "$python" | grep -v '_test\.py$')
[ ${#typed[@]} = 0 ] || "$bin/mypy" --config-file scripts/mypy.ini --no-error-summary "${typed[@]}" || status=1

# Code for GPUs alone needs the toolkit's headers; all the rest builds against the twin's.
# These examples include headers that are generated for them, so their own tests hold them to the compiler's warnings.
flags=(-std=c11 -D_GNU_SOURCE -Wall -Wextra -I. "-I$TCC_BUILD" -Itestdata/golden)
tidy() {
    printf '%s\n' "${files[@]}" | grep '\.c$' | grep -vx -e examples/serve.c -e examples/own_kernel_main.c | grep "$1" -e '^runtime/cuda/' |
        xargs -r -P "$TCC_JOBS" -I{} clang-tidy --quiet {} -- "${flags[@]}" "${@:2}" 2> >(grep -v ' generated\.$' >&2) || status=1
}
tidy -v -Iruntime/host/include -Iruntime/include
[ -z "$TCC_NVCC" ] || tidy -G -Iruntime/include -isystem "$(dirname "$TCC_NVCC")/../include"
exit $status
