"""`timbrel setup`: install, repair or remove the torch runtime in the data directory."""

__lazy_modules__ = [
    "timbrel_app.installer.gpu",
    "timbrel_app.installer.plan",
    "timbrel_app.installer.torch_index",
    "timbrel_app.installer.torch_probe",
    "timbrel_app.installer.wheels",
]

import argparse

from timbrel.errors import Refused
from timbrel.utils.paths import expand_user_path
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor
from timbrel_app.cli.console import ProgressLine, print_result, prompt_yes_no
from timbrel_app.cli.options import Subparsers, add_command
from timbrel_app.installer.gpu import detect_gpu
from timbrel_app.installer.plan import InstallPlan
from timbrel_app.installer.runtime import is_source_checkout, load_runtimes
from timbrel_app.installer.torch_index import pin_clone_runtime
from timbrel_app.installer.torch_probe import TorchProbeResult, probe_torch
from timbrel_app.installer.wheels import install_runtime, remove_runtime

TORCH_INDEX_URL = "https://download.pytorch.org/whl"


def register_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "setup", run_setup, "install or repair torch")
    parser.add_argument("-y", "--yes", action="store_true", help="download without being asked")

    source_group = parser.add_mutually_exclusive_group()
    source_group.add_argument("--mirror", default="", metavar="URL", help="a package index to download from")
    source_group.add_argument(
        "--from", dest="wheel_directory", type=expand_user_path, metavar="FOLDER", help="of the files, for no download"
    )

    parser.add_argument(
        "--torch-index", default=TORCH_INDEX_URL, metavar="URL", help="where a clone finds the CUDA build of torch"
    )
    action_group = parser.add_mutually_exclusive_group()
    action_group.add_argument("--list", action="store_true", help="print the files' addresses, and install nothing")
    action_group.add_argument("--repair", action="store_true", help="check every file, and replace what is damaged")
    action_group.add_argument("--remove", action="store_true", help="delete what was installed")


def run_setup(args: argparse.Namespace) -> None:
    if args.remove:
        remove_runtime()
        print_result(args, {"removed": True}, "Removed. Your voices, adapters and projects are untouched.")
    elif args.list:
        _list_wheels(args, _create_plan(args))
    else:
        _execute_plan(args, _create_plan(args))


def _create_plan(args: argparse.Namespace) -> InstallPlan:
    """Plan for this machine. A source checkout whose torch cannot use the GPU first gets a CUDA build pinned."""
    gpu = detect_gpu()
    can_pin_runtime = is_source_checkout() and not load_runtimes() and not gpu.error_message
    if can_pin_runtime and not probe_torch(NULL_MONITOR).cuda_version:
        pin_clone_runtime(args.torch_index)
    return InstallPlan.from_gpu(gpu)


def _list_wheels(args: argparse.Namespace, plan: InstallPlan) -> None:
    wheels = plan.runtime.wheels if plan.runtime else ()
    print_result(args, [wheel.to_json() for wheel in wheels], "\n".join(wheel.url for wheel in wheels))


def _execute_plan(args: argparse.Namespace, plan: InstallPlan) -> None:
    if plan.runtime is None or (plan.is_installed and not args.repair):
        print_result(args, {"installed": False}, "This copy of Timbrel has the torch that it needs.")
        return
    with ProgressLine() as progress_line:
        if not (plan.is_installed or args.wheel_directory):
            progress_line.print_message(f"{plan.hardware_summary} {plan.download_summary}")
            if not (args.yes or prompt_yes_no("Download it?")):
                raise Refused("Nothing was downloaded. To confirm the download, add --yes.")
        source = args.wheel_directory or args.mirror
        probe_result = install_runtime(plan.runtime, source, ProgressMonitor(progress_line.update), args.repair)
    print_result(args, _serialize_installation(probe_result), plan.describe_result(probe_result))


def _serialize_installation(probe_result: TorchProbeResult) -> dict[str, object]:
    return {
        "installed": True,
        "version": probe_result.torch_version,
        "cuda": probe_result.cuda_version,
        "device": probe_result.device,
        "cuda_fault": probe_result.cuda_error,
    }
