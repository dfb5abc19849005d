# shellcheck shell=bash
# For name_test.sh scripts, which run from the repository's root: source this, make checks, and call `summary`.
set -u
unset MAKEFLAGS MFLAGS # a make that a test starts is a user's, not part of ours
TCC=${TCC:-$PWD/build/tcc}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
passed=0 failed=0

# exits STATUS COMMAND...: what it printed is then in $work/said.
exits() {
    local wanted=$1 status=0
    shift
    "$@" > "$work/saying" 2>&1 || status=$?
    mv "$work/saying" "$work/said"
    if [ "$status" = "$wanted" ]; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        printf 'failed: %s\n  status %s, expected %s\n' "$*" "$status" "$wanted"
        head -n 60 "$work/said"
        return 1
    fi
}

ok() { exits 0 "$@"; }

# said TEXT: the last command printed it.
said() {
    if grep -qF -- "$1" "$work/said"; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        printf 'failed: expected "%s" in:\n%s\n' "$1" "$(head -n 20 "$work/said")"
    fi
}

summary() {
    echo "$passed passed, $failed failed"
    [ "$failed" = 0 ] && [ "$passed" -gt 0 ]
}
