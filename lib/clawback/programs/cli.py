"""`clawback`. Its subcommands are declared in `admin` and in each feature's `actions`, and are imported on demand."""

import click

from clawback import __version__
from clawback.interface.subcommands import IndexedGroup


@click.group("clawback", cls=IndexedGroup)
@click.version_option(__version__)
def main() -> None:
    """Make an OpenClaw agent stop repeating its mistakes and earn the right to act unasked.

    Start with `clawback demo`, then `clawback install`.
    """


LESSONS_GROUP = IndexedGroup("clawback lessons", help="See and manage what the agent has learned.")


if __name__ == "__main__":
    main()
