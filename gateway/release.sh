#!/usr/bin/env bash
# Builds hopgate-VERSION-TARGET.tar.gz and its checksum, and prints the archive's path. Arguments go to cargo build.
set -euo pipefail
cd "$(dirname "$0")/.."
cargo build --release --locked -p hopgate "$@" >&2
built="$(cd "${CARGO_TARGET_DIR:-target}/release" && pwd)"
name="hopgate-$("$built/hopgate" --version | cut -d ' ' -f 2)-$(rustc --print host-tuple)"
staging="$(mktemp -d)"
trap 'rm -rf "$staging"' EXIT
mkdir "$staging/$name"
cp -r README.md LICENSE gateway/console/vendor/uPlot.LICENSE docs "$staging/$name"
strip -o "$staging/$name/hopgate" "$built/hopgate"
tar -czf "$built/$name.tar.gz" -C "$staging" --owner=0 --group=0 "$name"
(cd "$built" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$built/$name.tar.gz"
