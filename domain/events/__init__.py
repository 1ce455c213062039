"""Event classes, by feature. Importing this package registers them all in `base.EVENT_TYPES`."""

from teamlog.domain.events import (  # noqa: F401 (importing registers the classes)
    agents,
    approvals,
    changes,
    chat,
    handoffs,
    hosts,
    jobs,
    leadership,
    merges,
    messages,
    notes,
    routes,
    schedules,
    tasks,
    teams,
    usage,
)
