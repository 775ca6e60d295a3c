# Shared by the scripts in this folder. Sourcing it moves to the root of the repository.
# shellcheck shell=sh

ROOT=$(cd "$(dirname "$0")/.." && pwd)
cd "$ROOT" || exit 1

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

find_python() {
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    die "asyncqueue needs Python 3.11 or later; install it, or name one in PYTHON"
}

# ensure_venv [EXTRAS] [FOLDER]: make an environment with the project in it, and set VENV.
# It does nothing while pyproject.toml is as it was at the last install.
ensure_venv() {
    extras=${1:-}
    VENV=${2:-.venv}
    case $VENV in /*) ;; *) VENV=$ROOT/$VENV ;; esac
    if ! "$VENV/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python) || exit 1
        if ! "$python" -c 'import ensurepip' 2>/dev/null; then
            # Debian and Ubuntu ship this part of Python separately.
            package=$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')
            apt_install "$package" || die "$python can't make environments; install $package"
        fi
        say "Making a Python environment in ${VENV#"$ROOT"/}"
        "$python" -m venv "$VENV" || die "could not make $VENV"
    fi
    stamp=$VENV/.installed-${extras:-core}
    wanted="$ROOT $(cksum <pyproject.toml)"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        say "Installing asyncqueue${extras:+[$extras]} into ${VENV#"$ROOT"/}"
        "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check \
            --editable ".${extras:+[$extras]}" || die "pip could not install the project"
        echo "$wanted" >"$stamp"
    fi
}

# The installers fail quietly where their package manager can't be used, so callers can chain them.

apt_install() {
    have apt-get || return 1
    sudo=
    if [ "$(id -u)" != 0 ]; then
        have sudo && { [ -t 0 ] || sudo -n true 2>/dev/null; } || return 1
        sudo=sudo
    fi
    say "Installing with ${sudo:+sudo }apt-get, which may also start them as services: $*"
    $sudo apt-get update -qq || true
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >&2
}

brew_install() {
    have brew || return 1
    say "Installing with Homebrew: $*"
    brew install "$@" >&2
}

# conda_install NAME PACKAGE...: install from conda-forge into .servers/NAME.
conda_install() {
    folder=.servers/$1
    shift
    for conda in micromamba mamba conda; do
        if have "$conda"; then
            say "Installing from conda-forge into $folder: $*"
            rm -rf "${ROOT:?}/$folder"
            "$conda" create --yes --quiet --prefix "$ROOT/$folder" \
                --override-channels --channel conda-forge "$@" >&2
            return
        fi
    done
    return 1
}
