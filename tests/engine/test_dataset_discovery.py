"""Discovery of training recordings, and of their transcripts in text files and metadata tables."""

import pytest

from timbrel import Refused
from timbrel.training.discovery import find_audio_files

# The transcripts of the three recordings, which hold delimiters, quotes and non-ASCII letters.
FIRST = "Well, here we are; at last."
SECOND = '"Go," she said.'
THIRD = "Café au lait."
SECOND_QUOTED = '"""Go,"" she said."'
TABLES_BY_DIALECT = {
    "pipes": f"001|{FIRST}\n002|{SECOND}\nÉté|{THIRD}\n",
    "LJSpeech": f"001|{FIRST}|{FIRST}\n002|{SECOND}|{SECOND}\nÉté|{THIRD}|{THIRD}",
    "speakers": f"001|Anna|{FIRST}\n002|Anna|{SECOND}\nÉté|Anna|{THIRD}",
    "Excel": f'\ufefffile_name,text\r\n1,"{FIRST}"\r\n2,{SECOND_QUOTED}\r\nété,{THIRD}\r\n,\r\n,\r\n',
    "semicolons": (
        f'sep=;\nMy clips;;\n\nFile;Seconds;Transcript\n1;2,5;"{FIRST}"\n2;1;{SECOND_QUOTED}\nÉté;1;{THIRD}\n'
    ),
    "tabs": f"wavs/001.wav\t{FIRST}\nwavs\\002.MP3\t{SECOND_QUOTED}\nC:\\me\\wavs\\E\u0301te\u0301.flac\t{THIRD}\n",
    "text first": f'sentence,path\n"{FIRST}",001.wav\n{SECOND_QUOTED},002.mp3\n{THIRD},Été.flac\n',
    "unquoted commas": f"001.wav, {FIRST}\n002.mp3, {SECOND}\nÉté.flac, {THIRD}\n",
    "pipes through a spreadsheet": f'001|Well, here we are; at last.\n"002|""Go",""" she said."\nÉté|{THIRD},\n',
    "a line break in a cell": f'001,"Well, here we are;\nat last."\n002,{SECOND_QUOTED}\nÉté,{THIRD}\n',
}


@pytest.fixture
def dataset_directory(tmp_path):
    """A directory with three recordings, and two files that discovery must ignore."""
    (tmp_path / "wavs").mkdir()
    for file_name in ("001.wav", "002.MP3", "Été.flac", "._001.wav", "cover.png"):
        (tmp_path / "wavs" / file_name).touch()
    return tmp_path


@pytest.mark.parametrize("dialect", TABLES_BY_DIALECT)
def test_every_table_dialect_gives_same_transcripts(dataset_directory, dialect):
    (dataset_directory / "Metadata.CSV").write_bytes(TABLES_BY_DIALECT[dialect].encode())
    entries, excluded_clips = find_audio_files(dataset_directory)
    assert [entry.transcript for entry in entries] == [FIRST, SECOND, THIRD]
    assert excluded_clips == []


def test_sidecar_transcript_overrides_table(dataset_directory):
    (dataset_directory / "metadata.csv").write_text("001|One.\n002|Two.\n003|Three.")
    (dataset_directory / "wavs/002.TXT").write_bytes("\ufeffSecond.\r\n".encode())
    entries, _ = find_audio_files(dataset_directory)
    assert [entry.transcript for entry in entries] == ["One.", "Second.", None]


def test_table_row_without_audio_file_is_reported(dataset_directory):
    (dataset_directory / "metadata.csv").write_text("001|One.\n002|Two.\n003|Three.")
    _, excluded_clips = find_audio_files(dataset_directory)
    assert [clip.what for clip in excluded_clips] == ["003"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\0\0\0\0", "not UTF-8"),
        (b"a|One.\nb|Two.", "names none of the recordings"),
        (b"001|One.\n001|Two.", "two different transcripts"),
    ],
)
def test_invalid_table_is_rejected(dataset_directory, content, message):
    (dataset_directory / "metadata.csv").write_bytes(content)
    with pytest.raises(Refused, match=message):
        find_audio_files(dataset_directory)


def test_ambiguous_file_name_is_rejected(dataset_directory):
    (dataset_directory / "more").mkdir()
    (dataset_directory / "more/001.wav").touch()
    (dataset_directory / "metadata.csv").write_text("001|One.")
    with pytest.raises(Refused, match="any of 2 files"):
        find_audio_files(dataset_directory)
