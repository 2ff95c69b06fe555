"""Write an ONNX graph as arithmetic. A Python float becomes a double, and an int an int64."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partialmethod
from itertools import count
from typing import Any

import numpy as np

from fieldwise._version import __version__
from fieldwise.errors import FieldwiseError, needing, quoted

with needing("onnx"):
    import onnx
    from onnx import compose, helper, numpy_helper

OPSET = 20  # the first with StringSplit and RegexFullMatch
OUTPUT = "prediction"
MAX_BYTES = 2**31 - 2**24  # a protobuf holds 2 GiB, and the nodes need some of it
_ML = "ai.onnx.ml"
_RUNTIME = "com.microsoft"  # the operators that only onnxruntime has
_OWN = "fieldwise/"  # starts every name but those of the inputs and the output


def _type_of(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype is str else dtype))


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    name: str

    def apply(self, operator: str, *others: Any, **attributes: Any) -> Tensor:
        return self.graph.op(operator, self, *others, **attributes)

    __add__ = partialmethod(apply, "Add")
    __sub__ = partialmethod(apply, "Sub")
    __mul__ = partialmethod(apply, "Mul")
    __truediv__ = partialmethod(apply, "Div")
    __matmul__ = partialmethod(apply, "MatMul")
    __lt__ = partialmethod(apply, "Less")
    __gt__ = partialmethod(apply, "Greater")
    __ge__ = partialmethod(apply, "GreaterOrEqual")
    __and__ = partialmethod(apply, "And")
    __or__ = partialmethod(apply, "Or")
    __invert__ = partialmethod(apply, "Not")
    __getitem__ = partialmethod(apply, "Gather")
    equals = partialmethod(apply, "Equal")
    where = partialmethod(apply, "Where")

    def __floordiv__(self, other: float) -> Tensor:
        return (self / other).apply("Floor")

    def __mod__(self, other: float) -> Tensor:
        return self - self // other * other

    def squared(self) -> Tensor:
        return self * self

    def to(self, dtype: Any) -> Tensor:
        return self.apply("Cast", to=_type_of(dtype))

    def sum(self, *axes: int, keep: bool = False) -> Tensor:
        return self.apply("ReduceSum", axes, keepdims=keep)

    def with_axis(self, axis: int) -> Tensor:
        return self.apply("Unsqueeze", [axis])

    def reshape(self, shape: Any) -> Tensor:
        return self.apply("Reshape", shape, allowzero=1)

    def flat(self) -> Tensor:
        return self.reshape([-1])

    def shape(self, **axes: int) -> Tensor:
        return self.apply("Shape", **axes)

    def filled(self, value: Any) -> Tensor:
        """A tensor of this one's shape."""
        return self.graph.op("Expand", value, self.shape())

    def look_up(self, keys: Sequence[str] | np.ndarray) -> Tensor:
        """Each element's position among `keys`, which are texts or int64, or −1."""
        if not len(keys):
            return self.filled(-1)
        if isinstance(keys, np.ndarray):
            self.graph.reserve(16 * len(keys))
            table: dict[str, Any] = {"keys_int64s": keys.tolist()}
        else:
            table = {"keys_strings": [key.encode() for key in keys]}
            self.graph.reserve(sum(map(len, table["keys_strings"])) + 10 * len(keys))
        return self.apply("LabelEncoder", domain=_ML, values_int64s=range(len(keys)), default_int64=-1, **table)


def _drop_unused(graph: onnx.GraphProto) -> None:
    """Nodes and constants that the output does not need. Runtimes warn of them."""
    needed = {OUTPUT}
    for i in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[i].output):
            del graph.node[i]
        else:
            needed.update(graph.node[i].input)
    for i in reversed(range(len(graph.initializer))):
        if graph.initializer[i].name not in needed:
            del graph.initializer[i]


