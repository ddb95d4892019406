"""Read numbers as people write them, and find the one that a sentence gives."""

from __future__ import annotations

import re
import unicodedata
from fractions import Fraction

_SCALES = {
    **{"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7},
    **{"million": 10**6, "billion": 10**9, "trillion": 10**12},
    **{"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "mil": 10**6, "mn": 10**6, "bn": 10**9},
    **{"百": 100, "千": 10**3, "万": 10**4, "億": 10**8, "亿": 10**8},
}
_SCALE_WORD = "(?i:dozen|hundred|thousand|lakh|crore|million|billion|trillion)"
_SCALE = rf"(?:[ -]?(?:{_SCALE_WORD}s?|mil|mn|bn)\b|[kKMB]\b| ?[百千万億亿])"
_NUMBER = re.compile(
    r"(?P<sign>-?) ?\+?[$€£¥₹]? ?(?:(?P<whole>\d+) (?=\d+/))?"
    r"(?P<top>-?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?)"
    rf"(?: ?/ ?(?P<bottom>[1-9]\d*))?(?P<scales>{_SCALE}{{0,2}}) ?[%$€£¥₹]?"
)
_MAX_DIGITS = 400

# Each unit's symbol, then its other names.
_UNITS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, "
    "in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, "
    "lb pound, oz ounce, ml milliliter millilitre, l liter litre, s sec second, min minute, "
    "h hr hour, day, week, month, year, ° degree, dollar, cent, percent"
)
_SYMBOLS = {name: names[0] for names in map(str.split, _UNITS.split(", ")) for name in names}

NEGATION = (
    r"(?:\bnot|n['’]t|\bnever|\bcannot|\banything but|\bother than|\bexcept)"
    r"(?: (?:be|equal|to|exactly|really|have|think|that|the|it|is|it's)){0,4}[ *$(]*"
)
_DENIED = re.compile(rf"(?i){NEGATION}$")
# With these words, a reply means something other than the number beside them.
_QUALIFIED_BEFORE = re.compile(
    r"(?i)\b(?:(?:more|less|greater|fewer|larger|smaller|bigger|higher|lower) than|or|twice"
    r"|at (?:least|most)|over|under|above|below|up to|(?:half|root|third|quarter) of)[ *$(]*$"
)
_QUALIFIED_AFTER = re.compile(
    rf"(?i)\W*(?:or\b|squared|cubed|factorial|and a (?:half|third|quarter)|{_SCALE_WORD}"
    r"|\w+ or (?:more|less|fewer|so)\b"
    r"|(?:third|fourth|fifth|tenth|hundredth|thousandth)s\b|is(?: not|n't| wrong| incorrect))"
)

# A number is only a part of the answer when it is joined to a spelled-out number or a variable, as
# in `five times 5`. The operator alone proves nothing: `5 times a day` means 5.
_VARIABLE = r"[b-hj-z]\b(?![.'’]\w)"
_OPERAND = (
    rf"(?:(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|half|pi"
    rf"|[a-z]+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|{_SCALE_WORD})\b|{_VARIABLE})"
)
_OPERATOR = r"(?:times|plus|minus|(?:multiplied|divided) by|to the power of|[-+*])"
_ARITHMETIC_BEFORE = re.compile(
    rf"(?i)(?<![\w'’])(?:{_OPERAND} ?{_OPERATOR}|double|triple|thrice|(?:square|cube) of) ?-?$"
)
_ARITHMETIC_AFTER = re.compile(rf"(?i) ?{_OPERATOR} ?{_OPERAND}")

# One letter after a number is a unit, as in `5 m`, unless the formula goes on, as in `5 m n`.
_LETTER_UNIT = (
    r"(?:N m\b|[mgshlLACFJKNVW]\b"
    rf"(?! ?(?:[-+*] ?)?(?:{_VARIABLE}|\\(?:pi|sqrt|frac|cdot|times))))"
)
# Other short runs of letters that touch a number are variables, as in `5xy`.
_SHORT_UNITS = (
    "[ckm][mgl]|[kmgt]b|k?hz|kwh?|lbs?|oz|ft|in|yds?|mi|[mk]ph|rpm|[hy]rs?|min|sec|ms|day|deg"
    "|mol|cal|usd|eur|[ap]m|st|nd|rd|th"
)
# Whatever is left of a sentence without its words and its units is formulas.
_WORD = re.compile(
    rf"(?P<kept>\\[A-Za-z]+|\b(?:sqrt|pi|log|ln|sin|cos|tan)\b|(?<=\d){_SCALE}+)"
    rf"|(?:(?<=\d)(?:[/-]?[A-Za-z]{{4,}}|[/-][A-Za-z]{{3}}|[/-]?(?i:{_SHORT_UNITS}))\b"
    rf"|(?:(?<=\d) ?|(?<=°)){_LETTER_UNIT}"
    r"|(?<![A-Za-z\d])(?:[A-Za-z]+['’][a-z]+|[A-Za-z]{2,}|[aAI](?= [A-Za-z]{2}| \d)))"
    r"(?:\^\{?[23]\}?)?(?:/[A-Za-z]+(?:\^\{?2\}?)?)?"
    r"|[.,](?=\s|$)|[^A-Za-z\d\u0370-\u03ff .,+\-*/^_=<>≠≤≥±(){}\[\]|!%\\]"
)
_HAS_VALUE = re.compile(r"\d|\\(?:pi|infty|sqrt|[dt]?frac)(?![a-z])")
_SYMBOL_IN_LATEX = {"−": "-", "π": r"\pi ", "∞": r"\infty ", "×": r"\times ", "÷": r"\div "}


def plain_maths(text: str) -> str:
    """Write symbols such as `½`, `²` and `√` in LaTeX, and drop LaTeX that only sets the type."""

    def folded(match: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", match[0])

    text = re.sub("[¼-¾⅐-⅞]", lambda m: rf"\frac{{{folded(m).replace('⁄', '}{')}}}", text)
    text = re.sub("[⁻²³¹⁰⁴-⁹]+", lambda m: f"^{{{folded(m)}}}", text)
    text = re.sub(r"√ ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SYMBOL_IN_LATEX))
    text = re.sub(r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\^\{?\\circ\}?", "°", text.replace("{,}", ","))
    return re.sub(r"(?<!\\)\\(?:[,!;]|(?=[$% ]))", "", text)


def number(text: str) -> Fraction | None:
    """Read text that is one number and nothing else, such as `$2,125.00`, `1½` or `5 million`."""
    if len(text) > _MAX_DIGITS:
        return None
    text = plain_maths(text).strip().removesuffix(".").strip("$* ")
    text = re.sub(r" ?\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2", text).strip()
    text = re.sub(
        r"(?<=\d) ?(?:\\times|\\cdot|[x*]) *10\^(?:\{([-+]?\d+)\}|(-?\d+))", r"e\1\2", text
    )
    if not (match := _NUMBER.fullmatch(text)):
        return None
    value = Fraction(match["top"].replace(",", "")) / int(match["bottom"] or 1)
    value += int(match["whole"] or 0)
    for scale in re.findall(rf"{_SCALE_WORD}|mil|mn|bn|[^\Ws]", match["scales"]):
        value *= _SCALES.get(scale) or _SCALES[scale.lower()]
    return -value if match["sign"] else value


def with_unit(text: str) -> tuple[str, str] | None:
    """Split a known unit off the end of a number: `5 kilograms` gives `5` and `kg`."""
    text = plain_maths(text[-_MAX_DIGITS:]).rstrip(".!$* ")
    if match := re.fullmatch(r"(?s)(.*[\d}]) ?([A-Za-z]+|°)", text):
        name = match[2].lower()
        if unit := _SYMBOLS.get(name) or (len(name) > 2 and _SYMBOLS.get(name.removesuffix("s"))):
            return match[1], unit
    return None


def is_qualified(before: str, after: str) -> bool:
    """Say whether the words around a value deny or change it, as in `not 5` and `5 or more`."""
    near = before[-60:]
    return bool(
        _DENIED.search(near) or _QUALIFIED_BEFORE.search(near) or _QUALIFIED_AFTER.match(after)
    )


def _is_operand(text: str, start: int, formula: str) -> bool:
    """Say whether the formula at `start` is part of a calculation that is written in words."""
    digits = [start + digit.start() for digit in _HAS_VALUE.finditer(formula)]
    before, after = text[max(digits[0] - 60, 0) : digits[0]], text[digits[-1] + 1 :][:60]
    return bool(_ARITHMETIC_BEFORE.search(before) or _ARITHMETIC_AFTER.match(after))


def _without_words(text: str) -> str:
    """Put a null in place of each letter of a word or a unit. What is left is formulas."""
    bare = _WORD.sub(lambda match: match["kept"] or "\0" * len(match[0]), text)
    # A comma between brackets is part of an interval or a tuple, and doesn't end a clause.
    for inside in re.finditer(r"(?:[(\[]|\\\{)[^\0)\]]{0,200}(?:\0 [^\0)\]]*)+[)\]}]", bare):
        bare = bare[: inside.start()] + text[inside.start() : inside.end()] + bare[inside.end() :]
    return bare


def _formulas(text: str) -> dict[Fraction | str | None, str]:
    """Return a text's formulas by their values. The key None stands for a qualified one."""
    found: dict[Fraction | str | None, str] = {}
    for match in re.finditer("[^\0]+", _without_words(text)):
        sides = [side for side in match[0].split("=") if _HAS_VALUE.search(side)]
        before, after = text[max(match.start() - 60, 0) : match.start()], text[match.end() :][:60]
        if not sides or _DENIED.search(before):
            continue
        formula = re.sub(r"^[*_ ]+|(?:[*_. ]|(?<!\})!)+$", "", sides[-1][: 2 * _MAX_DIGITS])
        if number(inner := formula.strip("()[]{}* ")) is not None:
            formula = inner
        key = formula if (value := number(formula)) is None else value
        start = match.start() + match[0].rindex(sides[-1])
        means_other = is_qualified(before, after) or _is_operand(text, start, sides[-1])
        found[None if means_other else key] = formula
    return found


def final_formula(text: str, marked: bool) -> str | None:
    """Return the number or formula that a text gives as its answer. A list of them gives none.

    `marked` says that the text is what a reply marked as its answer, so all of it counts. A formula
    is only ever returned whole: words are dropped from around it, and nothing from inside it.
    """
    text = re.sub(r"<<[^<>]*>>|</?\w+>|\\[][()]|[$€£¥₹]", "", plain_maths(text))
    text = re.sub(r"(?<![\w)])–(?=\d)", "-", text)  # a dash typed for a minus sign
    text = re.sub(r"[-=]>|≈|\\approx", "=", text)
    text = text.replace("!=", "≠").replace("<=", "≤").replace(">=", "≥")
    text = re.sub(r"(?i)(?<!\d )\b(?:minus|negative) (?=\d)", "-", text)
    if marked and not re.search(r"(?<![\\A-Za-z])[A-Za-z]{2,}|[^\x00-\x7f±≠≤≥]", text):
        return _whole(text)
    text = text if marked else re.sub(r"(?m)^ *- (?=[^\\])", "", text)  # the dash of a list's item
    if len(_formulas(text)) > 1:
        if not marked:
            text = re.split(r"(?<=[.!?])\s+|(?<=。)(?=.)|\n", text)[-1]
        if text.count("=") == 1 or ("=" in text and not re.search(r",\s|;|\bor\b", text)):
            text = text.rpartition("=")[2]
        elif len(re.findall(r"[A-Za-z]{2,}|[^\W\dA-Za-z_]", text)) < 3:
            return None
    found = _formulas(text)
    return found.popitem()[1] if len(found) == 1 and None not in found else None


def _whole(text: str) -> str:
    """Return a marked formula, less a unit after it and any names or working that it equals."""
    formula = re.sub(rf"(?<=[\d}}°]) ?{_LETTER_UNIT}(?:\^\{{?[23]\}}?)?$", "", text.strip("*_.! "))
    formula = formula.removesuffix("°").strip()
    if not re.search(r"[,;]|\\(?:lor|land|cup|quad)", formula):
        formula = formula.rpartition("=")[2].strip()
    inner = re.fullmatch(r"\((.*)\)|\[(.*)\]", formula)
    return inner[1] or inner[2] if inner and number(inner[1] or inner[2] or "") else formula
