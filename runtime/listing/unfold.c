/* From a generated file's listing to the tables that the rest of the runtime walks. */
#include "runtime/listing/names.h"

#include <tcc_listing.h>

struct tcc_unfolded {
    tcc_program program;
    TCC_LIST(void *) owned;
};

typedef struct {
    const char *name;
    int first_row;
} part;

typedef struct {
    struct tcc_unfolded *result;
    const tcc_listed_stage *listed;
    const tcc_directory *arguments;
    tcc_directory declared, placed, renamed;
    TCC_LIST(tcc_buffer) buffers;
    TCC_LIST(tcc_tenant) tenants; /* by buffer */
    TCC_LIST(int) kept;
    TCC_LIST(tcc_step) rows;
    TCC_LIST(part) parts;
    TCC_LIST(tcc_turn) turns;
    int position;                      /* of the last step */
    int steps_beside;                  /* of that step */
    int first_repeated, last_repeated; /* the positions of the steps that run for each microbatch */
    bool is_repeated;
} unfolding;

/* A name with no braces is the listing's own. */
static tcc_status keep_text(unfolding *u, const char *listed, const char *text, const char **kept) {
    *kept = listed;
    if (!strcmp(listed, text)) return TCC_OK;
    TCC_APPEND(u->result->owned, NULL);
    TRY_HOST_MEMORY(*kept = u->result->owned.items[u->result->owned.count - 1] = strdup(text));
    return TCC_OK;
}

static tcc_status keep_name(unfolding *u, const char *listed, const tcc_name *name, const char **kept) {
    int row = tcc_look_up(&u->renamed, name->plain);
    if (row < 0) return keep_text(u, listed, name->plain, kept);
    *kept = u->listed->rows[row].what;
    return TCC_OK;
}

static tcc_status add_buffer(unfolding *u, const char *text, const tcc_name *name) {
    const tcc_signature *signature = u->result->program.signature;
    int row = tcc_look_up(&u->declared, name->own);
    int argument = tcc_look_up(u->arguments, name->own);
    if (row < 0 && argument < 0) row = tcc_look_up(&u->declared, name->family);
    if (row >= 0 && u->listed->buffers[row].space == TCC_ARGUMENT) {
        tcc_name whole = *name;
        *strrchr(whole.own, '{') = '\0';
        argument = tcc_look_up(u->arguments, whole.own);
    }
    if (row < 0 && argument < 0)
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "the generated file lacks the buffer '%s'", name->own);
    tcc_listed_buffer listed = row >= 0 ? u->listed->buffers[row]
                                        : (tcc_listed_buffer){NULL, TCC_ARGUMENT, signature->tensors[argument].dtype,
                                                              .bytes = signature->tensors[argument].bytes};
    tcc_buffer buffer = {NULL,          listed.space,       listed.offset, listed.bytes, argument,
                         listed.copies, listed.copy_stride, listed.data,   listed.dtype};
    const char *key;
    TRY(keep_text(u, text, name->own, &key));
    TRY(keep_name(u, key, name, &buffer.name));
    TRY(tcc_enter(&u->placed, key, u->buffers.count));
    bool is_housed = listed.space == TCC_WORKSPACE || listed.space == TCC_SYMMETRIC;
    int64_t stride = is_housed ? tcc_round_up(listed.bytes, TCC_ALIGNMENT) : 0;
    if (is_housed) buffer.copy_stride = stride;
    if (listed.is_kept) TCC_APPEND(u->kept, u->buffers.count);
    TCC_APPEND(u->buffers, buffer);
    TCC_APPEND(u->tenants, (tcc_tenant){stride * tcc_max(1, listed.copies), listed.space == TCC_SYMMETRIC,
                                        .first_use = u->position});
    return TCC_OK;
}

