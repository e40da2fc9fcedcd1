"""The entry point of the `formreg` command, and of `python -m formreg`."""

import gc

from formreg.cli import main


def run_command() -> None:
    """Run the command line, in a process that does nothing else."""
    # Collecting garbage among the imported libraries' objects takes a tenth of a short run.
    gc.freeze()
    main()


if __name__ == "__main__":
    run_command()
