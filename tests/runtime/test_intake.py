"""Requests are read beside the steps. Gates hold the reading still, so nothing here is timed."""

import threading
from concurrent.futures import Future

import pytest

from marula.messages import Request
from marula.runtime.intake import SMALL_BYTES

LARGE = SMALL_BYTES + 1


def receive(runtime, name, instances, size=0, after=None):
    def read():
        yield after
        return Request(name, instances)

    runtime.receive(name, read(), size)


def step_until(runtime, name):
    while not (events := [event for event in runtime.step() if event.request_id == name]):
        assert runtime.busy
    return events[0]


@pytest.fixture
def watched(start, monkeypatch):
    """Starts a runtime whose `prepare` notes its threads, and holds the prompt "held" until `gate` is set."""
    echo, gate = type(start().task), threading.Event()

    def watched(prepare_threads, **settings):
        monkeypatch.setattr(echo, "prepare_threads", prepare_threads)
        runtime = start(**settings)
        runtime.threads, runtime.gate, runtime.held = {}, gate, threading.Event()

        def prepare(options):
            runtime.threads[options.prompt] = threading.current_thread()
            if options.prompt == "held":
                runtime.held.set()
                gate.wait()
            return echo.prepare(runtime.task, options)

        runtime.task.prepare = prepare
        return runtime

    yield watched
    gate.set()


def test_steps_and_small_requests_go_on_while_large_ones_are_read(watched, finish):
    runtime = watched("many")
    runtime.submit(Request("running", [{"prompt": "running", "steps": 10**9}]))
    runtime.step()
    for number in range(9):
        receive(runtime, f"large {number}", [{"prompt": "held"}] * 30, LARGE)
    receive(runtime, "bad", [{"prompt": "fine"}] * 30 + [{"prompt": ""}], LARGE)
    runtime.held.wait()
    receive(runtime, "small", [{"prompt": "small"}])
    assert step_until(runtime, "small").result["text"] == "small"
    assert runtime.threads["small"] is not threading.current_thread()
    for name in ("running", *(f"large {number}" for number in range(1, 9))):
        runtime.abort(name)
    runtime.gate.set()
    events = finish(runtime)
    assert [event.index for event in events if event.request_id == "large 0"] == list(range(30))
    (refusal,) = (event for event in events if event.request_id != "large 0")
    assert (refusal.request_id, str(refusal.error)) == ("bad", "instances[30].prompt: it is empty")


def test_an_idle_runtime_answers_a_small_request_in_its_next_step(watched):
    runtime = watched("many")
    receive(runtime, "small", [{"prompt": "small"}])
    assert [event.result["text"] for event in runtime.step()] == ["small"]
    assert runtime.threads["small"] is threading.current_thread()


def test_a_task_that_says_nothing_of_threads_sees_only_one(watched, finish):
    runtime = watched("step")
    receive(runtime, "good", [{"prompt": str(n)} for n in range(50)], LARGE)
    receive(runtime, "bad", [{"prompt": "fine"}, {"prompt": ""}], LARGE)
    events = finish(runtime)
    assert [str(event.error) for event in events if event.error] == ["instances[1].prompt: it is empty"]
    assert sum(event.request_id == "good" for event in events) == 50
    assert set(runtime.threads.values()) == {threading.current_thread()}


def test_a_task_with_one_preparing_thread_never_has_two(watched, finish):
    runtime = watched("one")
    receive(runtime, "first", [{"prompt": "held"}], LARGE)
    runtime.held.wait()
    receive(runtime, "second", [{"prompt": "second"}], LARGE)
    assert [runtime.step() for _ in range(10)] == [[]] * 10
    assert "second" not in runtime.threads
    runtime.gate.set()
    assert {event.result["text"] for event in finish(runtime)} == {"held", "second"}


def test_reading_may_wait_for_other_work(watched):
    runtime, other = watched("many"), Future()
    receive(runtime, "it", [{"prompt": "it"}], after=other)
    assert (runtime.step(), runtime.busy) == ([], True)
    other.set_result(None)
    assert step_until(runtime, "it").result["text"] == "it"


def test_jobs_for_the_adapter_root_are_prepared_beside_the_steps(watched, finish, save_adapter, tmp_path):
    for name in "abc":
        save_adapter(tmp_path / "root" / name, name.upper())
    runtime = watched("many", adapter_root=str(tmp_path / "root"), max_loaded_adapters=1)
    receive(runtime, "left", [{"prompt": "held", "adapter": "a"}] * 3, LARGE)
    while not runtime.held.is_set():
        runtime.step()
    receive(runtime, "small", [{"prompt": "small"}])
    assert step_until(runtime, "small").result["text"] == "small"
    runtime.abort("left")
    runtime.gate.set()

    names = ["b"] * 20 + ["c", "base", "b", "a"]
    receive(runtime, "mixed", [{"prompt": "x", "adapter": name} for name in names], LARGE)
    receive(runtime, "bad", [{"prompt": prompt, "adapter": "c"} for prompt in ("y", "", "y")], LARGE)
    events = finish(runtime)
    notes = [event.result["note"] for event in events if event.request_id == "mixed"]
    assert notes == ["B"] * 20 + ["C", None, "B", "A"]
    assert [str(event.error) for event in events if event.error] == ["instances[1].prompt: it is empty"]
