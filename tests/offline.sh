#!/bin/sh
# Runs a command in a network namespace that has only loopback. Ray and Flower otherwise contact cloud metadata
# addresses and outside hosts. Needs unshare and ip (util-linux, iproute2).
set -eu
if [ "${1:-}" != --inside ]; then
    [ "$(id -u)" = 0 ] && as_root="" || as_root=--map-root-user
    exec unshare $as_root --net --uts "$0" --inside "$@"
fi
shift
hostname localhost
PATH="$PATH:/usr/sbin:/sbin" ip link set lo up
export SHMPS_CACHE_DIR="${SHMPS_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/shmps}"
HOME=$(mktemp -d)
trap 'rm -rf "$HOME"' EXIT
echo 'provider: {type: local}' >"$HOME/ray_bootstrap_config.yaml"  # stops Ray's probe for a cloud
export HOME RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
"$@"
