"""`timbrel projects`: list, trim and remove the projects that store the takes of scripts."""

__lazy_modules__ = ["timbrel.projects.project"]

import argparse
from pathlib import Path

from timbrel.errors import Refused
from timbrel.projects.project import Project, list_projects
from timbrel_app.cli.console import print_result, sanitize_line
from timbrel_app.cli.options import Subparsers, add_actions, add_command


def register_commands(commands: Subparsers) -> None:
    actions = add_actions(add_command(commands, "projects", print_projects, "list, trim and remove scripts' projects"))
    add_command(actions, "list", print_projects, "with their sizes (the default)")

    parser = add_command(actions, "trim", trim_project, "remove the takes that are not in use")
    parser.add_argument("name", metavar="NAME")

    parser = add_command(actions, "remove", remove_project, "remove one and its takes")
    parser.add_argument("name", metavar="NAME")


def print_projects(args: argparse.Namespace) -> None:
    payload = []
    lines = []
    for project in list_projects():
        source = project.settings.source
        size_bytes = project.get_size_bytes()
        payload.append({"folder": str(project.directory), "source": source, "bytes": size_bytes})
        lines.append(f"{project.directory.name}  {size_bytes / 1e6:.1f} MB  {sanitize_line(source)}")
    print_result(args, payload, "\n".join(lines) or "There are no projects.")


def trim_project(args: argparse.Namespace) -> None:
    removed_count = _find_project(args.name).discard_unused_takes()
    print_result(args, {"removed": removed_count}, f"Removed {removed_count} unused takes")


def remove_project(args: argparse.Namespace) -> None:
    _find_project(args.name).remove()
    print_result(args, {"removed": args.name}, f"Removed {args.name}")


def _list_project_names(project: Project) -> list[str]:
    settings = project.settings
    return [project.directory.name, settings.title, Path(settings.source).stem or settings.title]


def _find_project(name: str) -> Project:
    """Return the only project whose directory name, title or script file stem is `name`."""
    matches = [project for project in list_projects() if name in _list_project_names(project)]
    if len(matches) != 1:
        raise Refused(f"The name “{name}” must match one project, but matches {len(matches)}. See: timbrel projects")
    return matches[0]
