/* Turns the steps of a pipelined graph into each stage's table and turns.
 *
 * One microbatch is a chain of jobs: forward through the stages, then back. Ticks are simulated, in each of which a
 * stage runs at most one job, and what a job receives is sent at the start of its tick. Every stage issues its part of
 * that one order, so sends and receives cannot deadlock, whichever stages they skip. */
#include "codegen/kinds.h"

typedef struct {
    int first, count;
} Range;

typedef struct {
    int stage;
    Range transfers;
} Party;

typedef struct {
    Section section;
    int stage;
    StepVec receives, steps;
    int next_microbatch;
    int *done_at;       /* for each microbatch: the tick after the one in which it ran */
    int64_t *end_ns;    /* likewise */
    Vec(Party) parties; /* the stages that send to this job, and its own if any does */
    Range work;
} Job;

typedef struct {
    Plan *plan;
    int stages, microbatches;
    Vec(Job) jobs;
    int64_t *clocks;
} Chain;

static const Node *node_of(const Plan *plan, const Step *step) { return plan_node(plan, step->node); }
static bool repeats(Section section) { return section == SECTION_FORWARD || section == SECTION_BACKWARD; }

static int sender_of(const Plan *plan, const Step *step) {
    const Node *node = node_of(plan, step);
    return node->op == OP_SEND ? graph_arg(plan->graph, node, 0)->stage : node->stage;
}

/* A send against a section's direction starts another round through the stages. Returns how many there are. */
static int count_rounds(const Plan *plan, Section section, int *rounds) {
    int most = 0;
    FOR_EACH (entry, plan->steps) {
        const Step *step = *entry;
        if (node_of(plan, step)->section != section) continue;
        FOR_EACH (earlier, step->before)
            if (node_of(plan, *earlier)->section == section)
                rounds[step->id] = (int)max64(rounds[step->id], rounds[(*earlier)->id]);
        int direction = node_of(plan, step)->stage - sender_of(plan, step);
        rounds[step->id] += section == SECTION_FORWARD ? direction < 0 : direction > 0;
        most = (int)max64(most, rounds[step->id] + 1);
    }
    return most;
}

static void add_jobs(Chain *c, Section section) {
    Plan *plan = c->plan;
    int *rounds = arena_array(plan->arena, int, plan->steps.count), first = c->jobs.count;
    for (int i = 0, count = count_rounds(plan, section, rounds) * c->stages; i < count; i++) {
        Job job = {section, .stage = section == SECTION_FORWARD ? i % c->stages : c->stages - 1 - i % c->stages};
        job.done_at = arena_array(plan->arena, int, c->microbatches);
        job.end_ns = arena_array(plan->arena, int64_t, c->microbatches);
        vec_push(plan->arena, &c->jobs, job);
    }
    FOR_EACH (step, plan->steps) {
        const Node *node = node_of(plan, *step);
        if (node->section != section) continue;
        Job *job = &c->jobs.items[first + rounds[(*step)->id] * c->stages +
                                  (section == SECTION_FORWARD ? node->stage : c->stages - 1 - node->stage)];
        vec_push(plan->arena, node->op == OP_SEND ? &job->receives : &job->steps, *step);
    }
}

/* Adds those of `steps` that the stage has a part in, and that are in `section`. */
static Range add_steps(Plan *plan, int index, const StepVec *steps, Section section) {
    Stage *stage = &plan->stages[index];
    Range range = {stage->steps.count, 0};
    FOR_EACH (step, *steps) {
        const Node *node = node_of(plan, *step);
        if (node->section != section || (node->stage != index && sender_of(plan, *step) != index)) continue;
        vec_push(plan->arena, &stage->steps, *step);
        range.count++;
    }
    return range;
}

static void add_turn(Chain *c, int index, Range range, int microbatch) {
    Stage *stage = &c->plan->stages[index];
    if (!range.count) return;
    vec_push(c->plan->arena, &stage->turns, (Turn){range.first, range.count, microbatch, c->clocks[index]});
    Step *const *steps = &stage->steps.items[range.first];
    if (step_sends_from(c->plan, steps[0], index) && repeats(node_of(c->plan, steps[0])->section)) return;
    /* Collectives that the schedule hid stay hidden; waits for other stages do not count here. */
    int64_t computing = 0, communicating = 0;
    for (int i = 0; i < range.count; i++)
        *(is_transfer(steps[i]) ? &communicating : &computing) += steps[i]->duration_ns;
    int64_t span = steps[range.count - 1]->start_ns + steps[range.count - 1]->duration_ns - steps[0]->start_ns;
    c->clocks[index] += max64(max64(computing, communicating), min64(span, computing + communicating));
}

