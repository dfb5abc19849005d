/* One rank's life. Each run has buffers of its own, so that runs follow each other with no wait on the host. */
#include "cmd/driver/rank.h"
#include "lib/clock.h"
#include "runtime/platform.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool cuda_ok(const Rank *self, cudaError_t error, const char *call) {
    return error == cudaSuccess ||
           fail(self->job, "rank %d: %.*s: %s", self->rank, (int)strcspn(call, "("), call, cudaGetErrorString(error));
}

bool tcc_ok(const Rank *self, tcc_status status) {
    return status == TCC_OK || fail(self->job, "rank %d: %s", self->rank, tcc_last_error());
}

/* The world is nonblocking, so that a rank that never arrives is an error and not a hang. */
static bool nccl_ok(const Rank *self, ncclResult_t state, const char *call) {
    for (int64_t deadline = milliseconds() + self->timeout_ms; state == ncclInProgress && milliseconds() < deadline;)
        if (ncclCommGetAsyncError(self->world, &state) != ncclSuccess) state = ncclInternalError;
    if (state == ncclInProgress)
        return fail(self->job, "rank %d: the other ranks did not arrive within %d ms", self->rank, self->timeout_ms);
    return state == ncclSuccess ||
           fail(self->job, "rank %d: %.*s: %s", self->rank, (int)strcspn(call, "("), call, ncclGetErrorString(state));
}
#define NCCL(call) nccl_ok(self, call, #call)

static bool all_arrived(void *context) {
    const Rank *self = context;
    return self->job->arrivals >= self->meetings * self->job->signature->ranks;
}

bool meet_ranks(Rank *self) {
    if (self->job->process_rank >= 0) return true;
    self->meetings++, self->job->arrivals++;
    /* A rank that fails ends the process, so this needs no timeout. */
    return tcc_platform_await(all_arrived, self, 0) ||
           fail(self->job, "rank %d: the others did not arrive", self->rank);
}

static bool join_world(Rank *self) {
    const Job *job = self->job;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = job->timed_runs > 0; /* a nonblocking one starts a thread for each group, which would be timed */
    return job->signature->ranks == 1 || job->local_world ||
           NCCL(ncclCommInitRankConfig(&self->world, job->signature->ranks, job->id, self->rank, &config));
}

static bool cut_input(const Rank *self, const Run *run, int input, void *block) {
    const tcc_signature *signature = self->job->signature;
    const tcc_tensor *tensor = &signature->tensors[input];
    char name[300];
    snprintf(name, sizeof name, ADDEND_NAME, tensor->name, tcc_axes_position(signature, &tensor->partial, self->rank));
    const tcc_stored *addend = tcc_checkpoint_find(run->inputs, name);
    memset(block, self->job->sightings ? 0 : 0xff, (size_t)tensor->bytes); /* padding is NaN in every float dtype */
    return (addend ? tcc_cut_block(addend, signature, input, self->rank, (const int32_t *const *)run->orders, block)
                   : tcc_checkpoint_read(run->inputs, signature, input, self->rank, block)) ||
           fail(self->job, "%s", tcc_checkpoint_error());
}

static bool upload(const Rank *self, const Run *run, int input, void *buffer) {
    size_t bytes = (size_t)self->job->signature->tensors[input].bytes;
    void *block = malloc(bytes);
    bool done =
        block ? cut_input(self, run, input, block) && CUDA(cudaMemcpy(buffer, block, bytes, cudaMemcpyHostToDevice))
              : fail(self->job, "out of memory");
    free(block);
    return done;
}

static bool make_buffers(Rank *self) {
    const Job *job = self->job;
    const tcc_signature *signature = job->signature;
    for (int i = 0; i < self->runs * self->tensors; i++) {
        int run = i / self->tensors, t = i % self->tensors;
        if (t >= signature->input_count + signature->output_count) continue;
        const tcc_tensor *tensor = &signature->tensors[t];
        bool is_input = t < signature->input_count;
        if (!is_input && tensor->alias >= 0)
            self->buffers[i] = self->buffers[i - t + tensor->alias];
        else if (!tcc_rank_uses(signature, t, self->rank))
            continue;
        else if (!CUDA(cudaMalloc(&self->buffers[i], (size_t)tensor->bytes)))
            return false;
        if (is_input && job->runs.count && !upload(self, &job->runs.items[run], t, self->buffers[i])) return false;
    }
    return CUDA(cudaDeviceSynchronize());
}

