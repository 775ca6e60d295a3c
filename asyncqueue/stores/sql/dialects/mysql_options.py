"""The options of a MySQL URL, in the many spellings that its clients have."""

from __future__ import annotations

import re
import ssl

from asyncqueue.errors import ConfigurationError

# How other clients ask for TLS. A value that isn't listed, such as `true` or JSON, gets the most.
_TLS_FLAGS = ("sslverifyidentity", "sslverifycert", "sslaccept", "ssl", "tls", "usessl")
_TLS_WORDS = {
    **dict.fromkeys(["0", "false", "no", "off", "disable", "disabled", "prefer", "preferred"], ""),
    **dict.fromkeys(["require", "required", "skipverify", "acceptinvalidcerts"], "required"),
    "verifyca": "verifyca",
}


def is_true(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on")


def word(text: str) -> str:
    return re.sub("[-_]", "", text).lower()


def tls_context(given: dict[str, str]) -> ssl.SSLContext | None:
    """The modes mean what they do to MySQL's own client."""
    authority, certificate = given.get("sslca"), given.get("sslcert")
    asked = [
        _TLS_WORDS.get(word(given[flag]), "verifyidentity") for flag in _TLS_FLAGS if flag in given
    ]
    implied = "verifyidentity" if authority or certificate else "disabled"
    mode = word(given.get("sslmode", next(filter(None, asked), implied)))
    if mode in ("disabled", "disable", "preferred", "prefer"):
        return None
    if mode not in ("required", "require", "verifyca", "verifyidentity", "verifyfull"):
        raise ConfigurationError(
            "the URL's ssl-mode must be DISABLED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY"
        )
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, given.get("sslkey"))
    except OSError as error:
        raise ConfigurationError(f"cannot load the URL's TLS files: {error}") from None
    context.check_hostname = mode in ("verifyidentity", "verifyfull")
    if mode.startswith("require") and not authority:
        context.verify_mode = ssl.CERT_NONE
    return context
