"""Decides which of a cluster's workers hold its data, as machines come and go and as the user resizes it.

The supervisor keeps each worker that is *sought* alive, and the mover keeps the data on those that are *seated*. This
file chooses both sets. A cluster seeks its most workers at all times, so those that have no room stay pending in Ray,
where an autoscaler sees them. Each worker goes through these states:

    sought ──it is up, on a node that has lasted──> seated ──a resize has no need of it──> retired
       ^                                              │
       ├─────it has had no room for some seconds──────┤      (or it is dead, and stays unseated)
       └──killed once it holds nothing <── evacuated ─┘      its node is draining

A worker that merely restarts keeps its seat, since that is quicker than moving data. Every change of the seats, or of
their hosts, is a new `Placement`. Data with a given k cannot be spread again, so a worker that holds some is moved by
restarting it, one at a time. With `restarts=0` nothing is restarted, healed or moved, except by a resize.

There is no script for any of this. After each event, `tick` compares what there is with what is wanted.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .members import News, SupervisedWorker
from .placement import Mover, Placement
from .supervisor import Supervisor, WaitEnded

SURVEY_INTERVAL = 0.5  # between looks at Ray's nodes
NO_ROOM_SECONDS = 4.0  # for which a process may be pending on a full Ray, before it counts as having no room
# It counts so after this long anyway, plus a second a worker, as Ray may be full in other ways.
PENDING_SECONDS = 20.0
# Seconds for which a worker that is up waits for its seat, so that those of one node join together.
JOIN_SECONDS = 1.0
# The least time that a start or a resize waits for more than its least workers, where they have room.
START_GRACE = 10.0
# Seconds after which a worker on a draining node is restarted, though its data has not left it.
EVACUATION_SECONDS = 10.0
FLAP_SECONDS = 60.0  # A node that leaves this soon after it joined has flapped.
# New nodes must then last for the first of these before they get work. Each flap doubles that, up to the second.
MIN_PROBATION, MAX_PROBATION = 5.0, 300.0
CALM_SECONDS = 600.0  # without a flap, after which that is forgotten
POLL_INTERVAL = 0.05  # between looks at whether a resize has ended


class ListNodes(NamedTuple):
    """Asks how Ray's nodes stand. The answer is `surveyed`."""


class NodeSurvey(NamedTuple):
    live: Collection[str] = ()
    draining: Collection[str] = ()
    # Those among which we choose for a worker. There are none if it claims resources, since Ray then chooses.
    candidates: Sequence[str] = ()
    # How many workers fit on the nodes that are not draining, with those that run there.
    room: float = math.inf


class Size(NamedTuple):
    least: int
    most: int


@dataclass
class _Resize:
    """The start, or a resize, that a caller is waiting for."""

    expected: int  # how many workers seem to have room
    began: float
    deadline: float  # for the least of them. It is brought forward to the end of the grace once they are up.
    # The size and the sought workers to go back to, or None at the start.
    before: tuple[Size, set[int]] | None
    in_grace: bool = False
    seated: bool = False  # whether the workers are there, so that it now waits for the data


