# shellcheck shell=bash
# PostgreSQL with logical decoding and TLS. Needs common.sh.

postgres_start() {
  local dir=$1 prefix=$CACHE/postgres home=$1/data port password as_owner=()
  # It does not run as root, and another user can reach neither root's cache nor DIR.
  if ((EUID == 0)); then
    prefix=/opt/freshet/postgres home=$(mktemp -d)
    as_owner=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
    ln -s "$home" "$dir/data"
  fi
  need_conda_package "$prefix" postgres postgresql=17
  port=$(free_ports 1) password=$(openssl rand -hex 12)
  make_certificates "$dir"
  mkdir -p "$home"
  cp "$dir/server.pem" "$dir/server.key" "$home"
  echo "$password" >"$home/password"
  ((EUID != 0)) || chown -R nobody "$home"
  (cd "$home" && "${as_owner[@]}" "$prefix/bin/initdb" --pgdata="$home/cluster" --username=freshet --no-sync \
    --pwfile="$home/password" --auth=scram-sha-256 --encoding=UTF8 --locale=C) >>"$dir/log" 2>&1 ||
    die_with_log "$dir" "PostgreSQL could not make its data directory"
  # The zone and the styles are not the usual ones, so that a reader which depends on them shows.
  cat >>"$home/cluster/postgresql.conf" <<END
listen_addresses = '127.0.0.1'
port = $port
unix_socket_directories = ''
wal_level = logical
max_replication_slots = 40
max_wal_senders = 40
shared_buffers = 512MB
max_wal_size = 4GB
fsync = off
timezone = 'Asia/Tokyo'
datestyle = 'German'
bytea_output = escape
ssl = on
ssl_cert_file = '$home/server.pem'
ssl_key_file = '$home/server.key'
END
  launch "$dir" "${as_owner[@]}" "$prefix/bin/postgres" -D "$home/cluster" -c "cluster_name=$dir/"
  await "$dir" "$prefix/bin/pg_isready" --quiet --host=127.0.0.1 --port="$port" --username=freshet --dbname=postgres
  publish "$dir" "FRESHET_TEST_POSTGRES_PORT=$port" "FRESHET_TEST_POSTGRES_PASSWORD=$password" "FRESHET_TEST_POSTGRES_CA=$dir/ca.pem"
}
