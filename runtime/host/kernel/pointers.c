/* A kernel that used a pointer directly would escape every check. So a watched kernel's pointers carry a bit that makes
 * them no address, which tcc_device.cuh's functions take off, and the host's fault becomes the kernel's. */
#include "runtime/host/kernel/kernel.h"

#include <signal.h>

static const int signals[] = {SIGSEGV, SIGBUS};
static struct sigaction earlier[2];
static int guarded_launches;

static void restore_handlers(void) {
    for (int i = 0; i < 2; i++) sigaction(signals[i], &earlier[i], NULL);
}

/* Any other fault happens again, under the program's own handler. */
static void catch_fault(int signal) {
    (void)signal;
    if (twin_is_on_fiber(__builtin_frame_address(0)))
        twin_kernel_fault("raw access", "uses a pointer directly, and not through the functions of tcc_device.cuh");
    restore_handlers();
}

/* Pointers may lie within structs, so any word that is an address in an allocation counts as one. */
void twin_guard_pointers(twin_launch *launch) {
    uintptr_t *words = (void *)launch->parameter_block;
    for (size_t i = 0; i < (size_t)launch->work->parameter_bytes / sizeof *words; i++)
        if (twin_find_allocation(words[i])) words[i] |= TWIN_POINTER_TAG;
    if (guarded_launches++) return;
    const struct sigaction action = {.sa_handler = catch_fault, .sa_flags = SA_NODEFER};
    for (int i = 0; i < 2; i++) sigaction(signals[i], &action, &earlier[i]);
}

void twin_stop_guarding_pointers(void) {
    if (!--guarded_launches) restore_handlers();
}
