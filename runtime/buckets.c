/* A graph with sizes at run time is a plan for each bucket. They share the first one's communicators and symmetric
 * memory, and one workspace. After that lie padded copies of the arguments whose shapes vary. */
#include "runtime/kernels.h"
#include "runtime/lengths.h"
#include "runtime/plan.h"

#include <tcc_listing.h>

/* Its plan owns it, since one that has borrowers outlives the others. */
typedef struct {
    tcc_program program;
    tcc_signature signature;
    tcc_tensor tensors[];
} padded_program;

typedef struct {
    const tcc_tensor *tensors;
    tcc_plan *plan;
    bool has_run; /* since the last wait */
} bucket;

struct tcc_buckets {
    char *allocation, *copies;
    const void **padded; /* the last run's arguments, as its bucket takes them */
    bucket *current;
    int order[64], order_count; /* in which they first ran since the last wait */
    bucket all[];
};

/* A bucket's own tensors have the sizes' input after the others. */
static int place_in_bucket(const tcc_signature *signature, int tensor) {
    return tensor + (tensor >= signature->input_count);
}

static padded_program *describe_bucket(const tcc_program *whole, const tcc_bucket *row) {
    const tcc_signature *signature = whole->signature;
    int count = signature->input_count + signature->output_count;
    padded_program *own = calloc(1, sizeof *own + sizeof(tcc_tensor) * ((size_t)count + 1));
    if (!own) return NULL;
    for (int i = 0; i < count; i++) {
        own->tensors[place_in_bucket(signature, i)] = signature->tensors[i];
        tcc_resize_tensor(signature, &own->tensors[place_in_bucket(signature, i)], NULL, row->padded);
    }
    own->tensors[signature->input_count] =
        (tcc_tensor){TCC_SIZES_INPUT, TCC_I32, .bytes = 4 * (int64_t)signature->size_count, .alias = -1};
    own->signature = *signature, own->signature.tensors = own->tensors, own->signature.input_count++;
    own->signature.workspace_bytes = row->workspace_bytes, own->signature.state_bytes = row->state_bytes;
    own->program = *whole, own->program.signature = &own->signature, own->program.listing = row->listing;
    own->program.bucket_count = 0, own->program.buckets = NULL;
    return own;
}

static tcc_status provide_workspace(tcc_plan *plan, tcc_options *options) {
    const tcc_signature *signature = plan->program->signature;
    struct tcc_buckets *buckets = plan->buckets;
    int64_t largest = 0;
    for (int i = 0; i < plan->program->bucket_count; i++)
        largest = tcc_max(largest, plan->program->buckets[i].workspace_bytes);
    TRY(tcc_check_memory("workspace", options->workspace, options->workspace_bytes, signature->workspace_bytes));
    TRY(tcc_check_memory("state", options->state, options->state_bytes, signature->state_bytes));
    if (!options->workspace) TRY_CUDA(cudaMalloc((void **)&buckets->allocation, (size_t)signature->workspace_bytes));
    if (!options->workspace) options->workspace = buckets->allocation;
    options->workspace_bytes = (size_t)tcc_round_up(largest, TCC_ALIGNMENT);
    buckets->copies = (char *)options->workspace + options->workspace_bytes;
    struct cudaFuncAttributes loaded;
    TRY_CUDA(cudaFuncGetAttributes(&loaded, tcc_staging_kernel));
    return TCC_OK;
}

static tcc_beginning room_for_all(const tcc_program *program) {
    tcc_beginning room = {0};
    TCC_FOR_EACH (row, program->buckets, program->bucket_count)
        for (int s = 0; s < program->stage_count; s++)
            room.symmetric_bytes = tcc_max(room.symmetric_bytes, row->listing[s].symmetric_bytes);
    room.flag_bytes = (program->signature->mapped_bytes - room.symmetric_bytes) / TCC_ALIGNMENT * TCC_ALIGNMENT;
    return room;
}

tcc_status tcc_create_buckets(tcc_plan *plan, const tcc_options *given) {
    const tcc_program *program = plan->program;
    TRY(tcc_check_options(given));
    tcc_options options = given ? *given : (tcc_options){.size = sizeof options};
    struct tcc_buckets *buckets = plan->buckets =
        calloc(1, sizeof *buckets + sizeof(bucket) * (size_t)program->bucket_count);
    TRY_HOST_MEMORY(buckets);
    TRY_HOST_MEMORY(buckets->padded = (const void **)calloc((size_t)plan->tensor_count + 1, sizeof(void *)));
    buckets->current = &buckets->all[program->bucket_count - 1];
    tcc_beginning beginning = room_for_all(program);
    beginning.status = provide_workspace(plan, &options);
    if (!beginning.status && options.matmul_algorithm_count)
        beginning.status =
            tcc_fail(TCC_ERROR_ARGUMENT, "each bucket has its own steps, so use a tuning file for matmul_algorithms");
    if (beginning.status) options.workspace = options.state = NULL;
    for (int i = program->bucket_count - 1; i >= 0; i--, beginning = (tcc_beginning){0}) {
        bucket *own = &buckets->all[i];
        padded_program *padded = describe_bucket(program, &program->buckets[i]);
        TRY_HOST_MEMORY(padded);
        options.state_bytes = (size_t)tcc_round_up(padded->signature.state_bytes, TCC_ALIGNMENT);
        tcc_status status = tcc_create_plan(&own->plan, &padded->program, plan->world, &options, beginning);
        if (status) return free(padded), status;
        own->tensors = padded->tensors, own->plan->own_program = padded;
        if (options.state) options.state = (char *)options.state + options.state_bytes;
        options.share_with = own->plan;
    }
    return TCC_OK;
}

