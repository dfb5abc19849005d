"""Products, norms and losses, which reach the compiler whole."""

import math
from typing import Any

import torch
from torch import Tensor

from ..graph import Value
from .rules import B, checked, composed, family, rule, with_dim
from .spelt_attention import as_attention, einsum_as_attention, terms_of


@rule("linear")
def linear(b: B, out: Tensor, x: Any, w: Any, bias: Any = None) -> Any:
    if not out.is_floating_point() or not all(w.shape):
        return NotImplemented
    w = b.reshape(b.value(w), (1, *w.shape)[-2:])
    whole = bias is not None and bias.shape == w.shape[:1]
    args = [b.value(x), w, b.value(bias)] if whole else [b.value(x), w]
    result = b.reshape(b.node("linear", args, out.dtype, (*x.shape[:-1], w.shape[0])), out.shape)
    return result if whole or bias is None else b.elementwise("add", result, b.value(bias))


@rule("addmm")
def addmm(b: B, out: Tensor, bias: Any, x: Any, w: Any, beta: float = 1, alpha: float = 1) -> Any:
    if (beta, alpha) != (1, 1) or not out.is_floating_point() or not all(w.shape):
        return b.traced(scaled_sum, bias, x, w, beta, alpha)
    if bias.shape != out.shape[1:]:
        return b.elementwise("add", matmul(b, out, x, w), b.value(bias))
    return b.node("linear", [b.value(x), b.transpose(b.value(w), [1, 0]), b.value(bias)], out.dtype, out.shape)


def scaled_sum(bias: Tensor, x: Tensor, w: Tensor, beta: float, alpha: float) -> Tensor:
    return x @ w * alpha + bias * beta if beta else x @ w * alpha


