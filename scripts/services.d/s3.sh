# shellcheck shell=bash
# MinIO, an S3 server, with the bucket `lake` in us-east-1. Needs common.sh.

s3_start() {
  local dir=$1 prefix=$CACHE/minio key=freshet secret port
  need_conda_package "$prefix" minio minio-server=2025.01.20.14.49.07
  has curl || die "curl (7.75 or later) is needed"
  port=$(free_ports 1) secret=$(openssl rand -hex 12)
  # The settings are part of the command, so that a restart keeps them. MINIO_CI_CD makes it reserve less memory.
  launch "$dir" env -i "HOME=$dir" "MINIO_ROOT_USER=$key" "MINIO_ROOT_PASSWORD=$secret" MINIO_SITE_REGION=us-east-1 \
    MINIO_UPDATE=off MINIO_CALLHOME_ENABLE=off MINIO_BROWSER=off MINIO_CI_CD=on MINIO_API_REQUESTS_MAX=1024 \
    "$prefix/bin/minio" server --address "127.0.0.1:$port" "$dir/data"
  await "$dir" curl --silent --fail --noproxy '*' --output /dev/null --request PUT \
    --aws-sigv4 aws:amz:us-east-1:s3 --user "$key:$secret" --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
    "http://127.0.0.1:$port/lake"

  publish "$dir" "FRESHET_TEST_S3=http://127.0.0.1:$port" "FRESHET_TEST_S3_KEY=$key" "FRESHET_TEST_S3_SECRET=$secret"
}
