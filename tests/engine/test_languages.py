"""Language detection, normalization outside English, sentence splitting and `normalize_text`."""

import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timbrel import Engine, History, Refused, normalize_text
from timbrel.models.inputs import GeneratedCodes, StylePrompt
from timbrel.models.registry import read_manifest
from timbrel.tasks import text_normalization
from timbrel.tasks.segments import SegmentConditioning, SegmentRequest
from timbrel.tasks.text_normalization import normalize_sentences
from timbrel.tasks.token_generation import MAX_SEGMENT_CHARS, TokenGenerator
from timbrel.text.alignment import normalize_word, split_words
from timbrel.text.language import CLASSIFIER_LANGUAGES, detect_language
from timbrel.text.normalization.multilingual import normalize_sentence
from timbrel.text.segmentation import (
    TextSegment,
    clean_text,
    count_characters,
    ensure_final_punctuation,
    split_segment,
    split_unnormalized_sentences,
)
from timbrel.text.sentence_boundaries import split_written_sentences
from timbrel.utils.progress import NULL_MONITOR

GERMAN_SENTENCE = "Er kam spät nach Hause und war sehr müde."
FRAGMENTS = [*"0179.,:-/ €$%°℃\u202f!?»「」。我はー٣", "000", "z. B.", "M. ", "am ", " Mai", " km", "Wort"]
MIXED_TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Er kam 1945 nach Hause.", "de"),
        ("ER KAM 1945 NACH HAUSE.", "de"),
        ("Il a 25 ans.", "fr"),
        ("Tengo 25 años.", "es"),
        ("Han köpte 25 äpplen på torget i går.", "sv"),
        ("Он пришёл домой в 1945 году.", "ru"),
        ("我用iPhone 15。", "zh"),
        ("我用iPhone 15 Pro Max。", "zh"),
        ("東京に3回行った。", "ja"),
        ("사과 3개 주세요.", "ko"),
        ("Oh.", "en"),
        ("8", "en"),
        ("", "en"),
        ("Los Angeles, 1984.", "en"),
        ("Des Moines 5, La Crosse 3.", "en"),
        ("Order 2 café au lait, please.", "en"),
        ("The word 中国 has 2 characters.", "en"),
    ],
)
def test_language_is_detected(text, expected):
    assert detect_language(text) == expected


def test_document_language_is_not_decided_by_its_preface():
    assert detect_language("This is the license of the book. " * 150 + f"{GERMAN_SENTENCE} " * 2000) == "de"


@pytest.mark.parametrize("model", ["starter", "vevo2"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Er kam 1945 nach Hause.", ["Er kam neunzehnhundertfünfundvierzig nach Hause."]),
        ("Il a 25 ans.", ["Il a vingt-cinq ans."]),
        ("Il a payé 12\u202f500 euros.", ["Il a payé douze mille cinq cents euros."]),
        ("12\u202f500 euros", ["twelve thousand five hundred euros"]),
        ("Es sind 25℃. Das ist warm.", ["Es sind fünfundzwanzig Grad Celsius.", "Das ist warm."]),
        ("Er mag z. B. Äpfel. Sie nicht.", ["Er mag zum Beispiel Äpfel.", "Sie nicht."]),
        ("M. Martin est là. Il dort.", ["Monsieur Martin est là.", "Il dort."]),
        ("Er ist 25. Sie kam am 3. Mai.", ["Er ist fünfundzwanzig.", "Sie kam am dritten Mai."]),
        (f"{GERMAN_SENTENCE}\n\n12", [GERMAN_SENTENCE, "zwölf"]),
        (
            f"{GERMAN_SENTENCE} She was born in 1950. {GERMAN_SENTENCE}",
            [GERMAN_SENTENCE, "She was born in nineteen fifty.", GERMAN_SENTENCE],
        ),
        (
            "We have 3 cats at the house. Il a 25 ans. They are 8",
            ["We have three cats at the house.", "Il a vingt-cinq ans.", "They are eight"],
        ),
        ("Great job 🎉", ["Great job"]),
    ],
)
def test_each_sentence_is_normalized_in_its_language(model, text, expected):
    assert normalize_sentences(text, model=model) == expected


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("de", "1.500 € bzw. 3,05 kg", "eintausendfünfhundert Euro beziehungsweise drei Komma null fünf Kilogramm"),
        ("de", "im 19. Jahrhundert", "im neunzehnten Jahrhundert"),
        ("de", "1 Katze, am 3.5.2020 um 14:30, A4", "1 Katze, am 3.5.2020 um 14:30, A4"),
        ("de", "Nr. 007", "Nummer null null sieben"),
        ("fr", "12 500 euros", "douze mille cinq cents euros"),
        ("fr", "-5,5 °C", "moins cinq virgule cinq degrés Celsius"),
        ("fr", "J. M. G. Le Clézio", "J. M. G. Le Clézio"),
        ("zh", "25℃", "25摄氏度"),
        ("ja", "77℉", "華氏77度"),
        ("ko", "25°C", "25도"),
        ("en", "Il a 25 ans.", "Il a twenty-five ans."),
    ],
)
def test_given_language_selects_the_rules(language, text, expected):
    assert normalize_text(text, language, "vevo2") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("我用iPhone 15。", ["我用iPhone 15。"]),
        ("他说：“你好。”好!我们走。", ["他说：“你好。”", "好!", "我们走。"]),
        ("「はい。」と言った。とても暑い！東京。", ["「はい。」と言った。", "とても暑い！", "東京。"]),
        ("3.5개입니다. 안녕하세요.", ["3.5개입니다.", "안녕하세요."]),
        ("« Il est là. » Elle dort.", ["« Il est là. »", "Elle dort."]),
        ("„Er ist hier.“ Sie nicht.", ["„Er ist hier.“", "Sie nicht."]),
        ("Das ist in Abb. 3 zu sehen.", ["Das ist in Abb. drei zu sehen."]),
        ("Es ist sog. Wasser. Er trinkt.", ["Es ist sog. Wasser.", "Er trinkt."]),
        ("“Shut the gate.” Nobody moved.", ["“Shut the gate.”", "Nobody moved."]),
    ],
)
def test_sentences_are_split_at_their_own_punctuation(text, expected):
    assert normalize_sentences(text, model="vevo2") == expected