@composed("addbmm")
def addbmm(bias: Tensor, x: Tensor, w: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return scaled_sum(bias, x.transpose(0, 1).flatten(1), w.flatten(0, 1), beta, alpha)


@rule("matmul mm bmm")
def matmul(b: B, out: Tensor, x: Any, y: Any) -> Value:
    x = b.reshape(b.value(x), x.shape if len(x.shape) > 1 else (1, *x.shape))
    y = b.reshape(b.value(y), y.shape if len(y.shape) > 1 else (*y.shape, 1))
    if not out.is_floating_point():
        return b.reshape(b.traced(summed_products, x, y), out.shape)
    shape = (*torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    whole = None if -1 in b.varying_dims else as_attention(b, x, y)  # a head's size is fixed
    return b.reshape(whole or b.node("matmul", [x, y], out.dtype, shape), out.shape)


def summed_products(x: Tensor, y: Tensor) -> Tensor:
    return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2, dtype=x.dtype)


@rule("einsum")
def einsum(b: B, out: Tensor, spec: str, xs: list[Any], **_: Any) -> Any:
    terms = terms_of(spec)
    if len(xs) != 2 or len(terms) != 3 or "." in spec or any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    sizes = {(letter, size) for term, x in zip(terms, xs) for letter, size in zip(term, x.shape)}
    if len(sizes) > len(dict(sizes)) or any(x.dtype != out.dtype for x in xs) or not out.is_floating_point():
        return NotImplemented
    values = [b.value(x) for x in xs]
    return einsum_as_attention(b, terms, values) or b.node("einsum", values, out.dtype, out.shape, spec=spec)


@family("softmax log_softmax", _softmax="softmax", _log_softmax="log_softmax")
def softmax(op: str, b: B, out: Tensor, x: Any, dim: int, *_: Any, **__: Any) -> Value:
    return b.reshape(b.like(op, with_dim(b, b.value(x, out.dtype)), dim=dim), out.shape)


@rule("_safe_softmax")
def safe_softmax(b: B, out: Tensor, x: Any, dim: int, *_: Any) -> Value:
    """A row that is all -inf gives zeros, and no NaN reaches a gradient."""
    x = with_dim(b, b.value(x, out.dtype))
    blind = b.reduce("min", b.elementwise("eq", x, -math.inf), dim, keepdim=True)
    weights = b.like("softmax", b.elementwise("where", blind, 0, x), dim=dim)
    return b.reshape(b.elementwise("where", blind, 0, weights), out.shape)


def normalise(op: str, b: B, out: Tensor, x: Any, over: list[int], weight: Any, bias: Any, eps: float) -> Value:
    size = math.prod(over)
    if weight is None and bias is not None:
        weight = torch.ones(size)
    affine = [b.reshape(b.value(part, out.dtype), [size]) for part in (weight, bias) if part is not None]
    rows = b.reshape(b.value(x), (*out.shape[: -len(over)], size))
    return b.reshape(b.like(op, rows, *affine, eps=eps), out.shape)


@rule("layer_norm")
def layer_norm(
    b: B, out: Tensor, x: Any, over: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    return normalise("layer_norm", b, out, x, over, weight, bias, eps)


@rule("native_layer_norm")
def layer_norm_and_statistics(b: B, out: list[Tensor], x: Any, over: list[int], *rest: Any) -> list[Any]:
    statistics = b.traced(mean_and_scale, x, list(range(-len(over), 0)), rest[-1])
    return [layer_norm(b, out[0], x, over, *rest), *(b.cast(y, z.dtype) for y, z in zip(statistics, out[1:]))]


def mean_and_scale(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.detach().float(), dims, correction=0, keepdim=True)
    return mean, (variance + eps).rsqrt()


@composed("_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """PyTorch's multiplies by n / (n - 1), which no size at run time can give."""
    whole = torch._decomp.decompositions._native_batch_norm_legit_functional
    *results, new = whole(x, weight, bias, mean, variance, training, momentum, eps)
    if training:
        count, own = x.numel() // x.shape[1], torch.var_mean(x.float(), [0, *range(2, x.dim())], correction=0)[0]
        new = (momentum * (own + own / (count - 1)) + (1 - momentum) * variance).to(new.dtype)
    return *results, new


@rule("rms_norm")
def rms_norm(b: B, out: Tensor, x: Any, over: list[int], weight: Any = None, eps: float | None = None) -> Value:
    return normalise("rms_norm", b, out, x, over, weight, None, torch.finfo(torch.float32).eps if eps is None else eps)


@rule("cross_entropy_loss")
def cross_entropy(
    b: B,
    out: Tensor,
    logits: Any,
    labels: Any,
    weight: Any = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0,
) -> Any:
    if weight is not None or smoothing or labels.dtype.is_floating_point:
        return NotImplemented
    rank = len(logits.shape)
    logits = b.transpose(b.value(logits), [0, *range(2, rank), 1][:rank])
    labels = checked(b, labels, logits.shape[-1], but=ignored, what="a label")
    counted = b.elementwise("ne", labels, ignored)
    labels = labels if ignored < 0 else b.elementwise("where", counted, labels, -1)
    loss = b.node("cross_entropy", [logits, labels], torch.float32, labels.shape)
    if reduction:
        loss = b.reduce("sum", loss)
    if reduction == 1:
        loss = b.elementwise("div", loss, b.reduce("sum", b.cast(counted, torch.float32)))
    return b.cast(loss, out.dtype)


@family(
    "",
    **{
        "torch_nn::_linear_cross_entropy_batch_chunked": "reduced",
        "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction": "each",
    },
)
def linear_cross_entropy(
    kind: str, b: B, out: Any, x: Any, w: Any, labels: Any, bias: Any, weight: Any, *keys: Any
) -> Any:
    """The logits stay in f32. The other arguments and results serve PyTorch's own chunks."""
    how, ignored, smoothing = keys[:3] if kind == "reduced" else ("none", keys[0], 0)
    logits = b.node("linear", [b.value(x), b.value(w)], torch.float32, (*x.shape[:-1], w.shape[0]), dtype="f32")
    logits = logits if bias is None else b.elementwise("add", logits, b.value(bias, torch.float32))
    weight = None if weight is None else b.value(weight, torch.float32)
    options = {"ignore_index": ignored, "reduction": how, "label_smoothing": smoothing}
    loss = b.cast(b.traced(torch.nn.functional.cross_entropy, logits, labels, weight, **options), x.dtype)
    return [loss, None, None, None] if kind == "reduced" else loss
