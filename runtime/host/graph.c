/* Stream capture. A graph is the list of what was enqueued, each on a lane: lane 0 is the stream that began the
 * capture, and the others joined through events. A launch enqueues the nodes again, on streams of the graph's own, in
 * any order that their edges allow. Every other launch or so also runs them one at a time. */
#include "runtime/host/stream.h"

/* An operation, a wait for the node `awaited`, or else a recorded event. */
typedef struct {
    int lane, awaited;
    twin_op *op;
    twin_clock clock; /* of an event: how many operations of each lane come before it */
} graph_node;

struct CUgraph_st {
    cudaGraph_t next;
    int references, device, lanes;
    bool has_priorities;
    TWIN_LIST(graph_node) nodes;
};

struct CUgraphExec_st {
    cudaGraph_t graph;
    cudaStream_t *streams;
};

typedef struct {
    cudaStream_t stream;
    twin_clock clock;
} capture_lane;

struct twin_capture {
    twin_capture *next;
    int64_t id;
    const twin_thread *thread;
    enum cudaStreamCaptureMode mode;
    bool broken;
    cudaGraph_t graph;
    TWIN_LIST(capture_lane) lanes;
};

static twin_capture *captures;
static cudaGraph_t graphs;

int64_t twin_capture_id(cudaStream_t stream) { return stream->capture ? stream->capture->id : 0; }

bool twin_any_captured_op(twin_op_test *test, const void *context) {
    for (cudaGraph_t graph = graphs; graph; graph = graph->next)
        for (int i = 0; i < graph->nodes.count; i++)
            if (graph->nodes.items[i].op && test(graph->nodes.items[i].op, context)) return true;
    return false;
}

static void add_lane(twin_capture *capture, cudaStream_t stream) {
    stream->capture = capture;
    stream->lane = capture->graph->lanes++;
    *TWIN_PUSH(capture->lanes) = (capture_lane){.stream = stream};
}

static twin_clock *lane_clock(cudaStream_t stream) { return &stream->capture->lanes.items[stream->lane].clock; }

static graph_node *add_node(cudaStream_t stream) {
    graph_node *node = TWIN_PUSH(stream->capture->graph->nodes);
    *node = (graph_node){.lane = stream->lane, .awaited = -1};
    return node;
}

void twin_capture_op(cudaStream_t stream, twin_op *op) {
    op->needs_an_sm = true; /* a graph may make a kernel of any copy */
    add_node(stream)->op = op;
    stream->capture->graph->has_priorities |= stream->priority != 0;
    twin_clock_set(lane_clock(stream), stream->lane, twin_clock_at(lane_clock(stream), stream->lane) + 1);
}

void twin_capture_record(cudaStream_t stream, cudaEvent_t event) {
    event->capture_id = stream->capture->id;
    event->capture_node = stream->capture->graph->nodes.count;
    twin_clock_join(&add_node(stream)->clock, lane_clock(stream));
}

cudaError_t twin_capture_wait(cudaStream_t stream, cudaEvent_t event) {
    twin_capture *capture = captures;
    while (capture && capture->id != event->capture_id) capture = capture->next;
    if (stream->capture && stream->capture != capture) {
        stream->capture->broken = true;
        return CUDA_REFUSE(capture ? cudaErrorStreamCaptureMerge : cudaErrorStreamCaptureIsolation,
                           "a captured stream waits for an event from outside its capture");
    }
    if (!capture) return CUDA_REFUSE(cudaErrorCapturedEvent, "the event was recorded in a capture that has ended");
    if (!stream->capture) add_lane(capture, stream);
    add_node(stream)->awaited = event->capture_node;
    twin_clock_join(lane_clock(stream), &capture->graph->nodes.items[event->capture_node].clock);
    return cudaSuccess;
}

static bool binds_this_thread(const twin_capture *capture) {
    return capture->mode == cudaStreamCaptureModeGlobal ||
           (capture->mode == cudaStreamCaptureModeThreadLocal && capture->thread == twin.self);
}

