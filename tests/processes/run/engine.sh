#!/bin/sh
# Stands in for `docker` and `podman`. A container is a file that holds its arguments, one to a line,
# and like a real one it outlives the client. It ignores every signal but KILL.
cd "$(dirname "$0")/.." || exit
[ -e engine-down ] && echo "cannot connect to the engine" >&2 && exit 1
mkdir -p containers
[ "$1" = container ] && shift
verb=$1
shift
case $verb in
--version)
    cat version
    ;;
run)
    printf '%s\n' "$@" > "new-$$" && mv "new-$$" "containers/$$"
    ;;
ps)
    [ "$1 $2" = "--quiet --filter" ] || exit 2
    cd containers && grep -slxF -e "--$3" -- * || true
    ;;
kill)
    [ "$1" = --signal ] || exit 2
    [ -e kill-refused ] && echo "permission denied" >&2 && exit 1
    signal=$2
    shift 2
    echo "$signal" >> signals
    [ "$signal" != KILL ] || (cd containers && rm -- "$@")
    ;;
*) exit 2 ;;
esac
