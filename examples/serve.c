/* Generates tokens by continuous batching, with one thread for each GPU, from the graph that `generate.py --save`
 * writes. Each line of the input is a request: COUNT TEMPERATURE SEED TOP_K TOP_P, and then the tokens of its prompt.
 * As each is done, a line of the output has its number, from 1, and the new tokens. */
#define _POSIX_C_SOURCE 200809L
#include "decoder.h"
#include "tcc_checkpoint.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 8, TIMEOUT_MS = 600000 };

typedef struct {
    int64_t *prompt, prompt_length, length; /* it is done at `length` */
    int64_t seed, top_k;
    float temperature, top_p;
} Request;

typedef struct {
    const Request *request; /* NULL if it is free */
    int64_t *tokens, known, cached;
} Sequence;

/* Every rank gets the same tokens, so each schedules on its own and all agree. */
typedef struct {
    int rank;
    cudaStream_t stream;
    decoder_plan *plan;
    union {
        decoder_args named;
        void *each[sizeof(decoder_args) / sizeof(void *)];
    } args;
    Sequence *sequences;
    int32_t *table, *free_pages;
    int64_t free_count, admitted, done;
    /* For each token of a step, and then for each sequence. */
    int64_t *input_ids, *position_ids, *sequence_ids, token_count;
    int64_t *logits_to_keep, *seed, *top_k, *drawn;
    float *temperature, *top_p;
} Server;

static const tcc_signature *const signature = &decoder_signature;
static tcc_checkpoint *checkpoint;
static Request *requests;
static int64_t request_count, sequence_count, table_width, page_count, page_size, most_tokens, stop_token = -1;

static void require(bool holds, const char *(*why)(void)) {
    if (holds) return;
    fprintf(stderr, "serve: %s\n", why());
    exit(1);
}

static const char *cuda_error(void) { return cudaGetErrorString(cudaGetLastError()); }
static const char *no_memory(void) { return "out of memory"; }
static const char *usage(void) { return "usage: serve CHECKPOINT [STOP_TOKEN] <REQUESTS, with a GPU for each rank"; }

static void *zeros(int64_t count, size_t size) {
    void *memory = calloc((size_t)count, size);
    require(memory, no_memory);
    return memory;
}

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static const int64_t *shape_of(const char *start) {
    const tcc_tensor *tensor = signature->tensors;
    while (!starts_with(tensor->name, start)) tensor++;
    return tensor->shape;
}

/* The last token is never read. */
static int64_t pages_for(const Request *request) { return (request->length - 2) / page_size + 1; }

/* Returns what is wrong with the line, or NULL. */
static const char *parse_request(const char *line, Request *r) {
    int64_t count, room = (page_count < table_width ? page_count : table_width) * page_size + 1;
    int used;
    *r = (Request){.prompt = zeros((int64_t)strlen(line), sizeof *r->prompt)};
    if (sscanf(line, "%" SCNd64 "%f%" SCNd64 "%" SCNd64 "%f%n", &count, &r->temperature, &r->seed, &r->top_k, &r->top_p,
               &used) != 5)
        return "does not begin with COUNT TEMPERATURE SEED TOP_K TOP_P";
    for (line += used; sscanf(line, "%" SCNd64 "%n", &r->prompt[r->prompt_length], &used) == 1; line += used)
        r->prompt_length++;
    if (line[strspn(line, " \t\r\n")]) return "has a token that is not an integer";
    if (!r->prompt_length || count < 1) return "needs a prompt, and a positive count";
    if (count > room - r->prompt_length) return "does not fit the cache";
    r->length = r->prompt_length + count;
    return NULL;
}

static void read_requests(void) {
    char *line = NULL;
    for (size_t size = 0; getline(&line, &size, stdin) > 0;) {
        if (!line[strspn(line, " \t\r\n")]) continue;
        requests = realloc(requests, (size_t)++request_count * sizeof *requests);
        require(requests, no_memory);
        const char *fault = parse_request(line, &requests[request_count - 1]);
        if (!fault) continue;
        fprintf(stderr, "serve: request %" PRId64 " %s\n", request_count, fault);
        exit(1);
    }
    free(line);
}

