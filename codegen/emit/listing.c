/* A stage's buffers, rows and turns, in the form of tcc_listing.h. */
#include "codegen/emit/fold.h"
#include "codegen/emit/tables.h"
#include "codegen/report/memory.h"
#include "lib/escape.h"
#include "lib/series.h"

#include <stdlib.h>

enum { NO_INDEX = INT32_MIN, MOST_LAYERS_APART = 2, BUFFERS_ON_A_LINE = 3 };

typedef struct {
    const char *name, *tag;
    Numbering number;
    const Placement *placement; /* NULL for a whole argument, which needs no row */
    int ordinal;
    bool in_loop, outside_loops;
} Listed;

typedef struct {
    Tables *t;
    const Stage *stage;
    Series series;
    Listed *buffers; /* by the plan's number */
    Rows *rows;      /* by position */
    Shaped *shapes;
    Arena scratch;
    Map arguments; /* the first of each name */
} Listing;

/* With an index, the name's own counts from that. */
static const char *spelt(Arena *arena, const char *name, Numbering number, const char *tag, int index) {
    Text text = {.arena = arena};
    for (int at = 0; name[at]; at++) {
        if (at == number.start && number.index >= 0 && index != NO_INDEX)
            add_relative_index(&text, number.index - index), at = number.end - 1;
        else
            text_append(&text, name[at] == '{' ? "{{" : &name[at], name[at] == '{' ? 2 : 1);
    }
    text_add(&text, tag);
    return escape_c_string(arena, text_string(&text));
}

static const Port *port_of(const Graph *graph, int argument) {
    return argument < graph->inputs.count ? &graph->inputs.items[argument]
                                          : &graph->outputs.items[argument - graph->inputs.count];
}

static void name_buffers(Listing *l) {
    const Graph *graph = l->t->plan->graph;
    Arena *arena = l->t->arena;
    Map uses = l->arguments = (Map){.arena = arena};
    for (int i = graph->inputs.count + graph->outputs.count - 1; i >= 0; i--)
        *map_slot_string(&l->arguments, port_of(graph, i)->name) = i;
    /* From the last, which is the value itself, while those that help to make it come and go. */
    for (int i = l->stage->buffers.count - 1; i >= 0; i--) {
        const Placement *placement = &l->stage->buffers.items[i];
        const Buffer *buffer = plan_buffer(l->t->plan, placement->buffer);
        const Port *port = buffer->space == SPACE_ARGUMENT ? port_of(graph, buffer->argument) : NULL;
        Listed *listed = &l->buffers[placement->buffer];
        *listed = (Listed){port ? port->name : buffer->name, "", .ordinal = i};
        series_add(&l->series, listed->name);
        if (port && map_get_string(&l->arguments, port->name) != buffer->argument) listed->tag = "{#0}";
        if (port && !buffer->microbatch_stride && buffer->bytes == port_block_bytes(graph, port)) continue;
        listed->placement = placement;
        int *count = map_slot_string(&uses, listed->name);
        if (*count == MAP_ABSENT) *count = map_get_string(&l->arguments, listed->name) != MAP_ABSENT;
        if (++*count > 1) listed->tag = arena_printf(arena, "%s{#%d}", listed->tag, *count);
    }
}

static Numbering label_number(const Listing *l, const Row *row) {
    return series_numbering(&l->series, row->name, strlen(row->name));
}

/* A buffer that many layers use has a number only by chance. */
static void number_buffers(Listing *l) {
    FOR_EACH (placement, l->stage->buffers) {
        Listed *listed = &l->buffers[placement->buffer];
        listed->number = series_numbering(&l->series, listed->name, strlen(listed->name));
    }
    for (int position = 0; position < l->stage->steps.count; position++) {
        int index = l->shapes[position].index = label_number(l, l->rows[position].items).index;
        FOR_EACH (row, l->rows[position])
            for (int i = 0; i < row->buffer_count && index >= 0; i++)
                if (row->buffers[i] && abs(l->buffers[row->buffers[i]].number.index - index) > MOST_LAYERS_APART)
                    l->buffers[row->buffers[i]].number.index = -1;
    }
    for (int position = 0; position < l->stage->steps.count; position++)
        FOR_EACH (row, l->rows[position])
            for (int i = row->buffer_count - 1; i >= 0 && l->shapes[position].index < 0; i--)
                if (row->buffers[i]) l->shapes[position].index = l->buffers[row->buffers[i]].number.index;
}

