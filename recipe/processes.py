"""Runs jobs concurrently in single-threaded processes. `multiprocessing.Pool` would hang if a worker were killed."""

import multiprocessing
import sys
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import torch

from timbrel.errors import TimbrelError

type JobsByName = dict[str, Callable[[], None]]


def run_in_processes(foreground_jobs: JobsByName, background_jobs: JobsByName) -> None:
    """Run each job in its own process until all `foreground_jobs` exit, then terminate the rest.

    Raises `TimbrelError` as soon as any process fails or is killed.
    """
    context = multiprocessing.get_context("spawn")
    running_processes: dict[str, BaseProcess] = {}
    with ExitStack() as exit_stack:
        for name, job in (foreground_jobs | background_jobs).items():
            process = context.Process(target=_run_job, args=(job,))
            process.start()
            exit_stack.callback(process.join)
            exit_stack.callback(process.terminate)
            running_processes[name] = process
        while foreground_jobs.keys() & running_processes.keys():
            ready_sentinels = wait([process.sentinel for process in running_processes.values()])
            exited_names = [name for name, process in running_processes.items() if process.sentinel in ready_sentinels]
            for name in exited_names:
                _join_process(name, running_processes.pop(name))


def _join_process(name: str, process: BaseProcess) -> None:
    process.join()
    if not process.exitcode:
        return
    if process.exitcode < 0:
        reason = f"was killed by signal {-process.exitcode}, possibly for lack of memory"
    else:
        reason = f"exited with status {process.exitcode}; its error message is above"
    raise TimbrelError(f"The {name} process {reason}. Repeat the command to resume.")


def _run_job(job: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    try:
        job()
    except TimbrelError as error:
        sys.exit(str(error))
