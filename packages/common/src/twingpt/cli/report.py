"""twingpt report"""

from pathlib import Path
from typing import Annotated

import typer

from twingpt.cli import options


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR...", help="What `train`, `eval` or `judge` wrote, or a folder of those."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. Default: report/ in the first DIR.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show runs or results as tables, and write them with charts as HTML, Markdown and CSV."""
    from twingpt.report.document import as_data, terminal_text
    from twingpt.report.folders import make_report

    made = make_report(folders, out)
    options.show(
        as_json,
        {"sections": as_data(made.sections), "files": list(map(str, made.files))},
        f"{terminal_text(made.sections)}\n\nThe page, with charts: {made.files[0]}",
    )