/* Every name of the stage's rows, with `restored` applied to it. */
static void rename_all(Listing *l, const Map *restored, const char *const *names) {
    FOR_EACH (placement, l->stage->buffers) {
        Listed *listed = &l->buffers[placement->buffer];
        if (map_get_string(restored, listed->name) != MAP_ABSENT)
            listed->name = names[map_get_string(restored, listed->name)];
    }
    for (int position = 0; position < l->stage->steps.count; position++)
        FOR_EACH (row, l->rows[position])
            if (map_get_string(restored, row->name) != MAP_ABSENT)
                row->name = names[map_get_string(restored, row->name)];
}

/* A value that one layer calls otherwise is listed as the other layers would call it, and one row gives its name. */
static void restore_series(Listing *l, Text *out) {
    Arena *arena = l->t->arena;
    Vec(NamedUse) uses = {0};
    for (int position = 0; position < l->stage->steps.count; position++)
        FOR_EACH (row, l->rows[position]) {
            const char **names = arena_array(arena, const char *, row->buffer_count + 1);
            names[0] = row->name;
            for (int i = 0; i < row->buffer_count; i++)
                names[i + 1] = row->buffers[i] ? l->buffers[row->buffers[i]].name : "";
            vec_push(arena, &uses, (NamedUse){row->what, names, row->buffer_count + 1});
        }
    Strays strays = find_strays(arena, &l->series, uses.items, uses.count);
    Map restored = {.arena = arena};
    const char **names = arena_array(arena, const char *, strays.count);
    FOR_EACH (stray, strays) {
        if (map_get_string(&l->arguments, stray->name) != MAP_ABSENT ||
            map_get_string(&l->arguments, stray->usual) != MAP_ABSENT)
            continue;
        names[*map_slot_string(&restored, stray->name) = (int)(stray - strays.items)] = stray->usual;
        series_add(&l->series, stray->usual);
        text_printf(out, "    TCC_RENAME(%s, %s),\n", escape_c_string(arena, stray->usual),
                    escape_c_string(arena, stray->name));
    }
    if (restored.count) rename_all(l, &restored, names);
}

static void add_step(Listing *l, Text *out, const char *indent, int position, int index) {
    const Step *step = l->stage->steps.items[position];
    const char *summary = summary_of(l->t, step);
    if (summary) text_printf(out, "%s/* %s */\n", indent, escape_comment(&l->scratch, summary));
    FOR_EACH (row, l->rows[position]) {
        bool is_first = row == l->rows[position].items;
        text_printf(out, "%s{%s, %s%s, &%s, {", indent, spelt(&l->scratch, row->name, label_number(l, row), "", index),
                    row->kind, is_first ? "" : " | TCC_JOINED", row->what);
        for (int i = 0; i < row->buffer_count; i++) {
            const Listed *listed = &l->buffers[row->buffers[i]];
            if (i % BUFFERS_ON_A_LINE) text_add(out, ", ");
            if (i % BUFFERS_ON_A_LINE == 0) text_printf(out, "%s\n%s    ", i ? "," : "", indent);
            text_add(out, row->buffers[i] ? spelt(&l->scratch, listed->name, listed->number, listed->tag, index)
                                          : "nullptr");
        }
        is_first && step->steps_beside ? text_printf(out, "}, %d},\n", step->steps_beside) : text_add(out, "}},\n");
    }
}

static void mix(Tables *t, uint64_t word) { t->fingerprint = (t->fingerprint ^ word) * 0x100000001b3u; }

static void shape_steps(Listing *l) {
    Map forms = {.arena = l->t->arena};
    for (int position = 0; position < l->stage->steps.count; position++) {
        Text text = {.arena = &l->scratch};
        add_step(l, &text, "", position, l->shapes[position].index);
        int *form = map_slot(&forms, text.data, text.length);
        l->shapes[position].form = *form = *form == MAP_ABSENT ? (int)forms.count - 1 : *form;
        FOR_EACH (row, l->rows[position]) {
            mix(l->t, hash_bytes(row->what, strlen(row->what)));
            for (int i = 0; i < row->buffer_count; i++) mix(l->t, (uint64_t)l->buffers[row->buffers[i]].ordinal);
        }
        arena_reset(&l->scratch);
    }
}

