# Untested: it has not been built or run. From the repository's root:
#
#   docker build -f gateway/Dockerfile -t hopgate .
#   docker run -e HOPGATE_ADMIN_PASSWORD -v hopgate:/data -p 127.0.0.1:5433:5433 -p 127.0.0.1:8433:8433 hopgate
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p hopgate && strip target/release/hopgate

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --system hopgate && install -d -o hopgate /data
COPY --from=build /source/target/release/hopgate /usr/local/bin/
USER hopgate
VOLUME /data
# These addresses need the password.
ENV HOPGATE_DATA_DIR=/data HOPGATE_LISTEN=0.0.0.0:5433 HOPGATE_HTTP=0.0.0.0:8433
EXPOSE 5433 8433
ENTRYPOINT ["hopgate"]
CMD ["serve"]
