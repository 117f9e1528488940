# One image for the broker, the agent and the command line. From the repository's root:
#
#     docker build --file deploy/Dockerfile --tag allotment .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked --bin allot

# The agent loads NVIDIA's library, which needs glibc.
FROM debian:bookworm-slim
# A new volume takes its owner from the directory that it covers.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/allot allot \
    && install -d -o allot -g allot -m 700 /var/lib/allot /var/lib/allot-join
# For S3, and for a broker whose certificate is from a public authority.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/LICENSE-APACHE /src/LICENSE-MIT /usr/share/doc/allotment/
COPY --from=build /src/target/dist/allot /usr/local/bin/
# By number, so that Kubernetes can see that it is not root.
USER 10001:10001
EXPOSE 7411
ENTRYPOINT ["allot"]
CMD ["--help"]
