#!/bin/sh
# Installs system packages that the tests need, where apt can do that.
set -eu
if ! command -v apt-get >/dev/null; then
  echo "Please install $* and run this again. The browser can also be named in CHROMIUM." >&2
  exit 1
fi
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
