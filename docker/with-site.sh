#!/bin/sh
# Runs one step of the build, with the settings in /site and in a scratch directory that it then removes.
set -eu

[ ! -f /site/apt.conf ] || export APT_CONFIG=/site/apt.conf
[ ! -f /site/pip.conf ] || export PIP_CONFIG_FILE=/site/pip.conf
export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
sh -euc "$1"
