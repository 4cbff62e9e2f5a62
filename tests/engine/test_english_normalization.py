"""English text normalization, by semiotic class."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from timbrel.text.normalization.english import normalize_english
from timbrel.text.normalization.rules import WINDOW_MARGIN_CHARS, RuleSet

CASES = {
    "numbers": [
        ("the 1st and 22nd", "the first and twenty-second"),
        ("3.14 and .5 and -4", "three point one four and point five and minus four"),
        ("1,2,3", "one, two, three"),
        ("5 000 men", "five thousand men"),
        ("12\u202f345 men", "twelve thousand three hundred and forty-five men"),
        ("1,000,000,000,000,000", "one quadrillion"),
        ("the 1980s, in 1905, in 1066", "the nineteen eighties, in nineteen oh five, in ten sixty-six"),
        ("over 1250 homes", "over one thousand two hundred and fifty homes"),
        ("in her 30s, in the '70s", "in her thirties, in the seventies"),
        ("1½ and 3/4", "one and a half and three quarters"),
        ("5/7 of us", "five sevenths of us"),
        ("9/11 and 24/7", "nine eleven and twenty-four seven"),
        ("due 3/4", "due three slash four"),
        ("She rated it 4/5.", "She rated it four out of five."),
        ("120/80", "one hundred and twenty over eighty"),
        ("007", "zero zero seven"),
        ("an A320 in 1080p", "an A three twenty in ten eighty p"),
    ],
    "arithmetic": [
        ("We know that 7-2=5.", "We know that seven minus two equals five."),
        ("-5 degrees", "minus five degrees"),
        ("1914–1918, 1914-18", "nineteen fourteen to nineteen eighteen, nineteen fourteen to eighteen"),
        ("10-20%", "ten to twenty percent"),
        ("1st–3rd", "first to third"),
        ("They won 3-1.", "They won three to one."),
        ("20-3", "twenty, three"),
        ("a 50-50 call", "a fifty fifty call"),
        ("Table 3-4", "Table three dash four"),
        ("odds of 3:1", "odds of three to one"),
        ("John 3:5", "John three, five"),
        ("10^3", "ten to the power of three"),
        ("3×10⁸", "three times ten to the power of eight"),
        ("a 2x4", "a two by four"),
    ],
    "dates": [
        ("2031-03-04", "March fourth, twenty thirty-one"),
        ("Posted on 2016/07/03.", "Posted on July third, twenty sixteen."),
        ("He was born 11/17/05.", "He was born November seventeenth, oh five."),
        ("25/12/2020", "December twenty-fifth, twenty twenty"),
        ("3/4/2031", "three, four, twenty thirty-one"),
        ("Jan. 3rd and 5 May", "January third and the fifth of May"),
        ("SEPT. 15 was wet.", "September fifteenth was wet."),
        ("on 3 Dec. We left", "on the third of December. We left"),
        ("on 3 May. Nobody came", "on the third of May. Nobody came"),
        ("Sat., May 5-7", "Saturday, May fifth to seventh"),
        ("In March 20 soldiers left; 5 may return.", "In March twenty soldiers left; five may return."),
        ("44 BC to AD 79", "forty-four B C to A D seventy-nine"),
    ],
    "times": [
        ("9:05, 10:00 and 14:30", "nine oh five, ten o'clock and fourteen thirty"),
        ("We meet at 11:30EST.", "We meet at eleven thirty E S T."),
        ("The clock showed 1:01:01.", "The clock showed one hour, one minute and one second."),
        ("at 7:15pm. Then", "at seven fifteen P M. Then"),
        ("4 p.m. Friday", "four P M Friday"),
        ("8 p.m. ET. Results follow.", "eight P M E T. Results follow."),
        ("Mon-Fri, 10am-2pm", "Monday to Friday, ten A M to two P M"),
    ],
    "measures": [
        ("1 kg, 5 km, 60 mph, 6 ft", "one kilogram, five kilometers, sixty miles per hour, six feet"),
        ("25℃ or 77℉", "twenty-five degrees Celsius or seventy-seven degrees Fahrenheit"),
        ("It is 20°C. Ann left.", "It is twenty degrees Celsius. Ann left."),
        ("The flat is 45 m² in all.", "The flat is forty-five square meters in all."),
        ("a 12m (39ft) wall", "a twelve meter (thirty-nine foot) wall"),
        ("5m people", "five million people"),
        ("3 million kg", "three million kilograms"),
        ("1,5 kg", "one point five kilograms"),
        ("50 µg and 1 μm", "fifty micrograms and one micrometer"),
        ("9.8 m/s²", "nine point eight meters per second squared"),
        ("½ tsp. of salt", "half a teaspoon of salt"),
        ("6'2\" tall", "six foot two tall"),
        ('a 12" pipe', "a twelve inch pipe"),
        ('"She is 14" was all I heard.', '"She is fourteen" was all I heard.'),
        ("6 in. wide", "six inches wide"),
        ("He let 3 in. Then 1 in 5 left.", "He let three in. Then one in five left."),
        ("Wait 30s or 7h 30m.", "Wait thirty seconds or seven hours thirty minutes."),
        ("a 5A fuse", "a five amp fuse"),
        ("seat 5A or seat 4L", "seat five A or seat four L"),
        ("50/60 Hz", "fifty or sixty hertz"),
        ("2°C–8°C", "two degrees Celsius to eight degrees Celsius"),
        ("10W-40 oil", "ten W-forty oil"),
        ("5 mg/kg/day", "five milligrams per kilogram per day"),
        ("51°30′N", "fifty-one degrees thirty minutes north"),
    ],
    "money": [
        (
            "Pay $1,204.50, up 7%, by 2031.",
            "Pay one thousand two hundred and four dollars and fifty cents, up seven percent, by twenty thirty-one.",
        ),
        ("It costs $20/month.", "It costs twenty dollars per month."),
        ("$1 or £0.99 or 20€", "one dollar or ninety-nine pence or twenty euros"),
        ("$2.5 billion, $5M", "two point five billion dollars, five million dollars"),
        ("$5-10 million", "five to ten million dollars"),
        ("US$5 or $-5", "five U S dollars or minus five dollars"),
        ("a $5 bill", "a five dollar bill"),
        ("€12,50 or 15 CHF", "twelve euros and fifty cents or fifteen Swiss francs"),
        ("3s. 6d. each", "three shillings and six pence each"),
    ],
    "addresses": [
        (
            "Send it to 40 N Oak Ct, Salem, OR 97301.",
            "Send it to forty North Oak Court, Salem, Oregon nine seven three zero one.",
        ),
        ("at 905 Pine Ave. NW. It is", "at nine oh five Pine Avenue Northwest. It is"),
        ("London SW1A 2AA", "London S W one A, two A A"),
        ("In 2001 Mary Lane came.", "In two thousand and one Mary Lane came."),
    ],
    "identifiers": [
        ("Call 1-800-FLOWERS now.", "Call one eight hundred, FLOWERS now."),
        ("555-0142", "five five five, zero one four two"),
        ("+44 20 7946 0958", "plus four four, two zero, seven nine four six, zero nine five eight"),
        ("Call 911", "Call nine one one"),
        ("10.0.0.1 runs v2.10.3", "one zero dot zero dot zero dot one runs version two point ten point three"),
        ("XK-7/40213", "X K dash seven slash four zero two one three"),
        ("a 3-year-old", "a three-year-old"),
    ],
    "electronic": [
        ("Write to help@example.co.uk today.", "Write to help at example dot co dot U K today."),
        ("bob@example.org", "bob at example dot org"),
        ("See www.example.edu/my-page.", "See W W W dot example dot edu slash my dash page."),
        ("file:///notes.txt", "file colon slash slash slash notes dot T X T"),
        ("config.yaml in /home/ann", "config dot yaml in slash home slash ann"),
    ],
    "roman_numerals": [
        ("Ramesses II ruled before Henry VIII.", "Ramesses the Second ruled before Henry the Eighth."),
        ("Louis XIV's wall", "Louis the Fourteenth's wall"),
        ("Elizabeth I was queen.", "Elizabeth the First was queen."),
        ("Henry V. He won.", "Henry the Fifth. He won."),
        ("Henry V. Smith", "Henry V Smith"),
        ("World War I ended before World War II.", "World War one ended before World War two."),
        ("Act I, Scene IV", "Act one, Scene four"),
        ("pp. iv-xii", "pages four to twelve"),
        ("an IV", "an I V"),
        ("I", "one"),
        ("II", "two"),
        ("01", "one"),
        ("Chapter 01", "Chapter one"),
        ("IV. The Storm", "four. The Storm"),
        ("I. M. Pei built it.", "I M Pei built it."),
    ],
    "abbreviations": [
        ("Elm Dr. The St. Paul", "Elm Drive. The Saint Paul"),
        ("St. John lived on Baker St. near us.", "Saint John lived on Baker Street near us."),
        ("Lt. Col. Brandon and MR. SMITH", "Lieutenant Colonel Brandon and Mister SMITH"),
        ("See pp. 12-14 for more.", "See pages twelve to fourteen for more."),
        ("No. 5, Apt. 4", "number five, Apartment four"),
        ("2nd ed., vol. II", "second edition, volume two"),
        ("Roe v. Wade, e.g. here", "Roe versus Wade, for example here"),
        ("Acme Inc. rose. Acme Ltd. Nobody knew.", "Acme Incorporated rose. Acme Limited. Nobody knew."),
    ],
    "acronyms": [
        ("The US paused its talks with the UN.", "The U S paused its talks with the U N."),
        ("She works in IT at MIT.", "She works in I T at M I T."),
        ("the WHO, NASA and AT&T", "the W H O, NASA and A T and T"),
        ("the CEO's PDFs", "the C E O's P D F's"),
    ],
    "symbols": [
        ("Tom & Jerry", "Tom and Jerry"),
        ("C# and C++", "C sharp and C plus plus"),
        ("on/off", "on slash off"),
        ("don´t, won`t", "don't, won't"),
    ],
}
UNCHANGED_TEXTS = [
    "No. He left.",
    "Come in. So did I. Nobody else came.",
    "I told Elizabeth I was leaving.",
    "After the war I read the book I liked.",
    "Malcolm X marked it with the letter V.",
    "It was plan B. Martha got an A. Ann did not.",
    "They blame US, not them. That's IT!",
    "LEAVE US ALONE! IT IS OVER, LLOYD! WHO ARE YOU?",
    "HMM. SHH! AAARGH!",
    "He left.and came.back",
]
FRAGMENTS = [
    *"0123456789$€%.,:/-–'\"°^+=#()x \n٣²⁴½",
    *["00", "1999", "st", "km", "in", "May ", " pm", "Dr. ", "pp. ", "II", "a.com", "Oak St", "USD"],
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [pytest.param(*case, id=f"{name}-{index}") for name, cases in CASES.items() for index, case in enumerate(cases)],
)
def test_written_form_is_expanded(text, expected):
    assert normalize_english(text) == expected


@pytest.mark.parametrize("text", UNCHANGED_TEXTS)
def test_words_that_resemble_written_forms_are_unchanged(text):
    assert normalize_english(text) == text


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_output_has_no_digits(text):
    assert not any(char.isdecimal() for char in normalize_english(text))


def test_digit_string_over_integer_conversion_limit_is_spelled():
    assert normalize_english("7" * 5000).split() == ["seven"] * 5000


@given(st.lists(st.integers(0, WINDOW_MARGIN_CHARS), max_size=8))
def test_rule_set_output_is_independent_of_window_boundaries(word_counts):
    rule_set = RuleSet(r"\d", [("before 1 after", "match")])
    text = "".join(f"{'word ' * word_count}before 1 after " for word_count in word_counts)
    assert rule_set.apply_to(text) == text.replace("before 1 after", "match")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("If x <y and z> 3, stop.", "If x less than y and z greater than three, stop."),
        ("3<4 and 5>2", "three less than four and five greater than two"),
    ],
)
def test_comparison_without_spaces_is_read(text, expected):
    assert normalize_english(text) == expected
