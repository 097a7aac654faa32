"""Finds tokens, passwords and keys in text, and puts a mask in their place.

A secret is known by the name that it is given, by its place in a URL, or by how random it looks.
Masking twice gives the same text as masking once.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

MASK = "***"

# A name that has one of these words anywhere names a secret.
_SECRET_WORDS = re.compile(r"passw(or)?d|passphrase|secret|credential|apikey|authorization|webhook")
# These name a secret as a whole word, unless the next word narrows the meaning, as in `token_id`.
_WHOLE_WORDS = re.compile(r"\w*token|auth|bearer|cookies?")
_ABOUT_A_SECRET = re.compile(
    r"ids?|idx|index|len|length|dim|size|types?|count|limit|budget|drop\w*|embed\w*|mix\w*|mask\w*"
    r"|level|loss|weights?|rate|ratio|file|path|dir|mode|method|to|per"
)
# These name a secret only as a name's last word, unlike in `key_size`.
_LAST_WORDS = re.compile(
    r"(access|private|license)?key|pass|passcode|pw|pwd|pin|pat|creds?|sig|sas|dsn"
)
# In machine learning, a token is often part of a vocabulary, and a key a seed or a column.
_HARMLESS_NAMES = re.compile(
    r"(^|_)(pad|eos|bos|unk|mask|cls|sep|start|end|stop|class|per|to|rng|prng|random|data|obs|sort"
    r"|label|image|text|input|target|metric|monitor|loss|split|dropout)_(token|key)$"
    r"|(^|_)(forward|backward|first|second|single|one|two|multi|low|high)_pass$"
    r"|^(n|num|max|min)_(token|key|pass)"
)
# The values of these options tell runs apart, however random they look.
_NAMES_OF_RUNS = re.compile(r"-*(revision|commit|git[-_](sha|hash)|(run|exp\w*)[-_](name|id))")
_PLAIN_QUERIES = ("split=", "revision=", "version=", "format=", "config=", "subset=", "region=")
# Tools commonly give these letters to a password, a key or a token.
_SECRET_FLAGS = ("-p", "-P", "-k", "-t")
_LOGIN_FLAGS = ("-u", "--user", "--login")
_MIXED_WORD = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)\w{8,}")
_SWITCH = re.compile(r"true|false|none|null|yes|no|", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"-?(\d{1,5}|\d*\.\d+)(e-?\d+)?", re.IGNORECASE)
# A shorter secret could be part of any word, so it is masked only where it is named.
_SHORTEST_SEARCHED = 6

_QUOTED = r"""(?:"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?)"""
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,100})(?P<joint>["']?\]?[ \t]*[=:](?![=:]|//)[ \t]*|[ \t]+)"""
)
_BARE, _BRACKETED = r"(?:(?:Bearer|Basic|Token) )?[^\s,;&'\"()\[\]{}]+", r"\[[^\]]*\]?|\{[^{}:]*\}"
_VALUE = re.compile(f"b?{_QUOTED}|{_BARE}|{_BRACKETED}")
_URL = re.compile(r"(?<![a-z0-9+.-])(?P<scheme>[a-z][a-z0-9+.-]{0,30})://(?P<rest>[^\s'\"]+)", re.I)
_LOGIN = re.compile(r"(?<![^\s='\"])([\w.-]{1,100}):(?!//)[^\s'\"@]{1,200}@(?=[\w.-])")
_QUERY_VALUE = re.compile(r"(?<=[?&#;])([^=&#;?]{1,100}=)([^&#;]+)")
_PREFIXED_TOKEN = (
    r"(?:hf|gh[pousr]|github_pat|wandb_v1|[sr]k_live|npm|gsk)_(?=\w{0,40}[A-Z0-9])\w{12,}"
    r"|(?:sk|glpat|xox[a-z]|pypi)-(?=[\w-]{0,40}[A-Z0-9])[\w-]{16,}"
    r"|A[KS]IA[A-Z0-9]{12,}|AIza[\w-]{20,}|ya29\.[\w.-]{10,}"
)
_JWT, _AFTER_BEARER = r"eyJ[\w.-]{20,}", r"(?<=Bearer )[\w.~+/=-]+"
_HEX, _UUID = r"(?=\d{0,20}[a-fA-F])[0-9a-fA-F]{20,}", r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4,12}){4})"
_PRIVATE_KEY = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?s:.*)"
_KNOWN_FORMS = re.compile(
    rf"(?<![A-Za-z0-9])(?:{_PREFIXED_TOKEN}|{_JWT}|{_AFTER_BEARER}|{_UUID}|{_HEX})|{_PRIVATE_KEY}"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,}={0,2}")
