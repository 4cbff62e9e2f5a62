# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = ["resemblyzer==0.1.4", "setuptools<81", "torch==2.11.0"]  # later torches refuse its old checkpoint
# ///
"""Print the mean Resemblyzer cosine similarity between a speaker and some takes.

Usage: speaker_similarity.py REFERENCE_DIRECTORY TAKE_DIRECTORY. It is a standalone script so that its dependencies
stay out of the project's environment.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

with warnings.catch_warnings(action="ignore"):
    from resemblyzer import VoiceEncoder, preprocess_wav


def embed_directory(encoder: VoiceEncoder, directory: Path) -> np.ndarray:
    """Return unit-norm embeddings [files, dimensions]."""
    return np.stack([encoder.embed_utterance(preprocess_wav(path)) for path in directory.iterdir()])


def main() -> None:
    reference_directory, take_directory = map(Path, sys.argv[1:])
    encoder = VoiceEncoder("cpu", verbose=False)
    speaker_embedding = embed_directory(encoder, reference_directory).mean(axis=0)
    take_embeddings = embed_directory(encoder, take_directory)
    print((take_embeddings @ speaker_embedding).mean() / np.linalg.norm(speaker_embedding))


if __name__ == "__main__":
    main()
