#!/bin/sh
# Runs tests side by side, each under a time limit. Prints a line for each, and all that a failed one wrote.
set -u

if [ "${1:-}" = --one ]; then
    start=$(date +%s)
    output=$(timeout "${TCC_TEST_SECONDS:-900}" "$2" 2>&1)
    status=$?
    if [ $status = 0 ]; then
        printf 'ok    %-44s %3s s  %s\n' "${2#"$TCC_BUILD"/}" $(($(date +%s) - start)) "$(echo "$output" | tail -n 1)"
        exit 0
    fi
    printf '%s\nFAIL  %s (status %s)\n' "$output" "$2" $status
    exit 1
fi

[ $# -gt 0 ] || { echo "no test matches" >&2 && exit 1; }
if printf '%s\n' "$@" | xargs -n 1 -P "${TCC_JOBS:-1}" "$0" --one; then
    echo "all $# test programs passed"
else
    echo "some tests FAILED"
    exit 1
fi