/* The weights come from the checkpoint, and all else begins as zeros. */
static void load_arguments(Server *s) {
    const void *const *named[] = {&s->args.named.input_ids,  &s->args.named.position_ids,   &s->args.named.sequence_ids,
                                  &s->args.named.page_table, &s->args.named.logits_to_keep, &s->args.named.temperature,
                                  &s->args.named.seed,       &s->args.named.top_k,          &s->args.named.top_p};
    for (int i = 0; i < signature->input_count + signature->output_count; i++) {
        const tcc_tensor *tensor = &signature->tensors[i];
        if (i >= signature->input_count && tensor->alias >= 0) {
            s->args.each[i] = s->args.each[tensor->alias];
            continue;
        }
        bool is_weight = i < signature->input_count && !starts_with(tensor->name, "cache.");
        for (size_t n = 0; n < sizeof named / sizeof *named; n++) is_weight &= (void *)named[n] != &s->args.each[i];
        size_t bytes = (size_t)tensor->bytes;
        void *block = zeros(tensor->bytes, 1);
        if (is_weight) require(tcc_checkpoint_read(checkpoint, signature, i, s->rank, block), tcc_checkpoint_error);
        require(!cudaMalloc(&s->args.each[i], bytes) &&
                    !cudaMemcpyAsync(s->args.each[i], block, bytes, cudaMemcpyHostToDevice, s->stream) &&
                    !cudaStreamSynchronize(s->stream),
                cuda_error);
        free(block);
    }
}

/* In order, each with all the pages that it will need. */
static void admit(Server *s) {
    for (int64_t i = 0; i < sequence_count && s->admitted < request_count; i++) {
        const Request *r = &requests[s->admitted];
        if (s->sequences[i].request || pages_for(r) > s->free_count) continue;
        s->admitted++;
        s->sequences[i] = (Sequence){r, zeros(r->length, sizeof(int64_t)), r->prompt_length, 0};
        memcpy(s->sequences[i].tokens, r->prompt, (size_t)r->prompt_length * sizeof(int64_t));
        for (int64_t page = 0; page < table_width; page++)
            s->table[i * table_width + page] = page < pages_for(r) ? s->free_pages[--s->free_count] : -1;
        s->temperature[i] = r->temperature, s->seed[i] = r->seed, s->top_k[i] = r->top_k, s->top_p[i] = r->top_p;
    }
}

static void take_unread(Server *s, int64_t i) {
    for (Sequence *own = &s->sequences[i]; own->cached < own->known && s->token_count < most_tokens; own->cached++) {
        s->input_ids[s->token_count] = own->tokens[own->cached];
        s->position_ids[s->token_count] = own->cached;
        s->sequence_ids[s->token_count] = i;
        s->logits_to_keep[i] = s->token_count++;
    }
}

/* A token of each sequence that generates, and then as much of the oldest prompt as fits. */
static void choose_tokens(Server *s) {
    int64_t prompt = -1;
    s->token_count = 0;
    for (int64_t i = 0; i < sequence_count; i++) {
        const Sequence *own = &s->sequences[i];
        s->logits_to_keep[i] = 0;
        if (own->known - own->cached == 1) take_unread(s, i);
        if (own->known - own->cached > 1 && (prompt < 0 || own->request < s->sequences[prompt].request)) prompt = i;
    }
    if (prompt >= 0) take_unread(s, prompt);
}

static void upload(const Server *s, const void *to, const void *from, int64_t count, size_t size) {
    require(!cudaMemcpyAsync((void *)to, from, (size_t)count * size, cudaMemcpyHostToDevice, s->stream), cuda_error);
}

static void run_step(Server *s) {
    decoder_args *args = &s->args.named;
    args->T = s->token_count;
    upload(s, args->input_ids, s->input_ids, args->T, sizeof *s->input_ids);
    upload(s, args->position_ids, s->position_ids, args->T, sizeof *s->position_ids);
    upload(s, args->sequence_ids, s->sequence_ids, args->T, sizeof *s->sequence_ids);
    upload(s, args->page_table, s->table, sequence_count * table_width, sizeof *s->table);
    upload(s, args->logits_to_keep, s->logits_to_keep, sequence_count, sizeof *s->logits_to_keep);
    upload(s, args->temperature, s->temperature, sequence_count, sizeof *s->temperature);
    upload(s, args->seed, s->seed, sequence_count, sizeof *s->seed);
    upload(s, args->top_k, s->top_k, sequence_count, sizeof *s->top_k);
    upload(s, args->top_p, s->top_p, sequence_count, sizeof *s->top_p);
    require(decoder_run(s->plan, args, s->stream) == TCC_OK, tcc_last_error);
    require(decoder_wait(s->plan, s->stream, TIMEOUT_MS) == TCC_OK, tcc_last_error);
    size_t bytes = (size_t)sequence_count * sizeof *s->drawn;
    require(!cudaMemcpyAsync(s->drawn, args->tokens, bytes, cudaMemcpyDeviceToHost, s->stream) &&
                !cudaStreamSynchronize(s->stream),
            cuda_error);
}

