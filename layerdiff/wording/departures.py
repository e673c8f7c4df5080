"""The flags of --like-trtexec that did not take effect."""

from layerdiff.backends.capabilities import Departure, Obstacle
from layerdiff.core.text import count, listing, quoted
from layerdiff.diagnosis.rules.other_build import OtherBuild
from layerdiff.wording.say import say

_INSTEAD = {"--loadInputs": " Give the samples as --inputs.", "--dynamicPlugins": " Try that library as --plugins."}


@say.register
def _departure(fact: Departure) -> str:
    flags = listing(fact.flags, len(fact.flags))
    if fact.obstacle is Obstacle.UNREAD:
        hints = dict.fromkeys(_INSTEAD.get(flag.partition("=")[0], "") for flag in fact.flags)
        return f"Not honoured, since layerdiff cannot pass it on: {flags}.{''.join(hints)}"
    if fact.obstacle is Obstacle.CONVERTED:
        pinned = f", but for {count(len(fact.names), 'pinned node')} ({quoted(fact.names, 2)})" if fact.names else ""
        return (
            f"{fact.runtime} has no {flags}, so the model's types were converted{pinned}. "
            "A version that has the flag chooses each layer's precision itself."
        )
    return {
        Obstacle.REPLACED: f"Not honoured, since --precision takes its place: {flags}.",
        Obstacle.LACKING: f"Not honoured, since {fact.runtime} has no way to it: {flags}.",
        Obstacle.NO_SCALES: (
            "Not honoured: INT8. With neither --calib nor Q/DQ nodes, trtexec makes up the scales. "
            "Such an engine can be timed, but its outputs are wrong."
        ),
        Obstacle.PRUNING: (
            f"Not honoured: {flags}. trtexec then sets half of the weights to zero. "
            "Such an engine can be timed, but its outputs are wrong unless they were zero already."
        ),
        Obstacle.UNCONSTRAINED: f"Without --precisionConstraints, trtexec passes over {flags}, and so did this build.",
        Obstacle.NO_SUCH_NODE: f"In {flags}, no node matches {quoted(fact.names)}, so that may pin nothing.",
    }[fact.obstacle]


@say.register
def _other_build(fact: OtherBuild) -> str:
    return (
        f"This engine was built without {listing(fact.flags)}, so it says little of yours. "
        "Give your engine, or its saved outputs, as --candidate."
    )