static void add_guard(Arena *arena, Text *out, const IntVec *all, const IntVec *own) {
    IntVec others = {0};
    for (int i = 0, found = 0; i < all->count; i++) {
        if (found < own->count && own->items[found] == all->items[i])
            found++;
        else
            vec_push(arena, &others, all->items[i]);
    }
    if (others.count)
        text_printf(out, "        TCC_%s(\"%s\"),\n", others.count < own->count ? "EXCEPT" : "ONLY",
                    indices_text(arena, others.count < own->count ? &others : own));
}

/* A step that few layers have places a kernel only until another does, and negative places mark that. */
static void list_step(Listing *l, Text *out, const char *indent, int position, int index, bool is_rare) {
    add_step(l, out, indent, position, index);
    FOR_EACH (row, l->rows[position]) {
        int *place = row->kernel < 0 ? NULL : &l->t->first_rows[row->kernel];
        if (place && (!*place || (*place < 0 && !is_rare))) *place = ++l->t->printed_rows * (is_rare ? -1 : 1);
    }
}

static void add_stretch(Listing *l, Text *out, int first, const Stretch *stretch) {
    bool is_loop = stretch->rounds.count;
    if (is_loop) text_printf(out, "    TCC_FOR(\"%s\"),\n", indices_text(l->t->arena, &stretch->rounds));
    FOR_EACH (looped, stretch->body) {
        add_guard(l->t->arena, out, &stretch->rounds, &looped->rounds);
        list_step(l, out, "        ", first + looped->step, l->shapes[first + looped->step].index - looped->offset,
                  2 * looped->rounds.count < stretch->rounds.count);
    }
    if (is_loop) text_add(out, "    TCC_END,\n");
    for (int position = first + stretch->first; position < first + stretch->first + stretch->count; position++) {
        if (!is_loop) list_step(l, out, "    ", position, NO_INDEX, false);
        FOR_EACH (row, l->rows[position])
            for (int i = 0; i < row->buffer_count; i++) {
                Listed *listed = &l->buffers[row->buffers[i]];
                *(is_loop && listed->number.index >= 0 ? &listed->in_loop : &listed->outside_loops) = true;
            }
        arena_reset(&l->scratch);
    }
}

static void add_steps(Listing *l, Text *out, int first, int count) {
    Stretches stretches = find_loops(l->t->arena, l->shapes + first, count);
    FOR_EACH (stretch, stretches) add_stretch(l, out, first, stretch);
}

/* Returns the turns. */
static const char *add_parts(Listing *l, Text *out) {
    static const char *const sections[] = {"before", "forward", "backward", "after"};
    Arena *arena = l->t->arena;
    int *counts = arena_array(arena, int, l->stage->steps.count);
    const char **names = arena_array(arena, const char *, l->stage->steps.count);
    Map taken = {.arena = arena};
    FOR_EACH (turn, l->stage->turns) counts[turn->first] = turn->count;
    for (int first = 0; first < l->stage->steps.count; first += counts[first]) {
        const Node *node = plan_node(l->t->plan, l->stage->steps.items[first]->node);
        bool is_once = node->section == SECTION_BEFORE || node->section == SECTION_AFTER;
        const char *what = is_once || node->op != OP_SEND ? "" : node->stage == l->t->stage ? "_in" : "_out";
        names[first] = unique_identifier(&taken, arena_printf(arena, "%s%s", sections[node->section], what));
        text_printf(out, "    TCC_%s(\"%s\"),\n", is_once ? "ONCE" : "PART", names[first]);
        add_steps(l, out, first, counts[first]);
    }
    NamedTurn *turns = arena_array(arena, NamedTurn, l->stage->turns.count), *next = turns;
    FOR_EACH (turn, l->stage->turns) *next++ = (NamedTurn){names[turn->first], turn->microbatch};
    return turns_text(arena, turns, l->stage->turns.count);
}

static const char *buffer_fields(Tables *t, const Placement *placement) {
    static const char *const spaces[] = {
        "", "TCC_ARGUMENT", "TCC_WORKSPACE", "TCC_SYMMETRIC", "TCC_COUNTERS", "TCC_CONSTANT"};
    const Buffer *buffer = plan_buffer(t->plan, placement->buffer);
    Text text = {.arena = t->arena};
    text_printf(&text, "%s, %s, %lld", spaces[buffer->space],
                dtype_constant(buffer->node == NO_NODE ? DT_U8 : plan_node(t->plan, buffer->node)->dtype),
                LL(buffer->bytes));
    if (buffer->microbatch_stride)
        text_printf(&text, ", 0, %d, %lld", t->plan->graph->pipeline.microbatches, LL(buffer->microbatch_stride));
    if (buffer->space == SPACE_CONSTANT) text_printf(&text, ", 0, 0, 0, shapes::%s", describe_constant(t, buffer));
    if (buffer->space == SPACE_COUNTERS && placement->offset)
        text_printf(&text, ", 0, 0, 0, nullptr, %lld", LL(placement->offset));
    if (placement->is_kept) text_printf(&text, ", 1, %d", placement->copies);
    mix(t, hash_bytes(text.data, text.length));
    return text_string(&text);
}

