# shellcheck shell=bash
# What every service needs. DIR is one service's state directory.

# shellcheck disable=SC2034 # Read by the scripts that source this file.
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/freshet

say() {
  echo "$*" >&2
}

die() {
  say "error: $*"
  exit 1
}

has() {
  command -v "$1" >/dev/null
}

# free_ports COUNT: all are held at once, so that they differ.
free_ports() {
  python3 -c '
import socket, sys
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(int(sys.argv[1]))]
print(*(s.getsockname()[1] for s in held))' "$1"
}

# accepts PORT
accepts() {
  (: <"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

# need_conda_package PREFIX PROGRAM PACKAGE: installs it from conda-forge, unless PREFIX has the program.
need_conda_package() {
  [[ -x $1/bin/$2 ]] && return
  has micromamba || die "$3 is installed with micromamba; see https://mamba.readthedocs.io"
  say "installing $3 into $1"
  micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "$3" >&2
}

# launch DIR COMMAND...: runs a server in the background. An argument must name a path under DIR: see is_running.
launch() {
  local dir=$1 tries=0
  shift
  printf '%s\0' "$@" >"$dir/command"
  (
    # A process group of its own spares it the caller's Ctrl-C. Descriptor 9 is the caller's lock.
    set -m
    nohup "$@" </dev/null >>"$dir/log" 2>&1 9>&- &
    echo $! >"$dir/pid"
  )
  # The command line changes only once the child has called exec.
  until is_running "$dir" || ((++tries > 50)); do sleep 0.1; done
}

# is_running DIR: pids are reused, so the process must also name DIR on its command line.
is_running() {
  [[ -f $1/pid && $(ps -ww -o args= -p "$(<"$1/pid")") == *"$1/"* ]]
}

# terminate DIR: the data is thrown away, so a clean shutdown is not worth waiting for.
terminate() {
  if is_running "$1"; then
    kill -KILL "$(<"$1/pid")" 2>/dev/null || true
    while is_running "$1"; do sleep 0.1; done
  fi
  rm -f "$1/pid"
}

# die_with_log DIR MESSAGE
die_with_log() {
  tail -n 30 "$1/log" >&2
  die "$2; the whole log is $1/log"
}

# await DIR COMMAND...: repeats COMMAND until it succeeds, as long as the server lives.
await() {
  local dir=$1 limit=180 began=$SECONDS
  shift
  until "$@"; do
    is_running "$dir" || die_with_log "$dir" "the server exited"
    ((SECONDS - began < limit)) || die_with_log "$dir" "the server did not answer in $limit seconds"
    sleep 0.2
  done
}

# publish DIR NAME=VALUE...: records what `env` prints, which also marks the service as ready.
publish() {
  local dir=$1 pair
  shift
  for pair; do
    printf 'export %s=%q\n' "${pair%%=*}" "${pair#*=}"
  done >"$dir/env.new"
  mv "$dir/env.new" "$dir/env"
}

# make_certificates DIR: writes ca.pem, and server.pem with server.key for localhost and 127.0.0.1.
make_certificates() {
  local dir=$1
  local request=(openssl req -config "$dir/openssl.cnf" -newkey rsa:2048 -nodes)
  cat >"$dir/openssl.cnf" <<EOF
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
subjectAltName = DNS:localhost, IP:127.0.0.1
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
EOF
  {
    "${request[@]}" -x509 -extensions authority -days 365 -subj "/CN=Freshet test CA" \
      -keyout "$dir/ca.key" -out "$dir/ca.pem" &&
      "${request[@]}" -subj /CN=localhost -keyout "$dir/server.key" -out "$dir/server.csr" &&
      openssl x509 -req -in "$dir/server.csr" -CA "$dir/ca.pem" -CAkey "$dir/ca.key" -set_serial 1 -days 365 \
        -sha256 -extfile "$dir/openssl.cnf" -extensions server -out "$dir/server.pem"
  } >>"$dir/log" 2>&1 || die_with_log "$dir" "openssl could not make the certificates"
  rm "$dir/ca.key" "$dir/server.csr" "$dir/openssl.cnf"
}
