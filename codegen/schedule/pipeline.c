/* Turns the steps of a pipelined graph into each stage's table and turns.
 *
 * One microbatch is a chain of jobs: forward through the stages, perhaps several times, and then back. Ticks are
 * simulated, in each of which a stage starts at most one job, after that tick's sends. Every stage issues its part of
 * that one order, so sends and receives cannot deadlock, whichever stages they skip. */
#include "codegen/overlap/collective.h"

enum { TRIAL_GROUPS = 8, LONG_TRIAL_GROUPS = 64, MOST_WINDOW_HALVES = 6, MOST_JOBS_TRIED = 128 };

typedef struct {
    int first, count;
} Range;

typedef struct {
    int stage;
    Range transfers;
} Party;

typedef struct {
    Range range;
    int64_t ns;
    bool holds_link; /* it has collectives, behind which sends and receives queue */
} Work;

typedef struct {
    Section section;
    int stage;
    StepVec receives, steps;
    int next_microbatch, next_received;
    int *done_at;       /* for each microbatch: the tick after the one in which it ran */
    int64_t *end_ns;    /* likewise: when it ran, or until then, when its operands came */
    Vec(Party) parties; /* the stages that send to this job, and its own if any does */
    Work work;
    int ticks;
    int64_t ticks_before; /* of the jobs before it; if periodic, when it starts for the first microbatch */
    /* For the first job on a stage: it keeps within so many microbatches of a later job. */
    int window, paced_by;
} Job;

/* Which job a stage takes, of those that are ready. */
typedef enum {
    LATEST_JOB,
    EARLIEST_JOB,
    IN_GROUPS, /* forward before backward, each by groups of as many microbatches as there are stages */
    MOST_DUE,  /* as if microbatches came evenly, and each job took `stretch` times its time */
    PERIODIC,  /* each job at its own place in a period, which comes once for each microbatch */
} Preference;

typedef struct {
    Preference preference;
    int window_halves; /* 2 for the windows that a chain needs if no job ever waits; 0 for none */
    /* Of the longest job; with 0, each takes one. Otherwise a value is sent once it is made, and takes a tick to
     * arrive, so that other jobs hide it. */
    int most_ticks;
    int stretch; /* if periodic, a send is given so many times its time */
} Policy;

static const Policy policies[] = {
    {LATEST_JOB, .most_ticks = 0},
    {LATEST_JOB, .most_ticks = 4},
    {LATEST_JOB, .most_ticks = 16},
    {EARLIEST_JOB, .most_ticks = 0},
    {EARLIEST_JOB, .most_ticks = 4},
    {EARLIEST_JOB, .most_ticks = 12},
    {IN_GROUPS, .most_ticks = 0},
    {IN_GROUPS, .most_ticks = 4},
    {MOST_DUE, .most_ticks = 8, .stretch = 3},
    {MOST_DUE, .most_ticks = 8, .stretch = 5},
    {MOST_DUE, .most_ticks = 16, .stretch = 3},
    {MOST_DUE, .most_ticks = 16, .stretch = 5},
};

typedef struct {
    int64_t compute_ns, link_ns; /* when each stream is free */
    int64_t began_ns;            /* the latest job */
    int free_tick;
} Clock;

typedef struct {
    Plan *plan;
    int stages, microbatches;
    Policy policy;
    int64_t all_ticks; /* of one microbatch; if periodic, on the busiest stage */
    bool is_trial;     /* only the clocks move */
    Vec(Job) jobs;
    Clock *clocks;
} Chain;

static const Node *node_of(const Plan *plan, const Step *step) { return plan_node(plan, step->node); }

static bool has_spare_buffers(const Plan *plan) { return plan->thrift < THRIFT_NO_PREFETCH; }

static int sender_of(const Plan *plan, const Step *step) {
    const Node *node = node_of(plan, step);
    return node->op == OP_SEND ? graph_arg(plan->graph, node, 0)->stage : node->stage;
}

static bool turns_back(Section section, int from, int to) { return section == SECTION_FORWARD ? to < from : to > from; }

/* A send against a section's direction starts another round through the stages. Other work waits for the first round
 * that needs it. Returns how many there are. */
static int count_rounds(const Plan *plan, Section section, int *rounds) {
    int most = 0;
    FOR_EACH (entry, plan->steps) {
        const Step *step = *entry;
        if (node_of(plan, step)->section != section) continue;
        FOR_EACH (earlier, step->before)
            if (node_of(plan, *earlier)->section == section)
                rounds[step->id] = (int)max64(rounds[step->id], rounds[(*earlier)->id]);
        rounds[step->id] += turns_back(section, sender_of(plan, step), node_of(plan, step)->stage);
        most = (int)max64(most, rounds[step->id] + 1);
    }
    for (int i = plan->steps.count - 1; i >= 0; i--) {
        const Node *node = node_of(plan, plan->steps.items[i]);
        int needed = most;
        FOR_EACH (later, plan->steps.items[i]->after)
            if (node_of(plan, *later)->section == section)
                needed = (int)min64(needed, rounds[(*later)->id] -
                                                turns_back(section, node->stage, node_of(plan, *later)->stage));
        if (node->section == section && node->op != OP_SEND && needed < most) rounds[i] = (int)max64(rounds[i], needed);
    }
    return most;
}

