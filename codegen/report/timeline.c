/* The estimated timeline, as a trace for Perfetto or as a picture. Each stage has a track for its kernels and matmuls
 * and one for its communication. A long pipeline shows the steps of its first microbatches, and then whole turns. */
#include "codegen/overlap/collective.h"
#include "codegen/report/describe.h"
#include "lib/escape.h"

enum { TRACK_COMPUTE, TRACK_LINK, TRACKS };
enum { MOST_STEPS_SHOWN = 20000 };
static const char *const track_names[TRACKS] = {"compute", "communication"};

typedef struct {
    const char *name, *kind, *why;
    int stage, track;
    int64_t start_ns, duration_ns;
    bool is_matmul;
} Event;

typedef Vec(Event) Events;

/* Slot by slot: a gather's matmuls follow its transfers, and a scatter's lead them. */
static void add_slots(Arena *arena, const Plan *plan, const Step *step, Event whole, const char *collective,
                      Events *events) {
    int64_t slots = step->matmuls.items[0]->slots.count,
            matmul_ns = min64(step_compute_ns(plan, step), whole.duration_ns) / slots;
    int64_t period = (whole.duration_ns - matmul_ns) / (slots - 1),
            link_ns = min64(period, step_link_ns(plan, step) / (slots - 1));
    for (int64_t slot = 0; slot < slots; slot++) {
        Event event = whole;
        event.start_ns += slot * period;
        event.duration_ns = matmul_ns;
        vec_push(arena, events, event);
        event.name = collective;
        event.track = TRACK_LINK;
        event.start_ns += step->site->scatters ? matmul_ns : 0;
        event.duration_ns = link_ns;
        if (slot + 1 < slots) vec_push(arena, events, event);
    }
}

static void add_step(Arena *arena, const Plan *plan, int stage, const Step *step, int64_t start_ns, Events *events) {
    StepFacts facts = describe_step(arena, plan, step);
    const char *collective =
        facts.collective ? arena_printf(arena, "%s %s", facts.collective, plan_node(plan, facts.collective_node)->name)
                         : NULL;
    Event event = {is_transfer(step) ? collective : facts.name,
                   facts.kind,
                   text_string(&facts.why),
                   stage,
                   is_transfer(step),
                   start_ns,
                   step->duration_ns,
                   step->matmuls.count || step->thin};
    if (step->kind == STEP_COLLECTIVE_MATMUL)
        add_slots(arena, plan, step, event, collective, events);
    else
        vec_push(arena, events, event);
}

static int microbatches_in_detail(const Plan *plan) {
    return (int)max64(1, MOST_STEPS_SHOWN / max64(1, plan->steps.count));
}

static void add_whole_turn(Arena *arena, const Plan *plan, int stage, const Turn *turn, Events *events) {
    Step *const *steps = &plan->stages[stage].steps.items[turn->first];
    const Node *first = plan_node(plan, steps[0]->node);
    bool sends = first->op == OP_SEND;
    int64_t ns = 0;
    for (int i = 0; i < turn->count; i++) ns += sends || !is_transfer(steps[i]) ? steps[i]->duration_ns : 0;
    const char *work = sends ? "send" : first->section == SECTION_BACKWARD ? "backward" : "forward";
    vec_push(arena, events,
             (Event){arena_printf(arena, "%s %d", work, turn->microbatch), "turn", "", stage, sends, turn->start_ns, ns,
                     !sends});
}

/* Each track's steps follow one another. */
static void add_steps_of_turn(Arena *arena, const Plan *plan, int stage, const Turn *turn, Events *events) {
    int64_t clocks[TRACKS] = {turn->start_ns, turn->start_ns};
    for (int i = turn->first; i < turn->first + turn->count; i++) {
        const Step *step = plan->stages[stage].steps.items[i];
        add_step(arena, plan, stage, step, clocks[is_transfer(step)], events);
        clocks[is_transfer(step)] += step->duration_ns;
    }
}

static Events list_events(Arena *arena, const Plan *plan) {
    Events events = {0};
    for (int s = 0; s < plan->stage_count; s++) {
        const Stage *stage = &plan->stages[s];
        for (int i = 0; i < stage->steps.count && !stage->turns.count; i++)
            add_step(arena, plan, s, stage->steps.items[i], stage->steps.items[i]->start_ns, &events);
        FOR_EACH (turn, stage->turns)
            (turn->microbatch < microbatches_in_detail(plan) ? add_steps_of_turn : add_whole_turn)(arena, plan, s, turn,
                                                                                                   &events);
    }
    return events;
}

