"""The URL of a database server, taken apart."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from asyncqueue.errors import ConfigurationError

_HOST = r"(?:\[[0-9A-Za-z:.%]+\]|[^\s:@,/?#\[\]]*)(?::[0-9]{1,5})?"
_URL = re.compile(
    rf"(?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?(?P<hosts>{_HOST}(?:,{_HOST})*)"
    r"(?:/(?P<database>[^?#@]*))?(?:\?(?P<query>[^=@]*(?:=.*)?))?"
)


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
        options = dict(parse_qsl(match["query"] or ""))
        return cls(scheme, user, password, match["hosts"], database, options)

    @property
    def description(self) -> str:
        return f"{self.scheme}://{self.user}{'@' if self.user else ''}{self.hosts}/{self.database}"

    def address(self, default_port: int) -> tuple[str, int]:
        """The one host and its port."""
        match = re.fullmatch(r"\[?([^,]*?)\]?(?::([0-9]+))?", self.hosts)
        if match is None:
            raise ConfigurationError(f"{self.description} names several hosts; name one")
        return unquote(match[1]) or "localhost", int(match[2] or default_port)

    def one_line(self, error: BaseException) -> str:
        """A driver's message, fit to be shown."""
        words = [str(part) for part in error.args if isinstance(part, str)]
        text = (" ".join(words).strip() or type(error).__name__).splitlines()[0][:300]
        for secret in (self.password, self.options.get("password")):
            text = text.replace(secret, "***") if secret else text
        return text
