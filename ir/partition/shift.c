/* A slice, pad or concat along a sharded dim: rows move to other places, and some of them to other ranks. */
#include "ir/partition/partitioner.h"

typedef Vec(Transfer) Transfers;

/* The sender's rows count from `first_row` of the buffer that it sends from. */
static void add_transfers(Builder *b, const Piece *piece, const Cut *cut, int64_t first_row, Transfers *transfers) {
    int64_t block = shape_of(b, piece->x).dims[cut->dim];
    for (int64_t done = 0; done < piece->count;) {
        int64_t from = piece->start + done, to = piece->place + done;
        Transfer transfer = {(int)(from / block), (int)(to / cut->stride), first_row + from % block, to % cut->stride,
                             0};
        transfer.rows = min64(piece->count - done, min64(block - from % block, cut->stride - transfer.to_row));
        if (piece->is_whole) transfer.from = transfer.to;
        vec_push(b->graph->arena, transfers, transfer);
        done += transfer.rows;
    }
}

static int joined(Builder *b, int *parts, int count, int dim) {
    if (count == 1) return parts[0];
    int64_t rows = 0;
    for (int i = 0; i < count; i++) rows += shape_of(b, parts[i]).dims[dim];
    Shape shape = shape_with(shape_of(b, parts[0]), dim, rows);
    return build_node(b, OP_CONCAT, dtype_of(b, parts[0]), shape, count, parts, &(Attrs){.dim = dim});
}

static int exchanged(Partitioner *p, int x, const Cut *cut, const Transfers *transfers, int64_t rows, const char *why) {
    Builder *b = &p->b;
    Attrs attrs = {.group = group_over(&b->graph->mesh, axes_of_set(1u << cut->axis)),
                   .transfer_count = transfers->count,
                   .transfers = transfers->items};
    x = build_move_dim(b, x, cut->dim, 0);
    x = communicate(p, OP_EXCHANGE, x, shape_with(shape_of(b, x), 0, rows), &attrs, why);
    return build_move_dim(b, x, 0, cut->dim);
}

/* The most rows that any rank needs from the end of the block before its own, and from the start of the one after. */
typedef struct {
    int64_t before, after;
} Halo;

static bool find_thin_halo(const Transfers *transfers, int64_t block, Halo *halo) {
    *halo = (Halo){0};
    FOR_EACH (transfer, *transfers) {
        int distance = transfer->to - transfer->from;
        if (distance < -1 || distance > 1) return false;
        if (distance == 1) halo->before = max64(halo->before, block - transfer->from_row);
        if (distance == -1) halo->after = max64(halo->after, transfer->from_row + transfer->rows);
    }
    return halo->before + halo->after <= block / 2;
}

/* The block between its neighbours' edges. A rank sends from, and receives into, a buffer of [before, after] rows. */
static int with_halo(Partitioner *p, int x, const Cut *cut, const Transfers *transfers, Halo halo, const char *why) {
    Builder *b = &p->b;
    int64_t block = shape_of(b, x).dims[cut->dim];
    Transfers crossing = {0};
    FOR_EACH (transfer, *transfers) {
        if (transfer->to == transfer->from) continue;
        int64_t row = transfer->from_row + halo.before - (transfer->to > transfer->from ? block : 0);
        vec_push(b->graph->arena, &crossing, (Transfer){transfer->from, transfer->to, row, row, transfer->rows});
    }
    if (!crossing.count) return x;
    int parts[3], count = 0;
    if (halo.before) parts[count++] = build_slice(b, x, cut->dim, block - halo.before, halo.before);
    if (halo.after) parts[count++] = build_slice(b, x, cut->dim, 0, halo.after);
    int edges = exchanged(p, joined(b, parts, count, cut->dim), cut, &crossing, halo.before + halo.after, why);
    count = 0;
    if (halo.before) parts[count++] = build_slice(b, edges, cut->dim, 0, halo.before);
    parts[count++] = x;
    if (halo.after) parts[count++] = build_slice(b, edges, cut->dim, halo.before, halo.after);
    return joined(b, parts, count, cut->dim);
}

/* The rows that stay on their rank are not copied: the kernel that uses them reads them where they lie. */
static int shift_in_place(Partitioner *p, const Piece *piece, const Cut *cut, int widened, Halo halo) {
    Builder *b = &p->b;
    int64_t block = shape_of(b, piece->x).dims[cut->dim];
    Dtype dtype = max64(block, cut->stride) * (cut->size + 2) > INT32_MAX ? DT_I64 : DT_I32;
    int rows = build_with_integer(b, OP_ADD, build_iota(b, dtype, SHAPE(cut->stride), 0),
                                  halo.before + piece->start - piece->place);
    if (cut->stride != block) {
        int position = build_cast(b, rank_position(p, axes_of_set(1u << cut->axis)), dtype);
        rows = build_binary(b, OP_ADD, rows, build_with_integer(b, OP_MUL, position, cut->stride - block));
    }
    return build_take(b, widened, rows, cut->dim);
}

int shift_rows(Partitioner *p, const Piece *pieces, int count, const Cut *cut, const char *why) {
    Builder *b = &p->b;
    Transfers transfers = {0};
    int *blocks = arena_array(p->scratch, int, count);
    int64_t rows = 0; /* of the blocks so far, which are sent from one buffer */
    for (int i = 0; i < count; i++) {
        add_transfers(b, &pieces[i], cut, rows, &transfers);
        rows += shape_of(b, blocks[i] = pieces[i].x).dims[cut->dim];
    }
    Halo halo;
    if (count == 1 && !pieces->is_whole && find_thin_halo(&transfers, rows, &halo))
        return shift_in_place(p, pieces, cut, with_halo(p, pieces->x, cut, &transfers, halo, why), halo);
    return exchanged(p, joined(b, blocks, count, cut->dim), cut, &transfers, cut->stride, why);
}
