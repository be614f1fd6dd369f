"""Removing run-time shape computation from an ONNX graph whose only dynamic dimension is the batch.

ONNX Runtime's CUDA provider leaves the output of `Shape` in host memory, and `GetCpuPreferredNodes` assigns the nodes
that compute with it to the CPU. With `session.disable_cpu_ep_fallback`, as BoxMOT sets it, such a graph is rejected.
"""

from typing import Any

import numpy as np


def remove_shape_nodes(graph: Any) -> None:
    """Give each `Reshape` and `Expand` of a float32 `GraphProto` a constant shape, and delete the unused nodes.

    `graph` is modified in place. A node keeps its computed shape unless its output has exactly one dynamic dimension.
    """
    from onnx.helper import make_node

    shapes = {value.name: _read_shape(value) for value in (*graph.input, *graph.value_info, *graph.output)}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    computed_names = {name for node in graph.node for name in node.output}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type not in ("Reshape", "Expand") or node.input[1] not in computed_names:
            continue
        output = node.output[0]
        shape = shapes.get(output, [])
        if shape.count(-1) != 1:
            continue
        # Reshape infers a size of -1. Expand keeps its input's size where the shape is 1.
        constant_shape = shape if node.op_type == "Reshape" else np.abs(shape)
        node.input[1] = _add_initializer(graph, f"{output}_shape", constant_shape)
        if node.op_type == "Expand" and -1 not in shapes[node.input[0]]:
            node.output[0] = f"{output}_unbatched"
            nodes += _make_zero_nodes(graph, f"{output}_zeros", [min(size, 1) for size in shape])
            nodes.append(make_node("Add", [node.output[0], f"{output}_zeros"], [output], f"{output}_broadcast"))
    _replace_nodes(graph, nodes)


def _read_shape(value: Any) -> list[int]:
    """Return the dimensions of a `ValueInfoProto`, with -1 for a dynamic one."""
    return [size.dim_value if size.HasField("dim_value") else -1 for size in value.type.tensor_type.shape.dim]


def _add_initializer(graph: Any, name: str, values: Any, dtype: type = np.int64) -> str:
    """Add `values` to the ONNX `graph` as a constant tensor of `dtype`, and return its `name`."""
    from onnx.numpy_helper import from_array

    graph.initializer.append(from_array(np.asarray(values, dtype), name))
    return name


def _make_zero_nodes(graph: Any, name: str, shape: list[int]) -> list[Any]:
    """Return ONNX nodes whose output `name` is zeros of `shape`, which is -1 on the batch axis and 1 elsewhere.

    Adding that output to a constant broadcasts it to the batch size without a `Shape` node. The nodes' initializers are
    added to `graph`; the nodes are not.
    """
    from onnx.helper import make_node

    ranges = {"starts": [0, 0, 0], "ends": [1, 1, 1], "axes": [1, 2, 3]}
    slice_inputs = [_add_initializer(graph, f"{name}_{key}", values) for key, values in ranges.items()]
    shape_input = _add_initializer(graph, f"{name}_shape", shape)
    zero_input = _add_initializer(graph, f"{name}_factor", 0, np.float32)
    return [
        make_node("Slice", [graph.input[0].name, *slice_inputs], [f"{name}_pixels"], f"{name}_slice"),
        make_node("Reshape", [f"{name}_pixels", shape_input], [f"{name}_reshaped"], f"{name}_reshape"),
        make_node("Mul", [f"{name}_reshaped", zero_input], [name], f"{name}_multiply"),
    ]


def _replace_nodes(graph: Any, nodes: list[Any]) -> None:
    """Set the nodes of `graph` to those of the topologically sorted `nodes` that its outputs depend on.

    Unused initializers and `value_info` entries are deleted.
    """
    used_names = {value.name for value in graph.output}
    used_nodes = []
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            used_names.update(node.input)
            used_nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(reversed(used_nodes))
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name not in used_names:
                del values[index]
