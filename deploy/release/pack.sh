#!/bin/sh
# Completes a folder with a release's tarballs and zip: pack.sh FOLDER VERSION URL REPOSITORY
# URL is where the folder's files will be downloaded from, and REPOSITORY where the images will be.
set -eu
folder=$1 version=$2 url=${3%/} repository=$4
deploy=$(dirname "$0")/..
case $url$repository in *[!A-Za-z0-9:/._~%@+-]*)
    echo "The URL or the repository has a character that needs percent-encoding." >&2
    exit 2
esac
ls "$folder/coord-$version"-linux-*.tar.gz > /dev/null

chart=$(mktemp -d)
trap 'rm -rf "$chart"' EXIT
cp -r "$deploy/helm/coord/." "$chart"
sed -i "s|^  repository: coord$|  repository: $repository|" "$chart/values.yaml"
helm package "$chart" --version "$version" --app-version "$version" --destination "$folder"

sed "s|^published_at=$|published_at='$url'|" "$deploy/release/install.sh" > "$folder/install.sh"
sed "s|\[string\]\$From = ''|[string]\$From = '$url'|" "$deploy/release/install.ps1" > "$folder/install.ps1"
cd "$folder"
sha256sum "coord-$version"[-.]* install.* > SHA256SUMS
