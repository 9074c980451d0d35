# shellcheck shell=bash
# MySQL and MariaDB, each with GTIDs, TLS and a log that can be followed. Needs common.sh.

# mysql_options DIR PORT: writes DIR/my.cnf. Its time zone is not UTC, so that a reader which depends on that shows.
mysql_options() {
  local dir=$1 port=$2
  make_certificates "$dir"
  cat >"$dir/my.cnf" <<END
[mysqld]
user = $(id -un)
datadir = $dir/data
socket = $dir/socket
bind-address = 127.0.0.1
port = $port
skip-name-resolve
server-id = 1
log-bin = binlog
binlog-format = ROW
binlog-row-metadata = FULL
default-time-zone = +09:00
character-set-server = utf8mb4
max-allowed-packet = 256M
innodb-buffer-pool-size = 1G
innodb-flush-log-at-trx-commit = 2
sync-binlog = 0
performance-schema = OFF
ssl-ca = $dir/ca.pem
ssl-cert = $dir/server.pem
ssl-key = $dir/server.key
END
}

# mysql_run DIR NAME PORT SERVER: starts it with one account that may do anything.
mysql_run() {
  local dir=$1 name=$2 port=$3 server=$4 password
  password=$(openssl rand -hex 12)
  cat >"$dir/init.sql" <<END
SET sql_log_bin = 0;
CREATE USER IF NOT EXISTS freshet IDENTIFIED BY '$password';
GRANT ALL ON *.* TO freshet WITH GRANT OPTION;
END
  launch "$dir" "$server" --defaults-file="$dir/my.cnf" --init-file="$dir/init.sql"
  await "$dir" grep -q "ready for connections" "$dir/log"
  await "$dir" accepts "$port"
  publish "$dir" "FRESHET_TEST_${name}_PORT=$port" "FRESHET_TEST_${name}_PASSWORD=$password" "FRESHET_TEST_${name}_CA=$dir/ca.pem"
}

mysql_start() {
  local dir=$1 prefix=$CACHE/mysql port
  need_conda_package "$prefix" mysqld mysql-server=8.4
  port=$(free_ports 1)
  mysql_options "$dir" "$port"
  printf '%s\n' 'gtid-mode = ON' 'enforce-gtid-consistency = ON' 'loose-mysqlx = OFF' >>"$dir/my.cnf"
  "$prefix/bin/mysqld" --defaults-file="$dir/my.cnf" --initialize-insecure >>"$dir/log" 2>&1 ||
    die_with_log "$dir" "MySQL could not make its data directory"
  mysql_run "$dir" MYSQL "$port" "$prefix/bin/mysqld"
}

mariadb_start() {
  local dir=$1 port
  export PATH=$PATH:/usr/sbin
  if ! has mariadbd && has apt-get && ((EUID == 0)); then
    say "installing MariaDB with apt-get"
    { apt-get update -qq && apt-get install -qq --yes --no-install-recommends mariadb-server-core mariadb-client-core; } >&2
  fi
  has mariadbd || die "MariaDB is needed. Install it, for example with 'apt-get install mariadb-server-core'" \
    "or 'brew install mariadb'."
  port=$(free_ports 1)
  mysql_options "$dir" "$port"
  mariadb-install-db --defaults-file="$dir/my.cnf" --skip-name-resolve --skip-test-db >>"$dir/log" 2>&1 ||
    die_with_log "$dir" "MariaDB could not make its data directory"
  mysql_run "$dir" MARIADB "$port" "$(command -v mariadbd)"
}