static tcc_status add_row(unfolding *u, const tcc_row *row, int index) {
    tcc_step step = {.kind = row->kind, .what = row->what};
    tcc_name name;
    if (!(row->kind & TCC_JOINED)) u->position++, u->steps_beside = row->steps_beside;
    if (u->is_repeated) u->first_repeated = (int)tcc_min(u->first_repeated, u->last_repeated = u->position);
    tcc_read_name(row->name, index, &name);
    TRY(keep_name(u, row->name, &name, &step.name));
    for (int i = 0; i < TCC_MAX_STEP_BUFFERS; i++) {
        if (!row->buffers[i]) continue;
        tcc_read_name(row->buffers[i], index, &name);
        if (tcc_look_up(&u->placed, name.own) < 0) TRY(add_buffer(u, row->buffers[i], &name));
        tcc_tenant *tenant = &u->tenants.items[step.buffers[i] = tcc_look_up(&u->placed, name.own)];
        tenant->last_use = (int)tcc_max(tenant->last_use, u->position + u->steps_beside);
    }
    TCC_APPEND(u->rows, step);
    return TCC_OK;
}

static tcc_status add_round(unfolding *u, const tcc_row *row, int index) {
    for (bool runs = true, is_guarded = false; row->kind != TCC_ROW_END; row++) {
        if (row->kind == TCC_ROW_ONLY || row->kind == TCC_ROW_EXCEPT) {
            runs = tcc_has_index(row->name, index) == (row->kind == TCC_ROW_ONLY), is_guarded = true;
            continue;
        }
        if (!(row->kind & TCC_JOINED)) runs |= !is_guarded, is_guarded = false;
        if (runs) TRY(add_row(u, row, index));
    }
    return TCC_OK;
}

static tcc_status add_rows(unfolding *u) {
    for (const tcc_row *row = u->listed->rows; row->kind; row++) {
        if (row->kind == TCC_ROW_ONCE || row->kind == TCC_ROW_PART) {
            TCC_APPEND(u->parts, (part){row->name, u->rows.count});
            u->is_repeated = row->kind == TCC_ROW_PART;
        } else if (row->kind == TCC_ROW_RENAME) {
            TRY(tcc_enter(&u->renamed, row->name, (int)(row - u->listed->rows)));
        } else if (row->kind == TCC_ROW_FOR) {
            tcc_run_of_indices run;
            for (const char *indices = row->name; *indices;) {
                indices = tcc_read_indices(indices, &run);
                for (int i = 0; i < run.count; i++) TRY(add_round(u, row + 1, run.first + i * run.step));
            }
            while (row->kind != TCC_ROW_END) row++;
        } else {
            TRY(add_row(u, row, 0));
        }
    }
    TCC_APPEND(u->parts, (part){"", u->rows.count});
    return TCC_OK;
}

static tcc_status add_turns(unfolding *u) {
    int times = 1, first = 0;
    for (char *at = (char *)u->listed->turns; at && *(at += strspn(at, " "));) {
        if (*at == ']') {
            int later = (int)strtol(at + 1, &at, 10), count = u->turns.count - first;
            for (int i = 0; i < count * (times - 1); i++) {
                tcc_turn turn = u->turns.items[first + i];
                turn.microbatch += later;
                TCC_APPEND(u->turns, turn);
            }
        } else if (*at <= '9') {
            times = (int)strtol(at, &at, 10), first = u->turns.count, at += strlen("*[");
        } else {
            const part *found = u->parts.items;
            size_t length = strcspn(at, ":");
            while (*found->name && (strncmp(found->name, at, length) != 0 || found->name[length])) found++;
            if (!*found->name) return tcc_fail(TCC_ERROR_UNSUPPORTED, "the generated file lacks a part that it runs");
            int microbatch = (int)strtol(at + length + 1, &at, 10);
            TCC_APPEND(u->turns, (tcc_turn){found->first_row, found[1].first_row - found->first_row, microbatch});
        }
    }
    return TCC_OK;
}

