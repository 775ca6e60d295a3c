"""Where the programs that the tests start are. As a script, it names those that are missing."""

import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# For each program: the variable that chooses it, its names, and where else installers put it.
PROGRAMS = {
    "redis": ("ASYNCQUEUE_TEST_REDIS_SERVER", ["redis-server", "valkey-server"], []),
    "postgres": (
        "ASYNCQUEUE_TEST_POSTGRES",
        ["postgres"],
        [
            "/usr/lib/postgresql/*/bin",
            "/usr/pgsql-*/bin",
            "/opt/homebrew/opt/postgresql*/bin",
            "/usr/local/opt/postgresql*/bin",
            "/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
        ],
    ),
    "pgbouncer": ("ASYNCQUEUE_TEST_PGBOUNCER", ["pgbouncer"], []),
    "mariadb": ("ASYNCQUEUE_TEST_MYSQL_SERVER", ["mariadbd", "mysqld"], []),
    "chromium": (
        "ASYNCQUEUE_TEST_CHROMIUM",
        ["chromium", "chromium-browser", "google-chrome", "Google Chrome", "chrome"],
        [
            "/Applications/Google Chrome.app/Contents/MacOS",
            "~/.cache/ms-playwright/chromium-*/chrome-linux*",
        ],
    ),
}


def find_program(program):
    """The path of one of `PROGRAMS`. What `scripts/test` put in .servers comes before PATH."""
    variable, names, patterns = PROGRAMS[program]
    chosen = os.environ.get(variable)
    elsewhere = [
        folder
        for pattern in [*patterns, "/usr/sbin", "/usr/local/sbin"]
        for folder in sorted(glob.glob(os.path.expanduser(pattern)), reverse=True)
    ]
    for folder in [ROOT / ".servers" / program / "bin", *os.get_exec_path(), *elsewhere]:
        for name in [chosen] if chosen else names:
            if found := shutil.which(name, path=folder):
                return Path(found).absolute()
    raise FileNotFoundError(
        f"cannot find {chosen or names[0]}; run scripts/test to install it, or set {variable}"
    )


def _usable(program):
    try:
        path = find_program(program)
    except FileNotFoundError:
        return False
    if program != "redis":
        return True
    version = re.search(r"v=(\d+)", subprocess.check_output([path, "--version"], text=True))
    return int(version[1]) >= 7


if __name__ == "__main__":
    print(*(program for program in sys.argv[1:] or PROGRAMS if not _usable(program)))
