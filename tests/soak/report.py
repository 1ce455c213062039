"""Formats the result of a soak test as rows, each of which passes or fails."""

from typing import NamedTuple

MAX_UNCERTAIN_FRACTION = 0.001
MAX_MEMORY_GROWTH_MB = 2

_MAX_EXAMPLES = 3


class Row(NamedTuple):
    label: str
    value: str
    passed: bool = True


def build_rows(result):
    """Return the rows of the `SoakResult` `result`."""
    rows = [Row("messages, including those that agents sent", f"{result.sent_count:,}")]
    for target, count in sorted(result.kill_counts.items()):
        value = str(count)
        if target == "sender":
            value += f" ({result.killed_after_store_count} after storing)"
        rows.append(Row(f"kill -9: {target}", value))
    for kind, cases in result.violations.items():
        examples = "".join(f" {case[:60]!r}" for case in cases[:_MAX_EXAMPLES])
        rows.append(Row(kind, f"{len(cases)}{examples}", passed=not cases))
    rows.append(
        Row(
            f"uncertain, under {MAX_UNCERTAIN_FRACTION:.1%}",
            str(result.uncertain_count),
            passed=result.uncertain_count < result.sent_count * MAX_UNCERTAIN_FRACTION,
        )
    )
    rows.extend(_build_usage_row(role, result.usage) for role in result.usage["end"])
    return rows


def _build_usage_row(role, usage):
    """The row fails if memory or the number of open files grew after the warm-up."""
    start = usage["start"][role]
    warm = usage["warm"][role]
    end = usage["end"][role]
    memory = " → ".join(f"{sample.memory_mb:.1f}" for sample in (start, warm, end))
    files = " → ".join(str(sample.open_file_count) for sample in (start, warm, end))
    is_memory_stable = end.memory_mb - warm.memory_mb < MAX_MEMORY_GROWTH_MB
    return Row(
        f"{role}: start → after warm-up → end",
        f"{memory} MB, {files} files",
        passed=is_memory_stable and end.open_file_count <= warm.open_file_count,
    )


def format_table(rows):
    label_width = max(len(row.label) for row in rows)
    lines = []
    for row in rows:
        status = "ok  " if row.passed else "FAIL"
        lines.append(f"{status}  {row.label:{label_width}}  {row.value}")
    return "\n".join(lines)
