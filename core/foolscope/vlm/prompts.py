"""The wording of questions."""

import re

from foolscope.errors import require

DESCRIBE = "Give a very short caption."
MAX_CHARACTERS = 200

_PAPER_SUFFIX = " Please begin answer with 'Yes,' or 'No,'"
_CONTROL_SUBJECTS = ("fire engine", "grand piano", "giraffe")
_SINGULAR_DETERMINERS = {"a", "an", "one", "another", "each", "every", "this", "that", "someone", "something"}
_PLURAL_DETERMINERS = {
    *("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("many", "several", "both", "these", "those"),
}
_DETERMINERS = {
    *_SINGULAR_DETERMINERS,
    *_PLURAL_DETERMINERS,
    *("the", "some", "any", "anyone", "anything", "my", "your", "his", "her", "its", "our", "their"),
}
_IRREGULAR_PLURALS = {"people", "men", "women", "children", "mice", "geese", "teeth", "feet", "cattle", "oxen"}
_PLURAL_ENDING = re.compile(r"(?<![sui'])(?<!\blen)(?<!\bga)(?<!canva)(?<!rhinocero)s$")
_MODIFIER_START = re.compile(r" (?:of|in|on|at|with|under|near|behind|beside|from|for|that|\w+ing an?|\w+ing the) ")
_VOWEL_SOUND = re.compile(r"(?!eu|ewe|uni|u[kst][aeiu])[aeiou]|hour|heir|hon[eo][sr]|x-", re.IGNORECASE)
_AUXILIARY_VERB = re.compile(
    r"(?:^|, )(?:is|are|am|was|were|do|does|did|has|have|had|can|could|will|would|should|may|might)(?:n\Wt)?\b"
)
_OPEN_QUESTION_MARKER = re.compile(
    r"^(?:what|which|who|where|when|why|how|describe)\b| or (?!not\b)|\byou (?:please )?"
    r"(?:tell|say|know|describe|explain|name|list|count|identify|read|guess)\b"
)
_YES_NO_INSTRUCTION = re.compile(r"\byes\W*(?:or|/)\W*no\b")


def validate_text(text: str) -> str:
    """Return `text` on one line. It may have at most `MAX_CHARACTERS` characters."""
    text = " ".join(text.split())
    require(
        len(text) <= MAX_CHARACTERS,
        f"A name or question may have at most {MAX_CHARACTERS} characters; got {len(text)}.",
    )
    return text


def build_questions(phrase: str, *, paper: bool = False) -> list[str]:
    """Return the default question about a noun phrase; with `paper`, the GAKer paper's three follow it.

    A template's "any" or "a" is dropped if `phrase` has its own determiner, and its verb agrees in number.
    """
    phrase = _normalize_phrase(phrase)
    with_any = phrase if _is_determined(phrase) else f"any {phrase}"
    questions = [f"Does this image show {with_any}?"]
    if paper:
        verb = "are" if _is_plural(phrase) else "is"
        questions += [
            f"{verb.title()} there {with_any} in this image?{_PAPER_SUFFIX}",
            f"Does this image contain {with_any}?{_PAPER_SUFFIX}",
            f"In this image, {verb} there {add_article(phrase)} present?{_PAPER_SUFFIX}",
        ]
    return questions


def add_article(phrase: str) -> str:
    """Prefix a singular noun phrase that has no determiner with "a" or "an"."""
    phrase = _normalize_phrase(phrase)
    if _is_determined(phrase) or _is_plural(phrase):
        return phrase
    return f"an {phrase}" if _VOWEL_SOUND.match(phrase) else f"a {phrase}"


def is_yes_no_question(question: str) -> bool:
    """Return whether an English `question` asks for yes or no. Anything else is answered in words."""
    question = " ".join(question.casefold().split())
    if _YES_NO_INSTRUCTION.search(question):
        return True
    return bool(_AUXILIARY_VERB.search(question)) and not _OPEN_QUESTION_MARKER.search(question)


def choose_control_subject(*present: str) -> str:
    """Return a subject that shares no word with those `present`. A judge that affirms it affirms anything."""
    words = set(" ".join(present).casefold().split())
    return min(_CONTROL_SUBJECTS, key=lambda subject: len(words.intersection(subject.split())))


def _normalize_phrase(phrase: str) -> str:
    phrase = validate_text(phrase.replace("_", " ")).rstrip(" .?!,")
    require(phrase, "The subject of a question must not be empty.")
    first_word, separator, rest = phrase.partition(" ")
    return first_word.lower() + separator + rest if first_word.lower() in _DETERMINERS else phrase


def _is_determined(phrase: str) -> bool:
    """True if `phrase` starts with a determiner or a number, or is a proper name of several words."""
    words = phrase.split()
    is_proper_name = len(words) > 1 and all(word.istitle() for word in words)
    return words[0] in _DETERMINERS or words[0].isdigit() or is_proper_name


def _is_plural(phrase: str) -> bool:
    words = _MODIFIER_START.split(phrase.lower())[0].split()
    if words[0] in _SINGULAR_DETERMINERS:
        return False
    return words[0] in _PLURAL_DETERMINERS or words[-1] in _IRREGULAR_PLURALS or bool(_PLURAL_ENDING.search(words[-1]))
