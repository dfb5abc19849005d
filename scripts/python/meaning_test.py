"""Where PyTorch's meaning is easy to miss. Each case gives eager PyTorch's result, fails in the run, or is refused."""

import contextlib
import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tcc_torch

attend = F.scaled_dot_product_attention


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.layer, self.w = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.register_buffer("a", torch.randn(4))
        self.layer.register_buffer("b", torch.randn(4))
        self.layer.register_buffer("hidden", torch.randn(4), persistent=False)
        self.plain, self.held, self.memo, self.calls = torch.randn(4), types.SimpleNamespace(t=torch.ones(4)), None, 0
        self.counts = [torch.zeros(())]

    def forward(self, x, i):
        return self.function(self, x, i)


def arguments(seed=0):
    return {"x": torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)), "i": torch.tensor([2, 0, 1])}


def agree(function, gradients=False, tolerance=1e-5, context=contextlib.nullcontext):
    """Over three calls: the outputs, the arguments afterwards, and the gradients."""
    model = Model(function)
    reference = copy.deepcopy(model)
    with context():
        graph = tcc_torch.export(model, (), arguments(), gradients=gradients)
    with tcc_torch.build(graph).load() as program:
        state = program.cut(graph.tensors)
        for seed in range(3):
            ours, theirs = arguments(seed), arguments(seed)
            got = program(state, **ours)
            with context(), torch.set_grad_enabled(gradients):
                expected = dict(reference(**theirs))
            if gradients:
                reference.zero_grad()
                expected["loss"].backward()
                expected |= {f"{name}.grad": w.grad for name, w in reference.named_parameters()}
            torch.testing.assert_close((got, ours), (expected, theirs), atol=tolerance, rtol=tolerance, equal_nan=True)


