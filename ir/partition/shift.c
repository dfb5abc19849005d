/* A slice, pad or concat along a sharded dim: rows move to other places, and some of them to other ranks. */
#include "ir/partition/partitioner.h"

typedef Vec(Transfer) Transfers;

/* The rows of a rank's block that a strided slice keeps, and then padding. */
static int kept_rows(Partitioner *p, const Piece *piece, const Cut *cut) {
    Builder *b = &p->b;
    if (piece->step == 1) return piece->x;
    int64_t block = shape_of(b, piece->x).dims[cut->dim];
    int position = build_cast(b, rank_position(p, axes_of_set(1u << cut->axis)), DT_I64);
    int first = build_with_integer(b, OP_ADD, build_with_integer(b, OP_MUL, position, -block), piece->start);
    first = build_with_integer(b, OP_MOD, first, piece->step);
    int rows =
        build_with_integer(b, OP_MUL, build_iota(b, DT_I64, SHAPE(ceil_div(block, piece->step)), 0), piece->step);
    return build_take(b, piece->x, build_binary(b, OP_ADD, rows, first), cut->dim);
}

/* The sender's kept rows count from `first_row` of the buffer that it sends from. */
static void add_transfers(Builder *b, const Piece *piece, const Cut *cut, int64_t first_row, Transfers *transfers) {
    int64_t block = shape_of(b, piece->x).dims[cut->dim];
    for (int64_t done = 0; done < piece->count;) {
        int64_t from = piece->start + done * piece->step, to = piece->place + done;
        Transfer transfer = {(int)(from / block), (int)(to / cut->stride), first_row + from % block / piece->step,
                             to % cut->stride, min64(piece->count - done, ceil_div(block - from % block, piece->step))};
        transfer.rows = min64(transfer.rows, cut->stride - transfer.to_row);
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

/* All pieces but `left_out`, which may be NULL, as one buffer to send from. */
static int sent_rows(Partitioner *p, const Piece *pieces, int count, const Piece *left_out, const Cut *cut,
                     Transfers *transfers) {
    int *blocks = arena_array(p->scratch, int, count), block_count = 0;
    int64_t rows = 0;
    FOR_EACH_OF (piece, pieces, count) {
        if (piece == left_out) continue;
        add_transfers(&p->b, piece, cut, rows, transfers);
        rows += shape_of(&p->b, blocks[block_count++] = kept_rows(p, piece, cut)).dims[cut->dim];
    }
    return joined(&p->b, blocks, block_count, cut->dim);
}

/* Puts the few rows of the other pieces around `shifted`, which has those of the longest. They arrive in one buffer,
 * numbered as if that piece were not there. */
static int with_ends(Partitioner *p, int shifted, const Piece *pieces, int count, const Piece *longest, const Cut *cut,
                     const char *why) {
    Builder *b = &p->b;
    Transfers transfers = {0};
    int ends = sent_rows(p, pieces, count, longest, cut, &transfers);
    FOR_EACH (transfer, transfers) {
        transfer->to_row += transfer->to * cut->stride;
        if (transfer->to_row > longest->place) transfer->to_row -= longest->count;
    }
    int64_t size = pieces[count - 1].place + pieces[count - 1].count;
    ends = exchanged(p, ends, cut, &transfers, size - longest->count, why);
    Sharding cuts = {.count = 1, .cuts = {*cut}};
    int row = build_iota(b, index_dtype(&cuts, cut->dim, size), SHAPE(cut->stride), 0);
    row = global_index(p, row, &cuts, cut->dim, size);
    int before = build_with_integer(b, OP_LT, row, longest->place);
    int outside = build_binary(b, OP_OR, before, build_with_integer(b, OP_GE, row, longest->place + longest->count));
    row = build_where(b, before, row, build_with_integer(b, OP_SUB, row, longest->count));
    outside = build_along(b, outside, cut->dim, shape_of(b, shifted).rank);
    return build_where(b, outside, build_take(b, ends, row, cut->dim), shifted);
}

int shift_rows(Partitioner *p, const Piece *pieces, int count, const Cut *cut, const char *why) {
    const Piece *longest = pieces;
    int64_t rows = 0;
    for (int i = 0; i < count; rows += pieces[i++].count)
        if (pieces[i].count > longest->count) longest = &pieces[i];
    Transfers own = {0}, all = {0};
    Halo halo;
    add_transfers(&p->b, longest, cut, 0, &own);
    bool is_short = longest->step == 1 && !longest->is_whole && rows - longest->count <= cut->stride / 2 &&
                    find_thin_halo(&own, shape_of(&p->b, longest->x).dims[cut->dim], &halo);
    if (!is_short) {
        int sent = sent_rows(p, pieces, count, NULL, cut, &all);
        return exchanged(p, sent, cut, &all, cut->stride, why);
    }
    int shifted = shift_in_place(p, longest, cut, with_halo(p, longest->x, cut, &own, halo, why), halo);
    return count == 1 ? shifted : with_ends(p, shifted, pieces, count, longest, cut, why);
}
