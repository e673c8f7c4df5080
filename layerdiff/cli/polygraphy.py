"""Polygraphy's flags: the common ones work, and the others say what to type."""

from typing import Any

from layerdiff.core.errors import InputError

_HINTS = {
    ("--onnx-outputs", "--trt-outputs"): "every tensor is marked without it; `layerdiff mark` chooses some",
    (
        "--save-outputs",
        "--save-results",
        "--save-inputs",
    ): "use --save DIR to keep a run, or --json FILE for its report",
    ("--val-range",): "draw the samples in a loader, and give it as --inputs FILE.py",
    ("--data-loader-func-name",): "name the function after its file: --data-loader-script FILE.py:FUNCTION",
    (
        "--int8",
        "--fp8",
    ): "give the quantized model as --candidate-model, or an engine as --candidate with --precision int8",
    ("--providers", "--execution-providers"): "use --candidate ort:NAME, such as ort:cuda",
    ("--pool-limit", "--memory-pool-limit"): "use --workspace SIZE",
    ("--fail-fast",): "`layerdiff bisect` stops at the first fault",
    ("--validate",): "new NaN and Inf are always reported",
    ("--check-error-stat",): "use --max-error for the relative L2 error, or --atol and --rtol for each element",
    ("--strongly-typed", "--use-gpu", "--model-type"): "leave it out; layerdiff sets it where it is needed",
    (
        "--precision-constraints",
        "--layer-precisions",
    ): "give your pins in --like-trtexec, or let `layerdiff fix` find them",
    ("--load-engine",): "give the engine as --candidate",
    ("--verbose", "-v"): "use --all for every layer",
}


def hint(flag: str) -> str | None:
    return next(
        (f"{flag} is Polygraphy's flag. Here, {text}." for flags, text in _HINTS.items() if flag in flags), None
    )


def translate(values: dict[str, Any]) -> None:
    """Fold the hidden flags into the options that they stand for."""
    trt, onnxrt, saved = (values.pop(name) for name in ("trt", "onnxrt", "load_outputs"))
    lowered = [name for name in ("fp16", "bf16", "tf32") if values.pop(name)]
    runner = next((name for name, given in (("trt", trt), ("ort", onnxrt)) if given), None)
    meant = {
        "candidate": runner or saved,
        "reference": saved if runner else None,
        "precision": next(iter(lowered), None),
    }
    for name, value in meant.items():
        if value and values[name] not in (None, value):
            raise InputError(
                f"--{name} {values[name]} clashes with a Polygraphy flag that means --{name} {value}. Give one."
            )
        values[name] = values[name] or value
