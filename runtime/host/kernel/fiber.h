/* Fibers: a stack each, and a switch that saves only what a call must keep. */
#ifndef TCC_HOST_FIBER_H
#define TCC_HOST_FIBER_H

#include <stdbool.h>

typedef struct twin_fiber twin_fiber;

/* When first resumed, it calls `body`; when that returns it pauses, and can be given back. */
twin_fiber *twin_take_fiber(void (*body)(void));
void twin_give_back_fiber(twin_fiber *fiber, bool finished);

/* Returns when the fiber pauses. Fibers do not resume each other. */
void twin_resume(twin_fiber *fiber);
void twin_pause(void);
/* Whether a frame lies on the running fiber's stack. */
bool twin_is_on_fiber(const void *frame);

#endif
