"""`timbrel doctor`: print the diagnostics, and exit with status 1 if one is a fault."""

__lazy_modules__ = ["timbrel_app.doctor"]

import argparse

from timbrel.utils.progress import NULL_MONITOR
from timbrel_app.cli.console import print_result
from timbrel_app.cli.options import Subparsers, add_command
from timbrel_app.doctor import DiagnosticResult, format_report, run_diagnostics


def register_commands(commands: Subparsers) -> None:
    add_command(commands, "doctor", run_doctor, "check the card, torch, sound, disk and models")


def run_doctor(args: argparse.Namespace) -> None:
    results = list(run_diagnostics(args.model, NULL_MONITOR))
    print_result(args, [_serialize_result(result) for result in results], format_report(results))
    if any(result.level == "fault" for result in results):
        raise SystemExit(1)


def _serialize_result(result: DiagnosticResult) -> dict[str, object]:
    return {"subject": result.subject, "level": result.level, "fact": result.message, "remedy": result.suggested_fix}
