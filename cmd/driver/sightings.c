/* tcc run --find-nan. */
#include "cmd/driver/rank.h"
#include "lib/escape.h"

#include <stdio.h>
#include <stdlib.h>

bool search_rank(Rank *self) {
    tcc_special found[2];
    if (!tcc_ok(self,
                tcc_plan_find_specials(self->plan, (const void *const *)self->buffers, self->stream, found, found + 1)))
        return false;
    for (int i = 0; i < 2; i++) {
        Sighting *sighting = &self->job->sightings[self->rank][i];
        sighting->step = found[i].step;
        if (!found[i].value) continue;
        int length = found[i].step < 0 ? asprintf(&sighting->place, "the input '%s'", found[i].value)
                                       : asprintf(&sighting->place, "'%s', which the step for '%s' stores",
                                                  found[i].value, tcc_plan_step(self->plan, found[i].step).name);
        if (length < 0) return fail(self->job, "out of memory");
    }
    return true;
}

/* A pipeline's stages each count their own steps, so each has its line. */
void print_sightings(Job *job) {
    static const char *const kinds[] = {"NaN", "infinity"};
    const tcc_signature *signature = job->signature;
    tcc_axes pipeline = {signature->pipeline_axis >= 0, {signature->pipeline_axis}};
    int stages = tcc_axes_position(signature, &pipeline, signature->ranks - 1) + 1;
    for (int kind = 0; kind < 2; kind++) {
        bool any = false;
        for (int stage = 0; stage < stages; stage++) {
            int first = -1;
            for (int rank = 0; rank < signature->ranks; rank++)
                if (tcc_axes_position(signature, &pipeline, rank) == stage && job->sightings[rank][kind].place &&
                    (first < 0 || job->sightings[rank][kind].step < job->sightings[first][kind].step))
                    first = rank;
            if (first < 0) continue;
            any = true;
            fprintf(stderr, "tcc: the first %s%s is on rank %d, in %s\n", kinds[kind],
                    stages > 1 ? arena_printf(&job->arena, " of stage %d", stage) : "", first,
                    escape_terminal(&job->arena, job->sightings[first][kind].place));
        }
        if (!any && job->process_rank < 0) fprintf(stderr, "tcc: no %s is stored\n", kinds[kind]);
        for (int rank = 0; rank < signature->ranks; rank++) free(job->sightings[rank][kind].place);
    }
}
