"""Writing a study's report."""

import base64
import math
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from sb3_dqv import __version__
from sb3_dqv.files import write_text
from sb3_dqv.study.reporting import tables
from sb3_dqv.study.reporting.figures import make_plots
from sb3_dqv.study.reporting.results import Results

TABLES = (
    *(tables.final_scores, tables.beside_table_i, tables.human_normalized, tables.aggregate),
    *(tables.improvement, tables.score_tests),
    *(tables.steps_to_score, tables.speed_tests, tables.value_bias, tables.bias_tests),
    *(tables.grid_search, tables.tuning, tables.hyperparameters, tables.every_run),
)
WRITTEN = ".report-files"  # lists the files that the latest report wrote


def _cell(value: Any, column: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    if not isinstance(value, float):
        return "–" if value is None else str(value)
    if not math.isfinite(value):
        return "–" if math.isnan(value) else "∞"
    if column in ("p", "p (Holm)"):
        return "< 0.001" if value < 0.001 else f"{value:.3f}"
    if 0 < abs(value) < 0.1:
        return f"{value:#.2g}".replace("-", "−")
    digits = 0 if abs(value) >= 1000 else 1 if abs(value) >= 100 or column == "U" else 2
    return f"{value:,.{digits}f}".replace("-", "−")


def _claim(root: Path, names: set[str]) -> None:
    """Make room for these files, and remove those of the last report that this one lacks. A user's own are never touched."""
    record = root / WRITTEN
    ours = set(record.read_text().split()) if record.exists() else names if (root / "report.html").exists() else set()
    for name in sorted(names - ours):
        if (root / name).exists():
            raise FileExistsError(f"{root / name} is in the way, and no report wrote it. Move it, or rename it.")
    for name in ours - names:
        (root / Path(name).name).unlink(missing_ok=True)
    write_text(record, "\n".join(sorted(names)))


def write_report(root: Path) -> Path:
    """Write ``report.html``, which needs no other file, and its figures and tables as PNG, PDF and CSV beside it."""
    results = Results(root)
    plots = make_plots(results)
    filled = {table.name: table for table in (make(results) for make in TABLES) if not table.data.empty}
    _claim(root, {*(f"{name}.{kind}" for name in plots for kind in ("png", "pdf")), *(f"{name}.csv" for name in filled)})
    for plot in plots.values():
        (root / f"{plot.name}.png").write_bytes(plot.png)
        (root / f"{plot.name}.pdf").write_bytes(plot.pdf)
    for table in filled.values():
        table.write_csv(root)
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    templates.filters.update(cell=_cell, base64=lambda png: base64.b64encode(png).decode())
    page = templates.get_template("report.html").render(
        results=results,
        plots=plots,
        tables=filled,
        counts=Counter(result.status for result in results.all),
        too_short=list(dict.fromkeys(result.run.env for result in results.all if (result.bias["n_states"] == 0).any())),
        unequal={env: names for env in results.envs if (names := results.unequal_settings(env))},
        n_cut=sum(result.outcome.n_cut for result in results.all),
        version=__version__,
    )
    write_text(root / "report.html", page)
    return root / "report.html"
