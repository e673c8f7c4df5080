"""The smallest whole backend, in a package of its own: ONNX's reference evaluator, with a careless Tanh."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from layerdiff.backends.base import Runtime, Traits
from layerdiff.core.errors import RunFailure
from layerdiff.core.report import Side
from layerdiff.data.store import Store
from layerdiff.graph.mark import mark


class Tanh(OpRun):
    def _run(self, x):
        return (np.clip(x, -1, 1),)


class Toy(Runtime):
    label = "Toy"

    def describe(self):
        return Traits(Side(self.settings.name, "Toy 1.0", "1.0", "CPU"))

    def run(self, request):
        proto = mark(request.model, request.marks, typed=False)
        onnx.load_external_data_for_model(proto, str(request.model.folder))
        samples = map(request.inputs.sample, range(len(request.inputs)))
        try:
            evaluator = ReferenceEvaluator(proto, new_ops=[Tanh])
            results = [zip(evaluator.output_names, evaluator.run(None, each), strict=True) for each in samples]
        except Exception as error:
            raise RunFailure(f"Toy failed: {error}", words=str(error)) from None
        return Store.write(self.settings.scratch.new("tensors"), results)


class Unfinished(Runtime):
    label = "Unfinished"

    def describe(self):
        return Traits(Side(self.settings.name))
