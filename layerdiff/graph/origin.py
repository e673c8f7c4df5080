"""Where in PyTorch a node came from, as far as its exporter wrote that down."""

import re

from layerdiff.graph.model import Model, Node


def module_of(node: Node) -> str | None:
    """The dynamo exporter lists the scopes, ending in the FX node. The older one puts them in the node's name."""
    if scopes := re.findall(r"'([^']*)'", node.metadata.get("pkg.torch.onnx.name_scopes", "")):
        return scopes[-2] if len(scopes) > 1 and scopes[-2] else None
    parts: list[str] = []
    path = node.name.split("/")[1:-1] if node.name.startswith("/") else []
    for part in path:
        if parts and part.startswith(f"{parts[-1]}."):  # a container's child repeats the container's name
            parts.pop()
        parts.append(part)
    return ".".join(parts) or None


def modules_of_weights(model: Model) -> dict[str, str]:
    """What is computed from weights alone, as by a quantizer's nodes, belongs to the module that reads it."""
    found: dict[str, str] = {}
    for node in reversed(model.nodes):
        weights = [name for name in node.reads if name in model.static and name in model.producer]
        if weights and (module := module_of(node) or next(filter(None, map(found.get, node.writes)), None)):
            found |= dict.fromkeys(weights, module)
    return found


def pattern_of(module: str) -> str:
    """The same for a module in each layer: `layers.*.norm1` for `layers.7.norm1`."""
    return ".".join("*" if part.isdigit() else part for part in module.split("."))


def source_of(node: Node) -> str | None:
    """The innermost line outside PyTorch itself."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.metadata.get("pkg.torch.onnx.stack_trace", ""))
    own = [frame for frame in frames if not re.search(r"[\\/]torch[\\/]", frame[0])]
    return ":".join(own[-1]) if own else None
