"""Tensors without elements, which record how they are rearranged.

A symbol supports what the layout rules can express, and raises Untranslatable for anything else.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


class Untranslatable(Exception):
    """A conversion does something that no rule can. The text says what.

    `subject` is the name of a tensor that it does it to, if that is known.
    """

    def __init__(self, text: str, *operands: Any) -> None:
        super().__init__(text)
        symbol = next((one for one in operands if isinstance(one, Symbol)), None)
        while symbol is not None and symbol.operation is not None:
            symbol = next(iter(symbol.operation.inputs), None)
        self.subject = None if symbol is None else symbol.source


@dataclass(eq=False)
class Operation:
    """The name of a rule, its settings, and the symbols that it takes and gives."""

    rule: str
    settings: dict[str, Any]
    inputs: list["Symbol"]
    outputs: list["Symbol"] = field(default_factory=list)
    # For a split into parts of size one: the same parts without that dimension, once asked for.
    squeezed: Sequence["Symbol"] = ()


# The libraries test for torch.Tensor, so a symbol must be one. Nothing ever looks at this.
_NOTHING = torch.empty(0, device="meta")
_FUNCTIONS = frozenset(
    {"chunk", "flatten", "narrow", "permute", "reshape", "split", "squeeze", "transpose", "unbind"}
    | {"clone", "unflatten", "unsqueeze"}
)


class Symbol(torch.Tensor):  # type: ignore[misc]
    """Stands for the stored tensor called `source`, or for output `place` of `operation`."""

    source: str | None = None
    operation: Operation | None = None
    place = 0
    # These hide the attributes of the empty tensor underneath.
    shape: Any = None
    dtype: Any = None
    device: Any = _NOTHING.device

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        elif function in (torch.cat, torch.concat, torch.concatenate):
            return _concat(*args, **(kwargs or {}))
        elif function is torch.stack:
            return _stack(*args, **(kwargs or {}))
        elif name in _FUNCTIONS and args and isinstance(args[0], Symbol):
            return getattr(args[0], name)(*args[1:], **(kwargs or {}))
        raise Untranslatable(f"it uses {name}(), and rules only rearrange elements", *args)

    def __repr__(self) -> str:
        return f"Symbol({list(self.shape)})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def contiguous(self, *_: Any, **__: Any) -> "Symbol":
        return self

    clone = detach = contiguous

    def to(self, *args: Any, **kwargs: Any) -> "Symbol":
        if any(isinstance(a, torch.dtype) and a != self.dtype for a in (*args, *kwargs.values())):
            raise Untranslatable("it changes the dtype on the way", self)
        return self

    def new_zeros(self, *size: Any) -> "Symbol":
        return _apply("zeros", {}, [], [_sizes(size)], self.dtype)[0]

    def reshape(self, *shape: Any) -> "Symbol":
        sizes = list(_sizes(shape))
        if -1 in sizes:
            sizes[sizes.index(-1)] = self.numel() // max(-math.prod(sizes), 1)
        if math.prod(sizes) != self.numel():
            raise ValueError(f"the shape {list(self.shape)} cannot become {sizes}")
        base = self
        if self.operation is not None and self.operation.rule == "reshape":
            base = self.operation.inputs[0]
        if sizes == list(base.shape):
            return base
        return _apply("reshape", {"from": list(base.shape), "to": sizes}, [base], [sizes])[0]

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Symbol":
        start, end = self._axis(start_dim), self._axis(end_dim) + 1
        return self.reshape(*self.shape[:start], -1, *self.shape[end:])

    def unflatten(self, dim: int, sizes: Any) -> "Symbol":
        return self.reshape(self.replacing(self._axis(dim), *sizes))

    def unsqueeze(self, dim: int) -> "Symbol":
        dim = range(self.ndim + 1)[dim]
        return self.reshape(*self.shape[:dim], 1, *self.shape[dim:])

    def squeeze(self, dim: int | None = None) -> "Symbol":
        if dim is None:
            return self.reshape([size for size in self.shape if size != 1])
        dim, split = self._axis(dim), self.operation
        if self.shape[dim] != 1:
            return self
        if split is not None and split.rule == "split" and split.settings["dim"] == dim:
            if not split.squeezed and set(split.settings["parts"]) == {1}:
                split.squeezed = split.inputs[0].unbind(dim)
            if split.squeezed:
                return split.squeezed[self.place]
        return self.reshape(self.replacing(dim))

    def permute(self, *dims: Any) -> "Symbol":
        order = [self._axis(dim) for dim in _sizes(dims)]
        if order == list(range(self.ndim)):
            return self
        return _apply("permute", {"dims": order}, [self], [[self.shape[d] for d in order]])[0]

    def transpose(self, dim0: int, dim1: int) -> "Symbol":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def narrow(self, dim: int, start: int, length: int) -> "Symbol":
        dim = self._axis(dim)
        if start == 0 and length == self.shape[dim]:
            return self
        settings = {"dim": dim, "start": start, "stop": start + length}
        return _apply("slice", settings, [self], [self.replacing(dim, length)])[0]

    def split(self, split_size: Any, dim: int = 0) -> Any:
        dim = self._axis(dim)
        size, parts = self.shape[dim], split_size
        if isinstance(parts, int):
            parts = [min(parts, size - start) for start in range(0, size, parts)]
        if sum(parts) != size or min(parts) < 1:
            raise ValueError(f"dim {dim} of {list(self.shape)} has no parts of {list(parts)}")
        if len(parts) == 1:
            return (self,)
        shapes = [self.replacing(dim, part) for part in parts]
        return tuple(_apply("split", {"dim": dim, "parts": list(parts)}, [self], shapes))

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def unbind(self, dim: int = 0) -> Any:
        dim = self._axis(dim)
        shapes = [self.replacing(dim)] * self.shape[dim]
        return tuple(_apply("unstack", {"dim": dim}, [self], shapes))

    def __getitem__(self, index: Any) -> "Symbol":
        items = list(index) if isinstance(index, tuple) else [index]
        # PyTorch pairs up the numbers of several lists, and takes a number beside one for a list.
        picks = [item for item in items if isinstance(item, int | list)]
        if len(picks) > 1 and any(isinstance(item, list) for item in picks):
            raise Untranslatable("it picks elements by several indices at once", self)
        result, dim = self, 0
        for position, item in enumerate(items):
            if item is Ellipsis:
                dim = result.ndim - (len(items) - position - 1)
                continue
            span = range(result.shape[dim])
            if type(item) is int:
                result = result.narrow(dim, span[item], 1).reshape(result.replacing(dim))
                continue
            if isinstance(item, slice) and span[item].step == 1:
                result = result.narrow(dim, span[item].start, len(span[item]))
            elif isinstance(item, list) and all(type(i) is int for i in item):
                result = _concat([result.narrow(dim, span[i], 1) for i in item], dim)
            else:
                raise Untranslatable("it picks elements by a step, a mask or a tensor", self)
            dim += 1
        return result

    def _axis(self, dim: int) -> int:
        return range(self.ndim)[dim]

    def replacing(self, dim: int, *sizes: int) -> list[int]:
        return [*self.shape[:dim], *sizes, *self.shape[dim + 1 :]]


def symbol_for(source: str | None, shape: Sequence[int], dtype: Any) -> Symbol:
    symbol: Symbol = _NOTHING.as_subclass(Symbol)
    symbol.source, symbol.shape, symbol.dtype = source, torch.Size(shape), dtype
    return symbol


def _apply(
    rule: str, settings: dict[str, Any], inputs: list[Symbol], shapes: Any, dtype: Any = None
) -> list[Symbol]:
    if not all(isinstance(one, Symbol) for one in inputs):
        raise Untranslatable("it adds elements that are not in the file", *inputs)
    operation = Operation(rule, settings, inputs)
    for place, shape in enumerate(shapes):
        operation.outputs.append(output := symbol_for(None, shape, dtype or inputs[0].dtype))
        output.operation, output.place = operation, place
    return operation.outputs


def _sizes(arguments: Any) -> Any:
    """PyTorch takes sizes one by one, or as one sequence."""
    return arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int) else arguments


def _concat(tensors: Sequence[Symbol], dim: int = 0) -> Symbol:
    dim = range(tensors[0].ndim)[dim]
    parts = [tensor for tensor in tensors if tensor.shape[dim] > 0] or [tensors[0]]
    if len(parts) == 1:
        return parts[0]
    sizes = [part.shape[dim] for part in parts]
    shape = [*parts[0].shape[:dim], sum(sizes), *parts[0].shape[dim + 1 :]]
    last = getattr(parts[-1], "operation", None)
    if last is not None and last.rule == "zeros":
        settings = {"dim": dim, "from": sum(sizes[:-1]), "to": sum(sizes)}
        return _apply("pad", settings, [_concat(parts[:-1], dim)], [shape])[0]
    return _apply("concat", {"dim": dim, "parts": sizes}, parts, [shape])[0]


def _stack(tensors: Sequence[Symbol], dim: int = 0) -> Symbol:
    shape = list(tensors[0].shape)
    shape.insert(dim := range(len(shape) + 1)[dim], len(tensors))
    return _apply("stack", {"dim": dim}, list(tensors), [shape])[0]
