#!/bin/bash
# The architectures that nvcc is asked for, in an installation whose driver reports the GPUs in $GPUS.
. scripts/testing.sh
export TCC_CACHE_DIR=$work/cache NVCC=$work/nvcc
hopper=-gencode=arch=compute_90a,code=sm_90a ampere=-gencode=arch=compute_80,code=sm_80
mkdir -p "$work/libexec/tcc" "$work/share/tcc"
cp "$TCC" "$work/tcc"
cat > "$work/libexec/tcc/run-cuda" << 'SCRIPT'
#!/bin/bash
[ $# = 0 ] || exit 1
for arch in $GPUS; do echo "gpu sm_$arch"; done
SCRIPT
cat > "$NVCC" << SCRIPT
#!/bin/bash
echo "\$*" | grep -o -- '-gencode[^ ]*' >> "$work/builds"
echo library > "\${@: -1}"
SCRIPT
chmod +x "$work/libexec/tcc/run-cuda" "$NVCC"

flags() { GPUS=$1 "$work/tcc" --nvcc-flags "${@:2}"; }
ok test "$(flags '')" = "$hopper"
ok test "$(flags '80 80')" = "$ampere"
ok test "$(flags '90 80 90')" = "$hopper $ampere"
ok test "$(flags 80 --target h200)" = "$hopper"
ok test "$(flags 90 --target a100)" = "$ampere"
exits 1 flags 90 --target h10 && said "did you mean 'h100'?"
exits 1 grep -e -gencode <("$TCC" --cflags)
ok "$TCC_BUILD/libexec/tcc/run-host" && said "gpu sm_90"

for gpu in 90 80 90; do # the third is in the cache
    exits 1 env GPUS=$gpu "$work/tcc" run examples/mlp_inputs.yaml --device cuda --no-hopper -o "$work/out"
done
ok test "$(xargs < "$work/builds")" = "$hopper $ampere"
exits 1 env GPUS= "$work/tcc" run examples/mlp_inputs.yaml --device cuda -o "$work/out" && said "there is no GPU here"
summary
