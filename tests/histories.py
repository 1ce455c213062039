"""Random histories, made by the real decisions."""

import random
from contextlib import suppress
from datetime import timedelta

from teamlog.domain.errors import TeamlogError
from teamlog.domain.events.base import CustomEvent
from teamlog.domain.leadership import lease
from teamlog.domain.routes import timeouts
from teamlog.domain.times import format_timestamp
from teamlog.infra.log.repository import TeamRepository
from tests.in_memory_team import NOW, InMemoryTeam
from tests.unit.test_lease import bid

NAMES = "abc"


def random_events(seed, count):
    chance, story = random.Random(seed), InMemoryTeam(agents=NAMES)
    pick = chance.choice

    def some_route():
        return pick([*story.team.ledger.routes] or ["none"])

    def new_leader():
        offer = bid(chance.randrange(1, 4), confirm=True)
        story.then(lease.claim_leadership(story.team, offer, story.team.lease.epoch)[0])

    steps = [
        *[lambda: story.send(pick(["operator", *NAMES]), pick(NAMES), kind=pick(["task", "fyi"]))]
        * 3,
        *[lambda: story.take(pick(NAMES))] * 4,
        *[lambda: story.end(pick(NAMES), pick(["done", "RESULT: é", "NEED: more", ""]))] * 4,
        lambda: story.send("operator", pick(NAMES), after=[some_route()]),
        lambda: story.send(pick(NAMES), pick(NAMES), return_="transfer"),
        lambda: story.cancel("operator", some_route()),
        lambda: story.wait("operator", some_route()),
        lambda: story.then(timeouts.expire_deadline(story, f"route:{some_route()}")),
        lambda: story.then(
            [CustomEvent(pick(["x.ci.passed", "x.ci.failed", "x.note"]), {"n": 1.5})]
        ),
        new_leader,
    ]
    while story.team.version < count:
        with suppress(TeamlogError):
            pick(steps)()
    story.paste("a")
    return [record.event for record in story.records.values()]


def store(workspace, events, seed=0):
    """Each event's time, which now and then goes back; and the live digest after each."""
    chance, library = random.Random(seed), TeamRepository(workspace, writable=True)
    stream, moment, times, digests = library.get_stream("current"), NOW, [], []
    for event in events:
        moment += timedelta(seconds=-900 if chance.random() < 0.002 else chance.randrange(3))
        stream.stage_events([event], "test", timestamp=format_timestamp(moment))
        times.append(format_timestamp(moment)), digests.append(stream.compute_digest())
        if chance.random() < 0.02:
            stream.commit()
            stream.save_snapshot_if_due()
    stream.commit()
    library.log.close()
    return times, digests
