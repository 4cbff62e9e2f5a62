"""The repository and directory layout in which Vevo2 is published."""

from timbrel.library.catalog.entry import CatalogEntry
from timbrel.library.hub import WHISPER_BY_HIDDEN_SIZE, Repository

AR_DIRECTORY = "contentstyle_modeling/posttrained"
FLOW_DIRECTORY = "acoustic_modeling/fm_emilia101k_singnet7k_repa"
CONTENT_TOKENIZER_DIRECTORY = "tokenizer/contentstyle_fvq16384_12.5hz"
PROSODY_TOKENIZER_DIRECTORY = "tokenizer/prosody_fvq512_6.25hz"
VOCODER_DIRECTORY = "vocoder"
TOKENIZER_NAME = f"{AR_DIRECTORY}/tokenizer.json"
TIMBREL_CONFIG_NAME = "timbrel.json"
LANGUAGES = ("en", "zh", "ja", "ko", "de", "fr")

VEVO2 = Repository(
    name="RMSnow/Vevo2",
    revision="2674843cbaa50aa89ee7ccaf5bb15d6ccf46c6c8",
    files=(
        f"{AR_DIRECTORY}/config.json",
        f"{AR_DIRECTORY}/generation_config.json",
        f"{AR_DIRECTORY}/amphion_config.json",
        f"{AR_DIRECTORY}/tokenizer.json",
        f"{FLOW_DIRECTORY}/config.json",
        f"{FLOW_DIRECTORY}/whisper_stats.pt",
        f"{VOCODER_DIRECTORY}/config.json",
        f"{CONTENT_TOKENIZER_DIRECTORY}/model.safetensors",
        f"{PROSODY_TOKENIZER_DIRECTORY}/model.safetensors",
        f"{AR_DIRECTORY}/model.safetensors",
        f"{FLOW_DIRECTORY}/model.safetensors",
        f"{VOCODER_DIRECTORY}/model.safetensors",
    ),
)

VEVO2_ENTRY = CatalogEntry(
    name="vevo2",
    title="Vevo2",
    description="Full quality, six languages, and singing. It is slow without a graphics card.",
    marker_directory=AR_DIRECTORY,
    repositories=(VEVO2, WHISPER_BY_HIDDEN_SIZE[1024]),
    license_terms=(
        "The download is 7.1 GB, from Hugging Face: 4.0 GB for RMSnow/Vevo2 and 3.1 GB for its Whisper. "
        "Vevo2's licence is CC BY-NC-ND 4.0: no commercial use, and changed weights may not be shared."
    ),
)
