"""A session never changes; others derive from it."""

import dataclasses

import pytest

from layerdiff.core.options import Options
from layerdiff.graph import files
from layerdiff.session.observe import Observer
from layerdiff.session.opening import open_session
from layerdiff.session.session import BudgetSpent
from tests.support import changed, small


@pytest.fixture
def session():
    model, feeds = small()
    with open_session(model, [feeds, {"x": feeds["x"][:1]}], Options("ort")) as opened:
        yield opened


def test_nothing_of_it_can_be_assigned(session):
    for holder, name in ((session, "inputs"), (session.candidate, "model"), (session.options, "max_error")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(holder, name, None)


def test_a_derived_one_has_its_own_inputs_and_model(session):
    other = files.load(changed(small()[0], "act", "Softsign"))
    assert session.sizes["act_out"] == 4 * 16 * 4
    derived = session.with_inputs(session.store(session.inputs.sample(1))).with_candidate_model(other)
    assert derived.sizes["act_out"] == 16 * 4 and len(session.inputs) == 2 and session.candidate.model is session.model
    assert (derived.build().get("last_out") != session.build().get("last_out", 1)).all()


def test_builds_are_counted_together_and_limited_apart(session):
    limited = session.with_budget(2)
    session.build(), limited.build(), session.experiment(session.model, session.inputs)
    with pytest.raises(BudgetSpent):
        limited.build()
    session.build()
    assert session.builds == limited.builds == 3


def test_an_observation_is_not_changed_by_later_runs(session):
    observer = Observer(session, session.candidate)
    observer.observe(["first_out"])
    early = observer.result()
    observer.observe(["act_out"])
    observer.run_plain()
    assert (list(early.trace.owners), early.plain) == (["first_out"], None)
    assert "act_out" in observer.result().trace and "last_out" in observer.result().shipped
