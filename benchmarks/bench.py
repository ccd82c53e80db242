"""Measure every interface against its baseline, and print one Markdown table.

    python -m benchmarks.bench [TEXT]...

With TEXT, only the rows whose name contains one of them are measured. No dataset is needed. The machine must be idle.
Each row's duration goes to standard error. A cell that fails does not stop the others, but the exit status is then 1.
"""

import sys
import tempfile
import time
import traceback
from pathlib import Path

from flawline.cli.common import configure_threads_and_allocator

configure_threads_and_allocator()  # before NumPy is imported; the baselines get the same settings

from benchmarks import rows_commands, rows_daemon, rows_inputs, rows_inspection, rows_integrations, rows_training  # noqa: E402
from benchmarks.harness import Cell, round_significant, shared_resources  # noqa: E402

TABLE_HEADER = "| Interface | Sizes | Baseline | Small | Typical | Large | Peak MB |\n|---|---|---|---|---|---|---|"
FAILED_CELL = Cell("failed")


def measure_cell(row, size, scratch_directory):
    """Return the cell of `row` for `size`: None if `size` is None, and `FAILED_CELL` after printing an exception."""
    if size is None:
        return None
    try:
        with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
            return row.measure(Path(directory), size)
    except Exception:
        traceback.print_exc()
        return FAILED_CELL


def format_cell(cell):
    if cell is None:
        return ""
    return f"**{round_significant(cell.speedup, 2):g}×** {cell.text}" if cell.speedup else cell.text


def format_row(row, cells):
    sizes = "; ".join(f"{size:,}" if isinstance(size, int) else size for size in row.sizes if size is not None)
    peaks_mb = "; ".join(f"{cell.peak_mb:,.0f}" for cell in cells if cell and cell.peak_mb)
    return f"| {' | '.join([row.name, sizes, row.baseline, *map(format_cell, cells), peaks_mb])} |"


def main(name_filters):
    """Measure and print the selected rows, and return an error message or None."""
    modules = rows_daemon, rows_inputs, rows_inspection, rows_integrations, rows_commands, rows_training
    failed_names = []
    row_count = 0
    print(TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory(prefix="flawline-bench-") as scratch_directory:
        for module in modules:
            with shared_resources:
                for row in module.build_rows():
                    if name_filters and not any(text in row.name for text in name_filters):
                        continue
                    start_s = time.monotonic()
                    cells = [measure_cell(row, size, scratch_directory) for size in row.sizes]
                    print(format_row(row, cells), flush=True)
                    print(f"{row.name}: {time.monotonic() - start_s:.0f} s", file=sys.stderr)
                    row_count += 1
                    if FAILED_CELL in cells:
                        failed_names.append(row.name)
    if not row_count:
        return f"No row's name contains any of {name_filters}."
    return f"These rows failed: {'; '.join(failed_names)}" if failed_names else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