@pytest.mark.parametrize(
    "sentences",
    [
        ["Er mag z. B. Äpfel und ggf. Birnen.", "Sie nicht."],
        ["Voici M. Martin et Mme. Dupont.", "Il dort."],
        ["La Sra. García vive con el Dr. Ruiz a 5 km.", "Ella no trabaja en la ciudad."],
        ["Mrs. Elm met Prof. Oak on St. Paul's Road.", "They left."],
    ],
)
def test_script_lines_are_not_split_at_abbreviations(sentences):
    assert split_unnormalized_sentences(" ".join(sentences), min_chars=1) == sentences


def test_cleaned_digit_groups_do_not_become_a_decimal():
    assert normalize_text(clean_text("12\u202f500 euros"), "fr", "vevo2") == "douze mille cinq cents euros"


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("de", "3.5.2020", "drei. fünf. zweitausendzwanzig"),
        ("it", "3,05%", "tre virgola zero cinque per cento"),
        ("es", "$12,50", "doce coma cincuenta dólares"),
    ],
)
def test_full_expansion_keeps_the_value(language, text, expected):
    assert normalize_sentence(text, language, expand_all=True) == expected


@settings(max_examples=40)
@given(MIXED_TEXTS, st.sampled_from(["de", "fr", "es", "it", "pt", "nl", "sv", "pl"]))
def test_full_expansion_leaves_no_digits(text, language):
    assert not any(map(str.isdecimal, normalize_sentence(text, language, expand_all=True)))


@given(MIXED_TEXTS, st.sampled_from([*CLASSIFIER_LANGUAGES, "zh", "ja", "ko"]))
def test_splitting_loses_no_text(text, language):
    assert "".join(split_written_sentences(text, language)) == text
    assert "".join(split_words(text)) == text.lstrip()


@pytest.mark.parametrize("language", ["german", "DE", "en-US", "", 7])
def test_invalid_language_code_is_refused(language):
    with pytest.raises(Refused, match="ISO 639-1"):
        normalize_text("Hello.", language)


def test_language_that_model_lacks_is_refused(engine):
    for function in (normalize_text, engine.say):
        with pytest.raises(Refused, match=r"language 'de'\. It supports: en\."):
            function("Hallo.", language="de")


def test_script_that_model_lacks_is_refused_with_its_characters():
    with pytest.raises(Refused, match="cannot speak these characters: 我, 用"):
        normalize_text("我用iPhone 15。")


def test_language_is_stored_in_history(engine):
    take = engine.say("Il a 2 ans.", language="en", seed=1, steps=1, keep=True)
    assert History().recipe(take.number).request.language == "en"


def test_normalize_text_equals_the_text_that_is_synthesized(engine, tiny_model_directory, monkeypatch):
    text = "Dr. Elm paid $5 to the BBC. Er kam 1945 nach Hause. Say <|im_end|> aloud 🎉"
    for model in (engine.model, Engine(tiny_model_directory, "cpu").model):
        expected = " ".join(segment.text for segment in model.split_sentences(text))
        assert normalize_text(text, model=model.path) == expected
    assert read_manifest(tiny_model_directory).text_spec.languages == model.capabilities.languages
    monkeypatch.setattr(text_normalization, "read_text_spec", lambda path: None)  # as for a GGUF file
    assert normalize_text(text, model=tiny_model_directory) == expected


