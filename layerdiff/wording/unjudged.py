"""What could not be judged, or only by the runtime under test."""

from layerdiff.core.text import count, listing, quoted
from layerdiff.diagnosis.rules import unjudged
from layerdiff.wording.say import say


@say.register
def _unverified(fact: unjudged.Unverified) -> str:
    ops, names = dict.fromkeys(node.op for node in fact.nodes), [node.name for node in fact.nodes]
    return (
        f"Only ONNX Runtime can evaluate {count(len(names), 'node')} ({listing(ops, 3)}: {quoted(names, 2)}), and it "
        "ran them, so a fault in its own kernels would not show there. Another --candidate checks them."
    )
