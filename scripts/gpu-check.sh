#!/bin/bash
# Checks every graph in testdata/ on the GPUs of this machine, with no network, and writes what it found to a file.
# With TCC_REHEARSAL set it runs the same commands on the host twin, so that a mistake in them is found without a GPU.
set -u
log=${TCC_GPU_LOG:-$TCC_BUILD/gpu-check.txt}
if [ -n "${TCC_REHEARSAL:-}" ]; then
    gpus=1 device=host target=h100 sanitizer_tools=()
    echo "a rehearsal on the host twin: no GPU was used" > "$log"
else
    gpus=$("$TCC_BUILD/libexec/tcc/run-cuda" 2> /dev/null) || gpus=0
    if [ "$gpus" = 0 ]; then
        echo "gpu-check: there is no GPU here, or no CUDA toolkit, so nothing was checked" | tee "$log" >&2
        exit 1
    fi
    nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv > "$log" 2>&1
    "$TCC_NVCC" --version >> "$log"
    case $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | head -n 1) in
    8.0) target=a100 ;;
    8.* | 12.*) target=l40s ;;
    10.*) target=b200 ;;
    *) target=h100 ;;
    esac
    device=cuda sanitizer_tools=(memcheck racecheck)
    sanitizer=$(command -v compute-sanitizer || echo "$(dirname "$TCC_NVCC")/compute-sanitizer")
    if [ ! -x "$sanitizer" ]; then
        echo "gpu-check: compute-sanitizer is not installed, so it is NOT run" | tee -a "$log"
        sanitizer_tools=()
    fi
fi
count=0 failures=0

try() {
    local verdict=ok said
    echo "\$ $*" >> "$log"
    said=$(timeout 900 "$@" 2>&1) || verdict=FAIL
    echo "$said" >> "$log"
    # A random graph may have a result that rounding drowns. tcc says so only if nothing was wrong.
    [[ -n ${is_random:-} && $said == *"the check proves nothing"* ]] && verdict=unproven
    [ $verdict != FAIL ] || failures=$((failures + 1))
    count=$((count + 1))
    echo "$verdict  ${*#"$PWD"/}" | tee -a "$log"
}

for graph in testdata/cases/*.yaml testdata/workloads/*.yaml; do
    check=("$TCC" check "$graph" --small --device "$device" --target "$target" --timeout 60000 --runs 3)
    ranks=$("$TCC" "$graph" --small --report - | sed -n 's/.*"ranks": *\([0-9]*\).*/\1/p')
    if [ "$ranks" -gt 1 ] && ! grep -q '^mode: manual' "$graph"; then
        read -r -a alone < <(grep '^mesh:' "$graph" | grep -o 'name: [a-z]*' | sed 's/name: \(.*\)/--mesh=\1=1/' | xargs)
        try "${check[@]}" "${alone[@]}"
    fi
    [ "$ranks" -le "$gpus" ] || check+=(--share-gpu)
    try "${check[@]}"
    if [ "$ranks" -gt 1 ] && grep -qE 'op: (linear|matmul|scaled_matmul)' "$graph"; then
        for overlap in ring peer kernel; do try "${check[@]}" --overlap "$overlap"; done
        [ "$target" != h100 ] || try "${check[@]}" --overlap kernel --no-hopper
    fi
    # The sanitizer runs one kernel at a time, so a kernel that waits for a peer's would never end.
    for tool in "${sanitizer_tools[@]}"; do
        try "$sanitizer" --tool "$tool" --target-processes all --error-exitcode 1 --report-api-errors no "${check[@]}" --overlap none
    done
done

# Hopper's kernels and the forms that they replace, each against the reference and so against the other.
for graph in testdata/hopper/{products,epilogues,collectives,attention*,experts,block_scales}.yaml; do
    for form in "" --no-hopper; do
        try "$TCC" check "$graph" --target testdata/hopper/target.yaml --overlap kernel --device "$device" --timeout 60000 \
            --runs 3 --share-gpu $form
    done
done

# The thin matmul: each of its geometries, which the small target reaches, and each count of tokens that it tells apart.
for machine in "$target" testdata/hopper/target.yaml; do
    check=("$TCC" check --target "$machine" --device "$device" --timeout 60000 --runs 3)
    try "${check[@]}" testdata/hopper/thin_layers.yaml -D B=1 -D E=64 --replay
    try "${check[@]}" testdata/hopper/thin_layers.yaml -D B=4 -D S=4 -D D=2056
    try "${check[@]}" testdata/hopper/thin_weights.yaml -D N=136 -D K=4224
    try "${check[@]}" testdata/hopper/thin_weights.yaml -D T=13 -D K=4096
    try "${check[@]}" testdata/hopper/thin_dtypes.yaml
done

# Larger graphs reach the tilings that ship.
for number in $(seq 1 "${TCC_GPU_RANDOM_GRAPHS:-30}"); do
    graph=$TCC_BUILD/gpu-check-$number.yaml
    "$TCC_BUILD/codegen/random_twin_test" --print "$number" > "$graph"
    "$TCC" "$graph" --target "$target" --report - 2>&1 | grep -q 'error: .*microbatches' && continue # rightly refused
    is_random=1 try "$TCC" check "$graph" --device "$device" --target "$target" --timeout 60000 --share-gpu
done

for graph in testdata/workloads/*.yaml; do
    ranks=$("$TCC" "$graph" --report - | sed -n 's/.*"ranks": *\([0-9]*\).*/\1/p')
    [ "$ranks" -gt "$gpus" ] || try "$TCC" bench "$graph" --device "$device" --target "$target"
done
echo "gpu-check: $failures of $count failed on $gpus GPUs; see $log" | tee -a "$log"
[ "$failures" = 0 ]
