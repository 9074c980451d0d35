# The full Rust image has the C toolchain, make and Perl that librdkafka and OpenSSL are built with.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
# The caches spare a rebuild the dependencies. They are not part of the image, so the program is copied out.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked && cp target/release/freshet /usr/local/bin/freshet

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 freshet \
    && useradd --uid 10001 --gid freshet --home-dir /var/lib/freshet --no-create-home freshet \
    && install -d -o freshet -g freshet /var/lib/freshet \
    && install -d /etc/freshet/pipelines
COPY --from=build /usr/local/bin/freshet /usr/local/bin/freshet

# By number, so that an orchestrator can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/freshet
VOLUME /var/lib/freshet
ENV FRESHET_WAREHOUSE=/var/lib/freshet/warehouse
EXPOSE 5480 8480
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["curl", "--fail", "--silent", "--show-error", "--noproxy", "*", "http://localhost:8480/readyz"]

# A published port does not reach the container's loopback. Listening beyond it needs FRESHET_PASSWORD.
ENTRYPOINT ["freshet"]
CMD ["serve", "--pipelines", "/etc/freshet/pipelines", "--pg-listen", "0.0.0.0:5480", "--http-listen", "0.0.0.0:8480"]
