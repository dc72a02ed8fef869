"""How arguments are routed, as seen in the tasks that the dispatcher sends."""

import math

import pytest
from pytest import approx
from virtual.script import Script

from coded_exec.codes.layout import layout
from coded_exec.scheduling.broadcast import IN_FRAME, MASTER

MB = 1_000_000
FIRST_WAIT = 0.02 + 3 * 0.01  # for a relay of 1 MB, which is taken to travel at 100 MB/s


def on(nodes, in_flight=1):
    return Script(len(nodes), in_flight, nodes=nodes)


def submit(script, size=MB):
    """A job that needs every worker."""
    script.submit(layout(None, len(script.nodes), len(script.nodes)), size=size)
    return sources(script, len(script.specs))


def sources(script, job):
    """Where each task of the last event finds its argument."""
    tasks = [script.tasks[job, worker] for worker in script.started]
    return {task.worker: "carries" if task.carries else task.source for task in tasks}


def confirm(script, job, relay):
    script.do("relayed", relay, job)
    return sources(script, job)


def finish(script, job):
    for worker in range(len(script.nodes)):
        script.reply(job, worker)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (2047, {0: IN_FRAME, 1: IN_FRAME, 2: IN_FRAME, 3: IN_FRAME}),
        (2048, {0: MASTER, 1: IN_FRAME, 2: IN_FRAME, 3: MASTER}),
        (65_535, {0: MASTER, 1: IN_FRAME, 2: IN_FRAME, 3: MASTER}),
        (65_536, {0: MASTER, 1: "carries", 3: MASTER}),
    ],
)
def test_the_size_of_an_argument_decides_its_route(size, expected):
    assert submit(on("maam"), size) == expected


def test_a_relays_neighbours_wait_for_it_and_then_read_its_memory():
    script = on("aabba")
    assert submit(script) == {0: "carries", 2: "carries"}
    assert script.do("relayed", 0, 7) == [] and confirm(script, 1, 1) == {}
    assert confirm(script, 1, 0) == {1: 0, 4: 0}
    assert confirm(script, 1, 2) == {3: 2}
    assert script.next_tick == math.inf


def test_a_confirmation_of_an_argument_that_has_no_slot_is_ignored():
    script = on("aa")
    submit(script, size=8)
    assert confirm(script, 1, 0) == {}


def test_an_overdue_relay_is_passed_over_and_the_next_is_allowed_longer():
    script = on("aaaabb")
    submit(script.at(1))
    script.at(1.01).do("relayed", 4, 1)
    assert script.next_tick == approx(1 + FIRST_WAIT) and script.tick(1.049) == []
    assert (script.tick(), sources(script, 1)) == (["run 1 on 1"], {1: "carries"})
    assert script.next_tick == approx(1 + 3 * FIRST_WAIT)
    assert (script.tick(), script.next_tick) == (["run 1 on 2"], approx(1 + 6 * FIRST_WAIT))
    assert confirm(script, 1, 0) == {3: 0}
    confirm(script, 1, 1)  # the first to answer stays the node's relay
    script.link(3)
    assert sources(script, 1) == {3: 0}


def test_the_wait_for_a_relay_ends_though_it_has_no_neighbour_to_pass_to():
    script = on("a")
    submit(script)
    assert (script.tick(), script.next_tick) == ([], math.inf)


def test_a_worker_is_not_sent_the_argument_again_while_its_first_copy_is_unconfirmed():
    script = on("a")
    submit(script)
    script.tick()
    assert script.answer("missed", 1, 0) == []
    assert confirm(script, 1, 0) == {0: 0}


@pytest.mark.parametrize(
    ("transfers", "expected"), [([0.1], 0.1), ([9], 0.2), ([0.1, 9], 0.2), ([9, 0.001], 0.001)]
)
def test_the_wait_follows_the_nodes_last_transfer_which_a_pause_at_most_doubles(transfers, expected):
    script = on("ab")
    for job, seconds in enumerate(transfers, 1):
        submit(script.at(10 * job))
        script.at(script.now + seconds).do("relayed", 0, job)
        finish(script, job)
    submit(script.at(100), 2 * MB)
    assert script.next_tick == approx(100.02 + 3 * 2 * min(expected, 0.01), abs=1e-9)
    confirm(script, len(script.specs), 1)
    assert script.next_tick == approx(100.02 + 3 * 2 * expected, abs=1e-9)


