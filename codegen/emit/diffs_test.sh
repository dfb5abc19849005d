#!/bin/bash
# A change to a graph changes about as much of the generated file.
. scripts/testing.sh
llama=$PWD/examples/llama.yaml pipeline=$PWD/testdata/workloads/pipeline_train.yaml
cd "$work" || exit 1

changed() { "$TCC" "$1" --name llama -o new/k.cu "${@:2}" && diff old/k.cu new/k.cu | grep '^[<>]'; }
# A thin matmul holds a norm, products and their epilogues, so a new one is longer than that by itself.
but_one_thin_matmul() { awk '/^> struct .*thin_matmul/ && !seen++ {inside = 1} /^> const/ {inside = 0} !inside' lines.txt; }
at_most() { changed "${@:2}" > lines.txt && ok test "$(but_one_thin_matmul | wc -l)" -le "$1"; }
# variant EDIT LAYER: that one layer is edited, or with "all" each is.
variant() {
    if [ "$2" = all ]; then sed "$1" "$llama" > g.yaml && return; fi
    {
        sed '/^inputs:/,$d' "$llama"
        sed -n '/^  self_attention:/,/^$/p' "$llama" | sed "$1" | sed -E 's/(self_attention|mlp|layer)(:$|\()/\1_2\2/'
        sed -n '/^inputs:/,/name: embedded/p' "$llama"
        local x=embedded
        for i in {0..31}; do
            echo "  - {name: model.layers.$i, expr: layer$([ "$i" != "$2" ] || echo _2)($x)}" && x=model.layers.$i
        done
        sed -n '/name: model.norm,/,$p' "$llama" | sed "s/(hidden)/($x)/"
    } > g.yaml
}
biased() { echo "/^  $1:\$/a\\    inputs: [{name: bias, dtype: bf16, shape: [$2], sharding: [$3]}]"$'\n'"$4"; }

mkdir old new
for tokens in 8192 1; do
    ok "$TCC" "$llama" -D T=$tokens -o old/k.cu
    variant '' 7 && exits 1 changed g.yaml -D T=$tokens
    sed 's/^  - {name: model.norm, expr: norm(hidden)}/& \n  - {name: shifted, expr: model.norm + bias}/; s/linear(model.norm/linear(shifted/
         s/columns(model.norm/columns(shifted/; s/^inputs:/&\n  - {name: bias, dtype: bf16, shape: [D]}/' "$llama" > g.yaml
    at_most 80 g.yaml -D T=$tokens
    for layer in 0 7 31; do
        variant "$(biased mlp F tp 's/silu(gate_proj)/silu(gate_proj + bias)/')" $layer && at_most 80 g.yaml -D T=$tokens
        variant "$(biased self_attention 'H * E' tp 's/heads(q_proj)/heads(q_proj + bias)/')" $layer && at_most 80 g.yaml -D T=$tokens
        variant "$(biased layer D null 's/residual + mlp/& + bias/')" $layer && at_most 80 g.yaml -D T=$tokens
    done
    for layer in all 0 7 31; do
        variant 's/residual/carried/g' $layer && ok changed g.yaml -D T=$tokens && cp said lines.txt
        exits 1 grep -v 'residual\|carried' lines.txt
    done
done
exits 1 grep '.\{161\}' old/k.cu old/k.h

for output in "--report -" "-o -" "--emit dot" explain; do
    # shellcheck disable=SC2086 # two words
    ok cmp <("$TCC" $output "$llama" -D L=2) <(sed 's/^/\n# a remark\n/' "$llama" | "$TCC" $output - -D L=2)
done

lines_for() { sed "s/microbatches: [A-Za-z0-9]*/microbatches: $1/" "$pipeline" | "$TCC" - -D B=$((8 * $1)) -Wno-memory -o - | wc -l; }
ok test $((10 * $(lines_for 512))) -le $((11 * $(lines_for 4)))
summary