tcc_plan *tcc_current_bucket(const tcc_plan *plan) {
    return plan->buckets ? plan->buckets->current->plan : (tcc_plan *)plan;
}

static const int64_t *sizes_among(const tcc_plan *plan, const void *const *args, int64_t *sizes) {
    return memcpy(sizes, (const void *)(args + plan->tensor_count),
                  sizeof *sizes * (size_t)plan->program->signature->size_count);
}

/* The dims inside the last that varies are one run of bytes. */
static tcc_staged_tensor describe_copy(const tcc_plan *plan, int tensor, const tcc_tensor *dense,
                                       const void *const *args) {
    const tcc_signature *signature = plan->program->signature;
    const bucket *current = plan->buckets->current;
    const tcc_tensor *padded = &current->tensors[place_in_bucket(signature, tensor)];
    int last = dense->dims - 1, bytes = tcc_element_bytes(dense->dtype);
    while (!dense->lengths[last]) last--;
    int64_t run = dense->strides[last] * bytes, unit = run % 16 == 0 ? 16 : run % 4 == 0 ? 4 : 1;
    tcc_staged_tensor copy = {(char *)args[tensor],
                              (char *)plan->buckets->padded[place_in_bucket(signature, tensor)],
                              run / unit,
                              (int)unit,
                              1,
                              {{(uint32_t)(run / unit), UINT32_MAX, 0, unit, unit}}};
    for (int d = last; d >= 0; d--) {
        int64_t count = dense->local_shape[d], parts = 1;
        if (dense->lengths[d]) {
            int64_t before = count * tcc_position_along(signature, current->plan->rank, dense->sharding[d]);
            count = tcc_max(0, tcc_min(count, dense->shape[d] - before));
            if (padded->local_shape[d] == padded->shape[d]) parts = signature->lengths[dense->lengths[d]].parts;
        }
        copy.dims[copy.dim_count++] = (tcc_staged_dim){
            (uint32_t)count, (uint32_t)((dense->local_shape[d] + parts - 1) / parts),
            (uint32_t)(padded->local_shape[d] / parts), dense->strides[d] * bytes, padded->strides[d] * bytes};
        copy.units *= count;
    }
    return copy;
}

static tcc_status launch_copies(tcc_plan *bucket_plan, tcc_staging_work *work, cudaStream_t stream) {
    int64_t units = 1;
    for (int i = 0; i < work->count; i++) units = tcc_max(units, work->tensors[i].units);
    int64_t blocks = tcc_min((units + TCC_STAGING_THREADS - 1) / TCC_STAGING_THREADS, 32 * (int64_t)bucket_plan->sms);
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)blocks, 1, 1}, .blockDim = {TCC_STAGING_THREADS, 1, 1}, .stream = stream};
    tcc_status status =
        tcc_check_cuda(cudaLaunchKernelExC(&config, tcc_staging_kernel, (void *[]){work}), "cudaLaunchKernelExC");
    if (status) tcc_break_plan(bucket_plan);
    work->count = 0, work->sizes_at = NULL;
    return status;
}

static tcc_status copy_arguments(const tcc_plan *plan, const void *const *args, bool outwards, cudaStream_t stream) {
    const tcc_signature *signature = plan->program->signature;
    const struct tcc_buckets *buckets = plan->buckets;
    int64_t sizes[TCC_MAX_SIZES] = {0};
    tcc_staging_work work = {.outwards = outwards, .sizes_at = outwards ? NULL : (void *)buckets->copies};
    sizes_among(plan, args, sizes);
    for (int s = 0; s < TCC_MAX_SIZES; s++) work.sizes[s] = (int32_t)sizes[s];
    for (int i = outwards ? signature->input_count : 0; i < (outwards ? plan->tensor_count : signature->input_count);
         i++) {
        if (buckets->padded[place_in_bucket(signature, i)] == args[i]) continue;
        tcc_tensor dense = signature->tensors[i];
        tcc_resize_tensor(signature, &dense, sizes, NULL);
        work.tensors[work.count++] = describe_copy(plan, i, &dense, args);
        if (work.count == TCC_STAGED_TENSORS) TRY(launch_copies(buckets->current->plan, &work, stream));
    }
    return work.count || work.sizes_at ? launch_copies(buckets->current->plan, &work, stream) : TCC_OK;
}

