"""What follows the loss in a training step: gradients, their clipping, and a step of a torch.optim optimiser."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .graph import Builder, ExportError, Value

Group = Mapping[str, Any]


def placed_like(x: Value) -> dict[str, Any]:
    """The keys of an output that is sharded as this input."""
    return {"like": x.name} if "auto_axes" in x.attrs or x.attrs.get("sharding") == "auto" else dict(x.attrs)


def reached_from(loss: Value, nodes: list[Value]) -> set[Value]:
    """The values to which autograd would give a gradient. It leaves the others None, and optimisers skip those."""
    reached = {loss}
    for node in reversed(nodes):
        if node in reached and node.op != "stop_gradient":
            reached.update(x for x in node.args if isinstance(x, Value) and x.dtype.is_floating_point)
    return reached


def clipped(b: Builder, gradients: dict[Value, Value], limit: float) -> dict[Value, Value]:
    """As torch.nn.utils.clip_grad_norm_, whose result becomes the output `grad_norm`."""
    e, wide = b.elementwise, {x: b.cast(g, torch.float32) for x, g in gradients.items()}
    add, alike = functools.partial(e, "add"), collections.defaultdict(list)
    for x, g in wide.items():  # those that are sharded alike are added first, and then share one all-reduce
        alike[repr((x.shape, x.attrs))].append(b.reduce("sum", e("mul", g, g)))
    totals = [functools.reduce(add, squares) for squares in alike.values()]
    norm = e("sqrt", functools.reduce(add, totals) if totals else b.filled(0, torch.float32))
    b.output("grad_norm", norm)
    factor = e("minimum", e("div", limit, e("add", norm, 1e-6)), 1)
    return {x: b.cast(e("mul", g, factor), x.dtype) for x, g in wide.items()}


class Update:
    """One parameter's step, in f32. Its state is the optimiser's own tensors, which it makes if they are missing."""

    def __init__(self, b: Builder, x: Value, optimizer: torch.optim.Optimizer) -> None:
        self.b, self.x, self.parameter = b, x, b.graph.tensors[x.name]
        self.states = optimizer.state

    def read(self, key: str, initial: Tensor | None = None) -> Value:
        state = self.states[self.parameter]
        if state.get(key) is None:
            state[key] = torch.zeros_like(self.parameter.detach()) if initial is None else initial
        x = self.b.input(f"{self.x.name}.{key}", state[key])
        x.attrs.update(self.x.attrs if initial is None else {})
        self.b.graph.tensors[x.name] = state[key]
        return x

    def write(self, old: Value, new: Value) -> Value:
        self.b.output(f"{old.name}.next", self.b.cast(new, old.dtype), alias=old.name)
        return new

    def blend(self, key: str, kept: float, x: Value, added: float) -> Value:
        old, e = self.read(key), self.b.elementwise
        return self.write(old, e("add", e("mul", self.b.cast(old, torch.float32), kept), e("mul", x, added)))

    def sgd(self, group: Group, w: Value, g: Value, rate: Value) -> Value:
        e, momentum = self.b.elementwise, float(group["momentum"])
        if group["weight_decay"]:
            g = e("add", g, e("mul", w, float(group["weight_decay"])))
        if momentum:
            velocity = self.blend("momentum_buffer", momentum, g, 1 - group["dampening"])
            g = e("add", g, e("mul", velocity, momentum)) if group["nesterov"] else velocity
        return e("sub", w, e("mul", g, rate))

    def adam(self, group: Group, w: Value, g: Value, rate: Value) -> Value:
        b, e, decay, betas = self.b, self.b.elementwise, float(group["weight_decay"]), list(map(float, group["betas"]))
        if decay and group["decoupled_weight_decay"]:
            w = e("mul", w, e("sub", 1, e("mul", rate, decay)))
        elif decay:
            g = e("add", g, e("mul", w, decay))
        beside = group["capturable"] or group["fused"]
        count = self.read(
            "step", torch.zeros((), dtype=torch.float32, device=self.parameter.device if beside else "cpu")
        )
        count = self.write(count, e("add", count, 1))
        mean = self.blend("exp_avg", betas[0], g, 1 - betas[0])
        square = self.blend("exp_avg_sq", betas[1], e("mul", g, g), 1 - betas[1])
        if group["amsgrad"]:
            greatest = self.read("max_exp_avg_sq")
            square = self.write(greatest, e("maximum", b.cast(greatest, torch.float32), square))
        first, second = (e("neg", e("expm1", e("mul", count, math.log(beta) if beta else -math.inf))) for beta in betas)
        spread = e("add", e("div", e("sqrt", square), e("sqrt", second)), float(group["eps"]))
        return e("sub", w, e("mul", e("div", mean, spread), e("div", rate, first)))


STEPS = {torch.optim.SGD: Update.sgd, torch.optim.Adam: Update.adam, torch.optim.AdamW: Update.adam}


def check_optimizer(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> None:
    if type(optimizer) not in STEPS:
        raise ExportError(f"tcc has the steps of torch.optim's SGD, Adam and AdamW, and not of {type(optimizer)}")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ExportError("tcc cannot express a hook on the optimiser's step")
    own = set(module.parameters())
    for group in optimizer.param_groups:
        if not own.issuperset(group["params"]):
            raise ExportError("the optimiser has a tensor that is no parameter of the module")
        is_first = any(optimizer.state.get(x, {}).get("momentum_buffer") is None for x in group["params"])
        if group.get("dampening") and group["momentum"] and is_first:
            raise ExportError("SGD's first step has no dampening, so take that one in PyTorch")


def add_step(b: Builder, optimizer: torch.optim.Optimizer, gradients: dict[Value, Value]) -> None:
    """The learning rates are an argument, so that no run can miss a change to them."""
    by_parameter, groups = {b.graph.tensors[x.name]: x for x in gradients}, optimizer.param_groups
    rates = b.input("lr", torch.empty(len(groups), dtype=torch.float32))
    for i, group in enumerate(groups):
        b.scope = ""
        rate = b.reshape(b.slice(rates, 0, i, i + 1), ())
        for x in (by_parameter[parameter] for parameter in group["params"] if parameter in by_parameter):
            b.scope, update = x.name, Update(b, x, optimizer)
            w, g = b.cast(x, torch.float32), b.cast(gradients[x], torch.float32)
            g = b.elementwise("neg", g) if group["maximize"] else g
            update.write(x, STEPS[type(optimizer)](update, group, w, g, rate))


def add_training(
    b: Builder, loss: Value, as_outputs: bool, limit: float | None, optimizer: torch.optim.Optimizer | None
) -> None:
    graph, b.scope = b.graph, ""
    trained = [x for x in graph.inputs if x.name in graph.tensors and graph.tensors[x.name].requires_grad]
    reached = reached_from(loss, graph.nodes)
    gradients = {x: b.node("grad", [loss, x], x.dtype, x.shape) for x in trained}
    if limit is not None:
        gradients |= clipped(b, {x: g for x, g in gradients.items() if x in reached}, limit)
    for x, gradient in gradients.items() if as_outputs else ():
        b.output(f"{x.name}.grad", gradient, **placed_like(x))
    if optimizer:
        add_step(b, optimizer, {x: g for x, g in gradients.items() if x in reached})
