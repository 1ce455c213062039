"""Benchmark coverage, and publishing results to the docs. These tests measure no time."""

from pathlib import Path
from xml.dom.minidom import parseString

import pytest

from tests.benchmarks import all_commands, chart, publish
from tests.benchmarks.__main__ import SECTIONS
from tests.benchmarks.measure import Row, print_report

PAGE = (Path(__file__).parents[2] / "docs/benchmark-tables.md").read_text(encoding="utf-8")
ROWS = [Row("a <b>", 3, "floor", 2, "ms", max_ratio=2), Row("c", 3, "stock", 2, "/s", min_ratio=2)]


@pytest.fixture
def report_output(capsys):
    print_report({"queue": lambda: iter(ROWS)}, [])
    return capsys.readouterr().out


def test_every_command_and_tool_has_a_benchmark_step():
    assert not all_commands.find_uncovered_commands()


def test_page_has_a_table_for_every_section():
    expected_sections = {*SECTIONS, "hcom", "cao", "hosts", "writers", "tasks"}
    assert publish.parse_tables(PAGE).keys() == expected_sections


def test_publish_replaces_only_the_tables_of_sections_that_ran(report_output):
    updated_tables = publish.parse_tables(publish.replace_tables(PAGE, report_output))
    assert updated_tables == publish.parse_tables(PAGE) | publish.parse_tables(report_output)
    assert str(ROWS[0]) in updated_tables["queue"]


def test_publish_rejects_truncated_output(report_output):
    truncated_output = report_output.partition(str(ROWS[1]))[0]
    with pytest.raises(SystemExit, match="not the output of a completed"):
        publish.replace_tables(PAGE, truncated_output)


def test_chart_counts_met_targets_for_both_upper_and_lower_limits(report_output):
    svg = chart.render_chart(publish.parse_tables(report_output))
    assert "1 of 2 targets met" in parseString(svg).toxml()
