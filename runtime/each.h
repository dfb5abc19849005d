#ifndef TCC_EACH_H
#define TCC_EACH_H

/* An empty array may be NULL, to which C lets nothing be added, not even 0. */
#define TCC_FOR_EACH(item, first, count)                                                                               \
    for (__typeof__(*(first)) *item = (first); (count) > 0 && item < (first) + (count); item++)

#endif