cudaError_t twin_refuse_in_capture(const char *call, cudaStream_t stream) {
    for (twin_capture *capture = captures; capture; capture = capture->next) {
        if (!(stream && stream->capture == capture) && !binds_this_thread(capture)) continue;
        capture->broken = true;
        return CUDA_REFUSE(cudaErrorStreamCaptureUnsupported, "%s during a capture", call);
    }
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    static int64_t last_id;
    CUDA_CALL;
    if (!stream) return CUDA_REFUSE(cudaErrorStreamCaptureUnsupported, "the default stream cannot be captured");
    if (stream->capture) return CUDA_REFUSE(cudaErrorIllegalState, "the stream is being captured already");
    twin_capture *capture = twin_zeroed(sizeof *capture);
    *capture = (twin_capture){.next = captures, .id = ++last_id, .thread = twin.self, .mode = mode};
    capture->graph = twin_zeroed(sizeof *capture->graph);
    capture->graph->references = 1, capture->graph->device = stream->device;
    capture->graph->next = graphs, graphs = capture->graph;
    add_lane(captures = capture, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    CUDA_CALL;
    const twin_capture *capture = twin_stream(stream)->capture;
    *status = cudaStreamCaptureStatusNone;
    if (capture) *status = capture->broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

static void release_graph(cudaGraph_t graph) {
    if (--graph->references) return;
    cudaGraph_t *link = &graphs;
    while (*link != graph) link = &(*link)->next;
    *link = graph->next;
    for (int i = 0; i < graph->nodes.count; i++) {
        if (graph->nodes.items[i].op) twin_free_op(graph->nodes.items[i].op);
        twin_clock_clear(&graph->nodes.items[i].clock);
    }
    free(graph->nodes.items);
    free(graph);
}

static cudaError_t check_capture(const twin_capture *capture) {
    if (capture->broken) return CUDA_REFUSE(cudaErrorStreamCaptureInvalidated, "a refused call broke the capture");
    const capture_lane *lanes = capture->lanes.items;
    for (int lane = 1; lane < capture->lanes.count; lane++)
        if (twin_clock_at(&lanes[0].clock, lane) < twin_clock_at(&lanes[lane].clock, lane))
            return CUDA_REFUSE(cudaErrorStreamCaptureUnjoined, "a stream's captured work is not waited for");
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    TWIN_LOCKED;
    twin_capture *capture = twin_stream(stream)->capture, **link = &captures;
    if (!capture) return CUDA_REFUSE(cudaErrorIllegalState, "the stream is not being captured");
    if (stream->lane) return CUDA_REFUSE(cudaErrorStreamCaptureUnmatched, "another stream began the capture");
    cudaError_t error = check_capture(capture);
    *graph = error ? NULL : capture->graph;
    if (error) release_graph(capture->graph);
    twin_count_object(TWIN_GRAPH, !error);
    for (int lane = 0; lane < capture->lanes.count; lane++) {
        capture->lanes.items[lane].stream->capture = NULL;
        twin_clock_clear(&capture->lanes.items[lane].clock);
    }
    while (*link != capture) link = &(*link)->next;
    *link = capture->next;
    free(capture->lanes.items);
    free(capture);
    return error;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    CUDA_CALL;
    if (graph->has_priorities && !(flags & cudaGraphInstantiateFlagUseNodePriority))
        twin.devices[graph->device].counters.lost_priorities++;
    cudaStream_t *streams = twin_zeroed(sizeof(cudaStream_t) * (size_t)graph->lanes);
    for (int lane = 1; lane < graph->lanes; lane++) streams[lane] = twin_new_stream(graph->device);
    *executable = twin_zeroed(sizeof **executable);
    **executable = (struct CUgraphExec_st){graph, streams};
    graph->references++;
    twin_count_object(TWIN_GRAPH, 1);
    return cudaSuccess;
}

typedef struct {
    cudaGraph_t graph;
    cudaStream_t *streams;
    int *next;         /* each lane's first node that is not enqueued */
    twin_mark **marks; /* by node */
    bool serial;
    twin_mark *last_op_over;
} replay;

/* The lane's next node, if all that it waits for is enqueued; or -1. */
static int ready_node(const replay *r, int lane) {
    const graph_node *nodes = r->graph->nodes.items;
    int *next = &r->next[lane];
    while (*next < r->graph->nodes.count && nodes[*next].lane != lane) ++*next;
    return *next < r->graph->nodes.count && (nodes[*next].awaited < 0 || r->marks[nodes[*next].awaited]) ? *next : -1;
}

static void enqueue_node(replay *r, int i) {
    const graph_node *node = &r->graph->nodes.items[i];
    cudaStream_t lane = r->streams[node->lane];
    r->next[node->lane]++;
    if (node->op) {
        if (r->last_op_over) twin_enqueue_delay(lane, r->last_op_over);
        twin_enqueue(lane, twin_copy_op(node->op));
        twin_release_mark(r->last_op_over);
        r->last_op_over = r->serial ? twin_enqueue_mark(lane) : NULL;
    } else if (node->awaited >= 0) {
        twin_enqueue_wait(lane, r->marks[node->awaited]);
    } else {
        r->marks[i] = twin_enqueue_mark(lane);
    }
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    CUDA_CALL;
    cudaGraph_t graph = executable->graph;
    executable->streams[0] = twin_stream(stream);
    if (executable->streams[0]->capture) return twin_refuse_in_capture(__func__, stream);
    replay r = {graph, executable->streams, .serial = twin_random(2)};
    r.next = twin_zeroed(sizeof(int) * (size_t)graph->lanes);
    r.marks = twin_zeroed(sizeof(twin_mark *) * (size_t)graph->nodes.count);
    for (int done = 0, lane = 0; done < graph->nodes.count; done++) {
        if (twin_random(4) == 0) lane = (int)twin_random((uint32_t)graph->lanes);
        while (ready_node(&r, lane) < 0) lane = (lane + 1) % graph->lanes;
        enqueue_node(&r, ready_node(&r, lane));
    }
    for (int i = 0; i < graph->nodes.count; i++) twin_release_mark(r.marks[i]);
    twin_release_mark(r.last_op_over);
    free(r.marks);
    free(r.next);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    TWIN_LOCKED;
    for (int lane = 1; lane < executable->graph->lanes; lane++) cudaStreamDestroy(executable->streams[lane]);
    release_graph(executable->graph);
    free(executable->streams);
    free(executable);
    twin_count_object(TWIN_GRAPH, -1);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    TWIN_LOCKED;
    release_graph(graph);
    twin_count_object(TWIN_GRAPH, -1);
    return cudaSuccess;
}
