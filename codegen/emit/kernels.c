/* Has each step write its kernels, and keeps each distinct function once. */
#include "codegen/emit/emit.h"
#include "codegen/emit/writer.h"
#include "codegen/kinds.h"
#include "lib/escape.h"

enum { LISTED_NODES = 12, LONGEST_STEM = 60 };

const char *name_by_content(Map *taken, const char *hint, const char *content) {
    const char *stem = identifier_stem(taken->arena, hint);
    size_t length = strlen(stem);
    while (length > LONGEST_STEM || (length && stem[length] && stem[length] != '_')) length--;
    unsigned digits = (unsigned)(hash_bytes(content, strlen(content)) >> 20 & 0xffff);
    return unique_identifier(taken, arena_printf(taken->arena, "%.*s_%04x", (int)length, length ? stem : "", digits));
}

static const char *comment_text(Writer *w, const KernelForm *form) {
    Text text = {.arena = w->arena};
    text_printf(&text, "/* %s", form->before_nodes ? form->before_nodes : "");
    for (int i = 0; i < form->nodes.count && i < LISTED_NODES; i++)
        text_printf(&text, "%s%s", i ? ", " : "",
                    escape_comment(w->arena, short_name(w->arena, plan_node(w->plan, form->nodes.items[i])->name)));
    if (form->nodes.count > LISTED_NODES) text_printf(&text, " and %d more", form->nodes.count - LISTED_NODES);
    text_printf(&text, "%s */\n", form->after_nodes ? form->after_nodes : "");
    return text_string(&text);
}

static const char *parameter_list(Writer *w, Launch *launch) {
    Text text = {.arena = w->arena};
    int summed = launch->peer_sum ? summed_buffer(w->plan, launch->peer_sum) : NO_BUFFER; /* read through `peers` */
    for (int written = 0; written < 2; written++) {
        FOR_EACH (parameter, w->parameters) {
            if (parameter->written != written) continue;
            text_printf(&text, "%s%s%s%s *__restrict__ %s",
                        !launch->buffer_count      ? "\n    "
                        : launch->buffer_count % 3 ? ", "
                                                   : ",\n    ",
                        parameter->buffer == summed ? "[[maybe_unused]] " : "", written ? "" : "const ",
                        parameter->type, parameter->name);
            launch->buffers[launch->buffer_count++] = parameter->buffer;
            launch->read_count += !written;
        }
    }
    if (w->takes_place) text_add(&text, ",\n    const tcc_place place");
    if (w->reads_peers) text_add(&text, ",\n    const tcc_peers peers");
    launch->takes_place = w->takes_place;
    launch->awaits = w->awaits;
    return text_string(&text);
}

static const char *group_key(Writer *w, const Group *group) {
    Text key = {.arena = w->arena};
    for (int i = 0; i < group->axes.count; i++) text_printf(&key, "a%d", group->axes.axes[i]);
    for (int i = 0; group->ranks && i < mesh_ranks(&w->plan->graph->mesh); i++)
        text_printf(&key, "r%d", group->ranks[i]);
    return text_string(&key);
}

/* Stands for the kernel's name, which depends on whether the text is new. */
#define OWN_NAME "\2"

static const char *with_name(Writer *w, const char *text, const char *name) {
    Text named = {.arena = w->arena};
    for (const char *mark; (mark = strstr(text, OWN_NAME)); text = mark + 1)
        text_printf(&named, "%.*s%s", (int)(mark - text), text, name);
    text_add(&named, text);
    return text_string(&named);
}

/* What has been written is the problem's functions and constants. The kernel only fills in its pointers. */
static const char *problem_text(Writer *w, const KernelForm *form, const char *heading) {
    Text fields = {.arena = w->arena}, values = {.arena = w->arena};
    FOR_EACH (parameter, w->parameters) {
        int place = (int)(parameter - w->parameters.items);
        text_printf(&fields, "%s%s%s *%s;%s", place % 3 ? " " : "    ", parameter->written ? "" : "const ",
                    parameter->type, parameter->name, place % 3 == 2 || place == w->parameters.count - 1 ? "\n" : "");
        text_printf(&values, "%s%s", values.length ? ", " : "", parameter->name);
    }
    return phrase(w, "struct " OWN_NAME "_problem {\n%s%s%s};\n\n%s {\n    %s(" OWN_NAME "_problem{%s%s}%s);\n}\n",
                  text_string(&fields), w->takes_place ? "    tcc_place place;\n" : "", text_string(&w->text), heading,
                  form->solver, text_string(&values), w->takes_place ? ", place" : "",
                  form->map_slots ? ", launch" : "");
}

static const char *maps_text(Writer *w, const KernelForm *form, const Launch *launch) {
    Text text = {.arena = w->plan->arena};
    FOR_EACH (map, form->maps) {
        int position = 0, bytes = dtype_bytes(map->dtype);
        while (map->buffer && launch->buffers[position] != map->buffer) position++;
        text_printf(&text, "    {%d, %lld, {%d, %d, {", position, LL(map->offset * bytes), bytes, map->box_rows);
        for (int d = 0; d < 4; d++) text_printf(&text, d ? ", %lld" : "%lld", LL(map->sizes[d]));
        for (int d = 0; d < 3; d++) /* a dim of one element needs a stride too */
            text_printf(&text, d ? ", %lld" : "}, {%lld", map->sizes[d + 1] > 1 ? LL(map->strides[d] * bytes) : 16);
        text_add(&text, "}}");
        if (!map->buffer) text_add(&text, ", 1");
        if (map->extent.total)
            text_printf(&text, ", 0, %d, %s", map->padded_dim, extent_initializer(w->arena, &map->extent));
        text_add(&text, "},\n");
    }
    return form->map_slots ? text_string(&text) : NULL;
}

