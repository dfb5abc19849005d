/* The groups that a program names, and this rank's place in each. Every rank lists the same ones in the same order,
 * whatever its stage, since opening one is collective over all. */
#include "runtime/plan.h"

/* The last axis varies fastest. */
static int axis_stride(const tcc_signature *signature, int axis) {
    int stride = 1;
    for (int later = axis + 1; later < signature->axis_count; later++) stride *= signature->axes[later].size;
    return stride;
}

int tcc_position_along(const tcc_signature *signature, int rank, tcc_axes axes) {
    int position = 0;
    for (int i = 0; i < axes.count; i++) {
        int size = signature->axes[axes.axes[i]].size;
        position = position * size + rank / axis_stride(signature, axes.axes[i]) % size;
    }
    return position;
}

int64_t tcc_true_extent(const tcc_plan *plan, const tcc_extent *extent) {
    int64_t before = tcc_position_along(plan->program->signature, plan->rank, extent->axes) * extent->block;
    return tcc_max(0, tcc_min(extent->block, extent->total - before));
}

static int rank_at(const tcc_signature *signature, int rank, tcc_axes axes, int position) {
    for (int i = axes.count - 1; i >= 0; i--) {
        int size = signature->axes[axes.axes[i]].size, stride = axis_stride(signature, axes.axes[i]);
        rank += (position % size - rank / stride % size) * stride;
        position /= size;
    }
    return rank;
}

static int group_size(const tcc_plan *plan, const tcc_group *group) {
    if (!group || group->ranks) return group ? group->size : plan->ranks;
    int size = 1;
    for (int i = 0; i < group->axes.count; i++) size *= plan->program->signature->axes[group->axes.axes[i]].size;
    return size;
}

static int member(const tcc_plan *plan, const tcc_group *group, int position) {
    if (!group) return position;
    if (!group->ranks) return rank_at(plan->program->signature, plan->rank, group->axes, position);
    int at = 0;
    while (at < plan->ranks - 1 && group->ranks[at] != plan->rank) at++;
    return group->ranks[at - at % group->size + position];
}

static bool is_everyone(const tcc_plan *plan, const tcc_group *group) {
    if (group_size(plan, group) != plan->ranks) return false;
    for (int position = 0; position < plan->ranks; position++)
        if (member(plan, group, position) != position) return false;
    return true;
}

static bool same_group(const tcc_plan *plan, const tcc_group *a, const tcc_group *b) {
    if (a == b) return true;
    if (!a->ranks != !b->ranks) return false;
    if (a->ranks) return a->size == b->size && !memcmp(a->ranks, b->ranks, sizeof(int) * (size_t)plan->ranks);
    return a->axes.count == b->axes.count && !memcmp(a->axes.axes, b->axes.axes, (size_t)a->axes.count);
}

int tcc_team_of(const tcc_plan *plan, const tcc_group *group) {
    for (int i = 1; i < plan->teams.count; i++)
        if (same_group(plan, plan->teams.items[i].group, group)) return i;
    return is_everyone(plan, group) ? 0 : -1;
}

tcc_status tcc_add_team(tcc_plan *plan, const tcc_group *group) {
    TCC_APPEND(plan->teams, (tcc_team){.group = group, .size = group_size(plan, group)});
    tcc_team *team = &plan->teams.items[plan->teams.count - 1];
    TRY_HOST_MEMORY(team->ranks = calloc((size_t)team->size, sizeof(int)));
    for (int position = 0; position < team->size; position++)
        if ((team->ranks[position] = member(plan, group, position)) == plan->rank) team->position = position;
    return TCC_OK;
}

static tcc_status note_group(tcc_plan *plan, const tcc_group *group, bool wants_peers) {
    if (!group) return TCC_OK;
    if (tcc_team_of(plan, group) < 0) TRY(tcc_add_team(plan, group));
    tcc_team *team = &plan->teams.items[tcc_team_of(plan, group)];
    team->wants_peers |= wants_peers && team->size <= TCC_MAX_PEERS;
    return TCC_OK;
}

tcc_status tcc_add_program_teams(tcc_plan *plan) {
    TCC_FOR_EACH (stage, plan->program->stages, plan->program->stage_count)
        for (int i = 0; i < stage->step_count; i++) {
            const tcc_kernel *kernel = stage->steps[i].what;
            const tcc_collective *collective = stage->steps[i].what;
            int kind = stage->steps[i].kind & ~TCC_JOINED;
            if (kind == TCC_STEP_KERNEL) TRY(note_group(plan, kernel->group, true));
            if (kind == TCC_STEP_COLLECTIVE)
                TRY(note_group(plan, collective->group, collective->strategy >= TCC_STRATEGY_PEER));
        }
    return TCC_OK;
}

/* What a borrower has to open goes to the lender, for the next one. */
tcc_status tcc_open_team(tcc_plan *plan, tcc_team *team) {
    tcc_plan *lender = plan->lender;
    if (!lender) return plan->transport->open(plan, team);
    /* All ranks split together, so they must find the same: the group counts, and not this rank's members. */
    int found = team->group ? tcc_team_of(lender, team->group) : 0;
    if (found < 0) {
        TRY(tcc_add_team(lender, team->group));
        found = lender->teams.count - 1;
        TRY(lender->transport->open(lender, &lender->teams.items[found]));
    }
    team->comm = lender->teams.items[found].comm;
    return TCC_OK;
}
