"""`timbrel normalize`: print the words that `say` would speak."""

__lazy_modules__ = ["timbrel.projects.documents", "timbrel.tasks.text_normalization"]

import argparse

from timbrel.projects.documents import read_plain_text
from timbrel.tasks.text_normalization import normalize_sentences
from timbrel.types.request import DEFAULT_MODEL
from timbrel.utils.paths import expand_user_path
from timbrel_app.cli.console import print_result
from timbrel_app.cli.options import Subparsers, add_command, add_language_option, add_model_name_option


def register_commands(commands: Subparsers) -> None:
    summary = "print the words that will be spoken"
    parser = add_command(commands, "normalize", run_normalize, summary, [add_model_name_option, add_language_option])
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("text", nargs="?", metavar="TEXT")
    group.add_argument(
        "--text-file", type=expand_user_path, metavar="FILE", help="read it from a .txt, .md or .epub file"
    )


def run_normalize(args: argparse.Namespace) -> None:
    text = read_plain_text(args.text_file) if args.text_file else args.text
    sentences = normalize_sentences(text, args.language, args.model or DEFAULT_MODEL)
    print_result(args, {"text": " ".join(sentences), "sentences": sentences}, "\n".join(sentences))
