"""Tells whether a file holds a credential, by its contents.

Masking a commit hash in a report costs little, but a model cannot be built without its config. So
these rules ask for more evidence than those of `results/secrets.py`, on which they build.
"""

import re
from pathlib import Path

from jaxprof.results.secrets import MASK, is_secret_value, mask_text

# A larger file is data. Only a PEM key is looked for there, and only in this many bytes.
_SEARCHED_BYTES = 2**16
_PEM_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY")

# As in JSON, YAML, TOML, INI, XML, a shell and Python.
_SETTING = re.compile(
    r"""(?<![\w./-])(?P<name>[\w.-]{1,100})(?P<name_quote>["']?)\]?[ \t]*[=:>][ \t]*"""
    r"""(?:(?P<quote>["'])(?P<quoted>[^"'\n]*)(?P=quote)"""
    r"""|(?=(?P<bare>[^\s"',<{\[(#][^\n"',<#]{0,200})))"""
)
# A value under one of these names is a secret however plain it looks, unlike under `key`.
_CREDENTIAL_SETTING = re.compile(
    r"(passw(or)?d|passphrase|pwd|secret|authorization|(api|access|secret|private)[-_.]?key"
    r"|(api|access|refresh|auth|session|bearer|hf|hub|github|gitlab|slack|wandb)[-_.]?token)$",
    re.IGNORECASE,
)
# What stands in for a secret that is kept elsewhere: a variable, a template's field or a path.
_PLACEHOLDER = re.compile(
    r"(\$[{(A-Z]|[<{\[/]|%\(|~/|\./|!env|your).*|\W*|\w*(\.\.\.|\*\*\*|xxx)|change_?me|todo|(?-i:[A-Z]+(_[A-Z]+)+)",
    re.IGNORECASE,
)
_ABOUT_A_HASH = re.compile(
    r"commit|(?<![a-z])(rev|ref|sha|head|git(?!hub|lab)|ids?(?![a-z]))|hash|version|checksum|md5"
    r"|digest|uuid|cache|etag|fingerprint",
    re.IGNORECASE,
)
_LOGIN_IN_URL = re.compile(r"://[^\s/:@'\"]*:([^\s/@'\"]+)@")
_LOGIN_IN_NETRC = re.compile(r"\bmachine\s+\S+\s+login\s+\S+\s+password\s+(\S+)")
# Issuers mark their tokens, which sets those apart from hashes, IDs and encoded data.
_ISSUED_TOKEN = re.compile(
    r"(?<![\w+/=-])(?:(?:hf|gh[pousr]|github_pat|wandb_v1|[sr]k_live|npm|gsk|sk|glpat|xox[a-z]|pypi)"
    r"[_-](?:[\w-]{0,20}[_-])?[A-Za-z0-9]{16}|A[KS]IA[A-Z0-9]{12}|AIza[\w-]{30}|ya29\.[\w-]{10}"
    r"|eyJ[\w-]{10,}\.[\w-]{10,}\.)[\w-]*"
)
_SHORTEST_TOKEN = 12


def holds_a_credential(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        content = file.read(_SEARCHED_BYTES + 1)
    if _PEM_KEY.search(content):
        return True
    if len(content) > _SEARCHED_BYTES or b"\0" in content:
        return False
    text, is_code = content.decode(errors="replace"), path.suffix == ".py"
    passwords = [*_LOGIN_IN_URL.findall(text), *_LOGIN_IN_NETRC.findall(text)]
    return (
        any(_is_secret_setting(setting, is_code) for setting in _SETTING.finditer(text))
        or any(not _PLACEHOLDER.fullmatch(password) for password in passwords)
        or any(map(_looks_like_a_token, _ISSUED_TOKEN.findall(text)))
        or _is_one_token(path.name, text)
    )


def _is_secret_setting(setting: re.Match[str], is_code: bool) -> bool:
    """In code, a value without quotes is an expression."""
    name = setting["name"]
    value = setting["quoted"] or ""
    if setting["bare"] and not is_code:
        value = setting["bare"].strip()
    if _PLACEHOLDER.fullmatch(value) or not is_secret_value(name, value):
        return False
    if not setting["quote"] and re.fullmatch(r"[-\d.\s}\]]+", value):
        # A vocabulary in JSON gives a number to every word, such as "password".
        return "passw" in name.lower() and not setting["name_quote"]
    if _CREDENTIAL_SETTING.search(name):
        is_text = " " in value and not value.startswith(("Bearer ", "Basic ", "Token "))
        return not is_text and value.lower() != name.lower()
    if _ABOUT_A_HASH.search(name) or " " in value:
        return False
    has_digits_and_letters = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w:.-]+", value)
    if has_digits_and_letters and len(value) >= _SHORTEST_TOKEN and name.lower().endswith("token"):
        return True
    return _looks_like_a_token(value)


def _is_one_token(file_name: str, text: str) -> bool:
    """A key of Weights & Biases has the form of a commit hash, so only the file's name tells."""
    return (
        len(text.split()) == 1
        and _looks_like_a_token(text.strip())
        and not _ABOUT_A_HASH.search(file_name)
    )


def _looks_like_a_token(word: str) -> bool:
    return len(word) >= _SHORTEST_TOKEN and mask_text(word) == MASK