class Graph:
    def __init__(self) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "fieldwise", [], []),
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(_ML, 2)],
            ir_version=9,
            producer_name="fieldwise",
            producer_version=__version__,
        )
        self._numbers, self._n_bytes = count(), 0
        self._zero = self.constant([0.0])  # passes through each check in turn, and is added to the output

    def _name(self) -> str:
        return f"{_OWN}{next(self._numbers)}"

    def reserve(self, n_bytes: int) -> None:
        self._n_bytes += n_bytes
        if self._n_bytes > MAX_BYTES:
            raise FieldwiseError(
                "The model is larger than the 2 GiB that an ONNX file can hold. "
                "Train it with fewer factors, or a higher min_count on the largest columns."
            )

    def input(self, name: str, dtype: Any, shape: Sequence[str | int] = ("rows",)) -> Tensor:
        if not name or name == OUTPUT or name.startswith(_OWN):
            raise FieldwiseError(f"An ONNX input cannot be named {quoted(name)}. Rename the column, and train again.")
        self.model.graph.input.append(helper.make_tensor_value_info(name, _type_of(dtype), shape))
        return Tensor(self, name)

    def numbers(self, name: str, shape: Sequence[str | int]) -> Tensor:
        """Gives the input of doubles with that name, which it adds unless it is there."""
        for known in self.model.graph.input:
            if known.name == name:
                if known.type.tensor_type.elem_type == _type_of(str):
                    raise FieldwiseError(
                        f"{quoted(name)} is read both as text and as numbers, which one ONNX input cannot be. "
                        "Copy the column, and train again."
                    )
                return Tensor(self, name).to(float)
        return self.input(name, float, shape)

    def constant(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, object if isinstance(value, str) else None)
        self.reserve(array.nbytes)
        self.model.graph.initializer.append(numpy_helper.from_array(array, name := self._name()))
        return Tensor(self, name)

    def ops(self, operator: str, n_outputs: int, *inputs: Any, **attributes: Any) -> list[Tensor]:
        names, outputs = [self.constant(value).name for value in inputs], [self._name() for _ in range(n_outputs)]
        self.model.graph.node.append(helper.make_node(operator, names, outputs, **attributes))
        return [Tensor(self, name) for name in outputs]

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        return self.ops(operator, 1, *inputs, **attributes)[0]

    def runtime_op(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        """One of onnxruntime's own operators, for what standard ones cannot do."""
        if all(opset.domain != _RUNTIME for opset in self.model.opset_import):
            self.model.opset_import.append(helper.make_opsetid(_RUNTIME, 1))
        return self.op(operator, *inputs, domain=_RUNTIME, **attributes)

    def concat(self, tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
        return self.op("Concat", *tensors, axis=axis)

    def include(self, other: onnx.GraphProto, inputs: Sequence[Tensor]) -> Tensor:
        """The output of another graph, given its inputs."""
        other = compose.add_prefix_graph(other, f"{self._name()}/")
        self.reserve(sum(len(tensor.raw_data) for tensor in other.initializer))
        graph = self.model.graph
        for tensor, wanted in zip(inputs, other.input, strict=True):
            graph.node.append(helper.make_node("Identity", [tensor.name], [wanted.name]))
        for node in other.node:
            node.ClearField("metadata_props")  # PyTorch's stack traces, with the paths of this machine
        graph.node.extend(other.node)
        graph.initializer.extend(other.initializer)
        return Tensor(self, other.output[0].name)

    def reject(self, bad: Tensor, message: str) -> None:
        """ONNX cannot raise an error, but an index out of range does, and runtimes then show the node's name."""
        n_bad = bad.to(np.int64).flat().sum(0, keep=True)
        self._zero = self._zero.apply("Gather", n_bad, name=f"{message} ({self._name()})")

    def finish(self, prediction: Tensor, classes: list[Any] | None = None) -> onnx.ModelProto:
        """With `classes`, the prediction has a probability for each, and the metadata lists them as JSON."""
        if classes:
            helper.set_model_props(self.model, {"classes": json.dumps(classes)})
        self.model.graph.node.append(helper.make_node("Add", [prediction.name, self._zero.name], [OUTPUT]))
        _drop_unused(self.model.graph)
        self.model.graph.output.append(
            helper.make_tensor_value_info(OUTPUT, _type_of(float), ["rows", len(classes)] if classes else ["rows"])
        )
        return self.model