_PARTS_OF_A_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy]{4}|^[^aeiouy]*$|^.?.?$|[qj][^aeiou]", re.IGNORECASE)
_SHORTEST_RANDOM, _SHORTEST_MEAN_RUN, _MOST_NUMBERS_IN_A_NAME = 16, 9, 3
# No name, number, path or glob has one of these signs.
_PASSWORD_LIKE = re.compile(r"(?=.*[A-Za-z])(?=.+[!$^#&]\w|.*\w!)[^\s/'\"]{6,}")


@lru_cache(maxsize=1024)  # Each run that is listed asks about every variable of the environment.
def is_secret_name(name: str) -> bool:
    """Whether an option, a variable or an attribute of this name holds a secret."""
    words = [word.lower() for word in _PARTS_OF_A_WORD.findall(name) if not word.isdigit()]
    if words[-2:] in (["key", "id"], ["key", "str"]):
        words.pop()
    if not words or words[-1] == "py" or _HARMLESS_NAMES.search("_".join(words)):
        return False
    if _SECRET_WORDS.search("".join(words)) or _LAST_WORDS.fullmatch(words[-1]):
        return True
    return words == ["tokens"] or any(
        _WHOLE_WORDS.fullmatch(word) and not _ABOUT_A_SECRET.fullmatch(following)
        for word, following in itertools.pairwise([*words, ""])
    )


def is_secret_value(name: str, value: str) -> bool:
    """A switch is never a secret, and small numbers are one only if they are called a password."""
    value = value.strip("'\"")
    if _SWITCH.fullmatch(value) or not is_secret_name(name):
        return False
    are_numbers = all(_SMALL_NUMBER.fullmatch(x) or x == "..." for x in value.split(","))
    return not are_numbers or bool(re.search("pass|pin|pw", name, re.I))


def mask_text(text: str, known: Iterable[str] = ()) -> str:
    """`known` are secrets that were found elsewhere, and are masked wherever they stand."""
    return mask_tokens(_mask_named_values(mask_urls(text, known)))


def mask_tokens(text: str) -> str:
    """Masks what has the form of a known token, or looks random, whatever its name."""
    return _LONG_WORD.sub(_mask_if_random, _KNOWN_FORMS.sub(MASK, text))


def mask_urls(text: str, known: Iterable[str] = ()) -> str:
    """For jaxprof's own sentences, in which `key` is a layer and an odd word is a kernel."""
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _LOGIN.sub(rf"\1:{MASK}@", _URL.sub(_mask_url, text))


def mask_command(words: Sequence[str], known: Iterable[str] = ()) -> list[str]:
    """Keeps what tells runs apart, such as `--lr 3e-4`."""
    known = [*known, *secrets_in_command(words)]
    masked = []
    for before, word, secret in zip(["", *words], words, _secrets_in(words), strict=False):
        if secret:
            masked.append(mask_text(word.removesuffix(secret), known) + MASK)
        elif _NAMES_OF_RUNS.fullmatch(before) or _NAMES_OF_RUNS.fullmatch(word.partition("=")[0]):
            masked.append(mask_urls(word, known))
        else:
            masked.append(mask_text(word, known))
    return masked


def secrets_in_command(words: Sequence[str]) -> set[str]:
    return _long_enough(_secrets_in(words))


def _secrets_in(words: Sequence[str]) -> Iterator[str]:
    """For each word, the end of it that is a secret, or nothing."""
    secret = ""
    for before, word in itertools.pairwise(["", *words]):
        follows_a_secret = bool(secret) and secret == before  # as B does in --keys A B
        if follows_a_secret and _MIXED_WORD.fullmatch(word):
            secret = word
        else:
            secret = _secret_in_argument(before, word)
        yield secret


def secrets_in_environment() -> set[str]:
    """The values of this process's variables that are named like secrets, but for paths."""
    names = filter(is_secret_name, os.environ)
    named = (os.environ[name] for name in names if is_secret_value(name, os.environ[name]))
    return _long_enough(value for value in named if not value.startswith(os.sep))


def _long_enough(secrets: Iterable[str]) -> set[str]:
    return {secret for secret in secrets if len(secret) >= _SHORTEST_SEARCHED}