static void add_jobs(Chain *c, Section section) {
    Plan *plan = c->plan;
    int *rounds = arena_array(plan->arena, int, plan->steps.count),
        count = count_rounds(plan, section, rounds) * c->stages;
    Job *jobs = arena_array(plan->arena, Job, count);
    FOR_EACH (step, plan->steps) {
        const Node *node = node_of(plan, *step);
        if (node->section != section) continue;
        Job *job = &jobs[rounds[(*step)->id] * c->stages +
                         (section == SECTION_FORWARD ? node->stage : c->stages - 1 - node->stage)];
        job->section = section;
        job->stage = node->stage;
        vec_push(plan->arena, node->op == OP_SEND ? &job->receives : &job->steps, *step);
    }
    FOR_EACH_OF (job, jobs, count) {
        if (!job->receives.count && !job->steps.count) continue;
        job->done_at = arena_array(plan->arena, int, c->microbatches);
        job->end_ns = arena_array(plan->arena, int64_t, c->microbatches);
        vec_push(plan->arena, &c->jobs, *job);
    }
}

/* 1f1b: a microbatch holds memory on a stage from its first job there to its last, which takes a tick for each job
 * between them, and the stage admits one each time that it has run all its jobs. Returns the most jobs of one stage. */
static int set_windows(Chain *c) {
    int *last = arena_array(c->plan->arena, int, c->stages), *counts = arena_array(c->plan->arena, int, c->stages),
        most = 0;
    for (int i = 0; i < c->jobs.count; i++) {
        last[c->jobs.items[i].stage] = i;
        most = (int)max64(most, ++counts[c->jobs.items[i].stage]);
    }
    for (int i = 0; i < c->jobs.count; i++) {
        Job *job = &c->jobs.items[i];
        if (!counts[job->stage]) continue;
        job->paced_by = i ? last[job->stage] : c->jobs.count - 1;
        job->window = (int)ceil_div(job->paced_by - i + 1, counts[job->stage]);
        counts[job->stage] = 0;
    }
    return most;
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

static void add_turn(Chain *c, int index, Range range, int microbatch, int64_t start_ns) {
    if (range.count && !c->is_trial)
        vec_push(c->plan->arena, &c->plan->stages[index].turns, (Turn){range.first, range.count, microbatch, start_ns});
}

/* Collectives that the schedule hid stay hidden; waits for other stages do not count here. */
static Work work_of(const Plan *plan, int index, Range range) {
    Work work = {.range = range};
    if (!range.count) return work;
    Step *const *steps = &plan->stages[index].steps.items[range.first];
    int64_t computing = 0, communicating = 0;
    for (int i = 0; i < range.count; i++) {
        *(is_transfer(steps[i]) ? &communicating : &computing) += steps[i]->duration_ns;
        work.holds_link |= uses_collective_stream(steps[i]);
    }
    int64_t span = steps[range.count - 1]->start_ns + steps[range.count - 1]->duration_ns - steps[0]->start_ns;
    work.ns = max64(max64(computing, communicating), min64(span, computing + communicating));
    return work;
}

static void do_work(Chain *c, int index, const Work *work, int microbatch) {
    Clock *clock = &c->clocks[index];
    add_turn(c, index, work->range, microbatch, clock->began_ns = clock->compute_ns);
    clock->compute_ns += work->ns;
    if (work->holds_link) clock->link_ns = max64(clock->link_ns, clock->compute_ns);
}

/* Both ends take their transfers in order. With a spare buffer, one can run behind the job before the one it is for. */
static void receive(Chain *c, Job *job) {
    int microbatch = job->next_received++;
    Clock *own = &c->clocks[job->stage];
    int64_t ns = job > c->jobs.items ? job[-1].end_ns[microbatch] : 0;
    ns = max64(ns, has_spare_buffers(c->plan) ? own->began_ns : own->compute_ns);
    FOR_EACH (party, job->parties) ns = max64(ns, c->clocks[party->stage].link_ns);
    FOR_EACH (party, job->parties) add_turn(c, party->stage, party->transfers, microbatch, ns);
    FOR_EACH (step, job->receives) ns += (*step)->duration_ns;
    FOR_EACH (party, job->parties) c->clocks[party->stage].link_ns = ns;
    job->end_ns[microbatch] = ns;
}

static bool has_run(const Job *job, int microbatch, int tick) {
    return microbatch < job->next_microbatch && job->done_at[microbatch] <= tick;
}

static bool is_ready(const Chain *c, const Job *job, int tick) {
    int microbatch = job->next_microbatch;
    if (microbatch == c->microbatches || c->clocks[job->stage].free_tick > tick) return false;
    if (job > c->jobs.items && !has_run(job - 1, microbatch, tick - (job->receives.count && c->policy.most_ticks)))
        return false;
    if (c->policy.preference == PERIODIC) return tick >= microbatch * c->all_ticks + job->ticks_before;
    int held = microbatch - c->jobs.items[job->paced_by].next_microbatch;
    return !job->window || !c->policy.window_halves || 2 * held < job->window * c->policy.window_halves;
}

static int64_t group_of(const Chain *c, const Job *job) {
    return (int64_t)job->next_microbatch * max64(1, c->microbatches / c->stages) / c->microbatches;
}

static int64_t due_at(const Chain *c, const Job *job) {
    return job->next_microbatch * c->all_ticks + job->ticks_before * c->policy.stretch * c->stages;
}

static bool goes_before_earlier(const Chain *c, const Job *job, const Job *earlier) {
    if (c->policy.preference == MOST_DUE) return due_at(c, job) <= due_at(c, earlier);
    if (c->policy.preference != IN_GROUPS) return c->policy.preference == LATEST_JOB;
    return job->section == earlier->section && group_of(c, job) < group_of(c, earlier);
}

static bool run_tick(Chain *c, int tick, Job **chosen) {
    bool any = false;
    for (int s = 0; s < c->stages; s++) chosen[s] = NULL;
    FOR_EACH (job, c->jobs)
        if (is_ready(c, job, tick) && (!chosen[job->stage] || goes_before_earlier(c, job, chosen[job->stage])))
            chosen[job->stage] = job;
    /* Every second stage first, or each transfer would wait for its neighbour's, all down the line. */
    for (int first = 0; first < 2; first++)
        FOR_EACH (job, c->jobs) {
            if (job->stage % 2 != first) continue;
            bool is_due = chosen[job->stage] == job && job->next_received == job->next_microbatch;
            if (is_due || (c->policy.most_ticks && job > c->jobs.items && has_run(job - 1, job->next_received, tick)))
                receive(c, job);
        }
    for (int s = 0; s < c->stages; s++) {
        Job *job = chosen[s];
        Clock *clock = &c->clocks[s];
        if (job) {
            clock->compute_ns = max64(clock->compute_ns, job->end_ns[job->next_microbatch]);
            do_work(c, s, &job->work, job->next_microbatch);
            job->end_ns[job->next_microbatch] = clock->compute_ns;
            job->done_at[job->next_microbatch++] = clock->free_tick = tick + job->ticks;
        }
        any |= clock->free_tick >= tick;
    }
    FOR_EACH (job, c->jobs) any |= job->next_microbatch < c->microbatches;
    return any;
}

/* A stage's jobs form one block, which comes once in a period. Each joins the end of it that it can reach sooner. */
static void place_in_period(Chain *c, int64_t longest) {
    Range *blocks = arena_array(c->plan->arena, Range, c->stages);
    int period = 0, tick = 0;
    FOR_EACH (job, c->jobs) period = (int)max64(period, blocks[job->stage].count += job->ticks);
    for (int s = 0; s < c->stages; s++) blocks[s].count = 0;
    FOR_EACH (job, c->jobs) {
        Range *block = &blocks[job->stage];
        int64_t sending_ns = 0;
        FOR_EACH (step, job->receives) sending_ns += (*step)->duration_ns;
        tick += (int)min64(period, ceil_div(sending_ns * c->policy.stretch * c->policy.most_ticks, longest));
        int before = ((block->first - job->ticks - tick) % period + period) % period,
            after = ((block->first + block->count - tick) % period + period) % period;
        if (block->count) tick += (int)min64(before, after);
        if (!block->count || before < after) block->first = tick;
        job->ticks_before = tick, block->count += job->ticks, tick += job->ticks;
    }
    c->all_ticks = period;
}

static void run_jobs(Chain *c) {
    Job **chosen = arena_array(c->plan->arena, Job *, c->stages);
    int64_t longest = 1;
    FOR_EACH (job, c->jobs) longest = max64(longest, job->work.ns);
    c->all_ticks = 0;
    FOR_EACH (job, c->jobs) {
        job->next_microbatch = job->next_received = 0, job->ticks_before = c->all_ticks;
        c->all_ticks += job->ticks = (int)max64(1, (c->policy.most_ticks * job->work.ns + longest / 2) / longest);
    }
    if (c->policy.preference == PERIODIC) place_in_period(c, longest);
    for (int tick = 0; run_tick(c, tick, chosen);) tick++;
}

static int64_t last_end_ns(const Chain *c) {
    int64_t ns = 0;
    for (int s = 0; s < c->stages; s++) ns = max64(ns, c->clocks[s].compute_ns);
    return ns;
}

static int64_t trial_ns(const Chain *c, Policy policy, int microbatches) {
    Chain trial = *c;
    trial.is_trial = true;
    trial.policy = policy;
    trial.microbatches = microbatches;
    trial.clocks = arena_copy(c->plan->arena, c->clocks, sizeof *c->clocks * (size_t)c->stages);
    run_jobs(&trial);
    return last_end_ns(&trial);
}

/* It fills the pipeline more slowly, but then keeps every stage busy, and its listing stays short. */
static Policy periodic_if_as_quick(const Chain *c, Policy best) {
    int tried = (int)min64(c->microbatches, (int64_t)LONG_TRIAL_GROUPS * c->stages);
    int64_t least = trial_ns(c, best, tried);
    least += least / 100;
    for (int stretch = 2; stretch <= 5; stretch += 3) {
        Policy periodic = {PERIODIC, .most_ticks = 16, .stretch = stretch};
        int64_t ns = trial_ns(c, periodic, tried);
        if (ns < least) best = periodic, least = ns;
    }
    return best;
}

/* No one rule suits every shape and count of microbatches, least of all where a stage has several parts of the model.
 * So each is tried on the first microbatches, and one that holds more of them has to be clearly quicker. */
static Policy choose_policy(Chain *c) {
    int64_t least = MAX_COST_NS << 20;
    int sections = c->jobs.count && c->jobs.items[0].section != c->jobs.items[c->jobs.count - 1].section ? 2 : 1;
    bool interleaves = set_windows(c) > sections, is_gpipe = c->plan->graph->pipeline.gpipe;
    Policy usual = {is_gpipe ? EARLIEST_JOB : LATEST_JOB, .window_halves = is_gpipe ? 0 : 2}, best = usual;
    if (!has_spare_buffers(c->plan)) return usual;
    int most_halves = interleaves && !is_gpipe ? MOST_WINDOW_HALVES : usual.window_halves;
    if (c->jobs.count > MOST_JOBS_TRIED) return interleaves ? (Policy){IN_GROUPS, most_halves, .most_ticks = 4} : usual;
    int tried = (int)min64(c->microbatches, TRIAL_GROUPS * c->stages + c->microbatches % c->stages);
    for (int halves = usual.window_halves; halves <= most_halves; halves++)
        for (int i = 0; i < COUNT(policies); i++) {
            Policy policy = policies[i];
            policy.window_halves = halves;
            if ((!interleaves || is_gpipe) && policy.preference != usual.preference) continue;
            int64_t ns = trial_ns(c, policy, tried);
            if (ns >= least - least / 100) continue;
            best = policy;
            least = ns;
        }
    return interleaves && !is_gpipe ? periodic_if_as_quick(c, best) : best;
}

static void run_once(Chain *c, Section section) {
    for (int s = 0; s < c->stages; s++) {
        Work work = work_of(c->plan, s, add_steps(c->plan, s, &c->plan->steps, section));
        do_work(c, s, &work, 0);
    }
}

bool schedule_pipeline(Plan *plan) {
    Chain c = {plan, plan->stage_count, plan->graph->pipeline.microbatches,
               .clocks = arena_array(plan->arena, Clock, plan->stage_count)};
    add_jobs(&c, SECTION_FORWARD);
    add_jobs(&c, SECTION_BACKWARD);
    run_once(&c, SECTION_BEFORE);
    FOR_EACH (job, c.jobs) {
        for (int s = 0; s < c.stages; s++) {
            Party party = {s, add_steps(plan, s, &job->receives, job->section)};
            if (party.transfers.count) vec_push(plan->arena, &job->parties, party);
        }
        job->work = work_of(plan, job->stage, add_steps(plan, job->stage, &job->steps, job->section));
    }
    c.policy = choose_policy(&c);
    run_jobs(&c);
    run_once(&c, SECTION_AFTER);
    plan->pipeline_ns = last_end_ns(&c);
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
        bool travels = node_of(plan, stage->steps.items[first])->op == OP_SEND ||
                       node_of(plan, stage->steps.items[last])->op == OP_SEND;
        int copies = for_one_microbatch ? most_in_flight(stage, first, last) + (travels && has_spare_buffers(plan)) : 1;
        copies = (int)min64(copies, plan->graph->pipeline.microbatches);
        placement->is_kept = true;
        placement->copies = copies > 1 ? copies : 0;
        placement->first_use = (int)min64(first, begin);
        placement->last_use = (int)max64(last, end - 1);
    }
}
