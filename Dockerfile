# The static solocron on a base that gives jobs a shell. docs/containers.md shows how to add it to an image of your own.
ARG BUILDER=docker.io/library/rust:1
ARG BASE=docker.io/library/busybox:stable

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
RUN binary=$(packaging/build-static) && install -D "$binary" /out/solocron && mkdir /out/state

FROM ${BASE}
COPY --from=build /out/solocron /usr/local/bin/solocron
# A volume mounted here starts out with this folder's owner.
COPY --from=build --chown=65532:65532 /out/state /state
USER 65532:65532
HEALTHCHECK CMD ["/usr/local/bin/solocron", "status", "--health"]
ENTRYPOINT ["/usr/local/bin/solocron"]
CMD ["daemon", "--config", "/etc/solocron/solocron.toml"]
