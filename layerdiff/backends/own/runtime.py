"""`--candidate FILE.py:FUNCTION`, or a callable: it takes an ONNX file's path, and returns what runs that file."""

import os
from pathlib import Path
from typing import Any

from layerdiff.backends.base import Request, Runtime, Settings, Traits
from layerdiff.backends.recipes import Expectation, LayerdiffRecipe, Recipe
from layerdiff.backends.tensorrt.markable import RETURNABLE
from layerdiff.core.errors import InputError
from layerdiff.core.report import Side
from layerdiff.core.vocabulary import COARSE_FLOATS
from layerdiff.data.store import Store
from layerdiff.graph import files, mark
from layerdiff.graph.model import Model
from layerdiff.hosts.cargo import Results, samples_of, saved_model


class OwnRuntime(Runtime):
    """Nothing is known of it. It gets models as they are, so --precision is only what the user believes."""

    label = "Your runtime"
    honours_types = True  # a fix that works in it works where it is meant to
    carries_state = True
    runs_far = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.picks_own_formats = settings.converted_to is None
        choice = settings.options.candidate
        if callable(choice):
            self._title, self._source = f"{getattr(choice, '__name__', type(choice).__name__)}()", self._pickled(choice)
        else:
            file, _, function = os.fspath(choice).rpartition(":")
            if not file.endswith(".py") or not function:
                raise InputError(
                    f"--candidate {choice} names no function. Write FILE.py:FUNCTION, for one that takes an ONNX "
                    "file's path and returns what runs it."
                )
            self._title, self._source = f"{Path(file).name}:{function}", (self.host.file(file, "candidate"), function)
        self._worker = self.host.worker("layerdiff.backends.own.worker", self._title, settings.options.timeout)

    def _pickled(self, function: Any) -> Any:
        """It goes only to a worker of this interpreter, and nothing like it comes back."""
        import cloudpickle

        advice = "Put it in a file, and give FILE.py:FUNCTION."
        if self.host.is_far:
            raise InputError(f"A callable cannot go to another interpreter. {advice}")
        try:
            return cloudpickle.dumps(function)
        except Exception as error:
            raise InputError(f"The candidate cannot be copied to a worker process: {error}. {advice}") from None

    def describe(self) -> Traits:
        self._worker.describe(source=self._source)
        believed = self.settings.precision
        return Traits(
            Side(self.settings.name, self._title, precision=believed),
            frozenset(each for each in COARSE_FLOATS if each is believed),
            gpu=None,
            unknown_formats=True,
            shader=True,
        )

    def markable(self, model: Model) -> list[str]:
        return mark.markable_in_compiler(model, (*RETURNABLE, "float64"))

    def run(self, request: Request) -> Store:
        _ = self.traits  # a file that does not load is told apart from a refused model
        model, scratch = request.model, self.settings.scratch
        path, target = scratch.new("model") / "model.onnx", scratch.new("tensors")
        path.parent.mkdir()
        try:
            marks = [name for name in request.marks if name in model.producer]
            files.save(model.derive(mark.mark(model, marks, typed=True)), path)
            self._worker.call(
                "run",
                source=self._source,
                model=saved_model(path),
                takes=[spec.name for spec in model.inputs],
                outputs=model.outputs,
                marks=mark.new_outputs(model, marks),
                inputs=samples_of(request.inputs),
                target=Results(target),
                feedback=request.feedback,
            )
        finally:
            scratch.discard(path.parent)
        return Store.open(target)

    def close(self) -> None:
        self._worker.close()

    @classmethod
    def recipe(cls, side: Side, expectation: Expectation) -> Recipe:
        """The command is typed in the reproducer's folder."""
        file, _, function = side.backend.rpartition(":")
        choice = f"{os.path.abspath(file)}:{function}" if os.path.exists(file) else side.backend
        return LayerdiffRecipe(Side(choice if file else "FILE.py:FUNCTION", precision=side.precision), expectation)
