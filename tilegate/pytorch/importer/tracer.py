"""Records the ATen ops that Python code calls, as a functional graph of core ATen.

All of a model's code runs, so whatever sets one layer apart is seen. The slow work, decomposing an op and
inferring its symbolic shapes, is done once for each op and types of operands, and kept as a template.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tilegate.pytorch.importer import complex_pairs
from tilegate.pytorch.importer.aliasing import Memory, Traced
from tilegate.pytorch.importer.nodes import HELD, UPDATE, value_of
from tilegate.pytorch.importer.recording import SYMBOLIC, Recording, Result, Template

aten = torch.ops.aten

_CPU = torch.device("cpu")
_READ_VALUES = {aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default}


class Tracer(TorchDispatchMode):
    """It needs inference mode, in which ops such as `linear` arrive whole."""

    supports_higher_order_operators = True

    def __init__(
        self, rules: Mapping[Any, Any], shape_env: Any, device: torch.device, origin: Callable[[], Any]
    ) -> None:
        """Tensors say that they are on `device`, but the graph is the same for all."""
        super().__init__()
        self.recording, self.literals = Recording(), dict[int, Tensor]()
        self.memories: dict[Node, Memory] = {}
        """Those of the arguments and the weights."""
        self._rules, self._device, self._origin = rules, device, origin
        self._fake_mode = FakeTensorMode(shape_env=shape_env, allow_fallback_kernels=False)
        self._fake_mode.cache_enabled = False  # templates leave it nothing to answer
        self._fakes: dict[Any, Tensor] = {}
        self._templates: dict[Any, Template] = {}
        self._adopted: dict[int, Traced] = {}
        self._within: tuple[Any, ...] = ()
        """The ops that are being decomposed. A rule may call its own op, and mean the plain one."""

    def argument(self, shape: Sequence[Any], dtype: torch.dtype) -> Traced:
        with self._fake_mode:
            fake = self._unique(torch.empty(shape, dtype=dtype))
        return self._outside(fake, self.recording.placeholder(fake))

    def adopt(self, tensor: Tensor) -> Traced:
        """What stands for a tensor that has values."""
        if id(tensor) not in self._adopted:
            if (key := _layout(tensor, 0)) not in self._fakes:
                with self._fake_mode:
                    self._fakes[key] = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            fake = self._fakes[key]
            self._adopted[id(tensor)] = self._outside(fake, self.recording.held(tensor, fake))
        return self._adopted[id(tensor)]

    def _outside(self, fake: Tensor, placeholder: Node) -> Traced:
        traced = Traced(fake, placeholder, self._device)
        if not self._within:
            self.memories[placeholder] = traced.memory
        return traced

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not self._within:
            self.recording.origin = self._origin()
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise RuntimeError(f"{op} cannot be compiled; use plain ops, such as torch.where")
        if not self._within and complex_pairs.concern(op, arguments, keywords or {}):
            with self:
                return complex_pairs.apply(op, arguments, keywords or {}, self._as_complex)
        if op is aten.lift_fresh.default and not isinstance(arguments[0], Traced):
            return self._literal(*arguments)
        if op in _READ_VALUES and self._is_literal(node := self._traced(arguments[0]).read()):
            return op(_evaluated(node))
        if torch.Tag.inplace_view in op.tags:
            with self:
                arguments[0].become(_functional(op)(*arguments, **keywords or {}))
            return arguments[0]
        return self._call(op, arguments, keywords or {})

    def _as_complex(self, pairs: Tensor) -> Tensor:
        with _disable_current_modes():
            return self._call(aten.view_as_complex.default, [pairs], {})

    def _call(self, op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        given: list[Tensor] = []
        key = op, self._within, torch.get_default_dtype(), self._key((arguments, *keywords.items()), given)
        tensors = list(map(self._traced, given))
        if (template := self._templates.get(key)) is None:
            symbols = len(self._fake_mode.shape_env.var_to_range)
            template = self._template(op, arguments, keywords, tensors)
            if len(self._fake_mode.shape_env.var_to_range) == symbols:  # or a size depends on values
                self._templates[key] = template
        copies = self.recording.paste(template, [tensor.read() for tensor in tensors])
        for place, node in template.updates.items():
            with self:
                tensors[place].write(copies[node])

        def returned(result: Any) -> Any:
            if not isinstance(result, Result):
                return type(result)(map(returned, result)) if type(result) in (list, tuple) else result
            if result.viewed is None:
                return Traced(result.fake, copies[result.node], self._device)
            if result.is_input:
                return given[result.viewed]
            return Traced(result.fake, copies[result.node], self._device, tensors[result.viewed])

        return returned(template.returned)

    def _key(self, value: Any, tensors: list[Tensor]) -> Any:
        """Equal only where an op cannot tell two values apart. It lists the tensors on the way."""
        if isinstance(value, Tensor):
            tensors.append(value)
            return Tensor, id(self._traced(value).fake)
        if isinstance(value, list | tuple):
            return tuple([self._key(item, tensors) for item in value])
        if isinstance(value, SYMBOLIC):
            return type(value), value.node.expr
        return type(value), repr(value) if isinstance(value, float | complex) else value

    def _traced(self, tensor: Tensor) -> Traced:
        if not isinstance(tensor, Traced):
            return self.adopt(tensor)
        if tensor.node.graph is not self.recording.graph:
            raise RuntimeError("a tensor was kept from an earlier compile of the model, and has no values")
        return tensor

    def _template(self, op: Any, arguments: Any, keywords: Any, tensors: Sequence[Traced]) -> Template:
        outer = self.recording, self._adopted, self._device, self._within
        self.recording, self._adopted, self._device, self._within = Recording(), {}, _CPU, (*outer[-1], op)
        try:
            inputs = [Traced(tensor.fake, self.recording.placeholder(tensor.fake)) for tensor in tensors]
            placeholders, pending = [tensor.node for tensor in inputs], iter(inputs)

            def inner(value: Any) -> Any:
                if isinstance(value, list | tuple):
                    return list(map(inner, value))
                if isinstance(value, Tensor):
                    return next(pending)
                return _CPU if isinstance(value, torch.device) else value

            returned = self._expand(op, inner(arguments), {k: inner(v) for k, v in keywords.items()})
            returned = self._results(op, returned, inputs)
            now = enumerate(tensor.memory.node for tensor in inputs)
            updates = {place: node for place, node in now if node is not placeholders[place]}
            return Template(placeholders, list(self.recording.graph.nodes)[len(inputs) :], updates, returned)
        finally:
            self.recording, self._adopted, self._device, self._within = outer

    def _results(self, op: Any, returned: Any, inputs: Sequence[Traced]) -> Any:
        """Unless an op is made of others, its schema says what shares memory, whatever its rule returns."""
        if isinstance(returned, list | tuple):
            parts = [self._results(op, part, inputs) for part in returned]
            return parts if isinstance(returned, list) else tuple(parts)
        if not isinstance(returned, Tensor):
            return returned
        tensor = self._traced(returned)
        viewed = next((place for place, given in enumerate(inputs) if given.memory is tensor.memory), None)
        node, is_input = tensor.read(), viewed is not None and tensor is inputs[viewed]
        if _is_composite(op) or op._schema.is_mutable:
            return Result(tensor.fake, node, viewed, is_input)
        if op.is_view:
            return Result(tensor.fake, node, 0, False)
        if viewed is not None:
            node = self.recording.add(aten.clone.default, [node], {}, tensor.fake)
        return Result(tensor.fake, node, None, False)

    def _expand(self, op: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if op.namespace == "tilegate" and op._schema.is_mutable:
            return self._update(op, *arguments)
        with self:
            if op._schema.is_mutable and (_functional(op) or not (_is_composite(op) or op in self._rules)):
                return _in_place(op, arguments, keywords)
            returned = self._rules.get(op, op.decompose)(*arguments, **keywords)
        if returned is not NotImplemented:
            return returned
        value = self._infer(op, arguments, keywords)
        if not isinstance(value, Tensor | list | tuple):
            return value
        arguments, keywords = map_aggregate((arguments, keywords), self._as_node)
        node = self.recording.add(op, arguments, keywords, value)
        return Traced(value, node) if isinstance(value, Tensor) else type(value)(self._parts(node))

    def _update(self, op: Any, inputs: list[Traced], updated: list[Traced], arguments: str) -> Any:
        """One of our operators that work in place. Its node also gives the updated arrays."""
        fresh = self._infer(op, [inputs, updated, arguments], {})
        fields = {"inputs": inputs, "arguments": arguments, "_all_bases": updated}
        value = (*fresh, *(tensor.fake for tensor in updated))
        parts = self._parts(self.recording.add(UPDATE, [op], map_aggregate(fields, self._as_node), value))
        for tensor, part in zip(updated, parts[len(fresh) :], strict=True):
            tensor.write(part.node)
        return tuple(parts[: len(fresh)])

    def _parts(self, node: Node) -> list[Any]:
        parts = self.recording.parts(node)
        return [Traced(v, part) if isinstance(v := value_of(part), Tensor) else v for part in parts]

    def _as_node(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return self.recording.number(value)
        return value.read() if isinstance(value, Traced) else value

    def _infer(self, op: Any, arguments: Any, keywords: Any) -> Any:
        arguments, keywords = map_aggregate(
            (arguments, keywords), lambda value: getattr(value, "fake", value)
        )
        with self._fake_mode, enable_python_dispatcher():
            value = op(*arguments, **keywords)
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._unique, value))
        return self._unique(value)

    def _unique(self, fake: Any) -> Any:
        """One object for all tensors of a type, so that keys need not look into symbolic shapes."""
        if not isinstance(fake, Tensor):
            return fake
        return self._fakes.setdefault(_layout(fake, fake.storage_offset()), fake)

    def _literal(self, tensor: Tensor) -> Tensor:
        """What `torch.tensor` has made of Python's numbers."""
        self.literals[id(tensor)] = tensor
        number = tensor.item() if tensor.ndim == 0 and not tensor.is_meta else None
        with self:
            return tensor.clone() if number is None else torch.full((), number, dtype=tensor.dtype)

    def _is_literal(self, node: Node) -> bool:
        """Whether it follows from numbers in the code alone, so that the code may read it."""
        pending, seen = [node], {node}
        for node in pending:
            is_argument = node.op == "placeholder" and id(node.meta.get(HELD)) not in self.literals
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if is_argument or is_random or isinstance(value_of(node), SYMBOLIC):
                return False
            pending += set(node.all_input_nodes) - seen
            seen.update(node.all_input_nodes)
        return True


