"""Runs the command line in the test's own process."""

from timbrel_app.cli.main import main


def run_main(*arguments):
    """Run `timbrel` with `arguments`, which are converted to strings, and return its exit status."""
    return main([str(argument) for argument in arguments])
