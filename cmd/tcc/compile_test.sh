#!/bin/bash
# tcc as a step in somebody's build: usage, repeatable outputs, --diff, and outputs that stay whole.
. scripts/testing.sh
graph=testdata/workloads/llama_mlp.yaml

exits 2 "$TCC"
exits 2 "$TCC" "$graph" && said "-o kernels.cu"
exits 2 "$TCC" chek "$graph" && said "did you mean 'check'?"
exits 2 "$TCC" "$graph" --overlpa ring && said "did you mean '--overlap'?"
exits 2 "$TCC" "$graph" --overlap=rign && said "did you mean 'ring'?"
exits 2 "$TCC" "$graph" -o - --dry && said "--dry does not apply to compile"
exits 2 "$TCC" "$graph" -o - -D S && said "NAME=SIZE"
exits 2 "$TCC" "$graph" --diff && said "needs -o"
exits 2 "$TCC" check "$graph" --seeds 0 && said "from 1 up"
exits 2 "$TCC" run "$graph" && said "needs -o"
exits 1 "$TCC" "$work/absent.yaml" -o - && said "absent.yaml: error: cannot read it"
exits 1 "$TCC" "$graph" -o - -D s=8 && said "did you mean 'S'?"
exits 1 "$TCC" "$graph" -o - --target h10 && said "did you mean 'h100'?"
printf 'name: mine\nbase: h100\nsms: 0\n' > "$work/mine.yaml"
exits 1 "$TCC" "$graph" -o - --target "$work/mine.yaml" && said "mine.yaml:3:6: error: sms must be at least 1"
ok "$TCC" --help && said "--memory-limit"
ok "$TCC" help && said "--memory-limit"
ok "$TCC" --version && said "tcc 0."
ok "$TCC" explain "$graph" --memory-limit 8G && said all_gather
ok "$TCC" --emit schema && said '"const": "scaled_matmul"'
for form in spmd:all_gather ir:w_gate dot:digraph trace:traceEvents; do
    ok "$TCC" "$graph" --emit "${form%:*}" && said "${form#*:}"
done

# JSON and YAML, a file and a stream, and any locale give the same bytes.
mkdir "$work/a" "$work/b"
out=$work/a/kernels.cu
ok "$TCC" "$graph" -o "$out" && ok test ! -s "$work/said"
ok env LC_ALL=de_DE.UTF-8 "$TCC" - -o "$work/b/kernels.cu" < testdata/llama_mlp.json
ok diff -r "$work/a" "$work/b"
sed 's/$/\r/' "$out" > "$work/saved.cu" && exits 1 "$TCC" "$graph" -o "$work/saved.cu" --diff && said "end in CR LF"

touch -d 2001-01-01 "$work"/a/* "$work/then"
ok "$TCC" "$graph" -o "$out"
ok test ! "$out" -nt "$work/then" -a ! "$work/a/kernels.h" -nt "$work/then"
ok "$TCC" "$graph" -o "$out" --diff

# One changed op changes one kernel, its rows, and the fingerprint.
sed 's/op: silu/op: relu/' "$graph" > "$work/relu.yaml"
exits 1 "$TCC" "$work/relu.yaml" -o "$out" --diff
cp "$work/said" "$work/patch"
exits 1 grep -vE '^(---|\+\+\+|@@| )|silu|relu|0x[0-9a-f]{8}' "$work/patch"
ok grep -q '^+.*tcc_relu' "$work/patch"

# A failure of any kind leaves the old outputs, and nothing beside them.
sed 's/op: silu/op: sliu/' "$graph" > "$work/bad.yaml"
exits 1 "$TCC" "$work/bad.yaml" -o "$out" && said "did you mean 'silu'?"
exits 1 bash -c 'ulimit -f 4 && exec "$@"' - "$TCC" "$work/relu.yaml" -D B=4 -o "$out" && said "File too large"
exits 1 "$TCC" "$work/relu.yaml" -o "$out" --report "$work/absent/report.json" && said "cannot write"
exits 1 "$TCC" "$work/relu.yaml" -o "$out" --report /dev/full && said "No space left"
ok diff -r "$work/a" "$work/b"
exits 1 "$TCC" "$work/relu.yaml" -o "$work/relu.yaml" && said "would overwrite the graph"
exits 1 "$TCC" "$graph" -o "$work/kernels.h" && said "end its name in .cu"
exits 1 "$TCC" "$graph" -o "$work/a\"b.cu" && said "plainer name"
mkfifo "$work/pipe"
exits 1 bash -c "exec 3<> '$work/pipe' > '$work/pipe' 3<&- && exec \"\$@\"" - "$TCC" "$graph" -o - && said "Broken pipe"

# A .cu refuses the header of another interface.
read -r -a cflags < <("$TCC" --cflags --device host)
ok c++ "${cflags[@]}" -fsyntax-only -x c++ "$out"
ok "$TCC" "$graph" -D B=4 -o "$work/b/kernels.cu"
cp "$work/b/kernels.h" "$work/a"
exits 1 c++ "${cflags[@]}" -fsyntax-only -x c++ "$out"

# Names stay text, in the code and in every other output.
ok "$TCC" check testdata/awkward_names.yaml --device host
ok "$TCC" testdata/awkward_names.yaml -o "$work/names.cu" --report "$work/names.json"
echo '#include "names.h"' > "$work/user.c"
ok cc "${cflags[@]}" -std=c11 -Wall -Werror -fsyntax-only "$work/user.c"
ok c++ "${cflags[@]}" -Wall -Werror -Wno-unknown-pragmas -fsyntax-only -x c++ "$work/names.cu"
ok "$TCC" testdata/awkward_names.yaml --emit spmd -o "$work/spmd.yaml"
ok "$TCC" "$work/spmd.yaml" --emit trace -o "$work/trace.json"
for json in names trace; do # well-formed JSON gets as far as its keys
    exits 1 "$TCC" "$work/$json.json" -o - && said "error: unknown key"
done

ok "$TCC" --emit runtime -o "$work/sources"
ok make -C "$work/sources" -n all
ok cmp runtime/include/tcc_device.cuh "$work/sources/runtime/include/tcc_device.cuh"
# The explanation names the annotation behind a collective.
ok "$TCC" explain testdata/workloads/pipeline_train.yaml && said "'h1' needs it replicated (from 'x')" &&
    said "'h3' needs it on stage 1"
summary
