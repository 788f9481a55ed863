"""DIR..., as `report` takes them: runs, results of `eval`, or folders that hold either."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twingpt.errors import UserError
from twingpt.report.document import Section, write_report
from twingpt.report.runs import LoggedRun, run_sections, write_run_charts
from twingpt.training.runs import RUN_FILE

REPORT_FOLDER = "report"


@dataclass(frozen=True)
class Report:
    sections: list[Section]
    files: list[Path]


def make_report(folders: Sequence[Path], out: Path | None = None) -> Report:
    """With `out`, nothing else is written. Without, each run gets its own charts too."""
    found = _distinct([inner for folder in folders for inner in _reportable(folder)])
    runs = {folder: LoggedRun.read(name, folder) for name, folder in _named(found).items()}
    sections = run_sections(list(runs.values()))
    if out is None:
        for folder, logged in runs.items():
            write_run_charts(logged, folder)
    return Report(sections, write_report(sections, out or folders[0] / REPORT_FOLDER))


def _reportable(folder: Path) -> list[Path]:
    def is_ours(path: Path) -> bool:
        return (path / RUN_FILE).is_file()

    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Give a folder that `train` or `eval` wrote.")
    found = [folder] if is_ours(folder) else sorted(filter(is_ours, folder.iterdir()))
    if not found:
        raise UserError(
            f"{folder} has no {RUN_FILE}, nor has any folder in it. Give a "
            "folder that `train` or `eval` wrote."
        )
    return found


def _distinct(folders: Sequence[Path]) -> list[Path]:
    return list({folder.resolve(): folder for folder in folders}.values())


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """By the folders' own names, with as much of the path as tells them apart."""
    parts = [Path(os.path.normpath(folder.absolute())).parts for folder in folders]
    depth = 1
    while len({own[-depth:] for own in parts}) < len(set(parts)):
        depth += 1
    names = (Path(*own[-depth:]).as_posix() for own in parts)
    return dict(zip(names, folders, strict=True))
