# Finds or installs the programs that the tests start. Source it after lib.sh and ensure_venv.
# shellcheck shell=sh

# Prints the programs that the tests would not find.
missing_servers() { "$VENV/bin/python" -P tests/support/programs.py "$@"; }

# package_for MANAGER SERVER
package_for() {
    case $1:$2 in
        apt:redis | conda:redis) echo redis-server ;;
        brew:postgres) echo postgresql@17 ;;
        *:postgres) echo postgresql ;;
        apt:mariadb) echo mariadb-server ;;
        conda:mariadb) echo mysql-server ;;
        brew:chromium | conda:chromium) ;;
        *) echo "$2" ;;
    esac
}

# ensure_servers [SERVER...]: all of them unless some are named.
ensure_servers() {
    missing=$(missing_servers "$@") || die "could not look for the test servers"
    for manager in apt brew conda; do
        [ -n "$missing" ] || return 0
        packages=
        for server in $missing; do
            package=$(package_for $manager "$server")
            if [ $manager = conda ] && [ -n "$package" ]; then
                conda_install "$server" "$package" || true
            else
                packages="$packages${package:+ $package}"
            fi
        done
        # shellcheck disable=SC2086
        [ -z "$packages" ] || "${manager}_install" $packages || true
        missing=$(missing_servers "$@")
    done
    case $missing in *chromium*)
        say "Installing Chromium with Playwright"
        "$VENV/bin/python" -m playwright install chromium >&2 || true
        missing=$(missing_servers "$@")
        ;;
    esac
    [ -z "$missing" ] ||
        die "the tests need $missing (Redis 7.0 or later), and neither apt-get, Homebrew nor" \
            "conda-forge could provide that here; install what is missing and run this again"
}
