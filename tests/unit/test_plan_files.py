"""A malformed plan file is rejected with the line number and the cause."""

from pathlib import Path

import pytest

from teamlog.domain.errors import TeamlogError
from teamlog.infra.config.plan_files import parse_plan, read_plan

PLAN = """\
title: Review
nodes:
  - id: speed
    task: Time it.
  - id: verdict
    after: speed
    task: Decide.
"""


def read_plan_text(text):
    return read_plan(parse_plan(Path("plan.yaml"), text), lambda step: step)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (f"```yaml\n{PLAN}```\n", ":1: this is a Markdown code fence"),
        (f"{PLAN}```\n", ":8: this is a Markdown code fence"),
        (PLAN.replace("  - id: speed", "\t- id: speed"), ":3: it is indented with a tab"),
        (PLAN.replace("title: ", "title:\xa0"), ":1: it has a no-break space"),
        (PLAN.replace("id: ", "id:\xa0"), ":3: it has a no-break space"),
        (PLAN.replace("task: D", "task:\xa0D"), ":7: it has a no-break space"),
        (PLAN.replace("  ", "\xa0\xa0"), ":3: it has a no-break space"),
        ("nodes:\n- id:\xa0a\n", ":2: it has a no-break space"),
        (PLAN.replace("id: speed", "id: speed."), "no node 'speed'. Did you mean speed.?"),
        (PLAN.replace("id: speed", "id: \uff53\uff50\uff45\uff45\uff44"), "Did you mean \uff53"),
        (PLAN.replace("Time", "\x1b[1mTime"), ":4: it has the control character U+001B"),
        ("", ":1: the plan is empty"),
        (" \n\n", ":1: the plan is empty"),
    ],
    ids=range(13),
)
def test_the_error_names_the_line_and_the_cause(text, expected_error):
    with pytest.raises(TeamlogError) as raised:
        read_plan_text(text)
    assert expected_error in raised.value.message


def test_a_task_may_contain_text_that_is_rejected_elsewhere():
    text = PLAN.replace("Decide.", "|\n      ```\n      \tsee:\xa0this\n      ```")
    assert list(read_plan_text(text).steps)[1].task == "```\n\tsee:\xa0this\n```"


@pytest.mark.parametrize(
    "task", ["Close #7 today", "#7 is next", "Close\n      #7 today", "!urgent fix", "&more text"]
)
def test_text_that_yaml_would_drop_is_rejected(task):
    with pytest.raises(TeamlogError, match=r":7: task: YAML drops .* in quotes"):
        read_plan_text(PLAN.replace("Decide.", task))


@pytest.mark.parametrize(
    ("yaml_value", "expected"),
    [
        ('"Close #7" #why', "Close #7"),
        ("Port to C#  # a comment", "Port to C#"),
        ("Decide.\n    #after: speed", "Decide."),
        ("|\n      Close #7", "Close #7"),
        ("no", "no"),
    ],
)
def test_unambiguous_text_is_kept(yaml_value, expected):
    assert list(read_plan_text(PLAN.replace("Decide.", yaml_value)).steps)[1].task == expected


@pytest.mark.parametrize(("yaml_value", "expected"), [("0300", 300), ("090", 90), ("1e3", 1000)])
def test_a_number_is_parsed_as_decimal(yaml_value, expected):
    assert [*read_plan_text(f"{PLAN}    deadline_sec: {yaml_value}\n").steps][
        1
    ].deadline_s == expected


def test_a_time_of_day_is_not_a_number():
    with pytest.raises(TeamlogError, match=":8: deadline_sec: it must be a number"):
        read_plan_text(f"{PLAN}    deadline_sec: 1:30\n")
