"""Words in capitals: an initialism is spelled, while an acronym such as "NASA" or a shouted word is unchanged."""

import re

from timbrel.text.normalization.grammar import is_content_word
from timbrel.text.normalization.rules import (
    build_word_set,
    get_left_context,
    get_next_word,
    get_previous_word,
    get_right_context,
)

# Initialisms that `is_pronounceable` would accept.
INITIALISMS = build_word_set("""
    MIT VIP FAQ HIV DIY SUV CIS DOJ DOD DUI GOP POV CEO CIA NYC NYU NYT SOS VAT SEC SOP LAX UCLA USDA ACLU IAEA IEEE
    ADHD ASPCA NYPD NYSE YMCA LAPD USAF NCAA OECD USSR UEFI IMEI ASAP ISBN USPS ETA FYI ROI
""")
# Words of two or three letters, other than the consonant-vowel-consonant ones, which are all taken as words.
SHORT_WORDS = build_word_set("""
    AH AM AN AS AT AW AX BE BY DO EH ER GO HA HE HI HO IF IN IS IT LO MA ME MY NO OF OH OI ON OR OW OX SO TO UH UM UP US
    WE YA YE YO ACE ACT ADD AGE AGO AHA AID AIM AIR ALE ALL ALT AMP AMY AND ANN ANT ANY APE APP APT ARC ARE ARK ARM ART
    ASH ASK ASS ATE AWE AXE AYE BEE BOO BRA BYE CRY CUE DIE DOE DRY DUE DUO DYE EAR EAT EGG EGO ELF ELM END ERA EVA EVE
    EYE FEE FLU FLY FOE FOO FRY GEE HUE IAN ICE ICY ILL INK INN ION ITS IVY JOE LEE LEO LIE MIA MOO OAK OAR OAT ODD OFF
    OIL OLD ONE OOH OPT ORE OUR OUT OWE OWL OWN PEA PIE PRO PRY RYE SEA SEE SHE SHY SKI SKY SLY SPA SPY SUE TEA THE THY
    TIE TOE TOO TRY TWO UGH USE VIA WEE WHO WHY WOE WOO YOU ZOE ZOO
""")
ONSETS = "[BCFGKP][LR]|[CGKPRTW]H|[CPT]HR|[DT][RW]|[GK]N|MC.|PS|S[CHKLMNPQTW]|S[CHPT][HLR]|WR"
PRONOUNCEABLE_WORD = re.compile(rf"(?:{ONSETS}|[^AEIOU])?[AEIOUY].*|..[AEIOUY].{{2,}}")
THREE_LETTER_WORD = re.compile(r"[^AEIOU][AEIOUY][^AEIOU]")
INTERJECTION = re.compile(r"H+M+|MM+H*M+|SH+|PS+T|[BG]RR+|ZZ+|PFF+T?|TSK|.*(.)\1\1.*(?<!WWW)(?<!AAA)(?<!XXX)")
CAPITALIZED_WORD = re.compile(r"([A-Z](?<![\w'’].)[A-Z]{1,5})(['’]?s)?(?![\w]|['’]\w)")
NOUN_PHRASE_STARTERS = build_word_set("the an our your their")
IT_NOUNS = build_word_set("""
    department team staff support system systems service services manager industry sector company infrastructure
    security professional professionals consultant budget desk
""")


def normalize_acronyms(text: str) -> str:
    return CAPITALIZED_WORD.sub(_expand_capitalized_word, text)


def is_pronounceable(word: str) -> bool:
    """Return whether `word`, which is in capitals, is read as a word rather than letter by letter."""
    if word in INITIALISMS:
        return False
    if len(word) <= 3:
        return word in SHORT_WORDS or bool(THREE_LETTER_WORD.fullmatch(word))
    return bool(PRONOUNCEABLE_WORD.fullmatch(word))


def _is_shouted(match: re.Match[str]) -> bool:
    neighbors = (get_previous_word(match).rstrip(",:;"), get_next_word(match))
    words = (re.sub("['’].*", "", word) for word in neighbors if word.isupper() and word != "US")
    return any(word.isalpha() and is_pronounceable(word) for word in words)


def _is_initialism_in_context(match: re.Match[str]) -> bool:
    """Tell an initialism from an emphasized word with the same letters: "the US", but "give it to US"."""
    previous_word = get_previous_word(match).lower()
    next_word = get_next_word(match)
    follows_determiner = previous_word in NOUN_PHRASE_STARTERS
    if "&" in (get_left_context(match)[-1:], get_right_context(match)[:1]):  # AT&T
        return len(match[1]) == 2
    if _is_shouted(match):
        return match[1] == "US" and previous_word == "the"
    match match[1]:
        case "US":
            is_modifier = is_content_word(next_word) and previous_word not in ("let", "help", "give", "tell", "told")
            return follows_determiner or is_modifier or previous_word in ("in", "a") or previous_word.endswith("-")
        case "IT":
            return follows_determiner or next_word in IT_NOUNS or previous_word in ("in", "contact", "call", "from")
        case "WHO" | "LED" | "AM" | "ER" | "SAT":
            return follows_determiner or previous_word == "red" or (match[1] == "LED" and next_word != "by")
    return False


def _expand_capitalized_word(match: re.Match[str]) -> str:
    word, suffix = match.groups()
    if INTERJECTION.fullmatch(word) and word not in INITIALISMS:
        return match[0]
    if is_pronounceable(word) and not _is_initialism_in_context(match):
        return match[0]
    return " ".join(word) + ("'s" if suffix else "")