def _secret_in_argument(before: str, word: str) -> str:
    """The end of `word` that is a secret, or nothing. `before` is the word that precedes it."""
    # A name has dashes, or is a key such as `wandb.api_key` in a list of keys and values.
    follows_a_name = re.fullmatch(r"-[\w.-]+|[A-Z]+|\w+[._][\w.]+", before)
    is_flag = re.match(r"--|-\w$", word)
    if follows_a_name and not is_flag and is_secret_value(before, word):
        return word
    is_password = before == "-p" and re.fullmatch(r"[A-Za-z][^/]{5,}", word)
    if is_password or (before in _SECRET_FLAGS and _MIXED_WORD.fullmatch(word)):
        return word
    if before in _LOGIN_FLAGS and "://" not in word:
        return word.partition(":")[2]
    if word.startswith("-p") and _MIXED_WORD.fullmatch(word[2:]):
        return word[2:]
    if (header := re.match(r"([\w-]+): +(.*)", word, re.DOTALL)) and is_secret_name(header[1]):
        return header[2]
    value = word
    for _ in range(2):  # as in --arg=token=VALUE
        if named := re.match(r"([\w.+-]+)=(.*)", value, re.DOTALL):
            name, value = named.groups()
            if is_secret_value(name, value):
                return value
    return value if _PASSWORD_LIKE.fullmatch(value) else ""


def _mask_url(found: re.Match[str]) -> str:
    """Masks the password or the token before the host, and the values of the query."""
    scheme, (login, at, place) = found["scheme"], found["rest"].rpartition("@")
    user, colon, password = login.partition(":")
    is_port = re.match(r"\d+/", password)  # Then the @ is in the path.
    if colon and "/" not in user and not is_port:
        login = f"{user}:{MASK}"
    elif at and "/" not in login and scheme.endswith(("http", "https")):
        login = MASK

    def mask_value(pair: re.Match[str]) -> str:
        is_plain = _SWITCH.fullmatch(pair[2]) or _SMALL_NUMBER.fullmatch(pair[2])
        return pair[0] if is_plain or pair[1] in _PLAIN_QUERIES else pair[1] + MASK

    return f"{scheme}://{_QUERY_VALUE.sub(mask_value, login + at + place)}"


def _mask_named_values(text: str) -> str:
    """As in `token=VALUE`, `'token': 'VALUE'` and `--token VALUE`."""
    pieces, reached = [], 0
    for named in _NAME.finditer(text):
        is_flag = named["name"].startswith("-") and not text.startswith("-", named.end())
        if named.start() < reached or not (is_flag or named["joint"].strip()):
            continue
        value = _VALUE.match(text, named.end()) if is_secret_name(named["name"]) else None
        if value and is_secret_value(named["name"], value[0]):
            quote = value[0][0] if value[0][0] in "'\"" else ""
            pieces += [text[reached : value.start()], quote + MASK + quote]
            reached = value.end()
    return "".join([*pieces, text[reached:]])


def _mask_if_random(found: re.Match[str]) -> str:
    """In a path, only the folders that look random are masked."""
    word = found[0]
    if not word.startswith("/") and _looks_random(word):
        return MASK
    return "/".join(
        MASK if any(map(_looks_random, [part, *re.split("[_+-]", part)])) else part
        for part in word.split("/")
    )


def _looks_random(word: str) -> bool:
    """Whether the word has long runs of letters and digits that make few words.

    A name is split often, as `lr3e4_bs256` is, or else it reads, as `ResNet50ImageNet` does.
    """
    runs = re.findall("[A-Za-z0-9]+", word)
    parts = [part for part in _PARTS_OF_A_WORD.findall(word) if not part.isdigit()]
    letters = "".join(parts)
    is_shape = len(set(letters)) < 3
    if is_shape or len(word) < _SHORTEST_RANDOM or len(word) < _SHORTEST_MEAN_RUN * len(runs):
        return False
    numbers = len(re.findall(r"\d+", word))
    mixes_cases = 0.2 < sum(map(str.isupper, letters)) / len(letters) < 0.85
    in_words = sum(len(part) for part in parts if not _UNPRONOUNCEABLE.search(part))
    if (mixes_cases or len(runs) == 1) and numbers > _MOST_NUMBERS_IN_A_NAME:
        return True
    return (mixes_cases or (len(runs) == 1 and numbers > 0)) and in_words < 0.6 * len(letters)
