"""Random ops cannot give PyTorch's numbers, so they are held to its distributions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tcc_torch

DRAWS = 20000


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.linspace(1, 2, 64))

    def forward(self, x):
        return self.function(self, x)


def run(graph, *calls):
    with tcc_torch.build(graph, options=["-Werror"]).load() as program:
        return [program(**graph.tensors, x=x) for x in calls]


def distance(some, others):
    """Kolmogorov and Smirnov's. For DRAWS of each from one distribution, it passes 0.025 once in 100,000 times."""
    some, others = (x.flatten().double().sort().values for x in (some, others))
    both = torch.cat([some, others])
    below = [torch.searchsorted(x, both, right=True) / len(x) for x in (some, others)]
    return (below[0] - below[1]).abs().max()


def test_distributions():
    def function(m, x):
        weights = x[:6] * torch.tensor([1, 0, 5, 2, 0.1, 3])
        pairs = torch.multinomial(weights.expand(DRAWS, 6), 2)
        return {
            "rand": torch.rand(DRAWS) - torch.rand_like(x),
            "half": torch.rand(DRAWS, dtype=torch.bfloat16),
            "randn": torch.randn_like(x),
            "normal": torch.normal(x, x * 3) + x.clone().normal_(-1, 0.5),
            "uniform": x.clone().uniform_(-2, 5),
            "exponential": x.clone().exponential_(3),
            "randint": torch.randint(-3, 4, (DRAWS,)) + torch.randint_like(x, 5),
            "bernoulli": torch.bernoulli(x * 0.3) + 2 * x.clone().bernoulli_(0.8),
            "dropout": F.dropout(x, 0.25),
            "channels": F.dropout2d(x.view(100, -1, 1, 1).expand(-1, -1, 2, 2), 0.4).mean((2, 3)),
            "alpha": F.alpha_dropout(x, 0.3, training=True).round(decimals=3),
            "rrelu": F.rrelu(-x, training=True),
            "gumbel": F.gumbel_softmax(x.view(-1, 2).repeat(2, 1), tau=0.7)[:, 0],
            "attention": F.scaled_dot_product_attention(*[x.view(-1, 1, 2, 1)] * 3, dropout_p=0.5),
            "one_class": torch.multinomial(weights.expand(DRAWS, 6), 1),
            "replaced": torch.multinomial(weights, DRAWS, replacement=True),
            "not_replaced": pairs[:, 0] * 6 + pairs[:, 1],
            "randperm": torch.randperm(DRAWS).diff(),
        }

    torch.manual_seed(0)
    module, x = Function(function), torch.ones(DRAWS)
    [results], expected = run(tcc_torch.export(module, (x,)), x), module(x)
    for name, theirs in expected.items():
        ours = results[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and distance(ours, theirs) < 0.025, name
    assert results["half"].max() < 1 and set(results["replaced"].tolist()) == {0, 2, 3, 4, 5}


def test_dropout_has_one_mask_for_a_step_whatever_the_mesh():
    def function(m, x):
        y = checkpoint(lambda h: F.dropout(h * m.w, 0.5), x, use_reentrant=False)
        return {"loss": y.sum(), "y": y, "tokens": torch.multinomial(x, 3)}

    x = torch.rand(5, 64) + 1
    graph = tcc_torch.export(Function(function), (x,), gradients=True)
    first, second = run(graph, x, x)
    torch.testing.assert_close(first["w.grad"], (2 * x * (first["y"] != 0)).sum(0))
    assert not torch.equal(first["y"], second["y"]) and graph.tensors["seed"] != 0

    cut = {"x": ["dp", "tp"], "y": ["dp", "tp"]}
    sharded = tcc_torch.export(
        Function(function), (x,), mesh={"dp": 2, "tp": 3}, plan={}, shardings=cut, gradients=True
    )
    for ours, theirs in zip(run(sharded, x, x), (first, second)):
        assert torch.equal(ours["y"], theirs["y"]) and torch.equal(ours["tokens"], theirs["tokens"])


def test_probabilities_that_pytorch_refuses_fail_the_run():
    graph = tcc_torch.export(Function(lambda m, x: torch.multinomial(x, 1)), (torch.ones(2),))
    with tcc_torch.build(graph).load() as program:
        for weights in ([0.0, 0], [1.0, -1], [1, torch.nan], [1, torch.inf]):
            with pytest.raises(RuntimeError, match=r"random_test.py:\d+: .*probabilit"):
                program(**graph.tensors, x=torch.tensor(weights))


def reseeding(m, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return F.dropout(x)


@pytest.mark.parametrize("function", [reseeding, lambda m, x, own=torch.Generator(): x.bernoulli(generator=own)])  # noqa: B008
def test_a_generator_that_the_graph_cannot_follow_is_refused(function):
    state = torch.manual_seed(0).get_state()
    with pytest.raises(tcc_torch.ExportError, match="(?i)generator"):
        tcc_torch.export(Function(function), (torch.ones(2),))
    assert torch.equal(torch.get_rng_state(), state)
