#!/bin/bash
# tcc run, check and inspect on the host twin, and the build cache.
. scripts/testing.sh
export TCC_CACHE_DIR=$work/cache
mlp=(testdata/workloads/llama_mlp.yaml --small --device host)

ok "$TCC" run examples/mlp_inputs.yaml -o "$work/in.safetensors" --device host
ok "$TCC" inspect "$work" && said "w_down  bf16    [128, 384]" && said "5 tensors"
ok "$TCC" run "${mlp[@]}" -i "$work/in.safetensors" -o "$work/out" --report "$work/report.json"
ok grep -q '"measured"' "$work/report.json"
ok bash -c "\"\$@\" -i - -o - < '$work/in.safetensors' | cmp - '$work/out'" - "$TCC" run "${mlp[@]}"
exits 1 "$TCC" run "${mlp[@]}" -o "$work/out" && said "no file holds the input 'w_up'"
exits 1 "$TCC" run "${mlp[@]}" -D F=256 -i "$work" -o "$work/out" && said "has shape [384, 128], but the graph needs [256, 128]"
exits 1 "$TCC" run "${mlp[@]}" -D S=40960000 -o "$work/out" && said "make the sizes smaller with -D"
exits 1 "$TCC" inspect Makefile && said "not a safetensors file"
ok "$TCC" check "${mlp[@]}" --share-gpu
# Its ranks exchange messages on two streams.
[ -z "${CI:-}" ] || ok "$TCC" check testdata/workloads/llama_block_train.yaml --small --device host --share-gpu --runs 3
ok "$TCC" bench "${mlp[@]}" && said "estimated"

# Strides may put several elements in one place: here, a broadcast row and a sliding window.
echo '{nodes: [{name: x, op: iota, shape: [4, 3], dim: 1, dtype: f32}], outputs: [x]}' > "$work/rows.yaml"
ok "$TCC" run "$work/rows.yaml" -o "$work/rows" --device host
strided() {
    echo "{mesh: [{name: d, size: 2}], inputs: [{name: x, dtype: f32, shape: [4, 3], sharding: [d, null], strides: $1}],
        nodes: [{name: y, op: neg, args: [x]}], outputs: [y]}" > "$work/strided.yaml"
}
strided '[0, 1]' && ok "$TCC" run "$work/strided.yaml" -i "$work/rows" -o "$work/out" --device host
for strides in '[1, 0]' '[1, 1]'; do
    strided "$strides"
    exits 1 "$TCC" run "$work/strided.yaml" -i "$work/rows" -o "$work/out" --device host && said "in the same place as another"
    ok "$TCC" check "$work/strided.yaml" --device host
done

# The documented program gets what `tcc run` gets, and the docs show it as it is.
cp examples/host.c examples/Makefile "$work"
ok make -C "$work" DEVICE=host TCC="$TCC" GRAPH="$PWD/testdata/workloads/llama_mlp.yaml" LDFLAGS="${TCC_SANITIZE:-}"
ok "$work/host" "$work/in.safetensors" && said "rank 0: its block of y begins with 3.1875"
# shellcheck disable=SC2016
ok diff examples/host.c <(sed -n '/^```c$/,/^```$/{//!p}' docs/host-program.md)

# Each process of a launcher is one rank. The model tests use the real launchers.
two=("$TCC" run "${mlp[@]}" --mesh tp=2 -i "$work/in.safetensors" --timeout 30000)
ok "${two[@]}" -o "$work/together"
TORCHELASTIC_RUN_ID=1 WORLD_SIZE=2 RANK=1 LOCAL_RANK=1 "${two[@]}" -o "$work/apart" &
ok env TORCHELASTIC_RUN_ID=1 WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 "${two[@]}" -o "$work/apart"
ok wait $!
ok cmp "$work/together" "$work/apart"
exits 1 env OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0 "${two[@]}" -o "$work/apart" --timeout 50 && said "rank 1 did not arrive"
exits 1 env OMPI_COMM_WORLD_SIZE=3 "${two[@]}" -o "$work/apart" && said "started 3 processes"

# A compiler that counts its calls, and on request spoils the code: check must notice.
cat > "$work/c++" << SCRIPT
#!/bin/bash
echo >> "$work/builds"
sed -i "\${SPOIL:-}" "\${@: -3:1}"
exec c++ "\$@"
SCRIPT
chmod +x "$work/c++"
export CXX=$work/c++ TCC_CACHE_DIR=$work/counted
small=("$TCC" check testdata/cases/copy_then_update.yaml --device host)
builds() { ok test "$(wc -l < "$work/builds")" = "$1"; }
ok "${small[@]}" && ok "${small[@]}" --seed 5 && builds 1
ok test "$(stat -c %a "$TCC_CACHE_DIR"/builds-*)" = 700
printf damage | dd of="$(echo "$TCC_CACHE_DIR"/builds-*/*)" bs=1 seek=4000 conv=notrunc status=none
ok "${small[@]}" && builds 2
exits 1 env TCC_CACHE_KEY=spoilt SPOIL='s/ + 1\.0*f/ + 1.001f/' "${small[@]}" && said "'advanced' differs from the reference" && builds 3
ok bash -c 'seq 3 | xargs -P 3 -I{} "$@"' - env TCC_CACHE_KEY=parallel "${small[@]}"
ok env TCC_CACHE_KEY=bounded TCC_CACHE_MB=0 "${small[@]}"
ok test -z "$(ls -A "$TCC_CACHE_DIR"/builds-*)"
chmod 777 "$TCC_CACHE_DIR"/builds-*
ok "${small[@]}"
ok test -z "$(ls -A "$TCC_CACHE_DIR"/builds-*)"
exits 1 env CXX="$work/absent" "${small[@]}" && said "install it, or set CXX"
summary
