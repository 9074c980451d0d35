# shellcheck shell=bash
# An Iceberg REST catalog on three ports: open, with OAuth2 and with SigV4. Needs common.sh, java.sh and a running s3.

iceberg_start() {
  local dir=$1 storage ports open oauth sigv4
  need_java_tools
  resolve_jars "$PARTS/iceberg.pom.xml"
  storage=$(do_env s3 "${dir%/*}/s3")
  eval "$storage"
  ports=$(free_ports 3)
  read -r open oauth sigv4 <<<"$ports"
  mkdir "$dir/data" "$dir/classes"

  # It is not run from source: access to Iceberg's package takes the same class loader.
  javac -J-XX:TieredStopAtLevel=1 -proc:none -cp "$JARS/*" -d "$dir/classes" "$PARTS/IcebergCatalog.java" \
    >>"$dir/log" 2>&1 || die_with_log "$dir" "the catalog could not be compiled"
  # An empty environment keeps the user's AWS settings and proxies from it.
  launch "$dir" env -i LC_ALL=C.UTF-8 AWS_EC2_METADATA_DISABLED=true "$(command -v java)" \
    -Xmx256m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Djava.net.preferIPv4Stack=true \
    -Dsun.net.httpserver.nodelay=true \
    -Duser.home="$dir" -Djava.io.tmpdir="$dir/data" -Dorg.slf4j.simpleLogger.defaultLogLevel=warn \
    -cp "$dir/classes:$JARS/*" org.apache.iceberg.rest.IcebergCatalog "$dir/data" "$open" "$oauth" "$sigv4" \
    "$FRESHET_TEST_S3" "$FRESHET_TEST_S3_KEY" "$FRESHET_TEST_S3_SECRET"
  await "$dir" grep -q "Catalog started" "$dir/log"

  publish "$dir" \
    "FRESHET_TEST_ICEBERG=http://127.0.0.1:$open" \
    "FRESHET_TEST_ICEBERG_OAUTH=http://127.0.0.1:$oauth" \
    "FRESHET_TEST_ICEBERG_SIGV4=http://127.0.0.1:$sigv4/iceberg"
}
