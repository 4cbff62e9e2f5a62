"""`timbrel normalize` and `--language`."""

import json

import pytest

from support.cli import run_main


def test_normalize_prints_one_sentence_a_line(capsys):
    assert run_main("normalize", "Dr. Elm has 2 cats. Great job 🎉") == 0
    assert capsys.readouterr().out == "Doctor Elm has two cats.\nGreat job\n"


def test_normalize_reads_file_in_given_language(tmp_path, capsys):
    path = tmp_path / "page.txt"
    path.write_text("Seite 12")
    assert run_main("normalize", "--text-file", path, "--model", "vevo2", "--language", "de", "--json") == 0
    assert json.loads(capsys.readouterr().out) == {"text": "Seite zwölf", "sentences": ["Seite zwölf"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["normalize", "?! …"], "nothing to say"),
        (["normalize", "Hallo", "--language", "de"], "does not support the language 'de'"),
        (["say", "Hallo", "--language", "german"], "ISO 639-1"),
    ],
)
def test_invalid_input_exits_with_status_2(capsys, arguments, message):
    assert run_main(*arguments) == 2
    assert message in capsys.readouterr().err
