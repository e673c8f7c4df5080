"""The steps' part of a screen: how the error grows and, for a decoder, whether the text changes."""

import json
import math
from collections.abc import Iterator, Sequence

from layerdiff.core.report import Generation, TokenChange
from layerdiff.core.text import count, figure, percent
from layerdiff.views.screen import Screen, error_bars

_BARS = 32
_OFF_THE_SCALE = 10.0  # relative error; NaN and all that is larger get the full bar
_QUOTES = 8  # columns around a text, for its quotes and a few escapes
_LABEL = 18  # columns


def show(screen: Screen, generation: Generation, *, brief: bool) -> None:
    lines = of_decoder(generation, screen.width - _LABEL - _QUOTES, brief=brief)
    for label, text in (("error by step", _by_step(generation.errors)), *lines):
        screen.paragraph(text, f"  {label}", "dim", indent=_LABEL)
    screen.line()


def of_decoder(generation: Generation, longest: int, *, brief: bool = False) -> Iterator[tuple[str, str]]:
    """Lines with their labels. `longest` is for the generated text, in characters."""
    if generation.top1_agreement is None:
        return
    if generation.text:
        text = generation.text[generation.first_difference.sequence if generation.first_difference else 0]
        yield "reference says", _literal(text[:longest]) + ("…" if text[longest:] else "")
    tokens = generation.steps * generation.sequences
    same = f"{tokens - (generation.different_tokens or 0):,} of {tokens:,} ({percent(generation.top1_agreement)})"
    if generation.first_difference is None:
        yield "same token", f"{same}, so greedy decoding gives the same text"
    else:
        yield "same token", f"{same}, with both sides fed the reference's"
        yield "text changes", _change(generation.first_difference, generation.sequences)
    spread = "" if generation.mean_kl_uncertainty is None else f" ± {figure(generation.mean_kl_uncertainty)}"
    if brief:
        yield "KL divergence", f"mean {figure(generation.mean_kl)}{spread}, max {figure(generation.max_kl)}"
        return
    yield (
        "KL divergence",
        (
            f"mean {figure(generation.mean_kl)}{spread}, median {figure(generation.median_kl)}, "
            f"99% {figure(generation.p99_kl)}, max {figure(generation.max_kl)}, on {count(tokens, 'token')}"
        ),
    )
    yield (
        "token's chance",
        (
            f"changes by {100 * (generation.mean_delta_p or 0):+.2g} points on average, "
            f"RMS {100 * (generation.rms_delta_p or 0):.2g}; perplexity {generation.perplexity_ratio:.5g} times as high"
        ),
    )


def _by_step(errors: Sequence[float]) -> str:
    smallest = min(filter(None, errors), default=0.0)
    if not smallest:
        return "none"
    bars, _ = error_bars([min(error or smallest, _OFF_THE_SCALE) for error in errors], _BARS)
    return f"{bars} first {figure(errors[0])}, last {figure(errors[-1])}"


def _change(change: TokenChange, sequences: int) -> str:
    def token(number: int, text: str | None) -> str:
        return f"token {number}" if text is None else f"{_literal(text)} ({number})"

    where = f"step {change.step}" + (f" of sequence {change.sequence}" if sequences > 1 else "")
    wanted, chosen = (
        token(change.reference_token, change.reference_text),
        token(change.candidate_token, change.candidate_text),
    )
    lead = f"at {where}: {wanted} leads by {change.reference_margin:.2g} in the reference's logits"
    if math.isnan(change.candidate_margin):
        return f"{lead}, and the candidate's are NaN"
    if not change.candidate_margin:
        return f"{lead}, and ties with {chosen} in the candidate's"
    return f"{lead}, and {chosen} by {change.candidate_margin:.2g} in the candidate's"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