int counters_buffer(Emitter *e, int64_t bytes) {
    if (!e->counters) e->counters = plan_add_buffer(e->plan, (Buffer){"counters", SPACE_COUNTERS, .node = NO_NODE});
    plan_buffer(e->plan, e->counters)->bytes = max64(plan_buffer(e->plan, e->counters)->bytes, bytes);
    return e->counters;
}

/* Each use of a kernel would name its variables after its own values. */
static void add_wording(Emitter *e, Writer *w, int kernel, const char *comment, const char *text) {
    Text key = {.arena = w->arena};
    text_printf(&key, "%d%s", kernel, comment);
    FOR_EACH (hint, w->hints) text_add(&key, *hint), text_add(&key, "\n");
    int *index = map_slot(&e->wording_numbers, key.data, key.length);
    if (*index == MAP_ABSENT) {
        *index = e->wordings.count;
        const char *named = resolve_names(w, with_name(w, text, e->plan->kernels.items[kernel].name));
        vec_push(e->plan->arena, &e->wordings,
                 (Wording){kernel, arena_printf(e->plan->arena, "%s%s", comment, named), 0});
    }
    e->wordings.items[*index].uses++;
}

/* A kernel that has one common use is worded after that. No change to one layer can tip this. */
static void choose_wordings(Emitter *e) {
    int *most = arena_array(e->plan->arena, int, e->plan->kernels.count),
        *common = arena_array(e->plan->arena, int, e->plan->kernels.count);
    FOR_EACH (wording, e->wordings) most[wording->kernel] = (int)max64(most[wording->kernel], wording->uses);
    FOR_EACH (wording, e->wordings)
        common[wording->kernel] +=
            wording->uses == most[wording->kernel] || (wording->uses > 1 && 4 * wording->uses > most[wording->kernel]);
    FOR_EACH (wording, e->wordings)
        if (common[wording->kernel] == 1 && wording->uses == most[wording->kernel])
            e->plan->kernels.items[wording->kernel].text = wording->text;
}

/* For a kernel that serves values of several kinds. */
static const char *plain_wording(Writer *w, const KernelForm *form, const char *text) {
    Writer nameless = *w;
    nameless.hints.items = arena_array(w->arena, const char *, w->hints.count);
    FOR_EACH (hint, nameless.hints) *hint = "v";
    FOR_EACH (parameter, w->parameters)
        nameless.hints.items[name_number(parameter->name)] = parameter->written ? "out" : "in";
    return arena_printf(w->plan->arena, "/* %sseveral values%s */\n%s", form->before_nodes ? form->before_nodes : "",
                        form->after_nodes ? form->after_nodes : "", resolve_names(&nameless, text));
}

Launch finish_kernel(Emitter *e, Writer *w, Launch launch, const KernelForm *form) {
    Plan *plan = e->plan;
    const char *parameters = parameter_list(w, &launch);
    const char *maps = maps_text(w, form, &launch);
    if (maps)
        parameters =
            phrase(w, "%s,\n    const __grid_constant__ tcc_hopper_launch<%d> launch", parameters, form->map_slots);
    const char *bounds = maps ? "TCC_HOPPER_BOUNDS" : form->bounds ? form->bounds : "__launch_bounds__";
    const char *heading = phrase(w, "__global__ void %s(%d%s) " OWN_NAME "(%s)", bounds, launch.threads,
                                 form->blocks_on_an_sm ? phrase(w, ", %d", form->blocks_on_an_sm) : "", parameters);
    const char *text =
        form->solver ? problem_text(w, form, heading) : phrase(w, "%s {\n%s}\n", heading, text_string(&w->text));
    const char *group = launch.peer_sum ? group_key(w, &plan_node(plan, launch.peer_sum)->attrs->group) : "";
    const char *content = phrase(w, "%lld %d %d %s %s%s", (long long)launch.blocks, launch.shared_bytes, launch.awaits,
                                 group, text, maps ? maps : "");
    int *index = map_slot_string(&e->by_text, content);
    if (*index == MAP_ABSENT) {
        *index = plan->kernels.count;
        const char *name = name_by_content(&e->names, form->name, content);
        unique_identifier(&e->names, phrase(w, "%s_launch", name));
        unique_identifier(&e->names, phrase(w, "%s_problem", name));
        unique_identifier(&e->names, phrase(w, "%s_maps", name));
        vec_push(plan->arena, &plan->kernels,
                 (Kernel){name, plain_wording(w, form, with_name(w, text, name)), form->header, maps, launch,
                          hash_bytes(content, strlen(content))});
    }
    add_wording(e, w, *index, comment_text(w, form), text);
    launch.kernel = *index;
    return launch;
}

Writer new_writer(Plan *plan) { return (Writer){plan, &plan->scratch, {.arena = &plan->scratch}, .depth = 1}; }

bool emit_kernels(Plan *plan) {
    Emitter e = {plan, {.arena = plan->arena}, {.arena = plan->arena}, .counters = NO_BUFFER};
    e.wording_numbers.arena = plan->arena;
    plan->kernels.count = 0;
    FOR_EACH_OF (stage, plan->stages, plan->stage_count)
        FOR_EACH (step, stage->steps) {
            e.is_beside_thin = (step > stage->steps.items && step[-1]->thin) ||
                               (step + 1 < stage->steps.items + stage->steps.count && step[1]->thin);
            if (kind_of(*step)->emit) kind_of(*step)->emit(&e, *step);
            arena_reset(&plan->scratch);
        }
    choose_wordings(&e);
    return true;
}
