# The context is the unpacked tarball of `make dist`. BASE needs glibc, no older than the build's.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7460 --create-home --home-dir /var/lib/coord coord
COPY bin/coord /usr/local/bin/
USER 7460
ENV HOME=/var/lib/coord
VOLUME /var/lib/coord
EXPOSE 7460
ENTRYPOINT ["coord"]
CMD ["serve", "--data-dir", "/var/lib/coord"]