void print_trace(Text *out, const Plan *plan) {
    Arena *arena = out->arena;
    text_add(out, "{\"displayTimeUnit\": \"ms\", \"traceEvents\": [");
    for (int s = 0; s < plan->stage_count; s++) {
        text_printf(out, "%s\n  {\"ph\": \"M\", \"pid\": %d, \"name\": \"process_name\", ", s ? "," : "", s);
        text_printf(out, "\"args\": {\"name\": \"%s, stage %d (estimated)\"}}", plan->graph->name, s);
        for (int track = 0; track < TRACKS; track++)
            text_printf(out,
                        ",\n  {\"ph\": \"M\", \"pid\": %d, \"tid\": %d, \"name\": \"thread_name\", \"args\": "
                        "{\"name\": \"%s\"}}",
                        s, track, track_names[track]);
    }
    Events events = list_events(arena, plan);
    FOR_EACH (event, events) {
        text_printf(out, ",\n  {\"ph\": \"X\", \"pid\": %d, \"tid\": %d, \"cat\": \"%s\", \"name\": %s, ", event->stage,
                    event->track, event->kind, escape_json(arena, event->name));
        text_printf(out, "\"ts\": %s, ", time_text(arena, event->start_ns));
        text_printf(out, "\"dur\": %s, \"args\": {\"why\": %s}}", time_text(arena, event->duration_ns),
                    escape_json(arena, event->why));
    }
    text_add(out, "\n]}\n");
}

enum { LEFT = 150, TOP = 34, SPAN = 800, TRACK_HEIGHT = 30, CHARACTER_WIDTH = 6 };

static const char *escape_xml(Arena *arena, const char *text) {
    Text escaped = {.arena = arena};
    for (const char *c = escape_terminal(arena, text); *c; c++) {
        if (strchr("<>&", *c))
            text_printf(&escaped, "&#%d;", *c);
        else
            text_append(&escaped, c, 1);
    }
    return text_string(&escaped);
}

static void add_box(Text *out, const Event *event, int64_t total_ns) {
    int x = LEFT + (int)(event->start_ns * SPAN / total_ns),
        width = (int)max64(1, event->duration_ns * SPAN / total_ns);
    int y = TOP + (event->stage * TRACKS + event->track) * TRACK_HEIGHT;
    const char *name = escape_xml(out->arena, event->name);
    text_printf(out,
                "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"%s\" stroke=\"#555\" "
                "stroke-width=\"0.5\"><title>%s</title></rect>\n",
                x, y, width, TRACK_HEIGHT - 6,
                event->track == TRACK_LINK ? "#fce5cd"
                : event->is_matmul         ? "#cfe2f3"
                                           : "#d9ead3",
                name);
    if ((int)strlen(event->name) * CHARACTER_WIDTH < width)
        text_printf(out, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">%s</text>\n", x + width / 2, y + 16, name);
}

void print_timeline(Text *out, const Plan *plan) {
    Events events = list_events(out->arena, plan);
    int64_t total_ns = 1;
    FOR_EACH (event, events) total_ns = max64(total_ns, event->start_ns + event->duration_ns);
    int tracks = plan->stage_count * TRACKS;
    text_printf(out,
                "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" font-family=\"Helvetica, "
                "sans-serif\" font-size=\"11\">\n",
                LEFT + SPAN + 10, TOP + tracks * TRACK_HEIGHT + 4);
    text_add(out, "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n");
    text_printf(out, "<text x=\"8\" y=\"18\" font-size=\"13\">%s on %d x %s: %s us, estimated</text>\n",
                plan->graph->name, mesh_ranks(&plan->graph->mesh), escape_xml(out->arena, plan->target->name),
                time_text(out->arena, total_ns));
    for (int track = 0; track < tracks; track++) {
        const char *stage = plan->stage_count > 1 ? arena_printf(out->arena, "stage %d: ", track / TRACKS) : "";
        text_printf(out, "<text x=\"8\" y=\"%d\">%s%s</text>\n", TOP + track * TRACK_HEIGHT + 16, stage,
                    track_names[track % TRACKS]);
    }
    FOR_EACH (event, events) add_box(out, event, total_ns);
    text_add(out, "</svg>\n");
}
