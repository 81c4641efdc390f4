# The context is the unpacked tarball of `make dist`.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libstdc++6 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7460 --create-home --home-dir /var/lib/coord coord
COPY bin/coord bin/coord-trainer /usr/local/bin/
ENV COORD_RUNTIMES=/opt/coord
ARG BUILD=cpu
RUN coord setup --build ${BUILD} && chmod -R a+rX /opt/coord
USER 7460
ENV HOME=/var/lib/coord
VOLUME /var/lib/coord
ENTRYPOINT ["coord"]
CMD ["agent", "--device", "cpu"]
