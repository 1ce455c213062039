"""Copy the output of `make bench` into the tables page, and regenerate benchmarks.svg next to it.

python -m tests.benchmarks.publish FILE docs/benchmark-tables.md
"""

import re
import sys
from pathlib import Path

from tests.benchmarks.chart import render_chart
from tests.benchmarks.measure import MACHINE_LINE_PREFIX

_CHART_FILE_NAME = "benchmarks.svg"

# A heading that ends with a section name, optional prose, and then the section's table.
_SECTION_PATTERN = re.compile(
    r"^#+ .*`(?P<name>\w+)`\)?\n(?:[^|#\n].*\n|\n)*(?P<table>(?:\|.*\n)+)", re.MULTILINE
)
_MACHINE_LINE_PATTERN = re.compile(f"^{MACHINE_LINE_PREFIX}.*", re.MULTILINE)


def parse_tables(markdown: str) -> dict[str, str]:
    """Return the table of each section, by section name."""
    return {match["name"]: match["table"] for match in _SECTION_PATTERN.finditer(markdown)}


def replace_tables(page: str, output: str) -> str:
    """Return `page` with the tables and the machine line of `output`. Other tables are kept."""
    new_tables = parse_tables(output)
    machine_line = _MACHINE_LINE_PATTERN.search(output)
    if not new_tables or not machine_line or output.count("\nIt took ") != len(new_tables):
        sys.exit("The file is not the output of a completed `make bench` run.")
    if missing_sections := new_tables.keys() - parse_tables(page).keys():
        sys.exit(f"The page has no heading and table for: {', '.join(sorted(missing_sections))}")

    def replace_table(match: re.Match[str]) -> str:
        old_table = match["table"]
        return match[0].removesuffix(old_table) + new_tables.get(match["name"], old_table)

    updated_page = _SECTION_PATTERN.sub(replace_table, page)
    return _MACHINE_LINE_PATTERN.sub(lambda _: machine_line[0], updated_page)


def main(output_path: Path, page_path: Path) -> None:
    output = output_path.read_text(encoding="utf-8")
    page = replace_tables(page_path.read_text(encoding="utf-8"), output)
    page_path.write_text(page, encoding="utf-8")
    chart = render_chart(parse_tables(page))
    page_path.with_name(_CHART_FILE_NAME).write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(output_path=Path(sys.argv[1]), page_path=Path(sys.argv[2]))
