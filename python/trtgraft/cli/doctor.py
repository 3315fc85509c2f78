"""``trtgraft doctor``."""

from dataclasses import asdict

import typer

from trtgraft.cli.console import plain, print_json, print_table, say, table
from trtgraft.cli.failures import CANNOT_PROCEED
from trtgraft.cli.options import Json

_STYLES = {"ok": "green", "absent": "yellow", "fault": "bold red"}


def doctor(json: Json = False) -> None:
    """Name the driver, GPU and TensorRT, say whether they work together, and how to fix them."""
    from trtgraft.doctor import examine

    findings = examine()
    healthy = all(finding.state != "fault" for finding in findings)
    if json:
        print_json({"healthy": healthy, "findings": [asdict(finding) for finding in findings]})
    else:
        rows = table("Part", "State", "Found")
        for finding in findings:
            state = plain(finding.state, _STYLES[finding.state])
            rows.add_row(finding.part, state, plain(finding.detail))
        print_table(rows)
        for finding in findings:
            if finding.mend:
                say(f"{finding.part}: {finding.mend}", _STYLES[finding.state])
        if all(finding.state == "ok" for finding in findings):
            say("Everything works together.", "green")
    if not healthy:
        raise typer.Exit(CANNOT_PROCEED)
