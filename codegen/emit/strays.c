#include "codegen/emit/fold.h"

enum { LEAST_SIBLINGS = 3 };

/* What stands at one place among a use's names, beside a name of a certain series. */
typedef struct {
    const char *name;
    Numbering number;
    int offset; /* of its index from that other's */
    int seen;
} Habit;

static Numbering number_of(const Series *series, const char *name) {
    return series_numbering(series, name, strlen(name));
}

static const char *renumbered(Arena *arena, const char *name, Numbering number, int index) {
    return arena_printf(arena, "%.*s%d%s", number.start, name, index, name + number.end);
}

/* Returns the place of a numbered name beside the one at `place`, or -1. */
static int find_neighbour(const NamedUse *use, const Numbering *numbers, int place) {
    int other = use->count - 1;
    while (other >= 0 && (numbers[other].index < 0 || !strcmp(use->names[other], use->names[place]))) other--;
    return other;
}

Strays find_strays(Arena *arena, const Series *series, const NamedUse *uses, int count) {
    Arena kept = {0}, scratch = {0};
    Map habit_numbers = {.arena = &kept}, taken = {.arena = &kept};
    Vec(Habit) habits = {0};
    Strays strays = {0};
    int last = 0;
    for (int finds = 0; finds < 2; finds++)
        FOR_EACH_OF (use, uses, count) {
            arena_reset(&scratch);
            Numbering *numbers = arena_array(&scratch, Numbering, use->count);
            for (int place = 0; place < use->count; place++) numbers[place] = number_of(series, use->names[place]);
            for (int place = 0; place < use->count; place++) {
                const char *name = use->names[place];
                int other = *name && finds == (numbers[place].index < 0) ? find_neighbour(use, numbers, place) : -1;
                if (other < 0) continue;
                int *number = map_slot_string(
                    &habit_numbers, arena_printf(&scratch, "%s %d %s", use->what, place,
                                                 renumbered(&scratch, use->names[other], numbers[other], -1)));
                if (!finds) {
                    if (*number == MAP_ABSENT) {
                        *number = habits.count;
                        vec_push(&kept, &habits,
                                 (Habit){name, numbers[place], numbers[place].index - numbers[other].index, 0});
                    }
                    habits.items[*number].seen++, last = (int)max64(last, numbers[place].index);
                    continue;
                }
                const Habit *habit = *number == MAP_ABSENT ? NULL : &habits.items[*number];
                int index = habit ? numbers[other].index + habit->offset : -1;
                if (!habit || habit->seen < LEAST_SIBLINGS || index < 0 || index > last) continue;
                const char *usual = renumbered(arena, habit->name, habit->number, index);
                if (map_get_string(&series->names, usual) != MAP_ABSENT ||
                    map_get_string(&taken, usual) != MAP_ABSENT || map_get_string(&taken, name) != MAP_ABSENT)
                    continue;
                *map_slot_string(&taken, usual) = 1, *map_slot_string(&taken, name) = 1;
                vec_push(arena, &strays, (Stray){name, usual});
            }
        }
    arena_free(&kept), arena_free(&scratch);
    return strays;
}
