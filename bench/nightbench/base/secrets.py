"""What counts as a secret, and the ways in which programs write one."""

import base64
import functools
import html
import json
import os
import re
import shlex
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

SHORTEST_PIECE = 8  # masking a shorter one would shred ordinary text that happens to contain it

# These are matched against the parts of a name, in capitals and joined by `_`.
_SECRET_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRETS?|CREDENTIALS?|APIKEY)\d*($|_)|(TOKEN|_PWD?|_DSN|(^|_)(PAT|AUTH))\d*$"
    r"|(DB|SQL|PG|REDIS|SMTP|MAIL|SSH|USER|ADMIN|PROXY|DOCKER|REGISTRY)_?PASS$"
    r"|(API|ACCESS|PRIVATE|SECRET|ACCOUNT|LICENSE|DEPLOY|SSH|SIGNING|ENCRYPTION)_KEY|CONN(ECTION)?_?STR"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(TOKENS?|KEY|AUTH|AUTHORIZATION|PAT|PASS|SAS|JWT)\d*($|_)")
_LOCATION_NAME = re.compile(r"_(FILE|PATH|DIR|SOCK|URL|URI)$|^GIT_CONFIG_KEY_")
_HOOK_NAME = re.compile(r"(^|_)(WEBHOOK|HOOK|SLACK|DISCORD|TEAMS|NOTIFY|APPRISE)($|_)")

_SETTING = re.compile(r"\d{0,6}|true|false|yes|no|on|off|none|auto", re.IGNORECASE)
# To a language model a token is a piece of text, such as `</s>`. A number counts such pieces, or names one.
_TOKEN_OF_A_MODEL = re.compile(r"(^|_)(BOS|EOS|PAD|UNK|SEP|CLS|MASK|START|STOP|END|PER)_TOKEN")
_COUNT_OR_MARK = re.compile(r"-?[\d_.e+]{1,10}[kKM]?|<.*>|\[\w+\]")
_WORD = re.compile(r"[a-z]{1,7}")
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}|[A-Za-z+]{20}")
_EVIDENT = re.compile(
    r"^(hf_[A-Za-z]{30}|gh[pousr]_\w{30}|github_pat_|glpat-|xox[abp]-|sk-[\w-]{30})"
    r"|PRIVATE KEY-----|://(hooks\.slack\.com/|discord(app)?\.com/api/webhooks/|[\w.-]+\.webhook\.office\.com/)"
)
_KEY_IN_TEXT = re.compile(
    r"(?:(?:^|[;?&\s])(?:AccountKey|SharedAccessKey|Password|Pwd|sig)=|[?&](?:\w+_)?(?:token|api_?key|secret)="
    r"|Authorization[:=]\s*(?:Bearer|Basic|token)(?:\s|%20))([^;&,\s]+)",
    re.IGNORECASE,
)
_NEVER_ESCAPED = re.compile(rf"[A-Za-z0-9_.:/+=@%-]{{{SHORTEST_PIECE},}}")
_OFTEN_ESCAPED = re.compile(r"""[^ -~]|["'\\]""")


@functools.lru_cache(1024)  # each child process asks it of every variable
def looks_secret(name: str, value: str) -> bool:
    """Whether a variable, parameter or flag is secret. For a doubtful name like TOKEN_BUDGET, the value decides."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    if _EVIDENT.search(value) or _KEY_IN_TEXT.search(value) or (_HOOK_NAME.search(parts) and "://" in value):
        return True
    is_of_a_model = _TOKEN_OF_A_MODEL.search(parts) or ("TOKEN" in parts and _COUNT_OR_MARK.fullmatch(value))
    is_a_choice = name.islower() and _WORD.fullmatch(value) and "PASS" not in parts  # as in token = "cls"
    if is_of_a_model or is_a_choice or _LOCATION_NAME.search(parts) or _SETTING.fullmatch(value):
        return False
    is_password = parts.endswith("_PASS") and not value.islower()  # and no pass of a compiler
    return bool(is_password or _SECRET_NAME.search(parts) or (_DOUBTFUL_NAME.search(parts) and _RANDOM.search(value)))


def spellings(secret: str) -> set[str]:
    """The secret as it is and escaped, and those of its pieces that give it away in any other form."""
    pieces = set(_KEY_IN_TEXT.findall(secret))
    if _OFTEN_ESCAPED.search(secret):
        pieces.update(_NEVER_ESCAPED.findall(secret))
    once = {secret, *_escaped(secret)}
    in_json_again = {json.dumps(form)[1:-1] for form in once}
    return once | in_json_again | {piece for piece in (*pieces, *_in_base64(secret)) if len(piece) >= SHORTEST_PIECE}


def _escaped(secret: str) -> Iterator[str]:
    raw = os.fsencode(secret)
    in_python = (repr(secret), ascii(secret), repr(raw)[1:])
    in_json = (json.dumps(secret), json.dumps(secret, ensure_ascii=False), json.dumps(secret).replace("/", r"\/"))
    yield from (literal[1:-1] for literal in (*in_python, *in_json))
    yield repr(f'"{secret}')[2:-1]  # inside a longer string, which has both kinds of quote
    yield from (quote(raw), quote(raw, safe=""), quote_plus(raw), html.escape(secret), html.escape(secret, quote=False))
    yield shlex.quote(f" {secret}")[2:-1]
    yield from (secret.replace("'", r"'\''"), re.sub(r'(["\\$`])', r"\\\1", secret), secret.replace('"', '""'))


def _in_base64(secret: str) -> Iterator[str]:
    """The secret's base64 at each of the three offsets, without the characters that depend on its neighbours."""
    for before, mixed in enumerate((0, 2, 3)):
        raw = bytes(before) + os.fsencode(secret)
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(raw)[mixed : len(raw) * 8 // 6].decode()
