# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the root of the project.

set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

fail() {
  echo "error: $*" >&2
  exit 1
}

# Answers --help with the comment at the top of the script.
help_if_asked() {
  if [[ ${1:-} == --help || ${1:-} == -h ]]; then
    sed -n '2,/^$/s/^# \?//p' "scripts/$(basename "$0")"
    exit 0
  fi
}

install_system_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt here, so what requirements/apt.txt lists must be installed already."
    return
  fi
  local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  while read -r package; do
    # shellcheck disable=SC2016 # The braces are dpkg-query's.
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done < <(grep '^[a-z]' requirements/apt.txt)
  python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo here. As root, run: apt-get install ${missing[*]}"
    as_root=(sudo "${as_root[@]}")
  fi
  echo "Installing ${missing[*]}"
  # One unreachable source fails the update, though the others may have all that is needed.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}" ||
    fail "apt could not install ${missing[*]}. dt needs Debian 12, Ubuntu 24.04 or a later one."
}

# Installs requirements/$1.txt into .venv, and touches no network if it is there already.
install_python_packages() {
  if [[ ! -x .venv/bin/pip ]]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      fail "dt needs Python 3.11 or later as python3, and this is $(python3 --version)."
    python3 -m venv .venv
  fi
  local install=(.venv/bin/python -m pip install --disable-pip-version-check --requirement "requirements/$1.txt")
  "${install[@]}" --no-index >/dev/null 2>&1 || "${install[@]}"
}

# nproc would answer with these variables.
core_count() {
  env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc
}

# One job for each core, as far as memory goes: compiling against LibTorch takes up to 2 GiB.
job_count() {
  local bytes limit file jobs
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null || true)
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then
      bytes=$limit
    fi
  done
  jobs=$((bytes >> 31 < $(core_count) ? bytes >> 31 : $(core_count)))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((jobs > 0 ? jobs : 1))}"
}

build() {
  cmake --build build --parallel "$(job_count)" --target "$@"
}
