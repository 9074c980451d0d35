# shellcheck shell=bash
# What the two producers share.

# shellcheck disable=SC2034 # Read by the scripts that source this file.
COUNTRIES=(BR DE DE IN JP SE US US US)

# generate FUNCTION PER_SECOND [COUNT]: calls FUNCTION with 1, 2 and so on; COUNT times at once, or else paced for ever.
generate() {
  local emit=$1 per_second=$2 number
  shift 2
  if (($# == 0)); then
    for ((number = 1; ; number++)); do
      "$emit" "$number"
      ((number % per_second)) || sleep 1
    done
  elif [[ $# == 1 && $1 =~ ^[0-9]+$ ]]; then
    for ((number = 1; number <= 10#$1; number++)); do "$emit" "$number"; done
  else
    echo "usage: $0 [COUNT]" >&2
    return 2
  fi
}
