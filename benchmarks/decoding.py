"""A decoding loop that shares no code with layerdiff, to check its figures against."""

import numpy as np
import onnxruntime
from scipy.special import log_softmax

LEVELS = onnxruntime.GraphOptimizationLevel


class Decoder:
    """A model and the cache that it has built so far. A Polygraphy `runner` takes the place of ONNX Runtime."""

    def __init__(self, path, optimized=False, batch=1, runner=None):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = LEVELS.ORT_ENABLE_ALL if optimized else LEVELS.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.length, self.cache, self.runner = 0, {}, runner
        for each in self.session.get_inputs():
            if each.name.startswith("past_key_values."):
                _, heads, _, width = each.shape
                dtype = np.float16 if each.type == "tensor(float16)" else np.float32
                self.cache[each.name] = np.zeros((batch, heads, 0, width), dtype)

    def feed(self, tokens):
        tokens = np.array(tokens, np.int64)
        batch, count = tokens.shape
        start, self.length = self.length, self.length + count
        mask = np.ones((batch, self.length), np.int64)
        positions = np.tile(np.arange(start, self.length, dtype=np.int64), (batch, 1))
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions, **self.cache}
        presents = [name.replace("past_key_values", "present") for name in self.cache]
        if self.runner:
            results = self.runner.infer(inputs)
            logits, *values = (np.array(results[name]) for name in ("logits", *presents))
        else:
            logits, *values = self.session.run(["logits", *presents], inputs)
        self.cache = dict(zip(self.cache, values, strict=True))
        return logits.astype(np.float64)


def decode(original, other, tokens, steps):
    """Feeds both decoders the original's greedy tokens. Step 0 is the prefill."""
    first = dict.fromkeys(["first_different_step", "reference_token", "candidate_token", "margin"])
    agreed, divergences = [], []
    for step in range(steps):
        reference, candidate = (side.feed([tokens])[0, -1] for side in (original, other))
        wanted, got = int(reference.argmax()), int(candidate.argmax())
        if wanted != got and all(agreed):
            first = dict(zip(first, (step, wanted, got, float(reference[wanted] - reference[got])), strict=True))
        agreed.append(wanted == got)
        log_p, log_q = log_softmax(reference), log_softmax(candidate)
        divergences.append(np.exp(log_p) @ (log_p - log_q))
        tokens = [wanted]
    kl = {"mean_kl": float(np.mean(divergences)), "max_kl": float(np.max(divergences))}
    return {"steps": steps, **first, "top1_agreement": sum(agreed) / steps, **kl}