class Membership:
    """Each public method is an event. What is to be done gathers in `actions`, and `tick` is due at `next_tick`."""

    def __init__(self, supervisor: Supervisor, mover: Mover, heals: bool) -> None:
        self.actions: list[ListNodes | WaitEnded] = []
        self.next_tick = math.inf
        self.size = Size(0, 0)
        self.sought: set[int] = set()
        self.draining: frozenset[str] = frozenset()  # the ids of such nodes
        self.error: object = None  # why the last resize failed, if that was its data
        self._supervisor, self._mover, self._heals = supervisor, mover, heals
        self._seated: set[int] = set()
        self._ready_since: dict[int, float] = {}  # of the workers that are waiting for a seat
        # When each lost its seat to a drain, until it is back or has no room.
        self._evacuated: dict[int, float] = {}
        self._resize: _Resize | None = None
        self._survey, self._survey_at = NodeSurvey(), math.inf
        self._joined_at: dict[str, float] | None = None  # by node. It is −∞ for those of the first survey.
        self._probation, self._flapped_at = 0.0, -math.inf
        # By node: how many workers were killed so as to move there. It bounds the moves to a node that takes none.
        self._moves: Counter[str] = Counter()
        mover.expect_healing(heals, 0.0)

    # Queries, for any thread

    def listed(self) -> list[SupervisedWorker]:
        """The workers that users see. With a range, that leaves out those that are only hoped for."""
        sought, seated, fixed = self.sought.copy(), self._seated.copy(), self.size.least == self.size.most
        return [
            member
            for member in list(self._supervisor.members)
            if member.running
            or member.index in seated
            or self._is_pinned(member)
            or (fixed and member.index in sought)
        ]

    def pinned(self) -> set[int]:
        """The workers that hold a shard of data with a given k."""
        return {member.index for member in self._supervisor.members if self._is_pinned(member)}

    # Events

    def resize(self, size: Size, expected: int, seconds: float, now: float) -> None:
        """Also starts the cluster. It ends with a `WaitEnded`, and must leave room for the `pinned` workers."""
        members = self._supervisor.members
        before = self._resize.before if self._resize else (self.size, self.sought) if self.sought else None
        self._resize, self.error = _Resize(expected, now, now + seconds, before), None
        # The workers that stay are those with a shard that cannot move, and then those that are of use now.
        ranked = sorted(
            self.sought, key=lambda i: (not self._is_pinned(members[i]), not members[i].running, i)
        )
        others = (index for index in range(len(members) + size.most) if index not in self.sought)
        self.size, self.sought = size, {*itertools.islice(itertools.chain(ranked, others), size.most)}
        self.tick(now)

    def changed(self, now: float) -> None:
        """Something has happened to a worker."""
        self.next_tick = now

    def surveyed(self, survey: NodeSurvey, now: float) -> None:
        self._survey, self._survey_at, self.draining = (
            survey,
            now + SURVEY_INTERVAL,
            frozenset(survey.draining),
        )
        self._note_nodes(survey.live, now)
        members = self._supervisor.members
        for member in members:
            if member.asked_at is not None and not member.has_no_room:
                limit = PENDING_SECONDS + len(self.sought) if self._has_room() else NO_ROOM_SECONDS
                if now >= member.asked_at + limit:
                    member.has_no_room = True
                    if member.index in self._seated or member.index in self._evacuated:
                        self._supervisor.news.append(News("no_room", member.index))
        self.tick(now)
        if not (self._resize or self._mover.is_busy or self._evacuated or self._is_any_restarting()):
            self._spread(now)

    def tick(self, now: float) -> None:
        if now >= self._survey_at:
            self._survey_at = math.inf  # until the answer comes
            self.actions.append(ListNodes())
        self._seek(now)
        if self._resize and not self._resize.seated:
            self._await_workers(self._resize, now)
        self._update_seats(now)
        self._publish(now)
        if self._resize and self._resize.seated:
            self._await_data(now)
        self._release_workers(now)
        joins = [since + JOIN_SECONDS for since in self._ready_since.values()]
        self.next_tick = min([self._survey_at, now + POLL_INTERVAL if self._resize else math.inf, *joins])

    # Which workers are sought

    def _seek(self, now: float) -> None:
        """Ray gives new room to any pending worker. So while a shard with a given k has none, no other waits."""
        supervisor, members = self._supervisor, self._supervisor.members
        supervisor.grow(max(self.sought, default=-1) + 1)
        pinned = self.pinned() if self.size.least < self.size.most else set()
        giving_way = any(members[index].has_no_room for index in pinned)
        for member in members:
            parked = giving_way and not member.running and member.index not in pinned | self._seated
            if member.index in self.sought and not parked:
                supervisor.seek(member.index, now)
            elif parked:
                supervisor.retire(member.index, now)

    def _await_workers(self, resize: _Resize, now: float) -> None:
        sought = [self._supervisor.members[index] for index in sorted(self.sought)]
        new = [member for member in sought if not resize.before or member.index not in resize.before[1]]
        # A worker that is dead never comes, so a resize counts it as the cluster already did.
        up = sum(member.state == "up" or (member.state == "dead" and member not in new) for member in sought)
        if up >= self.size.least and not resize.in_grace:
            grace = max(START_GRACE, 2 * (now - resize.began))
            resize.in_grace, resize.deadline = True, min(resize.deadline, now + grace)
        troubled = any(member.problem for member in new)
        if not (troubled or up >= resize.expected or now >= resize.deadline):
            return
        if troubled or up < self.size.least:
            self._end_resize(False, now, tuple(member.index for member in sought if member.state != "up"))
            return
        resize.seated = True
        ready = {
            member.index for member in sought if member.state == "up" and member.node_id not in self.draining
        }
        kept = {member.index for member in sought if member.index in self._seated and member.state != "dead"}
        self._seated = (ready | kept) or {member.index for member in sought}

    def _await_data(self, now: float) -> None:
        supervisor = self._supervisor
        leaving = [member.index for member in supervisor.members if member.index not in self.sought]
        if self._mover.errors:
            self.error = next(iter(self._mover.errors.values()))
            self._end_resize(False, now)
        elif not (self._mover.is_busy or any(supervisor.holds(index, movable=True) for index in leaving)):
            self._end_resize(True, now)

    def _end_resize(self, done: bool, now: float, missing: tuple[int, ...] = ()) -> None:
        assert self._resize
        before, self._resize = self._resize.before, None
        if done and before:
            size = " to ".join(map(str, dict.fromkeys(self.size)))
            self._supervisor.news.append(
                News("resized", detail=f"{size} workers, of which {len(self._seated)} run")
            )
        elif before:
            self.size, self.sought = before
            self._seated = {i for i in self.sought if self._supervisor.members[i].running} or self._seated
            self._publish(now)
        elif done and self._heals:
            self._survey_at = now
        self.actions.append(WaitEnded(None, done, missing))

    # Which workers are seated

    def _update_seats(self, now: float) -> None:
        members = self._supervisor.members
        if self._heals:
            left = {i for i in self._seated if members[i].state != "dead" and not members[i].has_no_room}
            self._mover.expect_healing(not all(member.is_gone for member in members), now)
        else:
            left = self._seated
        waiting = (self._resize and not self._resize.seated) or not self.sought
        ready = [
            member.index
            for member in (members[index] for index in self.sought - self._seated if not waiting)
            if member.state == "up" and member.node_id not in self.draining
            if not left or self._has_lasted(member.node_id, now)
        ]
        self._ready_since = {index: self._ready_since.get(index, now) for index in ready}
        if ready and (not left or now >= min(self._ready_since.values()) + JOIN_SECONDS):
            left, self._ready_since = left | {*ready}, {}
        self._seated = left or self._seated  # With no worker left, the data waits where it was.
        self._evacuated = {
            index: since
            for index, since in self._evacuated.items()
            if index in self.sought - self._seated
            and not (members[index].has_no_room or members[index].is_gone)
        }
        self._evacuate(now)

    def _evacuate(self, now: float) -> None:
        """Workers that can come back elsewhere leave at most half at a time, so that jobs at most double in length."""
        members = self._supervisor.members
        draining = [index for index in sorted(self._seated) if self._is_draining(members[index])]
        if self._has_room():
            away = len(self._evacuated)
            draining = draining[: max(0, (len(self._seated) + away) // 2 - away)]
        if draining and any(members[index].running for index in self._seated.difference(draining)):
            self._seated = self._seated.difference(draining)
            self._evacuated |= dict.fromkeys(draining, now)

    def _publish(self, now: float) -> None:
        """A change of hosts alone waits until no worker is restarting, since that is about to change another."""
        last, workers = self._mover.placement, tuple(sorted(self._seated))
        hosts = tuple(self._supervisor.members[index].node_id for index in workers)
        if workers != last.workers or (hosts != last.hosts and not self._is_any_restarting()):
            self._mover.place(Placement(last.epoch + 1, workers, hosts), now)

    # Which processes are ended

    def _release_workers(self, now: float) -> None:
        supervisor = self._supervisor
        for member in supervisor.members:
            holds_nothing = not supervisor.holds(member.index) and member.index not in self._seated
            if member.index not in self.sought:
                if holds_nothing and not self._resize:
                    supervisor.retire(member.index, now)
            elif self._is_draining(member):
                since = self._evacuated.get(member.index, math.inf)
                emptied = (
                    not supervisor.holds(member.index, movable=True) and member.index not in self._seated
                )
                must_restart = emptied or now >= since + EVACUATION_SECONDS or self._seated == {member.index}
                if holds_nothing or (must_restart and self._has_room() and not self._is_any_restarting()):
                    supervisor.move(member.index, now)

    def _spread(self, now: float) -> None:
        """Moves one worker if they lie unevenly on the nodes, by killing it: it restarts on the emptiest.

        Otherwise each lost host would leave more of them on the others, until one held more than n−k. Those on nodes
        that should have none go first.
        """
        up = [m for m in self._supervisor.members if m.state == "up" and m.node_id not in self.draining]
        nodes = self._survey.candidates
        if targets := [node for node in nodes if self._moves[node] < len(up) and self._has_lasted(node, now)]:
            counts, allowed = Counter(member.node_id for member in up), set(nodes)
            emptiest = min(targets, key=lambda node: counts[node])
            mover = max(up, key=lambda m: (m.node_id not in allowed, counts[m.node_id], m.index))
            if mover.node_id not in allowed or counts[mover.node_id] - counts[emptiest] > 1:
                self._moves[emptiest] += 1
                self._supervisor.move(mover.index, now)

    # Nodes

    def _note_nodes(self, live: Collection[str], now: float) -> None:
        known = dict.fromkeys(live, -math.inf) if self._joined_at is None else self._joined_at
        if any(
            node not in live and now < joined + FLAP_SECONDS + self._probation
            for node, joined in known.items()
        ):
            self._probation, self._flapped_at = (
                min(max(MIN_PROBATION, 2 * self._probation), MAX_PROBATION),
                now,
            )
        elif now >= self._flapped_at + CALM_SECONDS:
            self._probation = 0.0
        self._joined_at = {node: known.get(node, now) for node in live}

    def _has_lasted(self, node: str, now: float) -> bool:
        return now >= (self._joined_at or {}).get(node, now) + self._probation

    def _has_room(self) -> bool:
        """Whether one more worker fits on a node that is not draining."""
        return self._survey.room > sum(
            m.running and not self._is_draining(m) for m in self._supervisor.members
        )

    def _is_draining(self, member: SupervisedWorker) -> bool:
        return member.running and member.node_id in self.draining

    def _is_pinned(self, member: SupervisedWorker) -> bool:
        return self._supervisor.holds(member.index, movable=False)

    def _is_any_restarting(self) -> bool:
        """Whether a worker that data depends on is on its way back."""
        return any(
            m.state == "restarting" and not m.has_no_room and (m.index in self._seated or self._is_pinned(m))
            for m in self._supervisor.members
        )