static bool copy_out(const Rank *self, const void *buffer, size_t bytes, void **block) {
    if (!(*block = malloc(bytes))) return fail(self->job, "out of memory");
    return CUDA(cudaMemcpy(*block, buffer, bytes, cudaMemcpyDeviceToHost));
}

bool finish_stream(const Rank *self) {
    tcc_status status = tcc_plan_wait(self->plan, self->stream, self->timeout_ms);
    if (status != TCC_ERROR_CHECK) return tcc_ok(self, status);
    return setting(self->job, "random_inputs", 0) || fail(self->job, "a check failed: %s", tcc_last_error());
}

static bool receive(const Rank *self, int from, size_t bytes, void **block) {
    void *staging = NULL;
    return CUDA(cudaMalloc(&staging, bytes)) &&
           NCCL(ncclRecv(staging, bytes, ncclUint8, from, self->world, self->stream)) && finish_stream(self) &&
           copy_out(self, staging, bytes, block) && CUDA(cudaFree(staging));
}

/* Under a launcher the blocks go to rank 0, which writes the file. */
static bool download(const Rank *self, const Run *run, int output, const void *buffer) {
    const tcc_signature *signature = self->job->signature;
    int tensor = signature->input_count + output, process_rank = self->job->process_rank;
    size_t bytes = (size_t)signature->tensors[tensor].bytes;
    for (int rank = self->rank; rank < (process_rank ? self->rank + 1 : signature->ranks); rank++) {
        void **block = &run->blocks[rank * signature->output_count + output];
        if (!tcc_rank_uses(signature, tensor, rank)) continue;
        if (!(process_rank > 0
                  ? NCCL(ncclSend(buffer, bytes, ncclUint8, 0, self->world, self->stream)) && finish_stream(self)
              : rank == self->rank ? copy_out(self, buffer, bytes, block)
                                   : receive(self, rank, bytes, block)))
            return false;
    }
    return true;
}

static bool live(Rank *self) {
    Job *job = self->job;
    tcc_options options = {.size = sizeof options,
                           .timeout_ms = self->timeout_ms,
                           .local_rank = self->rank,
                           .local_world = job->local_world,
                           .replay_graph = setting(job, "replay", 0) ? TCC_REPLAY_TOGETHER : 0};
    if (!CUDA(cudaSetDevice(job->local_world ? 0 : (int)setting(job, "local_rank", self->rank) % job->devices)) ||
        !join_world(self) || !CUDA(cudaStreamCreateWithFlags(&self->stream, cudaStreamNonBlocking)) ||
        !meet_ranks(self) || !tcc_ok(self, tcc_plan_create(&self->plan, job->program, self->world, &options)) ||
        !meet_ranks(self) || !make_buffers(self))
        return false;
    device_start_counting(job, self->rank);
    if (!meet_ranks(self)) return false;
    if (job->sightings && !search_rank(self)) return false;
    for (int run = 0; run < self->runs && !job->sightings; run++)
        if (!tcc_ok(self,
                    tcc_plan_run(self->plan, (const void *const *)&self->buffers[run * self->tensors], self->stream)))
            return false;
    if (!finish_stream(self) || !meet_ranks(self)) return false;
    for (int run = 0; run < job->runs.count; run++)
        for (int output = 0; output < job->signature->output_count; output++)
            if (!download(self, &job->runs.items[run], output,
                          self->buffers[run * self->tensors + job->signature->input_count + output]))
                return false;
    return true;
}

void run_rank(int rank, void *context) {
    Job *job = context;
    const tcc_signature *signature = job->signature;
    Arena arena = {0};
    Rank self = {.job = job,
                 .rank = rank,
                 .runs = (int)max64(job->runs.count, 1),
                 .timeout_ms = (int)setting(job, "timeout", 600000)};
    int count = signature->input_count + signature->output_count;
    self.tensors = count + signature->size_count;
    self.buffers = arena_array(&arena, void *, self.runs *self.tensors);
    for (int run = 0; run < self.runs; run++)
        memcpy((void *)&self.buffers[run * self.tensors + count], job->sizes,
               sizeof(int64_t) * (size_t)signature->size_count);
    if (!live(&self) || (job->timed_runs && !time_rank(&self)))
        _Exit(1); /* the other ranks may be waiting for this one */
    tcc_plan_destroy(self.plan);
    for (int i = 0; i < self.runs * self.tensors; i++)
        if (i % self.tensors < count && signature->tensors[i % self.tensors].alias < 0) cudaFree(self.buffers[i]);
    cudaStreamDestroy(self.stream);
    if (self.world) ncclCommDestroy(self.world);
    arena_free(&arena);
}
