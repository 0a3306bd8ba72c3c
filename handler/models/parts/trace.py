"""One forward pass of the plain model, recorded call by call, in which parts recognise themselves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..check import Unsupported

# Operations that only look at a tensor, or move its values around.
_LAYOUT_OPERATIONS = {
    *("get", "getitem", "size", "dim", "view", "view_as", "reshape", "flatten", "unflatten", "transpose"),
    *("permute", "squeeze", "unsqueeze", "expand", "contiguous", "chunk", "split", "cat", "stack", "to"),
    *("float", "type_as", "repeat_interleave", "view_as_complex", "view_as_real", "dropout"),
}


@dataclass
class AttentionCall:
    """What a module passed to transformers' attention interface. Tensors are [1, head, token, size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]
    # [token, heads * size]
    output: Tensor


@dataclass(eq=False)
class ModuleCall:
    module: nn.Module
    # Copies of its first tensor argument and its first tensor result, since the model may overwrite them.
    input: Any
    output: Any = None
    tensor_arguments: int = 0
    # What it returned, as it was.
    result: Any = None
    children: list["ModuleCall"] = field(default_factory=list)
    # The arithmetic that it did itself, outside its children, and the Python floats that went into that.
    operations: list[str] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)
    attention: AttentionCall | None = None

    def walk(self) -> Iterator["ModuleCall"]:
        """Every call below this one, children before their parent, and then this one."""
        for child in self.children:
            yield from child.walk()
        yield self


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._stack = [ModuleCall(nn.Module(), None)]
        self._recording = True

    def run(self, model: nn.Module, forward: Callable[[], object]) -> ModuleCall:
        with ExitStack() as hooks:
            for module in model.modules():
                if not isinstance(module, nn.Dropout | nn.Identity):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            with self:
                forward()
        return self._stack[0].children[0]

    def attend(
        self, _: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> Tensor:
        """Stands in for attention, with each token attending to one key."""
        if self._stack[-1].attention:
            raise Unsupported("it attends more than once in a layer")
        with self._paused():
            attended = value[:, :, torch.arange(query.shape[2]) % value.shape[2]]
            output = (
                attended.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous()
            )
            rows = output[0].flatten(1).clone()
        self._stack[-1].attention = AttentionCall(query, key, value, attention_mask, options, rows)
        return output

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.strip("_")
        if self._recording and name not in _LAYOUT_OPERATIONS:
            self._stack[-1].operations.append(name)
            self._stack[-1].constants += [each for each in args if isinstance(each, float)]
        return function(*args, **(kwargs or {}))

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._recording = False
        yield
        self._recording = True

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        with self._paused():
            call = ModuleCall(module, tensors[0].clone() if tensors else None, tensor_arguments=len(tensors))
        self._stack[-1].children.append(call)
        self._stack.append(call)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        call, first = self._stack.pop(), result[0] if isinstance(result, tuple) else result
        with self._paused():
            call.result, call.output = result, first.clone() if isinstance(first, Tensor) else None
            # On several GPUs, accelerate moves a module's input only after `_enter` has seen it.
            if call.input is not None and call.output is not None:
                call.input = call.input.to(call.output.device)


def identical(found: Tensor, expected: Tensor | None) -> bool:
    """For the residual stream, in which a few huge activations would hide a whole sublayer from `same`."""
    return expected is not None and torch.equal(found.flatten().to(expected), expected.flatten())


def same(found: Tensor | None, expected: Tensor | None) -> bool:
    """Whether they hold the same values, in any shape, but for the rounding of a few operations."""
    if found is None or expected is None or found.numel() != expected.numel():
        return False
    tolerance = max(1e-5, 2 * torch.finfo(expected.dtype).eps)
    wanted = expected.flatten().float()
    return bool((found.flatten().to(wanted) - wanted).norm() <= tolerance * wanted.norm())


def computes(call: ModuleCall, activation: Callable[[Tensor], Tensor]) -> bool:
    """Whether the call's module is this activation function."""
    if call.tensor_arguments != 1 or next(call.module.parameters(), None) is not None:
        return False
    # Large values would show a clamp, and small ones tell GELU from its approximation.
    probes = [torch.linspace(-end, end, 64, device=call.input.device) for end in (4, 1000)]
    return all(same(activation(x), call.module(x)) for x in probes)
