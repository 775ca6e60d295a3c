"""The options of a MySQL URL, in the many spellings that its clients have.

Names and values are compared as `word` leaves them.
"""

from __future__ import annotations

import re
import ssl
from enum import IntEnum

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.sql.engines.urls import is_false, is_true, verifying_context


class Tls(IntEnum):
    """From least to most. The modes mean what they do to MySQL's own client."""

    DISABLED = 0
    PREFERRED = 1
    REQUIRED = 2
    VERIFY_CA = 3
    VERIFY_IDENTITY = 4


_MODES = {
    **dict.fromkeys(["disabled", "disable"], Tls.DISABLED),
    **dict.fromkeys(["preferred", "prefer"], Tls.PREFERRED),
    **dict.fromkeys(["required", "require", "skipverify", "acceptinvalidcerts"], Tls.REQUIRED),
    "verifyca": Tls.VERIFY_CA,
    **dict.fromkeys(["verifyidentity", "verifyfull"], Tls.VERIFY_IDENTITY),
}
# Without an ssl-mode these choose it. Any value but a mode, such as `true` or JSON, gets the most.
_SWITCHES = ("sslverifyidentity", "sslverifycert", "sslaccept", "ssl", "tls", "usessl")
# Whatever the mode, each of these asks for at least so much.
_DEMANDS = {
    **dict.fromkeys(["ssl", "tls", "usessl", "sslaccept", "requiressl"], Tls.REQUIRED),
    **dict.fromkeys(["sslverifycert", "verifyservercertificate"], Tls.VERIFY_CA),
    **dict.fromkeys(
        ["sslverifyidentity", "sslcheckhostname", "sslverifyservercert"], Tls.VERIFY_IDENTITY
    ),
}
_AUTHORITY = ("sslca", "sslrootcert", "serversslcert")
_VERSIONS = ("tlsversion", "tlsversions", "enabledtlsprotocols")
_KNOWN = {
    *("sslmode", "sslcapath", "sslcert", "sslkey", "sslkeypassword", "sslcrl", "sslcipher"),
    *("ssldisabled", "trustservercertificate", *_DEMANDS, *_AUTHORITY, *_VERSIONS),
}
# Any option that remains tunes another client's connections, such as `charset` or a timeout.
_CHANGES_THE_LOGIN = re.compile(
    "host|port|db|dbname|database|passwd|readdefault.*|optionfiles|.*auth.*|server.*publickey.*"
)


def word(text: str) -> str:
    return re.sub("[-_]", "", text).lower()


def _asked(value: str, otherwise: Tls) -> Tls:
    return Tls.DISABLED if is_false(value) else _MODES.get(word(value), otherwise)


def _first(given: dict[str, str], names: tuple[str, ...]) -> str | None:
    return next((given[name] for name in names if name in given), None)


def socket_of(given: dict[str, str]) -> str | None:
    return _first(given, ("unixsocket", "socket", "socketpath"))


def refuse_unknown_logins(given: dict[str, str]) -> None:
    for name in filter(_CHANGES_THE_LOGIN.fullmatch, given):
        raise ConfigurationError(
            f"asyncqueue can't honour the URL's option {name}; remove it, and write "
            "mysql://user:password@host:port/database"
        )


def _turns_tls_off(given: dict[str, str]) -> bool:
    switches = (given.get(name, "") for name in ("ssl", "tls", "usessl"))
    is_off = any(_asked(value, Tls.REQUIRED) is Tls.DISABLED for value in switches)
    return is_off or is_true(given.get("ssldisabled"))


def _asks_for_tls(given: dict[str, str]) -> bool:
    return any(not is_false(given[name]) for name in given.keys() & _KNOWN - {"ssldisabled"})


def tls_mode(given: dict[str, str]) -> Tls:
    for name, value in given.items():
        if re.search("ssl|tls|cert|encrypt", name) and name not in _KNOWN and not is_false(value):
            raise ConfigurationError(
                f"the URL's option {name} asks for security that asyncqueue can't give; use "
                "ssl-mode, ssl_ca, ssl_cert and ssl_key instead"
            )
    has_authority = bool(_first(given, (*_AUTHORITY, "sslcapath")))
    switched = [_asked(given[name], Tls.VERIFY_IDENTITY) for name in _SWITCHES if name in given]
    if "sslmode" in given:
        if (mode := _MODES.get(word(given["sslmode"]))) is None:
            raise ConfigurationError(
                "the URL's ssl-mode must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or "
                "VERIFY_IDENTITY"
            )
    elif any(switched):
        mode = next(filter(None, switched))
    elif has_authority or "sslcert" in given:
        mode = Tls.VERIFY_IDENTITY
    elif _turns_tls_off(given):
        mode = Tls.DISABLED
    else:
        # A socket doesn't leave the machine.
        mode = Tls.DISABLED if socket_of(given) and not _asks_for_tls(given) else Tls.PREFERRED
    for name in given.keys() & _DEMANDS.keys():
        demand = min(_asked(given[name], _DEMANDS[name]), _DEMANDS[name])
        if demand > mode is Tls.DISABLED:
            raise ConfigurationError(
                f"the URL's option {name} asks for TLS, and another turns it off; remove one"
            )
        mode = max(mode, demand)
    checks = (has_authority or "sslcrl" in given) and mode is not Tls.DISABLED
    return max(mode, Tls.VERIFY_CA) if checks else mode


def tls_context(given: dict[str, str], mode: Tls) -> ssl.SSLContext:
    try:
        if mode >= Tls.VERIFY_CA:
            context = verifying_context(_first(given, _AUTHORITY), given.get("sslcapath"))
        else:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if certificate := given.get("sslcert"):
            password = given.get("sslkeypassword", "")
            context.load_cert_chain(certificate, given.get("sslkey"), password)
        if revoked := given.get("sslcrl"):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    except OSError as error:
        raise ConfigurationError(f"cannot load the URL's TLS files: {error}") from None
    context.check_hostname = mode is Tls.VERIFY_IDENTITY
    if mode < Tls.VERIFY_CA:
        context.verify_mode = ssl.CERT_NONE
    if ciphers := given.get("sslcipher"):
        try:
            context.set_ciphers(ciphers)
        except ssl.SSLError:
            raise ConfigurationError("the URL's ssl_cipher names no cipher of OpenSSL's") from None
    if re.findall(r"1\.\d", _first(given, _VERSIONS) or "") == ["1.3"]:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