static void finish(Server *s, int64_t i) {
    Sequence *own = &s->sequences[i];
    if (s->rank == 0) {
        printf("%td:", own->request - requests + 1);
        for (int64_t t = own->request->prompt_length; t < own->known; t++) printf(" %" PRId64, own->tokens[t]);
        puts("");
        fflush(stdout);
    }
    for (int64_t page = 0; page < pages_for(own->request); page++)
        s->free_pages[s->free_count++] = s->table[i * table_width + page];
    free(own->tokens);
    *own = (Sequence){0};
    s->done++;
}

static void serve(Server *s) {
    while (s->free_count < page_count) s->free_pages[s->free_count] = (int32_t)s->free_count, s->free_count++;
    while (s->done < request_count) {
        admit(s);
        choose_tokens(s);
        run_step(s);
        for (int64_t i = 0; i < sequence_count; i++) {
            Sequence *own = &s->sequences[i];
            if (!own->request || own->cached < own->known) continue;
            own->tokens[own->known++] = s->drawn[i];
            if (own->known == own->request->length || s->drawn[i] == stop_token) finish(s, i);
        }
    }
}

static void *run_rank(void *world) {
    Sequence sequences[sequence_count];
    int64_t of_tokens[3][most_tokens], integers[4][sequence_count];
    float floats[2][sequence_count];
    memset(sequences, 0, sizeof sequences), memset(integers, 0, sizeof integers), memset(floats, 0, sizeof floats);
    Server s = {.sequences = sequences,
                .table = zeros(sequence_count * table_width, sizeof(int32_t)),
                .free_pages = zeros(page_count, sizeof(int32_t))};
    s.input_ids = of_tokens[0], s.position_ids = of_tokens[1], s.sequence_ids = of_tokens[2];
    s.logits_to_keep = integers[0], s.seed = integers[1], s.top_k = integers[2], s.drawn = integers[3];
    s.temperature = floats[0], s.top_p = floats[1];

    ncclCommUserRank(world, &s.rank);
    require(!cudaSetDevice(s.rank) && !cudaStreamCreate(&s.stream), cuda_error);
    load_arguments(&s);
    require(decoder_create(&s.plan, world, NULL) == TCC_OK, tcc_last_error);
    serve(&s);

    decoder_destroy(s.plan);
    for (int i = 0; i < signature->input_count + signature->output_count; i++)
        if (i < signature->input_count || signature->tensors[i].alias < 0) cudaFree(s.args.each[i]);
    cudaStreamDestroy(s.stream);
    ncclCommDestroy(world);
    free(s.table), free(s.free_pages);
    return NULL;
}

int main(int argc, char **argv) {
    require(argc == 2 || (argc == 3 && sscanf(argv[2], "%" SCNd64, &stop_token) == 1), usage);
    sequence_count = shape_of("page_table")[0], table_width = shape_of("page_table")[1];
    page_count = shape_of("cache.")[0], page_size = shape_of("cache.")[1];
    most_tokens = shape_of("input_ids")[0];
    read_requests();
    checkpoint = tcc_checkpoint_create();
    require(checkpoint && tcc_checkpoint_add(checkpoint, argv[1]), tcc_checkpoint_error);

    ncclComm_t worlds[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    require(signature->ranks <= MOST_RANKS && ncclCommInitAll(worlds, signature->ranks, NULL) == ncclSuccess, usage);
    for (int rank = 0; rank < signature->ranks; rank++) pthread_create(&threads[rank], NULL, run_rank, worlds[rank]);
    for (int rank = 0; rank < signature->ranks; rank++) pthread_join(threads[rank], NULL);
    tcc_checkpoint_destroy(checkpoint);
    for (int64_t i = 0; i < request_count; i++) free(requests[i].prompt);
    free(requests);
    return 0;
}