static tcc_status place_buffers(unfolding *u) {
    for (int i = 0; i < u->kept.count; i++) {
        tcc_tenant *tenant = &u->tenants.items[u->kept.items[i]];
        tenant->first_use = (int)tcc_min(tenant->first_use, u->first_repeated);
        tenant->last_use = (int)tcc_max(tenant->last_use, u->last_repeated);
    }
    tcc_room room;
    TRY_HOST_MEMORY(tcc_house(u->tenants.items, u->tenants.count, &room));
    if (room.bytes[0] != u->listed->workspace_bytes || room.bytes[1] != u->listed->symmetric_bytes)
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "the generated file's buffers do not fill its workspace: run tcc again");
    for (int i = 0; i < u->buffers.count; i++) u->buffers.items[i].offset += u->tenants.items[i].offset;
    return TCC_OK;
}

static tcc_status fill(unfolding *u) {
    for (int i = 0; u->listed->buffers[i].name; i++) TRY(tcc_enter(&u->declared, u->listed->buffers[i].name, i));
    TCC_APPEND(u->buffers, (tcc_buffer){0});
    TCC_APPEND(u->tenants, (tcc_tenant){0});
    TRY(add_rows(u));
    TRY(add_turns(u));
    return place_buffers(u);
}

static tcc_status unfold_stage(struct tcc_unfolded *result, const tcc_directory *arguments,
                               const tcc_listed_stage *listed, tcc_stage *stage) {
    unfolding u = {result, listed, arguments, .position = -1, .first_repeated = INT32_MAX};
    tcc_status status = fill(&u);
    *stage = (tcc_stage){u.buffers.count,       u.buffers.items,         u.rows.count,
                         u.rows.items,          listed->workspace_bytes, listed->symmetric_bytes,
                         listed->counter_bytes, u.turns.count,           u.turns.items};
    void *const scratch[] = {u.declared.entries, u.placed.entries, u.renamed.entries,
                             u.tenants.items,    u.kept.items,     u.parts.items};
    for (size_t i = 0; i < sizeof scratch / sizeof *scratch; i++) free(scratch[i]);
    return status;
}

/* An output that has an input's name is NAME{#0}. */
static tcc_status list_arguments(struct tcc_unfolded *result, tcc_directory *arguments) {
    const tcc_signature *signature = result->program.signature;
    for (int i = 0; i < signature->input_count + signature->output_count; i++) {
        const char *name = signature->tensors[i].name;
        TCC_APPEND(result->owned, NULL);
        char *key = result->owned.items[result->owned.count - 1] = calloc(2 * strlen(name) + sizeof "{#0}", 1),
             *end = key;
        TRY_HOST_MEMORY(key);
        for (; *name; *end++ = *name++)
            if (*name == '{') *end++ = '{';
        if (tcc_look_up(arguments, key) >= 0) memcpy(end, "{#0}", sizeof "{#0}");
        TRY(tcc_enter(arguments, key, i));
    }
    return TCC_OK;
}

tcc_status tcc_unfold(tcc_plan *plan) {
    const tcc_program *listed = plan->program;
    if (!listed->listing) return TCC_OK;
    struct tcc_unfolded *result = plan->unfolded = calloc(1, sizeof *result);
    TRY_HOST_MEMORY(result);
    tcc_stage *stages = calloc((size_t)listed->stage_count, sizeof *stages);
    TRY_HOST_MEMORY(stages);
    result->program = *listed, result->program.stages = stages;
    tcc_directory arguments = {0};
    tcc_status status = list_arguments(result, &arguments);
    for (int s = 0; s < listed->stage_count && !status; s++)
        status = unfold_stage(result, &arguments, &listed->listing[s], &stages[s]);
    free(arguments.entries);
    plan->program = &result->program;
    return status;
}

void tcc_free_unfolded(struct tcc_unfolded *unfolded) {
    if (!unfolded) return;
    for (int s = 0; s < unfolded->program.stage_count; s++) {
        const tcc_stage *stage = &unfolded->program.stages[s];
        free((void *)stage->buffers), free((void *)stage->steps), free((void *)stage->turns);
    }
    for (int i = 0; i < unfolded->owned.count; i++) free(unfolded->owned.items[i]);
    free((void *)unfolded->owned.items), free((void *)unfolded->program.stages), free(unfolded);
}