/* A series has one row, for the fields that most of its buffers have. */
static void add_buffers(Listing *l, Text *out) {
    Arena *arena = l->t->arena;
    Map votes = {.arena = arena}, leaders = {.arena = arena}, written = {.arena = arena};
    struct {
        const char *series, *fields;
        int votes;
    } *all = arena_alloc(arena, (size_t)l->stage->buffers.count, sizeof *all);
    for (int i = 0; i < l->stage->buffers.count; i++) {
        const Listed *listed = &l->buffers[l->stage->buffers.items[i].buffer];
        if (listed->placement) all[i].fields = buffer_fields(l->t, listed->placement);
        if (!listed->placement || !listed->in_loop || listed->outside_loops) continue;
        all[i].series = spelt(arena, listed->name, listed->number, listed->tag, listed->number.index);
        all[i].votes = ++*map_slot_string(&votes, arena_printf(arena, "%s%s", all[i].series, all[i].fields));
        int *leader = map_slot_string(&leaders, all[i].series);
        if (*leader == MAP_ABSENT || all[i].votes > all[*leader].votes) *leader = i;
    }
    Entries entries = {0};
    for (int i = 0; i < l->stage->buffers.count; i++) {
        const Listed *listed = &l->buffers[l->stage->buffers.items[i].buffer];
        if (!listed->placement) continue;
        bool is_usual = all[i].series && !strcmp(all[i].fields, all[map_get_string(&leaders, all[i].series)].fields);
        const char *name = is_usual ? all[i].series : spelt(arena, listed->name, listed->number, listed->tag, NO_INDEX);
        if (++*map_slot_string(&written, name) == MAP_ABSENT + 1)
            vec_push(arena, &entries, (Entry){name, arena_printf(arena, "    {%s, %s},\n", name, all[i].fields)});
    }
    text_add(out, "/* name, space, dtype, bytes */\nconst tcc_listed_buffer buffers[] = {\n");
    add_sorted(out, &entries);
    text_add(out, "    {},\n};\n\n");
}

void add_stage(Tables *t, Text *out, Text *list) {
    Arena *arena = t->arena;
    const Stage *stage = &t->plan->stages[t->stage];
    Listing listing = {t,
                       stage,
                       series_new(arena),
                       arena_array(arena, Listed, t->plan->buffers.count),
                       arena_array(arena, Rows, stage->steps.count),
                       .shapes = arena_array(arena, Shaped, stage->steps.count)};
    Listing *l = &listing;
    name_buffers(l);
    for (int position = 0; position < stage->steps.count; position++) {
        l->rows[position] = rows_of(t, stage->steps.items[position]);
        FOR_EACH (row, l->rows[position]) series_add(&l->series, row->name);
    }
    Text rows = {.arena = arena};
    restore_series(l, &rows);
    number_buffers(l);
    shape_steps(l);
    const char *turns = stage->turns.count ? add_parts(l, &rows) : NULL;
    if (!turns) add_steps(l, &rows, 0, stage->steps.count);
    text_printf(out, "namespace stage%d {\n\n", t->stage);
    add_buffers(l, out);
    text_printf(out, "const tcc_row rows[] = {\n%s    {},\n};\n\n} // namespace stage%d\n\n", text_string(&rows),
                t->stage);
    text_printf(list, "    {stage%d::buffers, stage%d::rows, %lld, %lld, %lld", t->stage, t->stage,
                LL(stage->bytes[SPACE_WORKSPACE]), LL(stage->bytes[SPACE_SYMMETRIC]), LL(stage->bytes[SPACE_COUNTERS]));
    if (turns) text_printf(list, ",\n     \"%s\"", turns), mix(t, hash_bytes(turns, strlen(turns)));
    text_add(list, "},\n");
    arena_free(&l->scratch);
}
