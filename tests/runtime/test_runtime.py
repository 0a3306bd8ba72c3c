import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from marula.errors import BadRequest, MarulaError, ModelError
from marula.messages import Request

# Joined here, so that no line of source that a traceback shows holds it whole.
SECRET = "my" + " secret"


def request(name, count=1, **options):
    return Request(name, [{"prompt": name} | options] * count)


def test_the_load_is_logged(start, caplog):
    caplog.set_level(logging.INFO)
    start(device="cpu", precision="float32")
    line = r"Loaded \S+model \(text-generation, float32, 1,234,567 parameters\) in [\d.]+ s\. Memory on cpu: "
    assert re.search(line + r"[\d.]+ \w+ resident$", caplog.text)


def test_a_failed_warm_up_shows_its_cause(start, monkeypatch):
    monkeypatch.setattr(type(start().task), "warm_up_instance", {"prompt": "crash in step 7"})
    with pytest.raises(ModelError, match=r"ValueError.*crash in step 7"):
        start()


def test_a_bad_instance_names_its_field_and_queues_nothing(start):
    runtime = start()
    for bad, message in [
        ({"prompt": "x", "steps": True}, "instances[1].steps: Input should be a number"),
        ({"prompt": "x", "weight": False}, "instances[1].weight: Input should be a number"),
        ({"prompt": "x", "weight": float("nan")}, "instances[1].weight: Input should be a finite"),
        ({"prompt": "x", "steps": 1.5}, "instances[1].steps"),
        ({"prompt": "\ud83d"}, "instances[1].prompt: it holds half of a surrogate pair"),
        ({"prompt": "x", "extra": {"a": ["\udc00"]}}, "instances[1].extra: it holds half"),
        ({"prompt": "x", "\ud83d": 1}, r"instances[1].\ud83d: it holds half"),
        ({"prompt": "x", "colour": 1}, "instances[1].colour: unknown field"),
        ({"prompt": "x", "a\n" * 10_000: 1}, r"instances[1].a\na\n"),
        ({"prompt": "x", "adapter": "other"}, "instances[1].adapter: unknown adapter 'other'"),
        ({"prompt": ""}, "instances[1].prompt: it is empty"),
        ({}, "instances[1].prompt: Field required"),
        (None, "instances[1]: it must be an object"),
    ]:
        with pytest.raises(BadRequest) as caught:
            runtime.submit(Request("it", [{"prompt": "fine"}, bad]))
        assert str(caught.value).startswith(message)
        assert len(str(caught.value).encode()) < 300
        assert not runtime.busy
    assert runtime.predict([{"prompt": "😀", "steps": 2.0, "loud": True}])[0]["text"] == "😀"


def test_adapters_are_chosen_by_name(start, save_adapter, tmp_path):
    runtime = start(
        adapter=save_adapter(tmp_path / "a", "A"), adapters={"b": save_adapter(tmp_path / "b", "B")}
    )
    results = runtime.predict([{"prompt": "x", "adapter": name} for name in (None, "default", "b", "base")])
    assert [result["note"] for result in results] == ["A", "A", "B", None]


def test_there_is_no_base_beside_a_merged_adapter(start, save_adapter, tmp_path):
    runtime = start(adapter=save_adapter(tmp_path / "a", "A", init_lora_weights="pissa"))
    with pytest.raises(BadRequest, match="merged"):
        runtime.predict([{"prompt": "x", "adapter": "base"}])


@pytest.mark.parametrize("place", ["prepare", "add"])
def test_a_crash_before_the_step_harms_only_its_request(place, start, finish, caplog):
    runtime = start()
    runtime.submit(request("good", steps=3))
    with pytest.raises(MarulaError) as caught:
        runtime.submit(
            Request("bad", [{"prompt": "fine", "steps": 9}, {"prompt": f"crash in {place} {SECRET}"}])
        )
        raise runtime.step()[0].error
    assert caught.value.status == 500
    assert [(event.request_id, event.result["text"]) for event in finish(runtime)] == [("good", "good")]
    assert f"in {place}" in caplog.text
    assert SECRET not in caplog.text + str(caught.value)


@pytest.mark.parametrize(
    ("prompt", "status", "words"),
    [(f"crash in step {SECRET}", 500, "ValueError"), ("allocate", 503, "memory")],
)
def test_a_failed_step_ends_the_running_requests_and_the_rest_go_on(
    prompt, status, words, start, finish, caplog
):
    runtime = start(max_batch=2)
    for each in (request("finishing"), request("bad", prompt=prompt), request("waiting")):
        runtime.submit(each)
    finishing, bad, waiting = finish(runtime)
    assert (finishing.error.status, bad.error.status, waiting.result["text"]) == (status, status, "waiting")
    assert words in str(bad.error)
    assert SECRET not in caplog.text + str(bad.error)
    assert not runtime.task.jobs


def test_a_huge_request_starves_no_small_one(start):
    runtime = start()
    runtime.submit(request("huge", 5000, steps=100))
    runtime.step()
    runtime.submit(request("small"))
    assert [event.request_id for event in runtime.step()] == ["small"]
    assert (runtime.stats()["running"], runtime.stats()["waiting"]) == (7, 4993)


@pytest.mark.parametrize("place", ["prepare", "add", "step"])
def test_a_model_that_fails_for_everyone_is_found_out(place, start, finish, monkeypatch):
    runtime = start()
    monkeypatch.setattr(runtime.task, place, lambda *_: 1 / 0)
    with pytest.raises(MarulaError, match="ZeroDivisionError while"):
        runtime.predict([{"prompt": "a"}])
    with pytest.raises(ModelError, match="no longer answers: ZeroDivisionError"):
        finish(runtime)


def test_an_id_cannot_take_over_another_request(start, finish):
    runtime = start()
    runtime.submit(request("it"))
    with pytest.raises(BadRequest, match="same id"):
        runtime.submit(request("it", prompt="other"))
    assert [event.result["text"] for event in finish(runtime)] == ["it"]


def test_every_instance_is_answered_once_unless_its_request_is_aborted(start, finish):
    runtime = start(max_batch=4)

    @given(
        st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3), st.none() | st.integers(0, 5)), max_size=8)
    )
    def check(plan):
        events, aborted = [], set()
        for number, (count, steps, victim) in enumerate(plan):
            runtime.submit(request(str(number), count, steps=steps))
            fresh = runtime.step()
            assert aborted.isdisjoint(event.request_id for event in fresh)
            assert len(runtime.task.jobs) == runtime.stats()["running"] <= 4
            events += fresh
            if victim is not None and victim <= number:
                runtime.abort(str(victim))
                aborted.add(str(victim))
        events += finish(runtime)
        answered = [
            (int(each.result["text"]), each.index) for each in events if each.request_id not in aborted
        ]
        asked = [(n, index) for n, (count, _, _) in enumerate(plan) for index in range(count)]
        assert sorted(answered) == [pair for pair in asked if str(pair[0]) not in aborted]
        assert (runtime.stats()["running"], runtime.stats()["waiting"], runtime.task.jobs) == (0, 0, {})

    check()
