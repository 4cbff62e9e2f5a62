"""`python -m timbrel.bench`, for machines that have the engine's source but not the app."""

import argparse

from timbrel.bench.cli import add_arguments, run_command

parser = argparse.ArgumentParser(prog="python -m timbrel.bench")
add_arguments(parser)
run_command(parser.parse_args(namespace=argparse.Namespace(device="auto", dtype="auto")))
