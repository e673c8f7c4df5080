"""An engine's debug tensors under their ONNX names."""

from collections.abc import Container, Sequence
from pathlib import Path

from layerdiff.data.layers import EngineLayer
from layerdiff.data.store import Store
from layerdiff.graph.engine import onnx_names
from layerdiff.graph.model import Model


def under_onnx_names(
    model: Model, store: Store, layers: Sequence[EngineLayer], already_named: Container[str], folder: Path
) -> Store:
    """Those whose name is in doubt are left out. `already_named` are the tensors that carry their own."""
    if all(name in model.outputs for name in store.names):
        return store
    translated = onnx_names(model, layers)
    sources = {translated[name]: name for name in store.names if name in translated}
    sources |= {name: name for name in store.names if name in already_named}
    samples = (((name, store.get(source, sample)) for name, source in sources.items()) for sample in range(len(store)))
    return Store.write(folder, samples)