def test_the_least_busy_worker_becomes_the_relay():
    script = on("aaa")
    submit(script, size=8)
    script.reply(1, 2)
    script.cancel(1)
    assert submit(script, 65_536) == {2: "carries"}
    script.answer("stopped", 1, 1)
    script.unlink(2)
    assert sources(script, 2) == {1: "carries"}


def test_the_next_relay_is_the_worker_that_is_least_busy_by_then():
    script = on("aaa")
    submit(script, size=8)
    script.cancel(1)
    assert submit(script) == {0: "carries"}
    script.answer("stopped", 1, 2)
    script.tick(1)
    assert sources(script, 2) == {2: "carries"}


def test_a_lost_neighbour_does_not_disturb_the_relay():
    script = on("aaa")
    submit(script)
    assert script.unlink(2) == []
    confirm(script, 1, 0)
    script.link(2)
    assert sources(script, 1) == {2: 0}


def test_a_relay_that_is_lost_after_it_confirmed_is_replaced_and_its_neighbours_are_not_blamed():
    script = on("aaa")
    submit(script)
    confirm(script, 1, 0)
    script.unlink(0)
    script.answer("missed", 1, 1)
    assert sources(script, 1) == {1: "carries"}
    assert script.answer("missed", 1, 2) == []
    assert confirm(script, 1, 1) == {2: 1}


def test_a_worker_that_cannot_read_its_relay_gets_copies_until_a_link_on_its_node_changes():
    script = on("aab")
    submit(script)
    confirm(script, 1, 0)
    script.answer("missed", 1, 1)
    assert sources(script, 1) == {1: IN_FRAME}
    finish(script, 1)
    script.link(2)
    assert submit(script) == {0: "carries", 1: IN_FRAME, 2: "carries"}
    finish(script, 2)
    script.link(0)
    assert submit(script) == {0: "carries", 2: "carries"}


def test_a_worker_that_cannot_read_the_masters_memory_gets_copies():
    script = on("mm")
    submit(script)
    script.answer("missed", 1, 0)
    assert sources(script, 1) == {0: IN_FRAME}
    finish(script, 1)
    assert submit(script) == {0: IN_FRAME, 1: MASTER}


def test_a_task_that_missed_goes_again_ahead_of_those_that_wait():
    script = on("m", in_flight=2)
    for job in 1, 2:
        submit(script, size=8)
        script.cancel(job)
    submit(script)
    submit(script)
    assert script.answer("missed", 3, 0) == ["run 3 on 0"]


def test_a_stopped_task_that_missed_is_not_sent_again():
    script = on("m")
    submit(script)
    script.cancel(1)
    assert script.answer("missed", 1, 0) == [] and submit(script) == {0: MASTER}


@pytest.mark.parametrize("nodes", ["m", "mm", "a"])
@pytest.mark.parametrize("ending", ["stopped", "relinked"])
def test_a_slot_is_reused_only_once_its_job_has_ended_and_its_last_reader_has_answered(nodes, ending):
    script = on(nodes, in_flight=2)
    for job in 1, 2:
        submit(script)
        script.cancel(job)
    assert [script.specs[job].argument.slot for job in (1, 2)] == [0, 1]
    for worker in range(len(nodes)):
        assert 0 not in script.dispatcher.broadcast.free
        script.answer("stopped", 1, worker) if ending == "stopped" else script.link(worker)
    submit(script)
    assert script.specs[3].argument.slot == 0


def test_a_task_with_a_copy_of_its_own_pins_no_slot():
    script = on("a")
    for job in 1, 2:
        submit(script, size=5000)
        script.cancel(job)
    script.answer("stopped", 1, 0)
    assert [script.specs[job].argument.slot for job in (1, 2)] == [0, 0]
    assert script.specs[1].argument.readers == 0


def test_arguments_travel_in_the_frames_once_hung_workers_have_pinned_in_flight_plus_nine_slots():
    script = on("m" * 11)
    for worker in range(11):
        script.unlink(worker)
    for worker in range(11):  # each job leaves one more worker hung
        script.link(worker, loaded={key := 10 + worker})
        script.dispatcher.keys.add(key)
        script.submit(layout(None, 11, 1), key=key, size=MB)
        assert sources(script, worker + 1) == {worker: MASTER if worker < 10 else IN_FRAME}
        script.cancel(worker + 1)