static bool is_ready(const Chain *c, const Job *job, int tick) {
    int microbatch = job->next_microbatch;
    if (microbatch == c->microbatches) return false;
    if (job > c->jobs.items && (job[-1].next_microbatch <= microbatch || job[-1].done_at[microbatch] > tick))
        return false;
    if (c->plan->graph->pipeline.gpipe || job - c->jobs.items >= c->stages) return true;
    /* 1f1b: a stage holds no more microbatches than there are stages from it on. */
    const Job *round = &c->jobs.items[c->jobs.count - c->stages];
    const Job *last = round + (round->stage ? c->stages - 1 - job->stage : job->stage);
    return last == job || microbatch - last->next_microbatch < c->stages - job->stage;
}

static bool run_tick(Chain *c, int tick, Job **chosen) {
    bool any = false, earliest_first = c->plan->graph->pipeline.gpipe;
    for (int s = 0; s < c->stages; s++) chosen[s] = NULL;
    FOR_EACH (job, c->jobs)
        if (is_ready(c, job, tick) && !(earliest_first && chosen[job->stage])) chosen[job->stage] = job;
    for (int s = 0; s < c->stages; s++) {
        Job *job = chosen[s];
        if (job && job > c->jobs.items) c->clocks[s] = max64(c->clocks[s], job[-1].end_ns[job->next_microbatch]);
        if (!job) continue;
        FOR_EACH (party, job->parties) add_turn(c, party->stage, party->transfers, job->next_microbatch);
    }
    for (int s = 0; s < c->stages; s++) {
        Job *job = chosen[s];
        if (!job) continue;
        add_turn(c, s, job->work, job->next_microbatch);
        job->end_ns[job->next_microbatch] = c->clocks[s];
        job->done_at[job->next_microbatch++] = tick + 1;
        any = true;
    }
    return any;
}

bool schedule_pipeline(Plan *plan) {
    Chain c = {plan, plan->stage_count, plan->graph->pipeline.microbatches,
               .clocks = arena_array(plan->arena, int64_t, plan->stage_count)};
    add_jobs(&c, SECTION_FORWARD);
    add_jobs(&c, SECTION_BACKWARD);
    for (int s = 0; s < c.stages; s++) add_turn(&c, s, add_steps(plan, s, &plan->steps, SECTION_BEFORE), 0);
    FOR_EACH (job, c.jobs) {
        for (int s = 0; s < c.stages; s++) {
            Party party = {s, add_steps(plan, s, &job->receives, job->section)};
            if (party.transfers.count) vec_push(plan->arena, &job->parties, party);
        }
        job->work = add_steps(plan, job->stage, &job->steps, job->section);
    }
    Job **chosen = arena_array(plan->arena, Job *, c.stages);
    for (int tick = 0; run_tick(&c, tick, chosen);) tick++;
    plan->pipeline_ns = 0;
    for (int s = 0; s < c.stages; s++) {
        add_turn(&c, s, add_steps(plan, s, &plan->steps, SECTION_AFTER), 0);
        plan->pipeline_ns = max64(plan->pipeline_ns, c.clocks[s]);
    }
    return true;
}

static bool holds(const Turn *turn, int position) {
    return turn->first <= position && position < turn->first + turn->count;
}

/* The most microbatches that have passed the first position and not yet the last. */
static int most_in_flight(const Stage *stage, int first, int last) {
    int in_flight = 0, most = 0;
    FOR_EACH (turn, stage->turns) {
        most = (int)max64(most, in_flight += holds(turn, first));
        in_flight -= holds(turn, last);
    }
    return most;
}

void keep_across_turns(Plan *plan, int index) {
    Stage *stage = &plan->stages[index];
    int begin = 0, end = stage->steps.count, *turn_starts = arena_array(plan->arena, int, end);
    while (begin < end && node_of(plan, stage->steps.items[begin])->section == SECTION_BEFORE) begin++;
    while (end > begin && node_of(plan, stage->steps.items[end - 1])->section == SECTION_AFTER) end--;
    FOR_EACH (turn, stage->turns)
        for (int i = 0; i < turn->count && !turn->microbatch; i++) turn_starts[turn->first + i] = turn->first;
    FOR_EACH (placement, stage->buffers) {
        const Buffer *buffer = plan_buffer(plan, placement->buffer);
        int first = placement->first_use, last = placement->last_use;
        if (last < begin || first >= end || (buffer->space != SPACE_WORKSPACE && buffer->space != SPACE_SYMMETRIC))
            continue;
        bool for_one_microbatch = first >= begin && last < end;
        if (for_one_microbatch && turn_starts[first] == turn_starts[last]) continue;
        int copies = for_one_microbatch ? most_in_flight(stage, first, last) : 1;
        placement->copies = copies > 1 ? copies : 0;
        placement->first_use = (int)min64(first, begin);
        placement->last_use = (int)max64(last, end - 1);
    }
}
