"""`weekly-digest`: queue the digest, rewrite the dashboard, and rotate oversized logs."""

import click

from clawback.core.context import Context
from clawback.core.idle import is_idle
from clawback.interface.command import define_command
lazy from clawback.admin.digest import preview_digest, run_weekly_digest


@define_command("weekly-digest", pausable=True, skip_if=is_idle)
@click.option("--preview", is_flag=True, help="Print the digest as it stands, and queue nothing.")
def main(ctx: Context, preview: bool) -> None:
    """Queue the weekly digest if it is due, and rebuild sapience/dashboard.md. It calls no model.

    A queued digest is printed as one record with `id`, `since` and `text`. Otherwise stdout is empty.

    \b
    Examples:
      weekly-digest
      weekly-digest --preview
    """
    return preview_digest(ctx) if preview else run_weekly_digest(ctx)


if __name__ == "__main__":
    main()
