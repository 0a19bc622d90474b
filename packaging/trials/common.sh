# What the trials share. Each is too slow for CI, and exits non-zero at the first thing that is not so.
# shellcheck shell=bash disable=SC2034,SC2154
set -euo pipefail
umask 022
project=$(realpath "$(dirname "$0")/../..")
export SOLOCRON_BINARY=${SOLOCRON_BINARY:+$(realpath "$SOLOCRON_BINARY")}
work=$(mktemp -d)
cd "$work"

# A trial defines its own, to end what it has started.
clean_up() { :; }
trap 'status=$?; set +e; clean_up $status; cd /; rm -rf --one-file-system "$work"; exit $status' EXIT
trap 'exit 1' INT TERM

step() { echo "$(date +%T) $*"; }
fail() { echo "FAILED: $*" >&2; exit 1; }

# same EXPECTED FOUND
same() { [ "$1" = "$2" ] || fail "line ${BASH_LINENO[0]}: expected '$1', found '$2'"; }

# holds COMMAND...
holds() { "$@" >last 2>&1 || fail "line ${BASH_LINENO[0]}: $*: $(cat last)"; }

# await COMMAND... tries for long enough to see two of cron's minutes.
await() {
    local until=$((SECONDS + 150))
    until "$@" >last 2>&1; do
        [ $SECONDS -lt $until ] || fail "line ${BASH_LINENO[0]}: gave up waiting for $*: $(cat last)"
        sleep 0.5
    done
}
