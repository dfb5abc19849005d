#!/bin/bash
# Installs from the tarball and from a git URL, removes the source, and builds and runs a user's projects.
. scripts/testing.sh
unset BUILD
graph=$PWD/testdata/workloads/llama_mlp.yaml
expected="rank 0: its block of y begins with 3.1875"

ok make dist BUILD="$work"
mkdir "$work/tarball"
ok tar -xf "$work"/tcc-*.tar.gz -C "$work/tarball" --strip-components=1
ok git clone -q "file://$PWD" "$work/clone"

for origin in tarball clone; do
    prefix=$work/$origin-root/opt
    toolkit=
    [ $origin = clone ] || toolkit=${TCC_NVCC:-}
    ok make -C "$work/$origin" -j"${TCC_JOBS:-2}" install DESTDIR="$work/$origin-root" PREFIX=/opt CFLAGS=-O0 NVCC="$toolkit"
    rm -rf "${work:?}/$origin"
    user=$work/$origin-user
    cp -r examples "$user"
    ok "$prefix/bin/tcc" run examples/mlp_inputs.yaml -o "$user/in.safetensors" --device host
    ok make -C "$user" DEVICE=host TCC="$prefix/bin/tcc" GRAPH="$graph"
    ok "$user/host" "$user/in.safetensors" && said "$expected"
    ok make -C "$user" -q DEVICE=host TCC="$prefix/bin/tcc" GRAPH="$graph"
    read -r -a flags < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs tccrt-host)
    ok cc "$user/host.c" "$user/llama_mlp.o" "${flags[@]}" -o "$user/host"
    rm "$user"/llama_mlp.*
    ok cmake -S "$user" -B "$user/twin" -DCMAKE_PREFIX_PATH="$prefix" -DDEVICE=HOST -DGRAPH="$graph"
    ok cmake --build "$user/twin"
    ok "$user/twin/host" "$user/in.safetensors" && said "$expected"
    ok "$user/twin/own_kernel" && said "rank 3: y begins with 16"
    ok grep -q 'memory\\-limit' "$prefix/share/man/man1/tcc.1"
    [ -n "$toolkit" ] || continue
    ok cmake -S "$prefix/share/doc/tensorcc/examples" -B "$user/gpu" -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CUDA_COMPILER="$toolkit"
    ok cmake --build "$user/gpu" --verbose && said 'arch=compute_90a,code=[sm_90a]'
    ok make -C "$user" -B TCC="$prefix/bin/tcc" NVCC="$toolkit" GRAPH="$graph"
done

mkdir "$work/asking"
for asked in 0:0.2 1:0.1 1:0.3; do
    printf 'cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\nfind_package(tcc %s REQUIRED)\n' "${asked#*:}" > "$work/asking/CMakeLists.txt"
    exits "${asked%:*}" cmake -S "$work/asking" -B "$work/asking/${asked#*:}" -DCMAKE_PREFIX_PATH="$prefix"
done

ok "$prefix/bin/tcc" --emit runtime -o "$work/sources"
ok make -C "$work/sources" -j"${TCC_JOBS:-2}" CFLAGS=-O0 NVCC=

# A changed target file rebuilds a graph, and then nothing does.
echo '{name: mine, base: h100}' > "$work/asking/mine.yaml"
printf 'project(p CXX)\ntcc_add_graph(g %s HOST OPTIONS --small --target %s)\n' "$graph" "$work/asking/mine.yaml" >> "$work/asking/CMakeLists.txt"
sed -i 's/tcc 0.3/tcc/' "$work/asking/CMakeLists.txt"
ok cmake -S "$work/asking" -B "$work/asking/b" -DCMAKE_PREFIX_PATH="$prefix"
ok cmake --build "$work/asking/b"
echo '{name: other, base: a100}' > "$work/asking/mine.yaml"
ok cmake --build "$work/asking/b" && said Generating
ok cmake --build "$work/asking/b" && cp "$work/said" "$work/second" && exits 1 grep 'Generating\|Building' "$work/second"

ok make uninstall DESTDIR="$work/clone-root" PREFIX=/opt
ok test -z "$(find "$work/clone-root" -type f)"

pip=("${PYTHON:-python3}" -m pip -q)
cp -r scripts/python "$work/package"
ok "${pip[@]}" wheel --no-deps "$work/package" -w "$work"
for source in "$work"/tcc_torch-*.whl "git+file://$PWD#subdirectory=scripts/python"; do
    rm -rf "$work/site"
    ok "${pip[@]}" install --no-deps --target "$work/site" "$source"
    ok env PYTHONPATH="$work/site" "${PYTHON:-python3}" -c 'import tcc_torch; print(tcc_torch.__file__)' && said "$work/site"
done
summary
