"""How the outputs' error grows over the steps and, for a decoder, what it does to the choice of tokens."""

import math

import numpy as np

from layerdiff.core.report import Generation, TokenChange
from layerdiff.data.feedback import last_position
from layerdiff.diagnosis.limit import Standing
from layerdiff.numerics.formats import Array
from layerdiff.numerics.metrics import divergences, log_probabilities


def generation_of(overall: Standing) -> Generation | None:
    session, steps = overall.session, overall.session.numbering.steps
    if steps is None:
        return None
    errors = [0.0] * steps
    for gap in overall.gaps:
        errors[gap.sample % steps] = max(errors[gap.sample % steps], gap.error)
    generation = Generation(steps, len(overall.samples) // steps, errors)
    if session.greedy and session.greedy.logits in overall.run:
        with np.errstate(all="ignore"):
            _add_decoding(generation, overall, session.greedy.logits)
    return generation


def _add_decoding(generation: Generation, overall: Standing, logits: str) -> None:
    """Both sides were fed the reference's tokens, so every step compares two predictions from one text."""
    kl: list[float] = []
    chances: list[tuple[float, float]] = []  # each side's log-probability of the reference's token
    changes: list[TokenChange] = []
    for sample in overall.samples:
        ours, theirs = (last_position(side.get(logits, sample)) for side in (overall.run, overall.expected))
        if ours.shape != theirs.shape:
            return
        ours, theirs = log_probabilities(ours, theirs)
        step = sample % generation.steps
        if step == 0:
            generation.tokens += [[] for _ in theirs]
        kl += divergences(ours, theirs).tolist()
        for sequence, (mine, right) in enumerate(zip(ours, theirs, strict=True), len(generation.tokens) - len(theirs)):
            token = int(right.argmax())
            generation.tokens[sequence].append(token)
            chances.append((mine[token], right[token]))
            if mine.argmax() != token or np.isnan(mine).any():
                changes.append(_change(overall, sequence, step, mine, right))
    generation.sequences = len(generation.tokens)
    generation.different_tokens, generation.top1_agreement = len(changes), (len(kl) - len(changes)) / len(kl)
    generation.first_difference = min(changes, key=lambda each: each.step, default=None)
    generation.first_different_step = generation.first_difference.step if generation.first_difference else None
    _add_statistics(generation, np.array(kl), *np.array(chances).T)
    if tokenizer := overall.session.tokenizer:
        generation.text = [tokenizer.decode(tokens) for tokens in generation.tokens]


def _change(overall: Standing, sequence: int, step: int, mine: Array, right: Array) -> TokenChange:
    wanted, chosen = int(right.argmax()), int(mine.argmax())
    margins = float(right[wanted] - right[chosen]), float(mine[chosen] - mine[wanted])
    change = TokenChange(sequence, step, wanted, chosen, *margins)
    if tokenizer := overall.session.tokenizer:
        change.reference_text, change.candidate_text = tokenizer.decode([wanted]), tokenizer.decode([chosen])
    return change


def _add_statistics(generation: Generation, kl: Array, ours: Array, theirs: Array) -> None:
    generation.mean_kl, generation.max_kl = float(kl.mean()), float(kl.max())
    generation.median_kl = float(np.median(kl))
    generation.p99_kl = float(np.quantile(kl, 0.99, method="higher"))
    if len(kl) > 1:
        generation.mean_kl_uncertainty = float(kl.std(ddof=1)) / math.sqrt(len(kl))
    changes = np.exp(ours) - np.exp(theirs)
    generation.mean_delta_p, generation.rms_delta_p = float(changes.mean()), float(np.sqrt(np.mean(changes**2)))
    generation.perplexity_ratio = float(np.exp(np.mean(theirs - ours)))
