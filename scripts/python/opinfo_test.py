"""The samples of PyTorch's own operator tests, against eager PyTorch. Each must be right, or be refused with the
model's line. It takes a few. With TCC_SOAK, or as a program, it takes all for the ops that networks use, and some for
each other op."""

import argparse
import collections
import dataclasses
import logging
import os
import random
import re
import warnings
import zlib

import numpy
import pytest
import torch
from torch import nn
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils import _pytree as pytree

import tcc_torch

DTYPES = {
    "f32": torch.float32,
    "gradients": torch.float32,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "u8": torch.uint8,
    "bool": torch.bool,
}
MODES = ("f32", "gradients", "bf16")
ONE_IN, BATCH, MOST_OF_OTHERS = 160, 60, 10

# Their results are undefined, or they are not functions of dense tensors.
NOT_RUN = r"(new_)?empty.*|resize.*|jiterator.*|.*sparse.*|broadcast_shapes|bmm.triton.*"
# These too must be right or refused, but do not count towards the share that is right.
NOT_IN_NETWORKS = "|".join(
    [
        r"(fft|special|signal|masked)\..*|stft|linalg\.(?!cross|diagonal|vecdot|multi_dot|vector_norm).*",
        r"cholesky.*|geqrf|ormqr|lu|lu_.*|svd.*|pca_lowrank|pinverse|logdet|matrix_exp|triangular_solve|norm.nuc",
        r".*gamma.*|i0|erfinv|nextafter|frexp|hash_tensor|hist.*|.*quantile|nanmedian|mode|cov|corrcoef|_segment.*",
        r"unique.*|nonzero.*|argwhere|masked_select|combinations|item|equal|allclose",  # shapes or Python values
        r"double|short|cdouble|cfloat|chalf|complex|polar|view_as_complex|float_power",  # dtypes that tcc lacks
        r"linspace.*|logspace.*|arange|eye|ones|zeros|full|scalar_tensor",  # constants, by the thousand
    ]
)
ANY_OF_EQUALS = ("topk", "kthvalue", "median", "masked.median")  # their indices
WRONG_IN_PYTORCH = ("as_strided_scatter",)  # its gradient fails torch.autograd.gradcheck


class Call(nn.Module):
    """Its tensors are arguments, or to have gradients, parameters."""

    def __init__(self, op, sample, gradients):
        super().__init__()
        self.op, self.gradients = op, gradients
        self.leaves, self.form = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.arguments = {}
        for i, x in enumerate(self.leaves):
            if isinstance(x, torch.Tensor):
                self.leaves[i] = None
                if x.requires_grad and x.is_floating_point():
                    self.register_parameter(f"x{i}", nn.Parameter(x.detach().clone()))
                else:
                    self.arguments[f"x{i}"] = x.detach().clone()

    def forward(self, **tensors):
        tensors |= dict(self.named_parameters())
        first, args, kwargs = pytree.tree_unflatten(
            [tensors.get(f"x{i}", x) for i, x in enumerate(self.leaves)], self.form
        )
        if self.op.name in ("sort", "argsort") and not args:  # PyTorch leaves ties in any order in long lines
            kwargs |= {"stable": True}
        results = pytree.tree_leaves(self.op(first, *args, **kwargs))
        results = {f"y{i}": y for i, y in enumerate(results[: 1 if self.op.full_name in ANY_OF_EQUALS else None])}
        if not self.gradients:
            return results
        weighed = [
            y * (torch.arange(y.numel()).view(y.shape) % 7 / 4 - 0.6) for y in results.values() if y.requires_grad
        ]
        return {"loss": sum(y.sum() for y in weighed)}

    def eagerly(self, wider=None):
        def copied(x):
            return x.detach().to(wider if wider and x.is_floating_point() else x.dtype, copy=True)

        arguments = {name: copied(x) for name, x in self.arguments.items()}
        parameters = {name: copied(x).requires_grad_() for name, x in self.named_parameters()}
        results = torch.func.functional_call(self, parameters, (), arguments)
        if self.gradients:
            found = torch.autograd.grad(results["loss"], list(parameters.values()), allow_unused=True)
            return {f"{name}.grad": dx for name, dx in zip(parameters, found) if dx is not None and dx.numel()}
        return {name: y for name, y in (arguments | results).items() if isinstance(y, torch.Tensor)}


@dataclasses.dataclass
class Case:
    name: str
    dtype: torch.dtype
    call: Call
    expected: dict
    graph: tcc_torch.Graph = None
    verdict: str = "right"
    why: str = ""


def is_in_networks(op):
    return not re.fullmatch(NOT_IN_NETWORKS, op.full_name)


def cases_of(op, mode, one_in, most):
    dtype, most = DTYPES[mode], most or (None if is_in_networks(op) else MOST_OF_OTHERS)
    has_gradient = op.supports_autograd and op.full_name not in WRONG_IN_PYTORCH
    if dtype not in op.supported_dtypes("cpu") or (mode == "gradients" and not has_gradient):
        return
    torch.default_generator.manual_seed(0), random.seed(0), numpy.random.seed(0)
    samples = list(op.sample_inputs_func(op, "cpu", dtype, mode == "gradients"))  # sample_inputs is ten times slower
    step = len(samples) // most | 1 if most else 1  # odd, since flags often alternate
    for number, sample in list(enumerate(samples))[::step]:
        name = f"{op.full_name}:{number}"
        if zlib.crc32(f"{name} {mode}".encode()) % one_in:
            continue
        try:
            call = Call(op, sample, mode == "gradients")
            case = Case(name, dtype, call, call.eagerly())
        except Exception:  # eager PyTorch has no result either
            continue
        try:
            case.graph = tcc_torch.export(call, (), call.arguments, gradients=mode == "gradients")
        except tcc_torch.ExportError as error:
            has_line = re.match(r".*\.py:\d+: |'x\d+'|forward returns no tensor", str(error))
            case.verdict, case.why = "refused" if has_line else "wrong", str(error)
        yield case