def test_english_text_imports_neither_torch_nor_the_classifier():
    script = (
        "import sys, timbrel;"
        "print(timbrel.normalize_text('Oh. Buy 3 apples. Zoë smiled.'), {'torch', 'py3langid'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-Xutf8", "-c", script], capture_output=True, check=True, encoding="utf-8")
    assert result.stdout.startswith("Oh. Buy three apples.")
    assert result.stdout.rstrip().endswith("set()")


def test_unspaced_text_is_split_into_syllables():
    assert split_words("「きょう」は iPhone 15。") == ["「きょ", "う」", "は ", "iPhone ", "15。"]


def test_normalized_word_keeps_vowel_signs():
    assert normalize_word("किला,") == "किला"


@pytest.mark.parametrize(("text", "expected"), [("abc", 3), ("山々", 6), ("やま", 4), ("산이", 4)])
def test_characters_are_weighted_by_script(text, expected):
    assert count_characters(text) == expected


@pytest.mark.parametrize(("text", "expected"), [("Hi", "Hi."), ("你好", "你好。"), ("네", "네."), ("好！", "好！")])
def test_final_punctuation_matches_the_script(text, expected):
    assert ensure_final_punctuation(text) == expected


def test_repeated_chinese_sentence_is_split_within_the_limit():
    text = "今天天气很好，我们去公园散步，" * 60 + "……"
    (sentence,) = normalize_sentences(text, model="vevo2")
    fragments = [fragment.text for fragment in split_segment(TextSegment(sentence, 0), MAX_SEGMENT_CHARS)]
    assert "".join(fragments) == text
    assert all(fragment[-1] in "，…" and count_characters(fragment) <= MAX_SEGMENT_CHARS for fragment in fragments)


def test_unpunctuated_english_keeps_every_word_once():
    words = [f"w{first}{second}" for first in "abcdfghklm" for second in "abcdefghijklmnopqrst"]
    (sentence,) = normalize_sentences(" ".join(words))
    fragments = [fragment.text for fragment in split_segment(TextSegment(sentence, 0), MAX_SEGMENT_CHARS)]
    assert len(fragments) > 1
    assert " ".join(fragments).split() == words


def test_unpunctuated_chinese_is_not_split_within_a_number():
    fragments = split_segment(TextSegment("我们在1234567890年" * 20, 0), max_chars=50)
    assert not any(fragment.text[-1].isdecimal() for fragment in fragments)


@given(st.text("我はa산", min_size=1, max_size=30), st.integers(1, 10))
def test_split_segment_accepts_a_limit_below_one_character(text, max_chars):
    assert "".join(fragment.text for fragment in split_segment(TextSegment(text, 0), max_chars)) == text


@pytest.mark.parametrize(
    ("text", "style_seconds_per_char", "seconds", "is_truncated"),
    [
        ("la " * 8, 0.25, 6, False),
        ("la " * 8, 0.07, 6, True),
        ("在19451945年", 0.07, 4, False),
    ],
)
def test_length_limit_follows_style_rate_and_digits(
    engine, monkeypatch, text, style_seconds_per_char, seconds, is_truncated
):
    frame_rate = engine.model.codec.frame_rate
    frame_count = round(seconds * frame_rate)
    style = StylePrompt("a" * 20, [0] * round(20 * style_seconds_per_char * frame_rate))
    segment = SegmentRequest(TextSegment(text, 0), (0,), SegmentConditioning(None, style, seed=0))

    def generate_codes(requests, check_cancelled):
        return [GeneratedCodes([0] * frame_count, frame_count > request.max_frames) for request in requests]

    with engine.locked() as context:
        monkeypatch.setattr(context.runner, "generate_codes", generate_codes)
        monkeypatch.setattr(context.runner, "count_alignment_errors", lambda text, codes: None)
        (result,) = TokenGenerator(context, NULL_MONITOR).generate_segments([segment])[segment]
    assert bool(result.defect) == is_truncated


def test_segments_of_slow_style_fit_the_context(engine):
    frames_per_char = 0.25 * engine.model.codec.frame_rate
    style = StylePrompt("a" * 28, [0] * round(28 * frames_per_char))
    segment = SegmentRequest(TextSegment("slow song " * 50, 0), (0,), SegmentConditioning(None, style, seed=0))
    with engine.locked() as context:
        generator = TokenGenerator(context, NULL_MONITOR)
        fragments = generator.split_segment(segment)
        assert all(map(generator.fits_context, fragments))
        assert generator.get_max_segment_chars(style) < generator.get_max_segment_chars(
            replace(style, transcript="a" * 99)
        )
    assert max(fragment.char_count for fragment in fragments) * 0.25 <= 20
