#include "runtime/host/kernel/fiber.h"

#include "runtime/host/twin.h"

#include <sys/mman.h>

/* A guard page costs a mapping, and a process has some tens of thousands of those. */
enum { STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10, GUARDED_STACKS = 4096 };

/* Lies at the top of its stack. */
struct twin_fiber {
    void *stack_pointer;
    char *stack;
    void (*body)(void);
    twin_fiber *next_free;
};

static twin_fiber *free_fibers, *running;
static void *host_stack_pointer;
static const void *host_stack;
static size_t host_stack_bytes;

/* Null unless the program has AddressSanitizer, which must be told of each change of stack. */
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **saved, const void *stack, size_t bytes);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *saved, const void **left_stack, size_t *left_bytes);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *begin, size_t bytes);

/* Pushes the callee-saved registers, stores the stack pointer in `from`, and pops those of `to`. */
__attribute__((visibility("hidden"))) void twin_switch_stacks(void **from, void *to);

#define SWITCH_STACKS(body)                                                                                            \
    __asm__(".text\n.globl twin_switch_stacks\n.hidden twin_switch_stacks\n.type twin_switch_stacks, %function\n"      \
            ".p2align 4\ntwin_switch_stacks:\n" body ".size twin_switch_stacks, . - twin_switch_stacks\n")

#if defined(__x86_64__)
enum { FRAME_WORDS = 8, RETURN_WORD = 6 };
SWITCH_STACKS("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
              "mov %rsp, (%rdi); mov %rsi, %rsp\n"
              "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
              "pop %rax; jmp *%rax\n");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
SWITCH_STACKS("sub sp, sp, #160\n"
              "stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]\n"
              "stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]\n"
              "stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]\n"
              "mov x2, sp; str x2, [x0]; mov sp, x1\n"
              "ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]\n"
              "ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]\n"
              "ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]\n"
              "add sp, sp, #160; ret\n");
#else
#error "the host twin runs on x86-64 and AArch64"
#endif

void twin_resume(twin_fiber *fiber) {
    void *saved = NULL;
    running = fiber;
    if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&saved, fiber->stack, STACK_BYTES);
    twin_switch_stacks(&host_stack_pointer, fiber->stack_pointer);
    if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(saved, NULL, NULL);
}

static void arrive(void *saved) {
    if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(saved, &host_stack, &host_stack_bytes);
}

void twin_pause(void) {
    void *saved = NULL;
    if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&saved, host_stack, host_stack_bytes);
    twin_switch_stacks(&running->stack_pointer, host_stack_pointer);
    arrive(saved);
}

bool twin_is_on_fiber(const void *frame) {
    return running && (uintptr_t)frame - (uintptr_t)running->stack < STACK_BYTES;
}

static void fiber_main(void) {
    arrive(NULL);
    for (;;) {
        running->body();
        twin_pause();
    }
}

static void rewind_fiber(twin_fiber *fiber) {
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(fiber->stack, STACK_BYTES);
    uintptr_t *frame = (uintptr_t *)fiber - FRAME_WORDS;
    memset(frame, 0, sizeof(uintptr_t) * FRAME_WORDS);
    frame[RETURN_WORD] = (uintptr_t)fiber_main;
    fiber->stack_pointer = frame;
}

static twin_fiber *new_fiber(void) {
    static size_t made;
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) twin_out_of_memory();
    madvise(stack, STACK_BYTES, MADV_NOHUGEPAGE);
    if (made < GUARDED_STACKS) mprotect(stack, GUARD_BYTES, PROT_NONE);
    /* Staggered tops spread the stacks over the cache's sets. */
    twin_fiber *fiber = (twin_fiber *)(void *)(stack + STACK_BYTES - 64 - made++ * 448 % 4096);
    fiber->stack = stack;
    rewind_fiber(fiber);
    return fiber;
}

twin_fiber *twin_take_fiber(void (*body)(void)) {
    twin_fiber *fiber = free_fibers ? free_fibers : new_fiber();
    free_fibers = fiber->next_free;
    fiber->body = body;
    return fiber;
}

void twin_give_back_fiber(twin_fiber *fiber, bool finished) {
    if (!finished) rewind_fiber(fiber);
    fiber->next_free = free_fibers;
    free_fibers = fiber;
}