def test_numbers():
    def function(m, x, i):
        known = torch.tensor([0.3, 0.1, 7.0, -2.0]) + x[0] * 0
        small, scale = (x.abs() / 1000).half(), x.abs()[0] * 1e4 + 1e5
        third = known.bfloat16()
        divisors = torch.tensor([0.1, -0.1, 0.0, torch.inf, -torch.inf])[:, None]
        return {
            "compared": torch.stack([third == 0.3, third > 0.3, known.half() <= 0.3, third * 3 == 0.9]),
            "truncated": (third * 10).long(),
            "remainder": (third * 10 % 0.3).float(),
            "floor": torch.cat([known // divisors, (known // 0.1)[None]]),
            "in_place": small.clone().mul_(scale).isfinite(),
            "zero_dim_factor": (small * scale[0]).isfinite(),
            "variance": torch.stack([x.var(1, correction=1.5), x.var(1, correction=-1)]),
            "zero_dim": torch.stack([x[0, 0].softmax(0), x[0, 1].cumsum(0), x[0, 2].index_copy(0, i[1:2], x[1, 1])]),
            "bools": torch.stack([(x > 0) == True, (x > 0) * (x < 1), torch.where(x > 0, True, x < -1)]),  # noqa: E712
            "signed_zeros": 1 / (torch.tensor([0.0, -0.0, 0.0, -0.0]) * x.abs()),
            "vector_weight": F.linear(x, m.w) + F.linear(x, m.layer.weight, m.w[0]).sum(1),
            "narrow": x.narrow(1, 1, 2),
            "empty_part": torch.cat([x[:, :0] * 2, *x.split([0, 4], 1)], 1),
        }

    agree(function)


def test_bits_and_bytes():
    def function(m, x, i):
        wide = (x * 1e6).int()
        u, s = wide.to(torch.uint8), (wide >> 8).to(torch.int8)
        counts = torch.tensor([0, 3, 8, 31, 32, 100, -1])[:, None, None]
        results = {
            "truncated": (x * 100).to(torch.int8),
            "mixed": u.int() + s,
            "same_bits": u.view(torch.int8),
            "bools": (x > 0) ^ (x > 1),
            "looked_up": m.w.index_select(0, (u[0] & 3).int()),
        }
        for name, v in {"u": u, "s": s, "wide": wide, "long": wide.long()}.items():
            by = counts.to(v.dtype)
            results[f"{name}_bits"] = torch.stack([v & 15, v | v[0], v ^ 85, ~v, (v << 4) >> 4])
            results[f"{name}_wraps"] = torch.stack([(v & 15) - 8, v * v, -v, v.abs(), v // 16, v % 16]).float()
            results[f"{name}_shifts"] = torch.stack([v << by, v >> by]).remainder(101)
            results[f"{name}_totals"] = torch.stack([v.sum(1), v.amax(1).long(), v.argmax(1)])
        return results

    agree(function, tolerance=0)


def test_attention():
    def function(m, x, i):
        q = m.layer(x * m.w)[None, None]
        bias = torch.where(i[:, None] > i, x[:, :3], -torch.inf)  # the query with i = 0 sees no key
        many = torch.cat([q, q.sin()]).expand(2, 2, 3, 4)
        large = (q.detach() * 0 + 200).half()
        results = {
            "blind": attend(q, q, q, bias),
            "shared_query": attend(q, many, many),
            "shared_query_with_bias": attend(q, many, many, bias),
            "grouped_with_bias": attend(torch.cat([many, many.cos()], 1), many, many, bias, enable_gqa=True),
            "large_scores": attend(large, large, large / 200, x[:, :3].half() * 0).float().round(),
        }
        return {"loss": sum(y.square().mean() for y in results.values()), **results}

    agree(function, gradients=True)


def test_gradients_at_zero():
    def function(m, x, i):
        h = m.layer(x * m.w) * (i[:, None] > 0)  # one row is all zeros
        five_dims = h[None, None, None]
        blind = attend(five_dims, five_dims, five_dims, torch.where(i[:, None] > i, x[:, :3], -torch.inf))
        return {"loss": (h.norm(dim=1) + h.norm(3, 1) + h.norm(-1, 1) + h.std(1) + h.sinc().sum(1)).sum() + blind.sum()}

    agree(function, gradients=True)


def test_autocast():
    def function(m, x, i):
        with torch.autocast("cpu", enabled=False):
            exact = x @ (torch.arange(16.0).view(4, 4) / 7 @ torch.eye(4) * 1000)
        return {"cast": m.layer(x), "exact": (exact - x @ torch.zeros(4, 4)) % 1}

    agree(function, tolerance=2e-2, context=lambda: torch.autocast("cpu", torch.bfloat16))


def test_writes_through_views():
    def function(m, x, i):
        h = m.layer(x)
        F.dropout(h, 0.5, training=False).add_(x)
        turned, parts, literal = h * 1, x.sin(), torch.tensor([1.0, 2, 3, 4])
        turned.T[1] = x[:, 0]
        turned.transpose(0, 1).unsqueeze(0)[0, 2:].mul_(2)
        parts.chunk(2, 1)[1].neg_()
        parts.unbind()[0].zero_()
        parts.narrow(0, 1, 1).fill_(3)
        parts.T.reshape(-1).add_(100)  # a copy
        literal[1:] += x[0, 1:]
        before = x.view(12)
        x.T[0].mul_(2)
        torch.add(x[0], 1, out=parts[2])
        return {"h": h, "turned": turned, "parts": parts, "literal": literal, "before": before + 0}

    agree(function)


def test_state():
    def function(m, x, i):
        m.counts[0].add_(1)
        old = m.a
        m.a, m.layer.b = m.layer.b, m.a + x[0]
        m.plain = m.plain * 0.9 + x[1]
        m.held.t = m.held.t + m.layer.hidden
        m.layer.hidden[1:].add_(1)
        m.w.data.mul_(0.5)
        m.last = [x * 2, x.shape]  # for the caller alone
        if m.memo is None:
            m.memo = torch.arange(4.0).exp()
        return {"old": old * 1, "sum": m.a + m.plain + m.held.t + m.w + m.memo + m.counts[0]}

    agree(function)


def test_state_outside_the_module():
    start = total = torch.ones(4)

    def function(m, x, i):
        nonlocal total
        total = total + x[0]
        return total * 2

    inputs = arguments()
    graph = tcc_torch.export(Model(function), (), inputs)
    assert total is start and start.eq(1).all()
    with tcc_torch.build(graph).load() as program:
        for step in (1, 2):
            torch.testing.assert_close(program(**graph.tensors, **inputs)["output"], 2 + 2 * step * inputs["x"][0])


def test_where_gradients_stop():
    def function(m, x, i):
        h = m.layer(x * m.w)
        with torch.no_grad():
            target, same, view = m.layer(x * 0.5), h.float(), m.layer.weight.T[0]
            m.a.mul_(0.5).add_(h[0])
            with torch.enable_grad():
                inner = m.w * 3
        with torch.inference_mode():
            inferred = h.cos()
        target += m.w
        recomputed = checkpoint(m.layer, h, use_reentrant=False)
        frozen = Rounded.apply(x) + inferred.clone()
        terms = same * view + inner * m.a + m.w * m.w.data + recomputed * frozen + h.detach() * h
        return {"loss": F.mse_loss(h, target) + terms.sum()}

    agree(function, gradients=True)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return dy


def hooked(m, x, i):
    h = m.layer(x)
    h.register_hook(torch.neg)
    return h.sum()


def hooked_node(m, x, i):
    h = m.layer(x)
    h.grad_fn.register_prehook(lambda dys: [-dy for dy in dys])
    return h.sum()


def written_unseen(m, x, i):
    h = m.layer(x)
    with torch.no_grad():
        h[0].clamp_(min=0)
    return h.sum()


def written_through_data(m, x, i):
    h = m.layer(x)
    h.data.round_()
    return h.sum()


def counting(m, x, i):
    m.calls += 1
    return x.sum() * (m.calls < 100)


def counting_in_a_tensor(m, x, i):
    m.counts[0] += 1
    return x.sum() * (m.counts[0] + 1).item()


def remembering(m, x, i):
    m.memo = x.mean() if m.memo is None else m.memo
    return (x - m.memo).sum()


def growing(m, x, i):
    m.plain = torch.cat([m.plain, x[0]])
    return m.plain.sum()


def assigning_data(m, x, i):
    m.a.data = x[0]
    return m.a.sum()


REFUSED = {
    r"meaning_test.py:\d+: .*backward of Rounded": lambda m, x, i: Rounded.apply(m.w).sum(),
    r"meaning_test.py:\d+: .*reentrant": lambda m, x, i: checkpoint(m.layer, x, use_reentrant=True).sum(),
    r"hook on a gradient\n +h.register_hook": hooked,
    r"hook on a grad_fn": hooked_node,
    r"written under no_grad.*\n +h\[0\].clamp_": written_unseen,
    r"through detach or .data\n +h.data.round_": written_through_data,
    r"requires_grad": lambda m, x, i: (m.w * 2 + m.w.requires_grad_(False)).sum(),
    r"changes self.calls in every call": counting,
    r"takes a Python number from it": counting_in_a_tensor,
    r"sets self.memo, and its next call": remembering,
    r"replaces self.plain with something of another shape": growing,
    r"assignment to .data": assigning_data,
    r"bits as another dtype": lambda m, x, i: x.view(torch.int32).sum(),
    r"2147483648 does not fit i32": lambda m, x, i: (i.int() < 2**31).sum(),
    r"a shape that depends on the data": lambda m, x, i: i.nonzero().sum() * x.sum(),
    r"more than 8 dims": lambda m, x, i: x.view(*[1] * 8, 12).cos().sum(),
    r"an index is outside \[-3, 3\)": lambda m, x, i: x[torch.tensor([0, 3])].sum(),
    r"meaning_test.py:\d+: PyTorch cannot export this": lambda m, x, i: x.sum() if x[0, 0] > 0 else x.mean(),
    r"two outputs would be called 'a.b'": lambda m, x, i: {"a.b": x.sum(), "a": {"b": x}},
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_a_graph_cannot_say_is_refused(why):
    model = Model(REFUSED[why])
    keys, plain = set(vars(model)), model.plain
    with pytest.raises(tcc_torch.ExportError, match=why):
        tcc_torch.export(model, (), arguments(), gradients=True)
    assert (
        set(vars(model)) == keys and model.plain is plain and model.memo is None and model.calls == model.counts[0] == 0
    )


@pytest.mark.parametrize(
    ("prepare", "why"),
    [
        (lambda m: m.w.register_hook(torch.neg), "hook on the gradient of 'w'"),
        (lambda m: m.layer.register_full_backward_hook(lambda *_: None), "backward hook of 'layer'"),
        (lambda m: setattr(m, "plain", m.a[:]), "writes 'a', which shares its memory with 'plain'"),
    ],
)
def test_what_is_attached_to_a_module_is_not_ignored(prepare, why):
    model = Model(lambda m, x, i: (m.layer(x) * m.w + m.a.add_(1) + m.plain).sum())
    prepare(model)
    with pytest.raises(tcc_torch.ExportError, match=why):
        tcc_torch.export(model, (), arguments(), gradients=True)


def test_arguments_that_a_graph_cannot_take_are_refused():
    def stepping(m, state, i):
        state["h"] = state["h"] + 1
        return i + 1

    with pytest.raises(tcc_torch.ExportError, match="assigns to arguments.0.h"):
        tcc_torch.export(Model(stepping), ({"h": torch.ones(2)}, torch.ones(2)))
    with pytest.raises(tcc_torch.ExportError, match="complex tensor cannot be an input"):
        tcc_torch.export(Model(lambda m, x, i: x.abs() + i), (torch.ones(2, dtype=torch.cfloat), torch.ones(2)))


class Indexing(nn.Module):
    def forward(self, x, i):
        return (
            F.embedding(i[0], x),
            x[i[1]],
            x[i[2], i[3]],
            x.index_select(1, i[4]),
            x.gather(1, i[5][:3, None]),
            x.scatter(1, i[6][:3, None], 1.0),
            x.index_copy(1, i[7], x),
            F.cross_entropy(x.T, i[8]),
            F.cross_entropy(x.T, i[9], ignore_index=7),
            F.nll_loss(x.T, i[10]),
            F.one_hot(i[11], 3),
            12 // (i[12] + 1),
        )


# For each row of i: the code that reads it, values that PyTorch takes, and values at which it raises.
BOUNDS = [
    ("F.embedding", [2], [-1, 3, 2**32]),
    (r"x\[i\[1", [-3], [-4, 3]),
    (r"x\[i\[2", [-3], [3]),
    (r"x\[i\[2", [-4], [4, -5]),
    ("x.index_select", [3], [4, -1]),
    ("x.gather", [3], [4, -1]),
    ("x.scatter", [3], [4, -1]),
    ("x.index_copy", [], [4, -1]),
    (r"F.cross_entropy\(x.T, i\[8", [-100], [3, -1]),
    ("F.cross_entropy.*ignore_index", [7], [3, -100]),
    ("F.nll_loss", [-100], [3, -1]),
    ("F.one_hot", [2], [3, -1]),
    ("12 //", [-2], [-1]),
]


def test_an_index_out_of_range_fails_the_run_with_its_line():
    x, valid = arguments()["x"], torch.tensor([0, 1, 2, 0]).repeat(len(BOUNDS), 1)
    valid[7] = torch.arange(4)
    graph = tcc_torch.export(Indexing(), (x, valid), mesh={"dp": 2}, plan={}, shardings={"i": [None, "dp"]})
    with tcc_torch.build(graph).load() as program:
        for row, (code, taken, refused) in enumerate(BOUNDS):
            i = valid.clone()
            for i[row, 2] in refused:
                with pytest.raises((IndexError, RuntimeError)):
                    Indexing()(x, i)
                with pytest.raises(RuntimeError, match=rf" meaning_test.py:\d+: .*, in: {code}"):
                    program(x=x, i=i)
            for i[row, 2] in taken:
                torch.testing.assert_close(tuple(program(x=x, i=i).values()), Indexing()(x, i))
        assert program.has_checks


def test_only_a_branch_on_a_constant_is_settled():
    def branch(write):
        def function(_, x, i):
            places = torch.arange(12).view(3, 4)
            write(places, x)
            return x.sin() if places.max() < 12 else x.cos()

        return tcc_torch.export(Model(function), (), arguments())

    assert [node["op"] for node in branch(lambda places, x: None).to_dict()["nodes"]] == ["sin"]
    assert [node["op"] for node in branch(lambda places, x: places.add_(1)).to_dict()["nodes"]] == ["cos"]
    for write in (
        lambda places, x: places[2:].add_(9),
        lambda places, x: places.view_as(x).add_(9),
        lambda places, x: places.copy_(x),
        lambda places, x: places.random_(20),
    ):
        with pytest.raises(tcc_torch.ExportError, match="data-dependent"):
            branch(write)
