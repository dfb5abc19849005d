/* The reshards that are grouped sends: each piece of a new block comes straight from the rank that has it. */
#include "ir/partition/partitioner.h"

static int member_at(const Mesh *mesh, const AxisList *axes, const int *coordinates) {
    int position = 0;
    for (int i = 0; i < axes->count; i++)
        position = position * mesh->axes[axes->axes[i]].size + coordinates[axes->axes[i]];
    return position;
}

static void set_coordinates(const Mesh *mesh, const AxisList *axes, int position, int *coordinates) {
    for (int i = axes->count - 1; i >= 0; i--) {
        coordinates[axes->axes[i]] = position % mesh->axes[axes->axes[i]].size;
        position /= mesh->axes[axes->axes[i]].size;
    }
}

/* Sets the coordinates of those who hold an index, and returns its row in their block. */
static int64_t locate(const Sharding *cuts, int64_t index, int *coordinates) {
    FOR_EACH_OF (cut, cuts->cuts, cuts->count) {
        coordinates[cut->axis] = (int)(index / cut->stride % cut->size);
        index = index / cut_span(cut) * cut->stride + index % cut->stride;
    }
    return index;
}

static AxisSet axes_cut(const Sharding *sharding) { return set_of_axes(axes_of_cuts(sharding)); }

int exchange_dim(Partitioner *p, int x, int dim, int64_t size, const Sharding *from, const Sharding *to,
                 const char *why) {
    Builder *b = &p->b;
    const Mesh *mesh = &b->graph->mesh;
    Attrs attrs = {.group = group_over(mesh, axes_of_set(axes_cut(from) | axes_cut(to)))};
    AxisList repeating = axes_of_set(axes_cut(from) & ~axes_cut(to));
    int copies = axes_size(mesh, &repeating);
    int64_t old_run = from->cuts[from->count - 1].stride, new_run = to->cuts[to->count - 1].stride;
    if ((size / old_run + size / new_run) / PIECES_A_MEMBER > attrs.group.size / copies + copies) return NO_NODE;
    Vec(Transfer) transfers = {0};
    for (int64_t start = 0, stop; start < size; start = stop) {
        stop = min64(size, min64(round_up(start + 1, old_run), round_up(start + 1, new_run)));
        for (int copy = 0; copy < copies; copy++) {
            int coordinates[MAX_AXES] = {0};
            Transfer transfer = {.rows = stop - start};
            set_coordinates(mesh, &repeating, copy, coordinates);
            transfer.to_row = locate(to, start, coordinates);
            transfer.to = member_at(mesh, &attrs.group.axes, coordinates);
            transfer.from_row = locate(from, start, coordinates);
            transfer.from = member_at(mesh, &attrs.group.axes, coordinates);
            vec_push(b->graph->arena, &transfers, transfer);
        }
    }
    attrs.transfers = transfers.items;
    attrs.transfer_count = transfers.count;
    int rows = build_move_dim(b, x, dim, 0);
    Shape shape = shape_with(shape_of(b, rows), 0, local_size(to, dim, size));
    return build_move_dim(b, communicate(p, OP_EXCHANGE, rows, shape, &attrs, why), 0, dim);
}

int permute_blocks(Partitioner *p, int x, const Sharding *from, const Sharding *to, const char *why) {
    const Mesh *mesh = &p->b.graph->mesh;
    AxisList senders = {0}, receivers = {0};
    for (int i = 0; i < to->count; i++) {
        if (from->cuts[i].axis == to->cuts[i].axis) continue;
        senders.axes[senders.count++] = (int8_t)from->cuts[i].axis;
        receivers.axes[receivers.count++] = (int8_t)to->cuts[i].axis;
    }
    Attrs attrs = {.group = group_over(mesh, senders)};
    Transfer *pairs = arena_array(p->b.graph->arena, Transfer, attrs.group.size);
    for (int block = 0; block < attrs.group.size; block++) {
        int coordinates[MAX_AXES] = {0};
        set_coordinates(mesh, &receivers, block, coordinates);
        pairs[block] = (Transfer){.from = block, .to = member_at(mesh, &senders, coordinates)};
    }
    attrs.transfers = pairs;
    attrs.transfer_count = attrs.group.size;
    return communicate(p, OP_PERMUTE, x, shape_of(&p->b, x), &attrs, why);
}