/* A graph that is replayed freezes its pointers, so there even a full block goes by way of its copy. */
static bool needs_copy(const tcc_plan *plan, const bucket *own, int tensor, const int64_t *sizes) {
    const tcc_signature *signature = plan->program->signature;
    const tcc_tensor *padded = &own->tensors[place_in_bucket(signature, tensor)];
    bool is_full = !own->plan->options.replay_graph;
    for (int d = 0; d < padded->dims; d++)
        is_full &= !padded->lengths[d] || tcc_length_at(signature, padded->lengths[d], sizes) == padded->shape[d];
    return tcc_varies(padded) && !is_full &&
           (!padded->stages || padded->stages[own->plan->stage - own->plan->program->stages] == '1');
}

static bucket *choose_bucket(const tcc_plan *plan, const int64_t *sizes) {
    for (int i = 0;; i++) {
        bool fits = true;
        for (int s = 0; s < plan->program->signature->size_count; s++)
            fits &= sizes[s] <= plan->program->buckets[i].sizes[s];
        if (fits) return &plan->buckets->all[i];
    }
}

tcc_status tcc_enter_bucket(tcc_plan **plan, const void *const **args, cudaStream_t stream) {
    const tcc_plan *whole = *plan;
    if (!whole || !whole->buckets) return TCC_OK;
    const tcc_signature *signature = whole->program->signature;
    struct tcc_buckets *buckets = whole->buckets;
    int64_t sizes[TCC_MAX_SIZES], used = TCC_ALIGNMENT;
    TRY(tcc_check_health(buckets->current->plan));
    if (!*args) return tcc_fail(TCC_ERROR_ARGUMENT, "the arguments are null");
    char message[512];
    if (!tcc_sizes_fit(signature, sizes_among(whole, *args, sizes), message, sizeof message))
        return tcc_fail(TCC_ERROR_ARGUMENT, "%s", message);
    bucket *own = choose_bucket(whole, sizes);
    for (int i = 0; i < whole->tensor_count; i++) buckets->padded[place_in_bucket(signature, i)] = (*args)[i];
    buckets->padded[signature->input_count] = buckets->copies;
    TRY(tcc_bind_arguments(own->plan, buckets->padded)); /* which checks the caller's own */
    for (int i = 0; i < whole->tensor_count; i++) {
        int place = place_in_bucket(signature, i), alias = signature->tensors[i].alias;
        if (!needs_copy(whole, own, i, sizes)) continue;
        buckets->padded[place] = alias >= 0 ? buckets->padded[alias] : buckets->copies + used;
        if (alias < 0) used += tcc_round_up(own->tensors[place].bytes, TCC_ALIGNMENT);
    }
    if (!own->has_run) buckets->order[buckets->order_count++] = (int)(own - buckets->all);
    buckets->current = own, own->has_run = true;
    TRY(copy_arguments(whole, *args, false, stream));
    *plan = own->plan, *args = buckets->padded;
    return TCC_OK;
}

tcc_status tcc_leave_bucket(tcc_plan *plan, const void *const *args, cudaStream_t stream) {
    return plan->buckets ? copy_arguments(plan, args, true, stream) : TCC_OK;
}

/* The caller may have captured a run, and replay it, so every bucket is asked. The first to have run speaks last. */
tcc_status tcc_wait_for_buckets(tcc_plan *plan, cudaStream_t stream, int timeout_ms) {
    struct tcc_buckets *buckets = plan->buckets;
    tcc_status verdict = TCC_OK;
    TRY(tcc_finish_runs(buckets->current->plan, stream, timeout_ms));
    for (int i = 0; i < plan->program->bucket_count; i++)
        if (!buckets->all[i].has_run && buckets->all[i].plan->in_callers_graph)
            buckets->order[buckets->order_count++] = i;
    while (buckets->order_count) {
        bucket *own = &buckets->all[buckets->order[--buckets->order_count]];
        tcc_status status = tcc_plan_wait(own->plan, stream, timeout_ms);
        own->has_run = false;
        if (status && status != TCC_ERROR_CHECK) return status;
        if (status) verdict = status;
    }
    return verdict;
}

void tcc_destroy_buckets(tcc_plan *plan) {
    struct tcc_buckets *buckets = plan->buckets;
    for (int i = 0; buckets && i < plan->program->bucket_count; i++) tcc_plan_destroy(buckets->all[i].plan);
    if (buckets && buckets->allocation) cudaFree(buckets->allocation);
    if (buckets) free((void *)buckets->padded);
    free(buckets), free(plan);
}
