# shellcheck shell=bash disable=SC2154 # scripts/testing.sh comes first
# run_hopper_host PROGRAM HEADER: builds and runs a test that includes $work/kernels.cu, with a copy of the kernel's header
# in which each line that is marked "sync" can be skipped. marks.inc lists those.
run_hopper_host() {
    local header=runtime/include/$2
    sed -E 's|^( *)(.*;) +/\* sync: (.*) \*/$|\1if (!is_skipped("\3")) { \2 }|' "$header" > "$work/$2"
    sed -nE 's|.*; +/\* sync: (.*) \*/$|"\1",|p' "$header" > "$work/marks.inc"

    # No wait or fence lacks its mark.
    local waits='tcc_(barrier_await|await_[a-z_]+|fence_async_[a-z]+|sync_[a-z]+|begin_products|publish_barriers)\b'
    ok test "$(grep -cE "$waits" "$header")" = "$(wc -l < "$work/marks.inc")"

    # shellcheck disable=SC2046,SC2086 # the flags are words
    ok c++ -std=c++17 -O1 -w $TCC_SANITIZE -I. -I"$work" $("$TCC" --cflags --device host) -x c++ "$1" \
        $("$TCC" --libs --device host) -o "$work/test" && ok "$work/test"
}
