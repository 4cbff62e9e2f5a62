"""Scripts and long texts: parsing them, storing their takes, and exporting them."""

MARKDOWN_SUFFIXES = (".md", ".markdown")
SUBTITLE_SUFFIXES = (".srt", ".vtt")
SCRIPT_SUFFIXES = (*MARKDOWN_SUFFIXES, ".epub", *SUBTITLE_SUFFIXES)
SPLIT_MODES = ("chapter", "line")
MIN_LOUDNESS_LUFS = -36.0
DEFAULT_LOUDNESS_LUFS = -19.0
MAX_LOUDNESS_LUFS = -12.0
