"""A step's lists."""

from marula.engine.step import Step


def test_decode_tiles_can_be_put_longest_first():
    step = Step(kv_lengths=[5, 90, 1, 2, 7], decode_tiles=[0, 1, 1, 1, 4, 1], prefill_tiles=[2, 2])
    assert step.longest_first().decode_tiles == [1, 1, 4, 1, 0, 1]
