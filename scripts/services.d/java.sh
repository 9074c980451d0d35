# shellcheck shell=bash
# A JDK, and jars resolved by Maven. Needs common.sh.

# A JRE is not enough: small programs are run from source.
has_java_tools() {
  local major
  has mvn && has javac || return 1
  major=$(java -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p')
  ((${major:-0} >= 17))
}

# Puts a JDK of version 17 or later, and mvn, on PATH.
need_java_tools() {
  local prefix=$CACHE/jdk
  has_java_tools && return
  if [[ ! -x $prefix/bin/mvn ]] && has micromamba; then
    say "installing a JDK and Maven into $prefix"
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge openjdk=17 maven >&2
  fi
  if [[ -x $prefix/bin/mvn ]]; then
    export JAVA_HOME=$prefix/lib/jvm PATH=$prefix/bin:$PATH
  elif has apt-get && ((EUID == 0)); then
    say "installing a JDK and Maven with apt-get"
    { apt-get update -qq && apt-get install -qq --yes default-jdk-headless maven; } >&2
  fi
  has_java_tools || die "a JDK (17 or later) and Maven are needed. Install them, for example with" \
    "'apt-get install default-jdk-headless maven' or 'brew install openjdk maven', or install micromamba."
}

# resolve_jars POM: sets JARS to a directory that holds the POM's dependencies, fetched once for each version of it.
resolve_jars() {
  local pom=$1 name staging
  name=$(basename "$pom" .pom.xml)
  JARS=$CACHE/jars/$name-$(cksum <"$pom" | cut -d' ' -f1)
  [[ -d $JARS ]] && return
  say "$name: fetching jars"
  mkdir -p "$CACHE/jars"
  staging=$(mktemp -d "$JARS.XXXXXX")
  if ! mvn --batch-mode --quiet --file "$pom" -DincludeScope=runtime -DoutputDirectory="$staging" \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies >&2; then
    rm -rf "$staging"
    die "Maven could not resolve $pom"
  fi
  # Another run may have finished first.
  if [[ -d $JARS ]]; then rm -rf "$staging"; else mv "$staging" "$JARS"; fi
}
