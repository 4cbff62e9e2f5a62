"""Train the starter model. Repeat the same command to resume an interrupted run."""

import argparse
import sys
from pathlib import Path

from recipe.pipeline import STAGE_COMPONENTS, TrainingPipeline
from timbrel.errors import Refused, TimbrelError
from timbrel.library.models import resolve_model_path
from timbrel.utils.files import require_absent

MAX_MINUTES = 10**6


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m recipe", description=__doc__)

    def add_directory_option(flag: str, dest: str, description: str, *, required: bool = True) -> None:
        parser.add_argument(flag, dest=dest, type=Path, required=required, metavar="DIR", help=description)

    add_directory_option("--text", "text_directory", "English .txt, .md and .epub files")
    add_directory_option(
        "--speech",
        "speech_directory",
        "recordings with transcripts, such as LibriSpeech; voice cloning is worse without them",
        required=False,
    )
    add_directory_option("--work", "work_directory", "where the corpus and the checkpoints are stored")
    add_directory_option("--out", "output_directory", "a new directory for model/ and voices/")
    parser.add_argument(
        "--minutes", type=float, required=True, metavar="N", help="total training time, including earlier runs"
    )
    parser.add_argument("--model", default="starter", metavar="NAME|DIR", help="the base model (default: %(default)s)")
    parser.add_argument(
        "--fresh",
        dest="from_scratch",
        action="store_true",
        help="use the base model's architecture with random weights",
    )
    parser.add_argument(
        "--stage",
        dest="stage_names",
        action="append",
        choices=list(STAGE_COMPONENTS),
        help="train only this stage; repeatable",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if not 0 < arguments.minutes < MAX_MINUTES:
        raise Refused(f"--minutes must be greater than 0 and less than {MAX_MINUTES}, got {arguments.minutes:g}.")
    require_absent(arguments.output_directory)
    selected_stages = arguments.stage_names or STAGE_COMPONENTS
    pipeline = TrainingPipeline(
        text_directory=arguments.text_directory,
        speech_directory=arguments.speech_directory,
        work_directory=arguments.work_directory,
        base_model_path=resolve_model_path(arguments.model),
        from_scratch=arguments.from_scratch,
        duration_seconds=60 * arguments.minutes,
        stage_names=[name for name in STAGE_COMPONENTS if name in selected_stages],
    )
    pipeline.run(arguments.output_directory)


if __name__ == "__main__":
    try:
        main()
    except TimbrelError as error:
        sys.exit(str(error))
