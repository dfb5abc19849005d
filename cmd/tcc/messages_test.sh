#!/bin/bash
# The messages that come after the reader's. Each case in the file is "=== title", commands, "=>", and what they print.
# They run in order, in one directory. `make golden` rewrites the file.
. scripts/testing.sh
golden=testdata/commands.txt
cp testdata/workloads/llama_mlp.yaml "$work/mlp.yaml"
export TCC

# shellcheck disable=SC2317
tcc() { "$TCC" "$@" || echo "[status $?]"; }

part=
while IFS= read -r line; do
    if [[ $line == '=== '* ]]; then
        part=commands commands=
        echo "$line"
    elif [ "$line" = '=>' ]; then
        part=
        printf '%s=>\n' "$commands"
        (cd "$work" && eval "$commands") 2>&1 < /dev/null
        echo
    elif [ "$part" ]; then
        commands+=$line$'\n'
    fi
done < "$golden" > "$work/fresh"

if [ -n "${TCC_GOLDEN:-}" ]; then cp "$work/fresh" "$golden"; fi
ok diff -u "$golden" "$work/fresh"
exits 1 grep 'internal error' "$work/fresh"
summary