def run_together(cases):
    """As one graph, since a build takes far longer than a kernel."""
    whole, tensors = tcc_torch.Graph("model", {}), {}
    for case in cases:
        graph, prefix = case.graph, f"{case.name} "
        tensors |= {prefix + name: x.detach().clone() for name, x in (case.call.arguments | graph.tensors).items()}
        for value in graph.inputs + graph.nodes:
            value.name = prefix + value.name.removeprefix(prefix)
        whole.inputs += graph.inputs
        whole.nodes += graph.nodes
        whole.checks |= graph.checks
        for name, (value, keys) in graph.outputs.items():
            whole.outputs[f"{prefix}= {name}"] = (value, {key: prefix + alias for key, alias in keys.items()})
        whole.empty_inputs |= {prefix + name: shape for name, shape in graph.empty_inputs.items()}
        whole.empty_outputs |= {f"{prefix}= {name}": type for name, type in graph.empty_outputs.items()}
    with tcc_torch.build(whole, options=["-Werror", "--verify"]).load() as program:
        results = program(**tensors)
    return tensors | {name.replace(" = ", " "): y for name, y in results.items()}


def difference(case, name, got):
    """An element may be near eager PyTorch's, or as near as that to the result in a wider dtype."""
    expected = case.expected[name]
    if got is None or (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {got}, not {expected}"
    if "seed" in case.graph.tensors or not got.numel():
        return None  # random_test.py has the distributions
    unit = 2**-7 if case.dtype == torch.bfloat16 or case.call.op.name in ("bfloat16", "half") else 2e-5
    got, expected = got.double(), expected.double()
    scale = expected.nan_to_num(0, 0, 0).abs().mean()
    if case.call.gradients:  # a norm's may be zero, as a difference of terms that are not small
        scale = scale.clamp(min=0.1)
    near = (
        torch.isclose(got, expected, unit, unit * scale, True)
        if case.expected[name].is_floating_point()
        else got == expected
    )
    if not near.all():
        exact = case.call.eagerly(torch.float64)[name].double()
        slack = 4 * (expected - exact).nan_to_num(0, 0, 0).abs().max() * case.expected[name].is_floating_point()
        near |= torch.isclose(got, exact, unit, unit * scale * case.expected[name].is_floating_point() + slack, True)
    return (
        None
        if near.all()
        else f"has {got[~near][:4].tolist()} for {expected[~near][:4].tolist()}, and {int((~near).sum())} such"
    )


def judge(cases):
    try:
        results = run_together(cases)
    except RuntimeError as error:
        if len(cases) == 1:
            cases[0].verdict, cases[0].why = "wrong", str(error)
        for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]) if len(cases) > 1 else ():
            judge(half)
        return
    for case in cases:
        for name in case.expected:
            got = results.get(f"{case.name} {name}")
            if got is None and name.endswith(".grad") and not case.expected[name].any():
                continue  # a parameter that the graph does not read
            if why := difference(case, name, got):
                case.verdict, case.why = "wrong", f"{name} {why}"


def survey(mode, pattern=".*", one_in=1, most=None, verbose=False):
    """Counts the verdicts, among the ops of networks and among the rest."""
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # a graph has a seed of its own
    counts, waiting = {True: collections.Counter(), False: collections.Counter()}, []

    def settle():
        if exported := [case for case in waiting if case.graph]:
            judge(exported)
        for case in waiting:
            counts[is_in_networks(case.call.op)][case.verdict] += 1
            if case.verdict == "wrong" or (verbose and case.why):
                print(case.verdict, mode, case.name, " ".join(case.why.split())[-400:], flush=True)
        waiting.clear()

    for op in opinfo.op_db:
        if re.fullmatch(pattern, op.full_name) and not re.fullmatch(NOT_RUN, op.full_name):
            for case in cases_of(op, mode, one_in, most):
                waiting.append(case)
                if len(waiting) == BATCH:
                    settle()
    settle()
    print(f"{mode}: in networks {dict(counts[True])}, others {dict(counts[False])}")
    return counts[True], counts[False]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", MODES)
def test_samples_are_right_or_refused(mode):
    is_whole = bool(os.environ.get("TCC_SOAK"))
    in_networks, others = survey(mode, one_in=1 if is_whole else ONE_IN)
    assert not in_networks["wrong"] and not others["wrong"]
    assert in_networks["right"] >= (0.95 if is_whole else 0.85) * in_networks.total() > 0


@pytest.mark.skipif(not os.environ.get("TCC_SOAK"), reason="slow")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["i64", "u8", "bool"])
def test_integers_are_right_or_refused(mode):
    in_networks, others = survey(mode, most=3)
    assert in_networks["right"] and not in_networks["wrong"] and not others["wrong"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=DTYPES)
    parser.add_argument("pattern", nargs="?", default=".*", help="of the ops' names")
    parser.add_argument("--most", type=int, help="about so many samples of each op")
    parser.add_argument("-v", dest="verbose", action="store_true", help="list what is refused")
    survey(**vars(parser.parse_args()))
