"""Reading an ONNX file as a list of layers. Exporters make up the names, so only the graph is trusted."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_vocal.errors import UsageError, import_extra


class Layer(NamedTuple):
    """A node that has weights. A `MatMul` with the `Add` after it, or a `Gemm`, is PyTorch's `Linear`."""

    kind: str
    weights: list[Tensor]


def read_layers(path: Path) -> list[Layer]:
    """The layers in the order in which they run."""
    onnx = import_extra("onnx", "pretrained")
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, format="protobuf").graph
    except DecodeError as error:
        raise UsageError("it is not an ONNX file") from error
    layers: list[Layer] = []
    _walk(graph, {}, layers)
    return layers


def of_kind(layers: list[Layer], kind: str, count: int) -> list[list[Tensor]]:
    found = [layer.weights for layer in layers if layer.kind == kind]
    if len(found) != count:
        raise UsageError(f"it has {len(found)} {kind} layers with plain float weights, not {count}")
    return found


def _walk(graph: Any, outer: dict[str, Any], layers: list[Layer]) -> None:
    from onnx.numpy_helper import to_array

    constants = outer | {tensor.name: tensor for tensor in graph.initializer}
    products: dict[str, Layer] = {}
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            constants[node.output[0]] = attributes["value"].t
        elif node.op_type in ("Identity", "Cast") and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type == "If":  # the sinc filters sit in both branches of a test of the input's shape
            _walk(attributes["then_branch"].g, constants, layers)
        elif weights := [torch.tensor(to_array(constants[name])) for name in node.input if name in constants]:
            if node.op_type == "MatMul":
                products[node.output[0]] = Layer("Linear", [weights[0].mT])
                layers.append(products[node.output[0]])
            elif node.op_type == "Add" and (product := products.keys() & node.input):
                products[product.pop()].weights.append(weights[0])
            elif node.op_type == "Gemm":
                transposed = "transB" in attributes and attributes["transB"].i
                layers.append(Layer("Linear", [weights[0] if transposed else weights[0].mT, *weights[1:]]))
            else:
                layers.append(Layer(node.op_type, weights))
