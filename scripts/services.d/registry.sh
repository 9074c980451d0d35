# shellcheck shell=bash
# A stand-in for Confluent's schema registry, on one open port and one with basic authentication. Needs common.sh.

registry_start() {
  local dir=$1 user=reader password=s3cret-word open guarded
  launch "$dir" python3 "$PARTS/registry.py" "$dir/ports" "$user:$password"
  await "$dir" test -s "$dir/ports"
  read -r open guarded <"$dir/ports"

  publish "$dir" \
    "FRESHET_TEST_REGISTRY=http://127.0.0.1:$open" \
    "FRESHET_TEST_REGISTRY_WITH_AUTH=http://127.0.0.1:$guarded" \
    "FRESHET_TEST_REGISTRY_USER=$user" \
    "FRESHET_TEST_REGISTRY_PASSWORD=$password"
}
