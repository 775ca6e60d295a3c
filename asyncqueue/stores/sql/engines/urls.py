"""The URL of a database server, taken apart, and what its options mean on any server."""

from __future__ import annotations

import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from asyncqueue.errors import ConfigurationError

_HOST = r"(?:\[[0-9A-Za-z:.%]+\]|[^\s:@,/?#\[\]]*)(?::[0-9]{1,5})?"
_URL = re.compile(
    rf"(?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?(?P<hosts>{_HOST}(?:,{_HOST})*)"
    r"(?:/(?P<database>[^?#@]*))?(?:\?(?P<query>[^=@]*(?:=.*)?))?"
)


def is_true(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on")


def is_false(value: str | None) -> bool:
    return (value or "").lower() in ("0", "false", "no", "off")


def verifying_context(cafile: str | None = None, capath: str | None = None) -> ssl.SSLContext:
    """A context that trusts the authorities given, or else the system's."""
    context = ssl.create_default_context(cafile=cafile, capath=capath)
    # From Python 3.13 the default also demands extensions that the authorities made by MySQL and by
    # `openssl req` lack. The databases' own clients take those, and the chain is still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


@dataclass(frozen=True)
class Url:
    scheme: str
    user: str
    password: str = field(repr=False)
    hosts: str
    """As written: `host:port`, perhaps several with commas between them."""
    database: str
    options: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, scheme: str, rest: str) -> Url:
        match = _URL.fullmatch(rest)
        ports = re.findall(r":([0-9]+)(?:,|$)", match["hosts"]) if match else []
        if match is None or not all(0 < int(port) < 65536 for port in ports):
            # None of it is repeated, since there is no telling which part is the password.
            raise ConfigurationError(
                f"cannot read the store URL; write {scheme}://user:password@host:port/database, "
                "and percent-encode any of / ? # @ in the password"
            )
        user, password, database = (
            unquote(match[part] or "") for part in ("user", "password", "database")
        )
        options: dict[str, str] = {}
        for name, value in parse_qsl(match["query"] or ""):
            if name == "host" and name in options:  # as SQLAlchemy lists several hosts
                options[name] += f",{value}"
            elif options.setdefault(name, value) != value:
                raise ConfigurationError("the store URL gives an option twice; remove one")
        return cls(scheme, user, password, match["hosts"], database, options)

    @property
    def description(self) -> str:
        return f"{self.scheme}://{self.user}{'@' if self.user else ''}{self.hosts}/{self.database}"

    @property
    def uses_procedures(self) -> bool:
        value = self.options.get("procedures", "on")
        if not is_true(value) and not is_false(value):
            raise ConfigurationError("the URL's procedures= must be on or off")
        return is_true(value)

    @staticmethod
    def split_host(text: str) -> tuple[str, str]:
        """A host and its port, either of which may be empty."""
        match = re.fullmatch(r"\[?(.*?)\]?(?::([0-9]+))?", text)
        assert match is not None
        return unquote(match[1]), match[2] or ""

    def address(self, default_port: int) -> tuple[str, int]:
        """The one host and its port."""
        if "," in self.hosts:
            raise ConfigurationError(f"{self.description} names several hosts; name one")
        host, port = self.split_host(self.hosts)
        return host or "localhost", int(port or default_port)

    def one_line(self, error: BaseException) -> str:
        """A driver's message, fit to be shown."""
        words = [str(part) for part in error.args if isinstance(part, str)]
        text = (" ".join(words).strip() or type(error).__name__).splitlines()[0][:300]
        for secret in (self.password, *map(self.options.get, ("password", "sslpassword"))):
            text = text.replace(secret, "***") if secret else text
        return text