def _evaluated(node: Node) -> Any:
    @cache
    def value(node: Node) -> Any:
        if node.op == "placeholder":
            return node.meta[HELD].cpu()
        return node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))

    return value(node)


def _layout(tensor: Tensor, offset: Any) -> tuple[Any, ...]:
    sizes = *tensor.shape, *tensor.stride(), offset
    return tensor.dtype, *(size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)


@cache
def _is_composite(op: Any) -> bool:
    return bool(op._can_decompose())


def _in_place(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """An op that writes to its first argument or to `out`, by way of its functional form."""
    if (functional := _functional(op)) is None:
        raise RuntimeError(f"{op} works in place, and has no functional form")
    outs = [keywords.pop(parameter.name) for parameter in op._schema.arguments if parameter.is_out]
    targets = outs or arguments[:1]
    values = arguments[1] if op is aten.copy_.default else functional(*arguments, **keywords)
    for target, value in zip(_listed(targets), _listed([values]), strict=True):
        if outs and target.shape != value.shape:
            target.become(target.new_empty(value.shape))
        if op is aten.copy_.default:
            value = value.to(target.dtype, copy=True).expand(target.shape)
        elif not torch.can_cast(value.dtype, target.dtype) or value.shape != target.shape:
            raise RuntimeError(f"{op} gives {value}, which does not fit {target}")
        target.write(value.to(target.dtype).read())
    return (targets[0] if len(targets) == 1 else tuple(targets)) if op._schema.returns else None


def _listed(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]


@cache
def _functional(op: Any) -> Any:
    """The overload that takes the same arguments, and returns what `op` would write."""

    def parameters(overload: Any) -> list[Any]:
        return [(str(each.type), each.kwarg_only) for each in overload._schema.arguments if not each.is_out]

    name = op._schema.name.partition("::")[2]
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if not o._schema.is_mutable and parameters(o) == parameters(op)), None)
