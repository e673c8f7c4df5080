from layerdiff.views.progress import Pace


def test_the_time_left_follows_the_pace_of_one_activity():
    pace = Pace()
    assert pace.seconds_left("Weighing", 10, 110, now=100) is None
    assert pace.seconds_left("Weighing", 12, 110, now=101) is None  # too early to tell
    assert pace.seconds_left("Weighing", 30, 110, now=110) == 40
    assert pace.seconds_left("Replaying", 50, 110, now=120) is None
    assert pace.seconds_left("Replaying", 0, 0, now=130) is None
