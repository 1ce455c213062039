"""Prefixes of lookup keys. A key is a prefix and an id, and identifies one event of a team.

Keys are stored with the log, so the values must not change.
"""

COMMAND = "c:"  # the first event that a command stored
MESSAGE_ACCEPTED = "m:"
MESSAGE_CONSUMED = "t:"
HELD_REQUEST = "h:"  # the `RouteOpened` that holds a message, by the id of that message
ROUTE_OPENED = "r:"
ROUTE_ANSWERED = "a:"  # followed by `ROUTE_ID:REVISION`
APPROVAL_REQUESTED = "p:"
APPROVAL_DECIDED = "d:"
APPROVAL_CLOSED = "x:"
JOB_OPENED = "j:"
JOB_CLOSED = "z:"
PLAN_STARTED = "g:"
PLAN_RETRIED = "y:"  # the `PlanStarted` of a retry, by the id of the job that it retries
SCHEDULE_ADDED = "s:"
CHAT_INPUT_RECEIVED = "i:"
CHECK_FINISHED = "k:"  # followed by `ROUTE_ID:ATTEMPT`
CHANGES_RECORDED = "w:"
MERGE_REQUESTED = "q:"
MERGE_LANDED = "l:"
RESPONSE = "u:"  # the `UsageRecorded` that counts a model response
